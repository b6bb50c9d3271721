"""Any environment with bounded continuous actions."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import (
    assert_same_run,
    read_metrics,
    read_series,
    read_step,
    read_stored_rows,
    resume_run,
    train_run,
    train_until,
)
from toy_envs import Variant, select_variant

import lsac_continuous_action as lsac

TASKS = ("Hopper", "Walker2d", "HalfCheetah", "Ant", "Humanoid", "Swimmer")


@pytest.mark.parametrize(
    "env_id", [*(f"{task}-v{version}" for task in TASKS for version in (4, 5)), "dm_control/cheetah-run-v0"]
)
def test_standard_tasks_train(env_id):
    train_run("run", "--env-id", env_id, "--total-timesteps", 135)
    assert np.isfinite(read_series("run", "eval/episodic_return") + read_series("run", "losses/qf_loss")).sum() == 2


def test_nested_observations_are_stored_exactly():
    obs, _, _, obs_delta, _ = read_stored_rows(train_run("run", "--env-id", "toy_envs:Nested-v0"))
    assert obs.shape == (300, 7) and obs.min() >= 0 and obs.max() <= 255
    assert (obs + obs_delta)[:9].equal(obs[1:10])  # bytes must not overflow when subtracted


def test_actions_reach_asymmetric_bounds():
    env = lsac.make_env("toy_envs:Nested-v0")
    env.reset()
    env.step(np.float32([-1, 0, 1, 1]))
    assert env.unwrapped.action.tolist() == np.float32([[0, 10], [5.5, 0.1]]).tolist()


def test_evaluation_runs_a_long_episode_to_its_end():
    train_run("run", "--env-id", "toy_envs:SelfTruncating-v0", "--total-timesteps", 120)
    assert read_series("run", "eval/episodic_return") == [15_000]


def test_an_endless_evaluation_episode_meets_a_limit_and_the_run_is_saved(monkeypatch):
    monkeypatch.setattr(lsac, "MAX_EVAL_LENGTH", 500)
    with pytest.raises(SystemExit, match="did not end in 500 steps.*--eval-episodes 0"):
        train_run("run", "--env-id", "toy_envs:Endless-v0")
    assert read_step("run") == 150 and not read_series("run", "eval/episodic_return")
    resume_run("run", "--eval-episodes", 0)
    train_run("limited", "--env-id", "toy_envs:Endless-v0", "--env-kwargs", '{"max_episode_steps": 40}')
    assert read_step("run") == 300 and read_series("limited", "eval/episodic_return") == [40, 40]


def test_global_generators_are_seeded_and_restored_after_evaluation_and_resume():
    flags = select_variant("global-rng")
    train_until(217, "resumed", *flags)
    resume_run("resumed")
    assert_same_run("resumed", train_run("whole", *flags))
    train_run("unevaluated", *flags, "--eval-episodes", 0)
    assert read_series("unevaluated", "charts/episodic_return") == read_series("whole", "charts/episodic_return")


def test_an_episode_that_cannot_be_replayed_is_replaced(capsys):
    train_until(217, "run", *select_variant("unseeded"))
    resume_run("run")
    assert capsys.readouterr().out.count("a new episode starts") == 1
    ends = [row["global_step"] for row in read_metrics("run") if "charts/episodic_return" in row]
    assert ends[9:12] == [200, 237, 257] and read_step("run") == 300


def test_a_replay_does_not_step_past_the_end_of_an_episode(capsys):
    train_until(217, "run")
    lsac.train(lsac.parse_args(["--resume", "run"]), wrap=lambda env: gym.wrappers.TimeLimit(env, 10))
    assert "a new episode starts" in capsys.readouterr().out and read_step("run") == 300


@pytest.mark.parametrize("kind", ["arrays", "int32-seed"])
def test_array_rewards_and_int32_seeds_train_like_plain_ones(kind):
    runs = [train_run(name, *select_variant(name), "--eval-episodes", 8) for name in (kind, "plain")]
    assert_same_run(*runs)


def test_no_evaluation_builds_one_environment():
    Variant.instance_count = 0
    train_run("run", *select_variant("plain"), "--eval-episodes", 0)
    assert Variant.instance_count == 1 and not read_series("run", "eval/episodic_return")


@pytest.mark.parametrize("key", ["is_success", "success", "plain"])
def test_success_in_info_gives_a_rate(key):
    train_run("run", *select_variant(key), "--eval-episodes", 4)
    assert read_series("run", "eval/success_rate") == ([] if key == "plain" else [0.25, 0])


def test_env_kwargs_reach_both_environments_and_are_stored():
    flags = "--env-id", "toy_envs:Terminates-v0", "--env-kwargs", '{"ends_at": 6}'
    resume_run(train_run("run", *flags), "--total-timesteps", 450)
    assert read_series("run", "eval/episodic_return") == [6] * 3
    assert set(read_series("run", "charts/episodic_return")) == {6}
    assert json.loads(Path("run/config.json").read_text())["env_kwargs"] == {"ends_at": 6}


@pytest.mark.parametrize(("wrap_eval", "expected"), [(False, 4), (True, 8)])
def test_wrap_reaches_the_evaluation_environment_on_request(wrap_eval, expected):
    def double_rewards(env):
        return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)

    train_run("run", "--env-id", "toy_envs:Truncates-v0", wrap=double_rewards, wrap_eval=wrap_eval)
    assert read_series("run", "eval/episodic_return") == [expected] * 2


def test_action_repeat_counts_simulator_steps():
    """An episode of 4 steps takes one action for 3 steps and another for 1."""
    train_run("run", "--env-id", "toy_envs:Terminates-v0", "--action-repeat", 3, "--total-timesteps", 200)
    assert read_series("run", "charts/episodic_length") == [4] * 50 and read_step("run") == 200
    assert read_stored_rows("run")[2].flatten().tolist() == [3, 1] * 50
    assert [row["global_step"] for row in read_metrics("run") if "eval/episodic_return" in row] == [151, 200]


def test_a_dm_control_video_has_the_control_time_step():
    assert lsac.make_env("dm_control/cheetah-run-v0").metadata["render_fps"] == pytest.approx(100)
