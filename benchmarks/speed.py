"""Times LSAC beside its floor, another version of the script, and other libraries. Run it on an idle machine.

The floor is the update's matrix-product FLOPs at the best batched rate measured in the same process.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import tyro
from gymnasium.spaces import flatdim

import lsac_continuous_action as lsac
from benchmarks.report.runs import read_rows
from benchmarks.report.tables import format_markdown, format_number


@dataclass(frozen=True)
class Case:
    flags: str = ""
    one_thread: bool = False
    module: str = lsac.__name__


PAPER = " ".join(f"{lsac.format_flag(name)} {value}" for name, value in lsac.AUTHORS_SIZES.items())
CASES = {
    "default": Case(),
    "default-1-thread": Case(one_thread=True),
    "default-walker2d": Case("--env-id Walker2d-v4"),
    "default-humanoid": Case("--env-id Humanoid-v4"),
    "default-no-bf16": Case("--no-bf16"),
    "default-no-compile": Case("--no-compile"),
    "paper": Case(PAPER),
    "paper-1-thread": Case(PAPER, one_thread=True),
    "paper-humanoid": Case(f"{PAPER} --env-id Humanoid-v4"),
    "paper-1-chain": Case(f"{PAPER} --num-chains 1"),
    "paper-40-chains": Case(f"{PAPER} --num-chains 40"),
    "paper-fast-path-off": Case(f"{PAPER} --no-compile --no-bf16"),
    "sac": Case("--preset sac --hidden-dim 256 --batch-size 256"),
    "sb3-sac": Case("--algorithm sac", module="benchmarks.baselines.sb3"),
    "sbx-sac": Case("--algorithm sbx-sac", module="benchmarks.baselines.sb3"),
}
Measurement = Literal["update", "run", "start"]
Row = dict[str, float]


@dataclass
class Args:
    cases: tuple[str, ...] = ("default", "default-1-thread", "default-humanoid", "paper", "sac", "sb3-sac")
    """Any of the names in CASES."""
    measurements: tuple[Measurement, ...] = ("update", "run")  # start compiles each case with an empty cache
    reference: Path | None = None  # another version of the script, whose runs are timed beside this one's
    window_start: lsac.Count = 2_000  # a run is timed for 5,000 steps from this multiple of 1,000
    seconds: float = 4.0  # spent on each timing of the update
    cuda: bool = True  # use the GPU, if there is one
    out: Path | None = None  # also write the table here


def measure_milliseconds(work: Callable[[], object], seconds: float, repeat: int = 1) -> float:
    """The median over blocks of `repeat` calls, after one block to warm up."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 4 or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(repeat):
            work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start) / repeat)
    return float(np.median(times[1:]))


def make_filled_agent(args: lsac.Args, row_count: int = 2000) -> lsac.Agent:
    """An agent with transitions of random actions in both buffers."""
    env = lsac.make_env(args.env_id)
    agent = lsac.Agent(flatdim(env.observation_space), flatdim(env.action_space), args)
    obs, _ = env.reset(seed=0)
    for action in np.random.default_rng(0).uniform(-1, 1, (row_count, flatdim(env.action_space))):
        next_obs, reward, terminated, _, _ = env.step(action)
        agent.observe(lsac.Transition(obs, action, reward, next_obs, 1 - terminated))
        obs = env.reset()[0] if terminated else next_obs
    if args.synthetic_rows:
        agent.synthetic.add(agent.sample_real(args.synthetic_size))
    return agent


def count_update_flops(args: lsac.Args) -> float:
    agent = make_filled_agent(replace(args, cuda=False, bf16=False), 100)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_flops=True) as profile:
        for update_index in range(args.policy_frequency):
            agent.update(update_index)
    return sum(event.flops for event in profile.key_averages() if event.key.endswith("mm")) / args.policy_frequency


