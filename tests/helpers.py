import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import lsac_continuous_action as lsac

ROOT = Path(__file__).parent.parent
SCRIPT = ROOT / "lsac_continuous_action.py"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
SMALL = {
    "num_chains": 3,
    "hidden_dim": 32,
    "batch_size": 32,
    "synthetic_size": 256,
    "synthetic_ratio": 0.125,
    "buffer_size": 10_000,
    "diffusion_steps": 5,
    "compile": False,
    "bf16": False,
    "cuda": False,
}
# A run of a second or two in which every part of the method is active.
QUICK = (
    "--env-id Pendulum-v1 --total-timesteps 300 --learning-starts 100 --updates-per-step 0.25 --num-chains 2 "
    "--hidden-dim 16 --batch-size 16 --synthetic-size 64 --diffusion-steps 5 "
    "--diffusion-hidden-dim 16 --diffusion-interval 130 "
    "--eval-interval 150 --eval-episodes 1 --no-compile --no-bf16 --no-cuda"
).split()


def draw_transition(rng):
    obs = rng.normal(2, 3, 5)
    return obs, rng.uniform(-1, 1, 2), rng.normal(1, 2), obs + rng.normal(size=5), rng.random() < 0.2


def draw_sparse_transition(rng):
    obs, action, _, next_obs, terminated = draw_transition(rng)
    return obs, action, float(rng.random() < 0.05), next_obs, terminated


def make_transition(obs, action, reward, next_obs, terminated):
    return lsac.Transition(np.asarray(obs), action, reward, next_obs, 1 - terminated)


def make_agent(draw=draw_transition, rows=500, seed=0, **flags):
    """A small agent whose buffers hold draws of draw(rng) = (s, a, r, s′, d)."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    obs, action, *_ = draw(rng)
    agent = lsac.Agent(len(obs), len(action), lsac.Args(**SMALL | flags))
    for _ in range(rows):
        agent.observe(make_transition(*draw(rng)))
    for _ in agent.synthetic.rows:
        agent.synthetic.add(agent.scaler.encode(make_transition(*draw(rng))))
    lsac.accelerate_updates(agent)
    return agent


def predict_values(agent, rows):
    """Each critic's Q and σ for stored rows [G, B, width], in the networks' units."""
    batch = agent.scaler.decode(rows)
    return agent.critic(batch.obs, batch.action)


def train_run(run_dir, *flags, **options):
    lsac.train(lsac.parse_args([*QUICK, "--run-dir", str(run_dir), *map(str, flags)]), **options)
    return run_dir


def resume_run(run_dir, *flags):
    lsac.train(lsac.parse_args(["--resume", str(run_dir), *map(str, flags)]))


def build_environment(**variables):
    """For child processes: they can import the toy environments, and wandb stays offline."""
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "WANDB_MODE": "offline"} | variables


def run_script(*words, script=SCRIPT, cwd=None, encoding=None, **variables):
    words = [sys.executable, str(script), *map(str, words)]
    return subprocess.run(
        words, capture_output=True, text=True, encoding=encoding, cwd=cwd, env=build_environment(**variables)
    )


def read_metrics(run_dir):
    """The logged rows, without what depends on the clock."""
    rows = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if key not in ("elapsed_seconds", "charts/SPS")} for row in rows]


def read_series(run_dir, key):
    return [row[key] for row in read_metrics(run_dir) if key in row]


def assert_same_run(first, second):
    assert read_metrics(first) == read_metrics(second)
    states = [lsac.load_checkpoint(run_dir)["agent"] for run_dir in (first, second)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def read_stored_rows(run_dir):
    """The real buffer in a checkpoint, as (s, a, r, s′ − s, d) in the environment's units."""
    scaler = lsac.load_actor(run_dir).scaler
    obs, *others = torch.cat(lsac.load_checkpoint(run_dir)["agent"]["real._extra_state"][1]).split(scaler.widths, 1)
    return obs + scaler.origin, *others


def run_benchmark(*words, **variables):
    env = build_environment(**{"PYTHON": sys.executable} | variables)
    return subprocess.run([ROOT / "benchmark.sh", *map(str, words)], capture_output=True, text=True, env=env)


def wait_until(condition, timeout=150, describe=str):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout} s {describe()}"
        time.sleep(0.02)


def start_script(*words, script=SCRIPT, **options):
    words = [sys.executable, str(script), *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(words, text=True, env=build_environment(), **pipes | options)


def read_step(run_dir):
    return lsac.load_checkpoint(run_dir)["progress"][0]


def train_until(step, run_dir, *flags):
    """Stop a run at `step`, as SIGTERM would."""
    rewards = []

    def count_step(reward):
        rewards.append(reward)
        if len(rewards) == step:
            lsac.stop_signals.append(signal.SIGTERM)
        return reward

    with pytest.raises(SystemExit, match="^143$"):
        train_run(run_dir, *flags, wrap=lambda env: gym.wrappers.TransformReward(env, count_step))
    lsac.stop_signals.clear()
    assert read_step(run_dir) == step
