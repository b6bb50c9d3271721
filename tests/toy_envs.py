"""Small environments with known answers, and with the irregularities of users' own. Use them as toy_envs:NAME-v0."""

import json
import os
import random
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, MultiDiscrete


class Match(gym.Env):
    """The state is uniform on [-1, 1]; the reward is 1 less the distance from the action to it."""

    action_space = Box(-1, 1, (1,))
    observation_space = Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, scale=1.0, offset=0.0, reward_scale=1.0):
        self.scale, self.offset, self.reward_scale = scale, offset, reward_scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw_obs(), {}

    def draw_obs(self):
        self.state = self.np_random.uniform(-1, 1, 1)
        return self.offset + self.scale * self.state

    def step(self, action):
        reward = self.reward_scale * (1 - abs(action[0] - self.state[0]))
        return self.draw_obs(), reward, False, False, {}


class Count(gym.Env):
    """Observes the step within the episode, in one array that it reuses, and pays 1."""

    action_space = Box(-1, 1, (1,))
    observation_space = Box(0, np.inf, (1,), np.float64)

    def __init__(self, ends_at=None, fault=None):
        self.ends_at, self.fault, self.t = ends_at, fault, np.zeros(1)

    def reset(self, *, seed=None, options=None):
        self.t[:] = 0
        return self.t, {}

    def step(self, action):
        self.t += 1
        fault = self.fault if self.t[0] == 7 else None
        if fault == "bug":
            raise KeyError("a bug in the user's own code")
        obs, reward = self.t * np.nan if fault == "observation" else self.t, np.inf if fault == "reward" else 1.0
        return obs, reward, self.t[0] == self.ends_at, False, {}


class Nested(gym.Env):
    """Nested observations of mixed types, and a matrix of actions with asymmetric bounds, which it asserts."""

    action_space = Box(np.float32([[0, -10], [5, -1e-3]]), np.float32([[1, 30], [5.5, 0.1]]))
    observation_space = Dict(image=Box(0, 255, (2, 3), np.uint8), scalar=Box(-np.inf, np.inf, (), np.float64))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"image": self.np_random.integers(256, size=(2, 3), dtype=np.uint8), "scalar": np.array(3.0)}, {}

    def step(self, action):
        assert action in self.action_space
        self.action = action
        return self.reset()[0], np.float32(action[0, 0]), np.False_, False, {}


class WithActions(Count):
    def __init__(self, space):
        super().__init__()
        self.action_space = space


class Variant(Match):
    """Match, with the irregularity that `kind` names."""

    instance_count = 0

    def __init__(self, kind, at_step=150):
        super().__init__()
        self.kind, self.at_step, self.step_count = kind, at_step, 0
        Variant.instance_count += 1

    def reset(self, *, seed=None, options=None):
        if self.kind == "int32-seed":
            np.int32(seed)  # raises OverflowError for a larger one
        if self.kind == "reset-fails":
            raise ConnectionError("the simulator is not running")
        obs, info = super().reset(seed=seed)
        return obs if self.kind == "old-reset" else (obs, info)

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        self.step_count += 1
        if self.step_count == self.at_step:
            self.fail()
        match self.kind:
            case "global-rng":
                obs = obs + random.random() + np.random.rand()
            case "unseeded":
                obs = obs + random.SystemRandom().random()
            case "arrays":
                return obs, np.array([reward]), np.array([terminated]), np.array([truncated]), info
            case "old-step":
                return obs, reward, terminated, info
            case "wrong-shape":
                obs = np.zeros(2)
            case "is_success" | "success":
                info = {self.kind: self.step_count in (3, 4)}  # in the middle of the first episode
        return obs, reward, terminated, truncated, info

    def fail(self):
        if self.kind == "raises":
            raise KeyError("a bug in the user's own code")
        if self.kind == "child-dies":  # as when Ctrl-C reaches the whole process group
            os.kill(os.getpid(), signal.SIGINT)
            raise BrokenPipeError
        if self.kind == "blocks":
            Path("blocked").touch()
            time.sleep(300)


class OldSignature(Match):
    def reset(self):
        return self.draw_obs()


class SelfTruncating(Count):
    def step(self, action):
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, terminated, obs[0] == 15_000, info


class Corridor(gym.Env):
    """Each step costs 0.01 a², and the position moves by 0.1 a. Reaching 1 pays 1 and ends the episode."""

    action_space = Box(-1, 1, (1,))
    observation_space = Box(-np.inf, np.inf, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        self.position = 0.0
        return np.zeros(1), {}

    def step(self, action):
        self.position = max(-1.0, self.position + 0.1 * float(action[0]))
        is_at_goal = self.position >= 1
        return np.array([self.position]), is_at_goal - 0.01 * action[0] ** 2, is_at_goal, False, {}


def select_variant(kind, **options):
    """The flags for a Variant."""
    return ["--env-id", "toy_envs:Variant-v0", "--env-kwargs", json.dumps({"kind": kind} | options)]


gym.register("Variant-v0", Variant, max_episode_steps=20)
gym.register("OldSignature-v0", OldSignature, max_episode_steps=20)
gym.register("SelfTruncating-v0", SelfTruncating)
gym.register("Corridor-v0", Corridor, max_episode_steps=100)
gym.register("Float32Max-v0", WithActions, kwargs={"space": Box(-3.4e38, 3.4e38, (1,))})
gym.register("TenBillion-v0", WithActions, kwargs={"space": Box(-1e10, 1e10, (1,))})
gym.register("Match-v0", Match, max_episode_steps=10)
gym.register("MatchHuge-v0", Match, max_episode_steps=10, kwargs={"scale": 1e25, "reward_scale": 1e6})
gym.register("MatchTiny-v0", Match, max_episode_steps=10, kwargs={"scale": 1e-12, "reward_scale": 1e-6})
gym.register("MatchFar-v0", Match, max_episode_steps=10, kwargs={"offset": 1e10})
gym.register("Truncates-v0", Count, max_episode_steps=4)
gym.register("Terminates-v0", Count, kwargs={"ends_at": 4})
gym.register("Endless-v0", Count)
gym.register("Nested-v0", Nested, max_episode_steps=10)
gym.register("BadObservation-v0", Count, kwargs={"fault": "observation"})
gym.register("BadReward-v0", Count, kwargs={"fault": "reward"})
gym.register("Buggy-v0", Count, kwargs={"fault": "bug"})
gym.register("Unbounded-v0", WithActions, kwargs={"space": Box(0, np.inf, (1,))})
gym.register("Integers-v0", WithActions, kwargs={"space": Box(0, 3, (1,), int)})
gym.register("Buttons-v0", WithActions, kwargs={"space": MultiDiscrete([2, 2])})