def measure_flop_rate(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    rates = []
    for batch, side in ((8, 256), (20, 256), (80, 256), (4, 512)):
        a, b, out = torch.randn(3, batch, side, side, device=device).to(dtype)
        rates.append(2e3 * batch * side**3 / measure_milliseconds(partial(torch.bmm, a, b, out=out), seconds / 8, 10))
    return max(rates)


def measure_update(flags: list[str], seconds: float) -> Row:
    """Runs in a process of its own, which sets its threads."""
    args = lsac.parse_args(flags)
    agent = make_filled_agent(args)
    lsac.accelerate_updates(agent)
    agent.update(0)
    indices = count()
    block = args.policy_frequency * (10 if agent.device.type == "cuda" else 1)
    update = measure_milliseconds(lambda: agent.update(next(indices)), seconds, block)
    rate = measure_flop_rate(agent.device, agent.critic.dtype, seconds)
    floor = 1e3 * count_update_flops(args) / rate
    return {"update, ms": update, "floor, ms": floor, "update / floor": update / floor, "GFLOP/s": rate / 1e9}


def run_python(words: list[str], environment: dict[str, str]) -> str:
    result = subprocess.run([sys.executable, *words], capture_output=True, text=True, env=environment)
    lsac.require(result.returncode == 0, f"python {' '.join(words)} failed:\n{result.stderr}")
    return result.stdout


def measure_steps_per_second(words: list[str], start: int, environment: dict[str, str]) -> float:
    """Over 5,000 steps of a real run, which hold one evaluation and one refit of the diffusion model."""
    with tempfile.TemporaryDirectory() as run_dir:
        run_python([*words, "--total-timesteps", str(start + 6000), "--run-dir", run_dir], environment)
        clock = {row["global_step"]: row["elapsed_seconds"] for row in read_rows(Path(run_dir), "charts/SPS")}
    return 5000 / (clock[start + 5000] - clock[start])


def measure_first_update(words: list[str], environment: dict[str, str], prefix: str) -> Row:
    """The seconds for a whole run of one update, Python's start included, with an empty and a filled compiler cache."""
    row = {}
    words = [*words, *"--learning-starts 9 --total-timesteps 10 --diffusion-steps 1 --eval-episodes 1".split()]
    with tempfile.TemporaryDirectory() as directory:
        environment = environment | {"TORCHINDUCTOR_CACHE_DIR": f"{directory}/cache", "TMPDIR": directory}
        for state in ("cold", "warm"):
            start = time.perf_counter()
            run_python([*words, "--run-dir", f"{directory}/{state}"], environment)
            row[f"{prefix}{state} start, s"] = time.perf_counter() - start
    return row


def measure_case(case: Case, args: Args) -> Row:
    flags = case.flags.split() + ([] if args.cuda else ["--no-cuda"])
    environment = os.environ | ({"OMP_NUM_THREADS": "1"} if case.one_thread else {})
    if case.module != lsac.__name__:
        return {"steps/s": measure_steps_per_second(["-m", case.module, *flags], args.window_start, environment)}
    row: Row = {}
    if "update" in args.measurements:
        call = f"from benchmarks.speed import *; print(json.dumps(measure_update({flags}, {args.seconds})))"
        row |= json.loads(run_python(["-c", call], environment).splitlines()[-1])
    scripts = {"": lsac.__file__}
    if args.reference and "--preset" not in flags:
        scripts["reference's "] = str(args.reference)
    for prefix, script in scripts.items():
        if "run" in args.measurements:
            words = [script, *flags, "--learning-starts", "1000", "--updates-per-step", "1"]
            row[f"{prefix}steps/s"] = measure_steps_per_second(words, args.window_start, environment)
        if "start" in args.measurements:
            row |= measure_first_update([script, *flags], environment, prefix)
    return row


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    lsac.validate_flags(args)
    lsac.require(set(args.cases) <= CASES.keys(), f"--cases takes any of {' '.join(CASES)}")
    lsac.require(args.window_start % 1000 == 0, "--window-start must be a multiple of 1000")
    results = {}
    for name in args.cases:
        results[name] = measure_case(CASES[name], args)
        print(name, {key: round(value, 2) for key, value in results[name].items()}, file=sys.stderr, flush=True)
    columns = list(dict.fromkeys(key for row in results.values() for key in row))
    rows = [
        [name, *(format_number(row[key]) if key in row else "–" for key in columns)] for name, row in results.items()
    ]
    gpu = torch.cuda.get_device_name() if args.cuda and torch.cuda.is_available() else "no GPU"
    machine = f"{torch.cpu.get_capabilities().get('cpu_name')}, {torch.get_num_threads()} threads, {gpu}"
    text = f"{machine}, torch {torch.__version__}\n\n{format_markdown(['Case', *columns], rows)}\n"
    print(text)
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
