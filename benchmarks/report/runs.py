"""Reads run directories, and the small curves.jsonl files that replace them, into groups of comparable runs."""

import json
import sys
from collections import defaultdict
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from lsac_continuous_action import IMPLIED_FLAGS, RunArgs, TaskArgs, exit_on_error

EVALUATION = "eval/episodic_return"
TRAINING = "charts/episodic_return"
TASK_DEFAULTS = {"action_repeat": 1, "env_kwargs": {}}  # these flags make another task
NOT_METHOD_FLAGS = {*RunArgs.__annotations__, *TaskArgs.__annotations__, "preset"}


@dataclass
class Curve:
    """One run's evaluations."""

    config: dict[str, Any]
    origin: dict[str, Any]  # the command, commit and threads, where benchmark.sh recorded them
    steps: np.ndarray
    seconds: np.ndarray
    returns: np.ndarray

    def compute_score(self, step: int) -> float | None:
        """The mean return over the last 10% of `step` steps, if the run has come so far."""
        end = step + self.config.get("action_repeat", 1)  # an action's repeats can pass a round number
        window = self.returns[(self.steps >= end - 0.1 * step) & (self.steps < end)]
        return float(window.mean()) if self.steps[-1] >= step and len(window) else None

    def find_arrival(self, level: float, hold: int = 1) -> tuple[float, float]:
        """The steps and seconds at the first of `hold` consecutive returns of at least `level`, or infinities."""
        for index in range(len(self.returns) - hold + 1):
            if self.returns[index : index + hold].min() >= level:
                return self.steps[index], self.seconds[index]
        return np.inf, np.inf

    def to_json(self) -> str:
        config = {name: value for name, value in self.config.items() if name not in ("run_dir", "resume")}
        numbers = {"steps": self.steps, "seconds": self.seconds.round(1), "returns": self.returns}
        rounded = {name: [float(f"{x:.9g}") for x in values] for name, values in numbers.items()}
        return json.dumps({"config": config, "origin": self.origin} | rounded, separators=(",", ":"))


Groups = dict[str, dict[str, list[Curve]]]  # task → method → one curve for each seed


def print_note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def read_rows(run_dir: Path, containing: str = "") -> list[dict[str, Any]]:
    """The rows whose text contains `containing`. A last line that is still being written is skipped."""
    path = run_dir / "metrics.jsonl"
    with exit_on_error(f"cannot read {path}", "repair it, or move the run elsewhere", OSError, ValueError):
        lines = path.read_text("utf-8-sig").splitlines(keepends=True)
        return [json.loads(line) for line in lines if containing in line and line.endswith(("\n", "}"))]


def find_runs(directory: Path) -> dict[Path, dict[str, Any]]:
    """Each run directory below `directory` with its config, oldest first. Other programs' files are skipped."""
    configs = {}
    for metrics_path in sorted(directory.rglob("metrics.jsonl"), key=lambda path: path.stat().st_mtime):
        path = metrics_path.with_name("config.json")
        try:
            config = json.loads(path.read_text("utf-8-sig"))
        except (OSError, ValueError):
            config = None
        if isinstance(config, dict) and config.keys() >= {"env_id", "exp_name", "seed"}:
            configs[path.parent] = config
        else:
            print_note(f"skipped {path.parent}: it has no config.json of a run")
    return configs


def read_training_points(run_dir: Path, config: dict[str, Any]) -> list[tuple[float, float, float]]:
    """For a run without evaluations: the mean return of the episodes that ended in each evaluation interval."""
    rows = read_rows(run_dir)
    episodes = defaultdict(list)
    for row in (row for row in rows if TRAINING in row):
        interval_end = row["global_step"] + -row["global_step"] % config["eval_interval"]
        episodes[min(interval_end, rows[-1]["global_step"])].append(row)
    return [
        (step, ended[-1]["elapsed_seconds"], float(np.mean([row[TRAINING] for row in ended])))
        for step, ended in episodes.items()
    ]


