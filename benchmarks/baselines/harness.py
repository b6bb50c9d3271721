"""Gives a baseline LSAC's command line, environment, evaluation, run directory and resumption."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

import lsac_continuous_action as lsac


@dataclass
class BaselineArgs(lsac.RunArgs):
    gamma: lsac.Fraction = 0.99  # discount factor per action


class Learner(Protocol):
    def learn(self) -> None:
        """Train until the environment raises RunFinishedError."""

    def act(self, obs: np.ndarray, episode_index: int) -> np.ndarray:
        """The deterministic action."""

    def get_state(self) -> Any:
        """What set_state needs in order to resume."""

    def set_state(self, state: Any) -> None: ...


class RunFinishedError(Exception):
    pass


class BaselineEnv(lsac.Supervisor):
    """For a learner that has its own loop: the schedule runs before each step, and an exception ends the loop."""

    def step(self, action: Any) -> Any:
        if not self.should_continue():
            raise RunFinishedError
        return super().step(action)

    def replay_episode(self) -> None:
        """A baseline does not store its unfinished rollout, so it resumes with a new episode."""
        self.start_episode(self.progress.episode_index + 1)


@dataclass
class LearnerAdapter:
    """A Learner with the methods that the supervisor calls."""

    learner: Learner

    def get_policy(self) -> Callable[[np.ndarray, int], np.ndarray]:
        return self.learner.act

    def collect_metrics(self) -> dict[str, Any]:
        return {}

    def get_checkpoint(self) -> dict[str, Any]:
        return {"learner": self.learner.get_state()}

    def load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.learner.set_state(checkpoint["learner"])


def run_baseline(args: BaselineArgs, build_learner: Callable[[BaselineEnv, Any], Learner]) -> None:
    lsac.require(not args.eval_only, "--eval-only is for LSAC's runs; this run's evaluations are in its metrics.jsonl")
    lsac.install_signal_handlers()
    with BaselineEnv(args) as env, suppress(RunFinishedError):
        learner = build_learner(env, args)
        env.start(LearnerAdapter(learner))
        learner.learn()
    print(f"Finished. The run is in {args.run_dir}")
