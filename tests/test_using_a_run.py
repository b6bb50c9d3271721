"""Evaluation, the critics, videos and trackers."""

import json
import re
import sys
from pathlib import Path
from unittest.mock import MagicMock

import imageio.v2 as imageio
import numpy as np
import pytest
from helpers import QUICK, read_metrics, read_series, resume_run, run_script, train_run

import lsac_continuous_action as lsac


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*")}


def test_eval_only_scores_the_stored_policy_and_changes_nothing():
    before = read_files(train_run("run", "--eval-episodes", 3))
    mean, spread = re.match(
        r"return (\S+) ± (\S+) over 3", run_script("--resume", "run", "--eval-only").stdout
    ).groups()
    assert float(mean) == pytest.approx(read_series("run", "eval/episodic_return")[-1], abs=0.06) and float(spread) > 0
    assert read_files("run") == before


def test_videos_show_the_scene_and_reach_wandb():
    result = run_script(*QUICK, "--env-id", "Hopper-v4", "--capture-video", "--track", "--run-dir", "run")
    if "error: cannot render (" in result.stderr:
        pytest.skip("no OpenGL on this machine")
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    for step in (150, 300):
        first, *_, last = imageio.mimread(f"run/videos/{step}.mp4")
        assert first.std() > 20 and (first != last).any()
    assert len(list(Path("wandb").glob("offline-run-*/files/media/videos/*.mp4"))) == 2
    (wandb_log,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert b"lsac_continuous_action.py" in wandb_log.read_bytes()


def test_wandb_gets_the_same_rows_and_a_resumed_run_keeps_its_id(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    train_run("untracked")
    assert not wandb.mock_calls
    resume_run(train_run("run", "--track"), "--total-timesteps", 400)
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first["id"] == second["id"] and second["resume"] == "allow"
    assert second["config"] == json.loads(Path("run/config.json").read_text())
    assert second["group"] == "lsac_continuous_action" and wandb.init().finish.call_count == 2
    wandb.init().define_metric.assert_called_with("*", step_metric="global_step")
    rows = [call.args[0] for call in wandb.init().log.call_args_list]
    assert all(row.items() <= sent.items() for row, sent in zip(read_metrics("run"), rows, strict=True))


def test_tensorboard_gets_the_same_rows():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    resume_run(train_run("run", "--tensorboard"), "--total-timesteps", 450)
    events = EventAccumulator("run").Reload().Scalars("eval/episodic_return")
    assert [event.step for event in events] == [150, 300, 450]
    assert [event.value for event in events] == pytest.approx(read_series("run", "eval/episodic_return"))


def test_load_critic_gives_each_chains_values_in_the_environments_units():
    """With γ = 0, Q is the reward: 50 (1 − |a − x|), for the observation 1000 + 10 x."""
    kwargs = json.dumps({"offset": 1000, "scale": 10, "reward_scale": 50})
    flags = "--env-id toy_envs:Match-v0 --gamma 0 --updates-per-step 2 --learning-starts 700 --total-timesteps 1000"
    flags += " --warmup-hold 1 --exploration-bonus 0 --synthetic-ratio 0 --hidden-dim 32 --batch-size 64"
    predict = lsac.load_critic(train_run("run", *flags.split(), "--env-kwargs", kwargs))
    q, std = predict([[1005], [995]], [[0.0], [0.5]])
    np.testing.assert_allclose(q, [[25, 0]] * 2, atol=6)
    assert std.shape == (2, 2) and (std > 0).all() and (std < 15).all()
    np.testing.assert_allclose(predict(np.array([1005.0]), np.zeros(1))[0], q[:, 0], atol=1e-3)
