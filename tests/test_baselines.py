import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, read_metrics, read_series, read_step, resume_run, run_script

import lsac_continuous_action as lsac
from benchmarks.baselines import a3c, actor_critic, sb3
from benchmarks.baselines.harness import run_baseline

MATCH = "--env-id toy_envs:Match-v0 --total-timesteps 110 --eval-interval 55 --no-cuda --run-dir run"


def train_baseline(module, flags):
    """Returns the learner."""
    learner_class = {sb3: sb3.Baseline, actor_critic: actor_critic.ActorCritic, a3c: a3c.A3C}[module]
    learners = []

    def build_learner(env, args):
        learners.append(learner_class(env, args))
        return learners[0]

    run_baseline(lsac.parse_args(flags.split(), module.Args), build_learner)
    return learners[0]


def test_one_step_actor_critic_learns():
    """No constant action averages more than 5."""
    train_baseline(actor_critic, f"{MATCH} --total-timesteps 3e3 --gamma 0.5 --policy-lr 3e-3 --value-lr 1e-2")
    assert read_series("run", "eval/episodic_return")[-1] > 8


def test_a3c_learns_inverted_pendulum_and_resumes():
    """Random actions last about 6 steps."""
    train_baseline(a3c, "--env-id InvertedPendulum-v5 --total-timesteps 4e4 --eval-episodes 1 --run-dir run")
    train_baseline(a3c, "--resume run --total-timesteps 42000")
    assert max(read_series("run", "eval/episodic_return")) > 100 and read_step("run") == 42_000
    assert 42_000 - 4 * 1000 <= sum(read_series("run", "charts/episodic_length")) <= 42_000


@pytest.mark.parametrize("algorithm", ["a2c", "trpo", "ppo", "ddpg", "td3", "sac"])
def test_library_baselines_write_the_same_run_directory_and_resume(algorithm):
    train_baseline(sb3, f"--algorithm {algorithm} {MATCH}")
    train_baseline(sb3, "--resume run --total-timesteps 120")
    assert [row["global_step"] for row in read_metrics("run") if "eval/episodic_return" in row] == [55, 110, 120]
    assert read_series("run", "charts/episodic_length") == [10] * 12
    assert np.isfinite(read_series("run", "eval/episodic_return")).all()


def test_a_resumed_baseline_has_a_new_capacity_and_new_random_numbers():
    first = train_baseline(sb3, f"{MATCH} --total-timesteps 40").model.replay_buffer
    second = train_baseline(sb3, "--resume run --total-timesteps 80").model.replay_buffer
    assert second.size() == 80 and np.array_equal(second.actions[:40], first.actions)
    assert len(np.unique(second.actions)) == len(np.unique(second.observations)) == 80


def test_a_baseline_refuses_a_contradicting_flag_and_the_main_script_names_its_command():
    assert run_script("benchmarks.baselines.actor_critic", *MATCH.split(), script="-m").returncode == 0
    with pytest.raises(SystemExit, match="this run has --gamma 0.99"):
        train_baseline(actor_critic, "--resume run --gamma 0.5")
    with pytest.raises(SystemExit, match=r"resume it with python\S* -m benchmarks.baselines.actor_critic$"):
        resume_run("run")


def test_a_baseline_run_of_format_1_resumes():
    """Written by commit 469f360. Never regenerate it."""
    shutil.copytree(ROOT / "tests/data/format-1-baseline", "run")
    stored_rows, stored_weights = read_metrics("run"), lsac.load_checkpoint("run", mmap=False)["learner"]
    torch.testing.assert_close(train_baseline(actor_critic, "--resume run").state_dict(), stored_weights)
    train_baseline(actor_critic, "--resume run --total-timesteps 320")
    assert read_metrics("run")[: len(stored_rows)] == stored_rows and read_step("run") == 320
