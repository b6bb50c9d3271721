"""Asynchronous advantage actor-critic (A3C; Mnih et al., 2016).

    python -m benchmarks.baselines.a3c --env-id InvertedPendulum-v5 --total-timesteps 1e5

Each worker process has its own environment, and applies its gradients to shared weights with no lock. The order of
the updates depends on the operating system, so one seed does not give one run.
"""

import copy
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.multiprocessing as multiprocessing
from gymnasium.spaces import flatdim
from torch import Tensor, nn

import lsac_continuous_action as lsac
from benchmarks.baselines.harness import BaselineArgs, BaselineEnv, run_baseline


@dataclass
class Args(BaselineArgs):
    num_workers: lsac.Count = 2  # processes that act and learn
    rollout_length: lsac.Count = 20  # actions for each gradient
    learning_rate: lsac.Rate = 7e-4  # of RMSprop, whose second moments the workers share
    entropy_weight: lsac.Weight = 1e-4  # of the policy's entropy in the loss
    reward_scale: lsac.Positive = 0.05  # keeps values near the size of a new network's outputs


class Networks(nn.Module):
    def __init__(self, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.value = nn.Sequential(nn.Linear(obs_dim, 128), nn.Tanh(), nn.Linear(128, 1))
        self.mean = nn.Sequential(nn.Linear(obs_dim, 128), nn.Tanh(), nn.Linear(128, action_dim))
        self.log_std = nn.Parameter(torch.full((action_dim,), -1.0))


class Worker:
    """The state of one worker process."""

    def __init__(self, args: Args, shared: Networks, moments: list[Tensor], step_count: Any, keys: Any) -> None:
        self.args = args
        self.shared = shared
        self.local = copy.deepcopy(shared)
        self.step_count = step_count  # over all workers
        self.optimizer = torch.optim.RMSprop(shared.parameters(), args.learning_rate, eps=1e-5)
        for weight, moment in zip(shared.parameters(), moments, strict=True):
            self.optimizer.state[weight] = {"step": torch.tensor(0.0), "square_avg": moment}
        self.key = keys.get()  # differs between workers, and after a resume
        torch.manual_seed(hash((args.seed, self.key)))
        self.env = lsac.make_env(args.env_id, False, args.action_repeat, args.env_kwargs)
        self.episode_index = 0
        self.start_episode()

    def start_episode(self) -> None:
        self.episode_index += 1
        obs = lsac.reset_env(self.env, self.args, *self.key, self.episode_index)
        self.obs = torch.tensor(obs, dtype=torch.float32)
        self.episode_return = 0.0

    def reserve_steps(self, count: int, limit: float) -> bool:
        with self.step_count.get_lock():
            is_allowed = self.step_count.value < limit
            self.step_count.value += count * is_allowed
        return is_allowed

    def learn_rollout(self, limit: int, episodes: list[tuple[int, float, int]]) -> None:
        args = self.args
        self.local.load_state_dict(self.shared.state_dict())
        states = []
        actions = []
        rewards: list[float] = []
        terminated = truncated = False
        while len(rewards) < args.rollout_length and not (terminated or truncated):
            if not self.reserve_steps(args.action_repeat, limit):
                break
            with torch.no_grad():
                action = torch.normal(self.local.mean(self.obs), self.local.log_std.exp())
            next_obs, reward, terminated, truncated, _ = self.env.step(action.numpy())
            states.append(self.obs)
            actions.append(action)
            rewards.append(args.reward_scale * float(reward))
            self.obs = torch.tensor(next_obs, dtype=torch.float32)
            self.episode_return += float(reward)
        if not rewards:
            return

        # R ← r + γR, backwards from R = (1 − d)V(s′)
        returns = [(not terminated) * self.local.value(self.obs).item()]
        for reward in reversed(rewards):
            returns.insert(0, reward + args.gamma * returns[0])
        # L = −log π(a|s)·A − βH(π) + A²/2,   A = R − V(s)
        advantage = torch.tensor(returns[:-1]) - self.local.value(torch.stack(states))[:, 0]
        pi = torch.distributions.Normal(self.local.mean(torch.stack(states)), self.local.log_std.exp())
        policy_loss = -pi.log_prob(torch.stack(actions)).sum(1) * advantage.detach()
        loss = (policy_loss - args.entropy_weight * pi.entropy().sum(1) + advantage**2 / 2).mean()
        gradients = torch.autograd.grad(loss, list(self.local.parameters()))
        for weight, gradient in zip(self.shared.parameters(), gradients, strict=True):
            weight.grad = gradient
        nn.utils.clip_grad_norm_(self.shared.parameters(), 0.5)
        self.optimizer.step()

        if terminated or truncated:
            length = self.env.get_wrapper_attr("simulator_steps")
            self.reserve_steps(-(-length % args.action_repeat), float("inf"))  # a repeat that ended early
            episodes.append((self.step_count.value, self.episode_return, length))
            self.start_episode()


worker: Worker  # in a worker process


def start_worker(*worker_args: Any) -> None:
    def exit_after_parent() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(1)

    global worker
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent saves, and then ends the workers
    threading.Thread(target=exit_after_parent, daemon=True).start()
    torch.set_num_threads(1)
    worker = Worker(*worker_args)


def learn_until(limit: int) -> list[tuple[int, float, int]]:
    """Returns the step, return and length of each episode that ended before the shared step count reached `limit`."""
    episodes: list[tuple[int, float, int]] = []
    while worker.step_count.value < limit:
        worker.learn_rollout(limit, episodes)
    return episodes


class A3C:
    def __init__(self, env: BaselineEnv, args: Args) -> None:
        self.env = env
        self.args = args
        self.networks = Networks(flatdim(env.observation_space), flatdim(env.action_space)).share_memory()
        self.moments = [torch.ones_like(weight).share_memory_() for weight in self.networks.parameters()]

    def learn(self) -> None:
        """The workers wait for one another only when the supervisor is due to log or evaluate."""
        args, env = self.args, self.env
        context: Any = multiprocessing.get_context("spawn")
        step_count = context.Value("q", env.progress.step)
        keys = context.SimpleQueue()
        for index in range(args.num_workers):
            keys.put((env.progress.step, index))
        worker_args = args, self.networks, self.moments, step_count, keys
        with ProcessPoolExecutor(args.num_workers, context, start_worker, worker_args) as pool:
            while env.should_continue():
                step = env.progress.step
                due_steps = [step - step % interval + interval for interval in (1000, args.eval_interval)]
                limits = [min(*due_steps, args.total_timesteps)] * args.num_workers
                for end_step, episode_return, length in sorted(sum(pool.map(learn_until, limits), [])):
                    row = {"charts/episodic_return": episode_return, "charts/episodic_length": length}
                    env.directory.log(end_step, row)
                env.progress = env.progress._replace(step=step_count.value)
                env.bar.update(step_count.value - step)

    @torch.no_grad()
    def act(self, obs: np.ndarray, episode_index: int) -> np.ndarray:
        return self.networks.mean(torch.tensor(obs, dtype=torch.float32)).numpy()

    def get_state(self) -> Any:
        return self.networks.state_dict(), self.moments

    def set_state(self, state: Any) -> None:
        weights, moments = state
        self.networks.load_state_dict(weights)
        self.moments = [moment.share_memory_() for moment in moments]


if __name__ == "__main__":
    run_baseline(lsac.parse_args(None, Args, exp_name="a3c"), A3C)
