"""One-step actor-critic, the textbook start of the ladder that ends in LSAC.

    python -m benchmarks.baselines.actor_critic --env-id InvertedPendulum-v5 --total-timesteps 5e4

There is no replay, no target network and no entropy: each transition is learned from once and discarded.
"""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import flatdim
from torch import nn

import lsac_continuous_action as lsac
from benchmarks.baselines.harness import BaselineArgs, run_baseline


@dataclass
class Args(BaselineArgs):
    value_lr: lsac.Rate = 1e-3  # the value network's step size
    policy_lr: lsac.Rate = 1e-4  # the policy's step size
    action_std: lsac.Positive = 0.5  # of the Gaussian policy


class ActorCritic(nn.Module):
    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        self.env, self.args = env, args
        obs_dim, action_dim = flatdim(env.observation_space), flatdim(env.action_space)
        self.value = nn.Sequential(nn.Linear(obs_dim, 64), nn.Tanh(), nn.Linear(64, 1))  # V(s; w)
        self.policy = nn.Sequential(nn.Linear(obs_dim, 64), nn.Tanh(), nn.Linear(64, action_dim), nn.Tanh())  # its mean

    def learn(self) -> None:
        args = self.args
        obs = torch.tensor(self.env.reset()[0], dtype=torch.float32)
        while True:
            pi = torch.distributions.Normal(self.policy(obs), args.action_std)
            action = pi.sample()
            next_obs, reward, terminated, truncated, _ = self.env.step(action.numpy())
            next_obs = torch.tensor(next_obs, dtype=torch.float32)

            value = self.value(obs)
            self.zero_grad()
            (value + pi.log_prob(action).sum()).backward()  # ∇V(s) for w, and ∇log π(a|s) for θ
            with torch.no_grad():
                # δ = r + γ(1 − d)V(s′) − V(s)
                delta = float(reward) + args.gamma * (not terminated) * self.value(next_obs) - value
                # w ← w + α_w δ ∇V(s),   θ ← θ + α_θ δ ∇log π(a|s)
                for network, lr in ((self.value, args.value_lr), (self.policy, args.policy_lr)):
                    for weight in network.parameters():
                        weight.add_(lr * delta * weight.grad)

            obs = torch.tensor(self.env.reset()[0], dtype=torch.float32) if terminated or truncated else next_obs

    @torch.no_grad()
    def act(self, obs: np.ndarray, episode_index: int) -> np.ndarray:
        return self.policy(torch.tensor(obs, dtype=torch.float32)).numpy()

    def get_state(self) -> Any:
        return self.state_dict()

    def set_state(self, state: Any) -> None:
        self.load_state_dict(state)


if __name__ == "__main__":
    run_baseline(lsac.parse_args(None, Args, exp_name="one-step-actor-critic"), ActorCritic)
