"""Turns a suite, the environment variables and the user's flags into a list of jobs."""

import glob
import hashlib
import os
import re
import runpy
import shlex
import sys
from dataclasses import dataclass, fields, replace
from functools import cache
from importlib import import_module
from itertools import product
from pathlib import Path

from benchmarks.suites import DMC_FLAGS, MAIN_SCRIPT, Method, Suite

RUNS = Path(os.environ.get("RUNS") or "runs").absolute()
VARIABLE_OF_FLAG = {
    "env_id": "ENVS",
    "seed": "SEEDS",
    "total_timesteps": "STEPS",
    "run_dir": "RUNS",
    "exp_name": "METHODS",
    "resume": "the same command again",
}
Flags = dict[str, list[str]]  # from a field's name to the words that set it, such as "tau": ["--tau", "0.1"]


@dataclass
class Job:
    name: str
    script: list[str]  # what follows `python`
    flags: list[str]
    minutes: float | None = None  # after which the run is stopped, and counts as finished

    @property
    def run_dir(self) -> Path:
        return RUNS / self.name

    @property
    def log_path(self) -> Path:
        return RUNS / "logs" / f"{self.name}.log"

    @property
    def is_finished(self) -> bool:
        return (self.run_dir / "finished.json").exists()

    def build_command(self) -> list[str]:
        if (self.run_dir / "checkpoint.pt").exists():
            return [sys.executable, *self.script, "--resume", str(self.run_dir)]
        return [sys.executable, *self.script, *self.flags, "--run-dir", str(self.run_dir)]


