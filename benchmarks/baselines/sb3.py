"""Baselines from Stable-Baselines3, sb3-contrib and SBX, at their default settings.

    python -m benchmarks.baselines.sb3 --algorithm ppo --env-id Hopper-v4

Two additions, without which they are needlessly weak: the on-policy methods normalise observations and rewards, and
DDPG and TD3 explore with Gaussian noise. Their checkpoints hold pickles, so resume only runs that you trust.
"""

import io
import pickle
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import flatdim

import lsac_continuous_action as lsac
from benchmarks.baselines.harness import BaselineArgs, run_baseline

CLASSES = {name: f"stable_baselines3.{name.upper()}" for name in ("a2c", "ppo", "ddpg", "td3", "sac")}
CLASSES |= {"trpo": "sb3_contrib.TRPO", "sbx-sac": "sbx.SAC", "sbx-crossq": "sbx.CrossQ"}


@dataclass
class Args(BaselineArgs):
    algorithm: Literal["a2c", "trpo", "ppo", "ddpg", "td3", "sac", "sbx-sac", "sbx-crossq"] = "sac"  # which baseline


def copy_transitions(source: Any, destination: Any) -> None:
    """Fill a replay buffer from one of another capacity, oldest transition first."""
    order = np.arange(source.pos - source.size(), source.pos)[-destination.buffer_size :] % source.buffer_size
    for name, array in vars(source).items():
        if isinstance(array, np.ndarray):
            getattr(destination, name)[: len(order)] = array[order]
    destination.pos = len(order) % destination.buffer_size
    destination.full = len(order) == destination.buffer_size


class Baseline:
    def __init__(self, env: gym.Env, args: Args) -> None:
        package, name = CLASSES[args.algorithm].split(".")
        advice = 'pip install ".[benchmark]", and sbx-rl for SBX'
        with lsac.exit_on_error(f"cannot import {package}", advice, ImportError):
            algorithm = getattr(import_module(package), name)
            common = import_module("stable_baselines3.common")
        self.is_on_policy = args.algorithm in ("a2c", "trpo", "ppo")
        self.venv = common.vec_env.DummyVecEnv([lambda: env])
        self.options: dict[str, Any] = {"device": "auto" if args.cuda and not self.is_on_policy else "cpu"}
        if self.is_on_policy:
            self.venv = common.vec_env.VecNormalize(self.venv, gamma=args.gamma)
        else:
            self.options["buffer_size"] = min(args.total_timesteps, 1_000_000)
        if args.algorithm in ("ddpg", "td3"):
            ones = np.ones(flatdim(env.action_space))
            self.options["action_noise"] = common.noise.NormalActionNoise(0 * ones, 0.1 * ones)
        self.model = algorithm("MlpPolicy", self.venv, gamma=args.gamma, seed=args.seed, **self.options)

    def learn(self) -> None:
        self.model.learn(10**12, reset_num_timesteps=False)

    def act(self, obs: np.ndarray, episode_index: int) -> np.ndarray:
        obs = self.venv.normalize_obs(obs) if self.is_on_policy else obs
        return self.model.predict(obs, deterministic=True)[0]

    def get_state(self) -> Any:
        model_file = io.BytesIO()
        self.model.save(model_file)
        if self.is_on_policy:
            extras = {"obs_rms": self.venv.obs_rms, "ret_rms": self.venv.ret_rms}
        else:
            extras = {"replay_buffer": self.model.replay_buffer}
        return torch.frombuffer(bytearray(pickle.dumps((model_file.getvalue(), extras))), dtype=torch.uint8)

    def set_state(self, state: Any) -> None:
        model_bytes, extras = pickle.loads(state.numpy())
        seed = int(torch.randint(2**31, ()))  # loading reseeds every generator, by default with the run's first seed
        self.model = type(self.model).load(io.BytesIO(model_bytes), self.venv, seed=seed, **self.options)
        if self.is_on_policy:
            vars(self.venv).update(extras)
        else:
            copy_transitions(extras["replay_buffer"], self.model.replay_buffer)


if __name__ == "__main__":
    run_baseline(lsac.parse_args(None, Args, exp_name="sb3"), Baseline)
