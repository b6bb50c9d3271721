"""Peak memory, checkpoint time and speed with an empty and with a full replay buffer. Linux only."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import torch
import tyro

import lsac_continuous_action as lsac
from benchmarks.report.runs import read_rows
from benchmarks.report.tables import format_markdown
from benchmarks.speed import make_filled_agent


@dataclass
class Args:
    env_id: str = "Humanoid-v4"  # the task
    buffer_size: int = lsac.Args.buffer_size  # rows in the full buffer


def write_run(args: lsac.Args, steps: int) -> tuple[float, float]:
    """A checkpoint as after `steps` steps, its rows drawn again and again from a few real ones.

    Returns the gigabytes in use in the buffers, and the seconds that saving took.
    """
    agent = make_filled_agent(args)
    agent.real.rows[2000:steps] = agent.sample_real(steps - 2000)
    agent.real.added_count = steps
    agent.scaler.moments[0] = steps
    with ExitStack() as cleanup:
        directory = lsac.RunDirectory(args, cleanup)
        start = time.perf_counter()
        directory.save(agent.get_checkpoint() | {"progress": tuple(lsac.Progress(steps))})
    return (agent.real.rows[:steps].nbytes + agent.synthetic.rows.nbytes) / 1e9, time.perf_counter() - start


def measure_resumed_run(args: Args, steps: int) -> list[str]:
    """Resume through the command line, for 3,000 steps that begin with a refit and end with a checkpoint."""
    with tempfile.TemporaryDirectory() as run_dir:
        flags = lsac.Args(env_id=args.env_id, buffer_size=args.buffer_size, total_timesteps=steps + 3000, cuda=False)
        flags.run_dir = run_dir
        flags.learning_starts = steps
        flags.eval_episodes = 0
        with get_context("spawn").Pool(1) as pool:  # a child would inherit this process's peak
            size, seconds = pool.apply(write_run, (flags, steps))
        command = [sys.executable, "-m", lsac.__name__, "--resume", run_dir]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        lsac.require(status == 0, "the resumed run failed")
        first, *_, last = (row["elapsed_seconds"] for row in read_rows(Path(run_dir), "charts/SPS"))
    numbers = size, usage.ru_maxrss * 1024 / 1e9, seconds
    return [f"{steps:,}", *(f"{number:.2f}" for number in numbers), f"{2000 / (last - first):.0f}"]


if __name__ == "__main__":
    args = tyro.cli(Args, description=__doc__)
    header = ["Rows", "Buffers, GB", "Peak memory, GB", "Checkpoint, s", "Steps/s between refits"]
    print(f"{args.env_id}, {torch.get_num_threads()} threads\n")
    print(format_markdown(header, [measure_resumed_run(args, steps) for steps in (2000, args.buffer_size)]))