def read_curves(directory: Path, configs: dict[Path, dict[str, Any]]) -> list[Curve]:
    """The curves of the runs in `configs`, or if there are none, those in the directory's curves.jsonl."""
    curves = []
    for run_dir, config in configs.items():
        if config.get("total_timesteps", np.inf) <= config.get("learning_starts", 0):
            print_note(f"skipped {run_dir}: it is untrained, as --total-timesteps is within --learning-starts")
            continue
        points = [
            (row["global_step"], row["elapsed_seconds"], row[EVALUATION]) for row in read_rows(run_dir, EVALUATION)
        ]
        if config.get("eval_episodes") == 0:
            points = read_training_points(run_dir, config)
        if points:
            marker = run_dir / "finished.json"
            origin = json.loads(marker.read_text()) if marker.exists() else {}
            curves.append(Curve(config, origin, *np.array(points).T))
    for path in [] if curves else directory.glob("curves.jsonl"):
        for stored in map(json.loads, path.read_text().splitlines()):
            columns = (np.array(stored[key]) for key in ("steps", "seconds", "returns"))
            curves.append(Curve(stored["config"], stored["origin"], *columns))
    return curves


def format_labels(names: list[str], settings: list[dict[str, Any]]) -> list[str]:
    """Each name, followed by the settings that differ among the entries of that name."""
    values = defaultdict(set)
    for name, entry in zip(names, settings, strict=True):
        for key, value in entry.items():
            values[name, key].add(repr(value))
    return [
        " ".join([name, *(f"{key}={value}" for key, value in entry.items() if len(values[name, key]) > 1)])
        for name, entry in zip(names, settings, strict=True)
    ]


def group_curves(curves: list[Curve]) -> Groups:
    """By task and by exp_name, each split by the flags that differ. A repeated seed counts once."""
    configs = [(IMPLIED_FLAGS if "num_chains" in curve.config else {}) | curve.config for curve in curves]
    tasks = format_labels(
        [config["env_id"] for config in configs],
        [{name: config.get(name, default) for name, default in TASK_DEFAULTS.items()} for config in configs],
    )
    methods = format_labels(
        [config["exp_name"] + " (training return)" * (config.get("eval_episodes") == 0) for config in configs],
        [{name: config[name] for name in sorted(config.keys() - NOT_METHOD_FLAGS)} for config in configs],
    )
    seeds: dict[tuple[str, str], dict[int, Curve]] = defaultdict(dict)
    for task, method, curve in sorted(zip(tasks, methods, curves, strict=True), key=lambda run: run[2].steps[-1]):
        seed = curve.config["seed"]
        if seed in seeds[task, method]:
            print_note(f"{method} has seed {seed} twice on {task}: the longer run counts, or else the newer")
        seeds[task, method][seed] = curve
    groups: Groups = defaultdict(dict)
    for (task, method), runs in sorted(seeds.items()):
        groups[task][method] = [runs[seed] for seed in sorted(runs)]
    return groups


def filter_groups(groups: Groups, include: tuple[str, ...], exclude: tuple[str, ...], tasks: tuple[str, ...]) -> Groups:
    """The patterns are shell-style. Those for methods match a label or an exp_name."""

    def matches(patterns: tuple[str, ...], *names: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for name in names for pattern in patterns)

    selected: Groups = defaultdict(dict)
    for task, methods in groups.items():
        for method, runs in methods.items():
            names = method, runs[0].config["exp_name"]
            if matches(tasks or ("*",), task) and matches(include or ("*",), *names) and not matches(exclude, *names):
                selected[task][method] = runs
    return selected


def list_methods(groups: Groups) -> list[str]:
    """In alphabetical order, but with the default method first."""
    exp_names = {method: runs[0].config["exp_name"] for task in groups.values() for method, runs in task.items()}
    return sorted(exp_names, key=lambda method: (exp_names[method] != "lsac", method))
