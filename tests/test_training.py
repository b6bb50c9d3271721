"""Whole runs: what they store, what they learn, and where they work."""

import json
import os
import select
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    DEVICES,
    QUICK,
    SCRIPT,
    assert_same_run,
    build_environment,
    read_metrics,
    read_series,
    read_stored_rows,
    run_script,
    train_run,
)

import lsac_continuous_action as lsac


def test_one_seed_gives_one_run():
    assert_same_run(train_run("first"), train_run("second"))
    assert read_metrics(train_run("other", "--seed", 2)) != read_metrics("first")


def test_evaluation_does_not_disturb_training():
    train_run("frequent", "--eval-interval", 70, "--eval-episodes", 2)
    states = [lsac.load_checkpoint(run)["agent"] for run in ("frequent", train_run("infrequent"))]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "ends"), [("Truncates", 0), ("Terminates", 1)])
def test_only_terminations_stop_the_bootstrap_and_no_row_spans_a_reset(name, ends):
    obs, _, _, obs_delta, done = read_stored_rows(train_run("run", "--env-id", f"toy_envs:{name}-v0"))
    assert obs.flatten().tolist() == [0, 1, 2, 3] * 75 and (obs_delta == 1).all()
    assert done.flatten().tolist() == [0, 0, 0, ends] * 75


LEARN = "--total-timesteps 800 --updates-per-step 1 --gamma 0.5 --policy-lr 3e-3 --q-lr 1e-3 --hidden-dim 32".split()
LEARN += "--batch-size 64 --diffusion-steps 150 --diffusion-interval 1000 --synthetic-size 512".split()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "best"), [("", 10), ("Huge", 1e7), ("Tiny", 1e-5), ("Far", 10)])
def test_it_learns_a_small_task_at_any_scale(name, best, device):
    """No constant action averages more than half of the best return."""
    gpu = ["--cuda", "--bf16"] if device == "cuda" else []
    train_run("run", "--env-id", f"toy_envs:Match{name}-v0", "--eval-episodes", 5, *LEARN, *gpu)
    assert read_series("run", "eval/episodic_return")[-1] > 0.88 * best


def test_each_episode_follows_one_actor_and_evaluation_takes_them_in_turn(monkeypatch):
    calls, act = [], lsac.Actor.act

    def record_call(self, obs, index=0, explore=False):
        calls.append((explore, index % self.count))
        return act(self, obs, index, explore)

    monkeypatch.setattr(lsac.Actor, "act", record_call)
    train_run("run", "--env-id", "toy_envs:Match-v0", "--actor-per-chain", "--eval-episodes", 2)
    episodes = np.reshape([index for explore, index in calls if explore], (-1, 10))
    assert (episodes == episodes[:, :1]).all() and set(episodes[:, 0]) == {0, 1}
    assert [index for explore, index in calls if not explore][:20] == [0] * 10 + [1] * 10


def test_the_script_runs_alone_and_is_quiet_in_a_log():
    done = run_script(*QUICK, "--total-timesteps", "3e2", script=shutil.copy(SCRIPT, "my_copy.py"))
    assert (done.returncode, done.stderr, len(done.stdout.splitlines())) == (0, "", 1)
    (run,) = Path("runs").glob("Pendulum-v1__my_copy__1__*")
    assert {path.name for path in run.glob("[!.]*")} == {"config.json", "metrics.jsonl", "checkpoint.pt"}
    assert json.loads((run / "config.json").read_text())["total_timesteps"] == 300
    assert set().union(*read_metrics(run)) == set(
        "global_step charts/episodic_return charts/episodic_length eval/episodic_return losses/qf_loss losses/alpha "
        "losses/actor_loss critic/q_mean critic/return_std critic/chain_std diffusion/loss diffusion/synthetic_share "
        "diffusion/action_shift critic/grad_norm critic/clipped_share".split()
    )


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_it_trains_with_no_compiler_and_a_terminal_shows_its_phases():
    import pty
    import termios

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    variables = build_environment(CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=os.path.abspath("cache"))
    words = [sys.executable, SCRIPT, *QUICK, "--compile", "--run-dir", "run"]
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=terminal, env=variables, text=True)
    assert done.returncode == 0 and "Cannot compile update_critics" in done.stdout
    shown = ""
    while select.select([screen], [], [], 0.2)[0]:
        shown += os.read(screen, 4096).decode(errors="ignore")
    assert all(word in shown for word in ("fitting the diffusion model", "compiling", "return -", "step/s"))
    assert_same_run("run", train_run("eager"))


def test_help_explains_each_flag_on_a_cp1252_console():
    result = run_script("--help", COLUMNS="200", PYTHONIOENCODING="cp1252", encoding="cp1252")
    text = " ".join(result.stdout.replace("|", " ").split())
    assert result.returncode == 0 and "seed-bits" not in text
    assert "--total-timesteps INT simulator steps, warm-up included (default: 1000000)" in text


def test_the_actor_of_an_episode_is_a_uniform_independent_draw():
    args = lsac.Args(actor_per_chain=True, num_chains=4)
    indices = np.array([lsac.draw_actor_index(args, episode_index) for episode_index in range(4001)])
    pair_counts = np.bincount(4 * indices[:-1] + indices[1:], minlength=16)
    assert pair_counts.min() > 200 and pair_counts.max() < 300


@pytest.mark.parametrize(("env_id", "low", "high"), [("MountainCarContinuous-v0", 10, 25), ("HalfCheetah-v4", 1, 1)])
def test_the_default_hold_follows_the_states_time_constant(env_id, low, high):
    flags = "--learning-starts", 900, "--total-timesteps", 901, "--eval-episodes", 0
    _, actions, *_ = read_stored_rows(train_run("run", "--env-id", env_id, *flags))
    assert low <= 600 / len(actions[300:900].unique(dim=0)) <= high


def test_warm_up_actions_are_held():
    _, actions, *_ = read_stored_rows(train_run("run", "--warmup-hold", 10))
    blocks = actions[:100].view(10, 10)
    assert (blocks == blocks[:, :1]).all() and len(blocks.unique()) == 10 and len(actions[100:110].unique()) == 10


def test_the_bonus_does_not_keep_the_agent_from_a_goal_that_ends_the_episode():
    """With seed 3 and a bonus that does not fade, some of the last episodes reach the time limit of 100 steps."""
    flags = "--env-id toy_envs:Corridor-v0 --gamma 0.95 --learning-starts 600 --total-timesteps 2000 --seed 3"
    train_run("run", *LEARN, *flags.split())
    assert max(read_series("run", "charts/episodic_length")[-10:]) < 25


def test_pendulum_is_learned_despite_a_reward_offset_and_outliers():
    """Random actions return about −1,200, and a good policy about −150."""

    class FaultyEnv(gym.Wrapper):
        step_count = 0

        def step(self, action):
            obs, reward, *others = self.env.step(action)
            self.step_count += 1
            return obs + 1e6 * (self.step_count == 55), reward + 1000 + 1e6 * (self.step_count == 70), *others

    flags = "--env-id Pendulum-v1 --total-timesteps 6000 --hidden-dim 32 --batch-size 64 --learning-starts 500"
    flags += " --synthetic-ratio 0 --no-compile --no-cuda --eval-interval 6000 --run-dir run"
    lsac.train(lsac.parse_args(flags.split()), wrap=FaultyEnv)
    assert read_series("run", "eval/episodic_return")[-1] > -300
