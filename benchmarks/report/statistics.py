"""Estimates over seeds, with 95% intervals."""

from collections.abc import Callable
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from scipy import stats

from benchmarks.report.runs import Curve
from benchmarks.suites import FACTORIAL_AXES, format_factorial_name

Statistic = Callable[..., np.ndarray]


class Estimate(NamedTuple):
    """A value is NaN where there are too few runs for it."""

    value: float
    low: float
    high: float
    n: int  # runs


def bootstrap_interval(samples: list[np.ndarray], statistic: Statistic) -> tuple[np.ndarray, np.ndarray]:
    """The percentile interval, each sample resampled on its own along its last axis."""
    options = {"n_resamples": 1000, "method": "percentile", "axis": -1, "rng": 0}
    return stats.bootstrap(samples, statistic, **options).confidence_interval


def estimate_statistic(samples: list[np.ndarray], statistic: Statistic = np.mean) -> Estimate:
    fewest = min(map(len, samples))
    value = statistic(*samples) if fewest else np.nan
    low, high = bootstrap_interval(samples, statistic) if fewest > 1 else (np.nan, np.nan)
    return Estimate(float(value), float(low), float(high), sum(map(len, samples)))


def collect_scores(runs: list[Curve], step: int) -> np.ndarray:
    scores = [run.compute_score(step) for run in runs]
    return np.array([score for score in scores if score is not None])


def normalise_scores(task: dict[str, list[Curve]], method: str, step: int) -> np.ndarray:
    """0 is the task's lowest evaluation, over all methods, and 1 its highest."""
    returns = np.concatenate([run.returns for runs in task.values() for run in runs])
    return (collect_scores(task.get(method, []), step) - returns.min()) / (np.ptp(returns) or 1)


def compute_interquartile_mean(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
    return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)


def compute_improvement_probability(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
    """P(X > Y), ties counting half, averaged over tasks (Agarwal et al., 2021). `samples` is X, Y, X, Y and so on."""
    differences = [x[..., :, None] - y[..., None, :] for x, y in zip(samples[::2], samples[1::2], strict=True)]
    return np.mean([(np.sign(difference) + 1).mean((-2, -1)) / 2 for difference in differences], 0)


def compute_band(runs: list[Curve], get_x: Callable[[Curve], np.ndarray]) -> np.ndarray:
    """Rows x, mean, low and high. Each point averages the runs that cover it, so a short run is never extended."""
    x = np.unique(np.concatenate([get_x(run) for run in runs]))
    x = x[np.unique(np.linspace(0, len(x) - 1, 100).round().astype(int))]
    x = x[x >= max(get_x(run)[0] for run in runs)]
    y = np.array([np.interp(x, get_x(run), run.returns, right=np.nan) for run in runs]).T
    counts = np.isfinite(y).sum(1)
    low, high = np.full((2, len(x)), np.nan)
    for count in set(counts) - {1}:
        rows = counts == count
        low[rows], high[rows] = bootstrap_interval([y[rows][np.isfinite(y[rows])].reshape(-1, count)], np.mean)
    return np.array([x, np.nanmean(y, 1), low, high])


def estimate_effects(task: dict[str, list[Curve]]) -> dict[str, Estimate]:
    """For the factorial suite: each part's mean effect on the final score, over pairs of runs that differ in it alone.

    A method's runs are paired with another's in the order of their seeds. The interval is Student's t over the n pairs,
    which assumes that no two runs share a seed.
    """
    scores = {}
    for runs in task.values():
        for seed_index, run in enumerate(runs):
            name, _, user_flags = run.config["exp_name"].partition(" ")
            total_timesteps = run.config["total_timesteps"]
            scores[name, (user_flags, total_timesteps, seed_index)] = run.compute_score(total_timesteps)
    replicates = {replicate for _, replicate in scores}
    effects = {}
    for index, axis in enumerate(FACTORIAL_AXES):
        for pair in pairwise(axis):
            differences = []
            for others, replicate in product(
                product(*FACTORIAL_AXES[:index], *FACTORIAL_AXES[index + 1 :]), replicates
            ):
                names = [format_factorial_name((*others[:index], level, *others[index:])) for level in pair]
                before, after = (scores.get((name, replicate)) for name in names)
                if before is not None and after is not None:
                    differences.append(after - before)
            if len(differences) > 1:
                low, high = stats.ttest_1samp(differences, 0).confidence_interval()
                effects[pair[1]] = Estimate(float(np.mean(differences)), low, high, len(differences))
    return effects