def is_enabled(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")


def read_list(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


def parse_integer(variable: str, text: str, minimum: int) -> int:
    if not re.fullmatch(r"\d+(\.\d+)?(e\d)?", text) or float(text) % 1 or float(text) < minimum:
        sys.exit(f"error: {variable} takes whole numbers from {minimum} up, not {text!r}")
    return int(float(text))


def read_count(variable: str) -> int | None:
    return parse_integer(variable, os.environ[variable], 1) if os.environ.get(variable) else None


def read_minutes() -> float | None:
    text = os.environ.get("MINUTES", "")
    if text and not (re.fullmatch(r"\d*\.?\d+", text) and float(text) > 0):
        sys.exit(f"error: MINUTES takes a number above 0, not {text!r}")
    return float(text) if text else None


def compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def group_flags(words: list[str]) -> Flags:
    """Of a repeated flag, the last one counts."""
    flags: Flags = {}
    name = None
    for word in words:
        if word.startswith("--"):
            name = word[2:].split("=")[0].replace("-", "_").removeprefix("no_")
            flags[name] = []
        if name is None:
            sys.exit(f"error: expected a flag, not {word!r}")
        flags[name].append(word)
    return flags


def join_flags(flags: Flags) -> list[str]:
    return [word for words in flags.values() for word in words]


@cache
def list_known_flags(script: str) -> set[str]:
    if not script.endswith(".py"):
        return {field.name for field in fields(import_module(script).Args)}
    sys.path.append(str(Path(script).parent))  # a copy may import its neighbours
    return {field.name for field in fields(runpy.run_path(script)["Args"])}


def list_defining_flags(method: Method) -> set[str]:
    flags = group_flags(method.flags.split())
    preset = import_module(MAIN_SCRIPT).PRESETS[flags["preset"][1]] if "preset" in flags else {}
    return {*flags, *preset}


def add_copies(suite: Suite, words: list[str]) -> tuple[Suite, list[str]]:
    """For `compare`: a method for each leading file name, named after its contents, and the remaining words."""
    file_count = next((index for index, word in enumerate(words) if word.startswith("--")), len(words))
    paths = [Path(word).absolute() for word in words[:file_count]]
    if not paths or not all(path.is_file() and path.suffix == ".py" for path in paths):
        sys.exit("error: name your copies of the script, as existing .py files: benchmark.sh compare FILE...")
    copies = {f"{path.stem}@{compute_digest(path.read_bytes())}": Method(script=str(path)) for path in paths}
    return replace(suite, methods=suite.methods | copies), words[file_count:]


def add_grid(suite: Suite, words: list[str]) -> tuple[Suite, list[str]]:
    """For `sweep`: a method for each combination of the comma-separated values, and the remaining words."""
    flags = group_flags(words)
    axes = {}
    for name, flag_words in list(flags.items()):
        text = "=".join(flag_words).partition("=")[2]
        if "," in text and name not in ("env_kwargs", *VARIABLE_OF_FLAG):
            del flags[name]
            option = name.replace("_", "-")
            switches = {"true": f"--{option}", "false": f"--no-{option}"}
            values = [value.strip() for value in text.split(",") if value.strip()]
            axes[name] = [switches.get(value.lower(), f"--{option} {value}") for value in values]
    if not axes:
        sys.exit("error: give a flag several values: benchmark.sh sweep --num-chains 2,4")
    methods = {f"sweep {point}": Method(point) for point in map(" ".join, product(*axes.values()))}
    for method in methods.values():  # refuse a bad value now, and not in one of many logs
        import_module(MAIN_SCRIPT).parse_args([*join_flags(flags), *method.flags.split()])
    labels = [glob.escape(format_label(name, flags)) for name in methods]
    report_flags = "--sweep", *axes, "--include", *labels
    return replace(suite, methods=methods, report_flags=report_flags), join_flags(flags)


def format_label(method_name: str, flags: Flags) -> str:
    return f"{method_name} {shlex.join(join_flags(flags))}".strip()


def select_methods(suite: Suite) -> dict[str, Method]:
    """Those in METHODS, where `copy` stands for every copy."""
    selected: dict[str, Method] = {}
    for name in read_list("METHODS") or suite.methods:
        copies = {key: method for key, method in suite.methods.items() if name == "copy" and "@" in key}
        if not copies and name not in suite.methods:
            sys.exit(f"error: this suite has no method {name!r}; it has: {' '.join(suite.methods)}")
        selected |= copies or {name: suite.methods[name]}
    return selected


def distribute_flags(methods: dict[str, Method], user_flags: Flags) -> dict[str, Flags]:
    """For each method, the user's flags that its script knows and that do not define it."""
    for name in user_flags.keys() & VARIABLE_OF_FLAG.keys():
        sys.exit(f"error: the suite sets {user_flags[name][0]} itself; use {VARIABLE_OF_FLAG[name]}")
    flags_of_method = {}
    for method_name, method in methods.items():
        settable = list_known_flags(method.script) - list_defining_flags(method) if user_flags else set()
        flags_of_method[method_name] = {name: words for name, words in user_flags.items() if name in settable}
    for name in user_flags.keys() - set().union(*flags_of_method.values()):
        sys.exit(f"error: {user_flags[name][0]} applies to no method: it is unknown, or it defines the method")
    return flags_of_method


def plan_jobs(suite: Suite, words: list[str]) -> list[Job]:
    methods = select_methods(suite)
    flags_of_method = distribute_flags(methods, group_flags(words))
    seeds = [parse_integer("SEEDS", seed, 0) for seed in read_list("SEEDS")] or suite.seeds
    minutes = read_minutes()
    jobs = {}
    for seed, env_id, (method_name, method) in product(seeds, read_list("ENVS") or suite.envs, methods.items()):
        steps = read_count("STEPS") or suite.env_steps.get(env_id, suite.steps)
        if suite.distinct_seeds:
            seed = 1000 * seed + list(suite.methods).index(method_name)
        user_flags = flags_of_method[method_name]
        flags = DMC_FLAGS.split() if env_id.startswith("dm_control/") else []
        flags += [*suite.flags.split(), *join_flags(user_flags), *method.flags.split()]
        flags += ["--env-id", env_id, "--total-timesteps", str(steps)]
        digest = compute_digest(repr([*flags, minutes] if minutes else flags).encode())
        name = re.sub(r"[^\w.@-]", "-", f"{env_id}__{method_name[:100]}__{seed}__{digest}")
        flags += [f"--exp-name={format_label(method_name, user_flags)}", "--seed", str(seed)]
        script = [method.script] if method.script.endswith(".py") else ["-m", method.script]
        jobs[name] = Job(name, script, flags, minutes)
    return list(jobs.values())
