"""Nothing is lost."""

import errno
import gzip
import json
import os
import shlex
import shutil
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import pytest
import torch
from filelock import FileLock
from helpers import (
    QUICK,
    ROOT,
    SCRIPT,
    assert_same_run,
    read_metrics,
    read_series,
    read_step,
    resume_run,
    run_script,
    start_script,
    train_run,
    train_until,
    wait_until,
)
from toy_envs import select_variant

import lsac_continuous_action as lsac


@pytest.mark.parametrize(
    ("step", "flags"),
    [
        (37, ""),
        (100, "--env-id Hopper-v4"),
        (217, "--env-id Ant-v5 --actor-per-chain"),
        (218, "--env-id dm_control/cheetah-run-v0 --action-repeat 2"),
        (299, "--buffer-size 64 --critic-optimizer adam --updates-per-step 0.05"),
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(step, flags):
    train_until(step, "stopped", *flags.split())
    resume_run("stopped")
    assert_same_run("stopped", train_run("whole", *flags.split()))


LONG = ["--total-timesteps", "900", "--checkpoint-interval", "270", "--eval-interval", "900"]


def wait_for_step_400(run_dir):
    log = Path(run_dir, "metrics.jsonl")
    wait_until(lambda: log.exists() and '"global_step": 400' in log.read_text())


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_signals_lose_nothing(name):
    number, run_dir = signal.Signals[name], Path("my run")
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the child would inherit SIG_IGN
    with start_script(*QUICK, *LONG, "--run-dir", run_dir) as process:
        wait_for_step_400(run_dir)
        process.send_signal(number)
        output = process.communicate()[0]
    assert (270 if name == "SIGKILL" else 400) <= read_step(run_dir) < 900
    if name == "SIGKILL":
        log = run_dir / "metrics.jsonl"
        log.write_text(log.read_text() + '{"global_step": 4')
    else:
        assert process.returncode == 128 + number and shlex.split(output)[-3:] == [str(SCRIPT), "--resume", "my run"]
    resume_run(run_dir)
    assert_same_run(run_dir, train_run("whole", *LONG))


def test_an_ignored_sighup_stays_ignored():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    lsac.install_signal_handlers()
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


def test_an_exception_from_step_saves_and_propagates():
    with pytest.raises(KeyError, match="a bug"):
        train_run("run", *select_variant("raises"))
    assert read_step("run") == 149


def test_ctrl_c_that_also_ends_the_simulator_saves(capsys):
    lsac.install_signal_handlers()
    with pytest.raises(SystemExit, match="^130$"):
        train_run("run", *select_variant("child-dies"))
    assert read_step("run") == 149 and "Stopped. Resume with" in capsys.readouterr().out


def test_a_further_ctrl_c_does_not_abort_the_save(monkeypatch):
    lsac.install_signal_handlers()
    monkeypatch.setattr(os, "fsync", lambda file: lsac.stop_signals and signal.raise_signal(signal.SIGINT))
    with pytest.raises((SystemExit, KeyboardInterrupt)):
        train_run("run", *select_variant("child-dies"))
    assert read_step("run") == 149


def test_a_stop_whose_save_fails_does_not_claim_a_checkpoint(capsys):
    train_until(200, "run")
    capsys.readouterr()
    Path("run/checkpoint.tmp").symlink_to("/dev/full")
    lsac.stop_signals.append(signal.SIGTERM)
    with pytest.raises(SystemExit, match="cannot save"):
        resume_run("run")
    assert "Stopped" not in capsys.readouterr().out


def test_a_second_ctrl_c_interrupts_a_blocked_step_and_saves():
    with start_script(*QUICK, *select_variant("blocks"), "--run-dir", "run") as process:
        wait_until(Path("blocked").exists)
        wait_until(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None, 60)
        assert "Stopped. Resume with" in process.communicate()[0]
    assert read_step("run") == 149


def test_an_interrupted_evaluation_runs_after_the_resume(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(lsac, "evaluate", lambda *_: 1 / 0)
        train_run("run", "--eval-interval", 300)
    resume_run("run")
    assert len(read_series("run", "eval/episodic_return")) == 1


def test_a_failure_before_the_first_checkpoint_leaves_the_directory_usable():
    with pytest.raises(ConnectionError):
        train_run("run", *select_variant("reset-fails"))
    assert not list(Path("run").glob("[!.]*")) and read_step(train_run("run")) == 300


def test_the_checkpoint_is_read_after_the_lock_is_taken(monkeypatch):
    """Another process saves step 300 and exits just before this one gets the lock."""
    train_until(120, "run")
    train_run("whole")

    def lock_after_a_save(path):
        shutil.copy("whole/checkpoint.pt", "new.pt")
        os.replace("new.pt", "run/checkpoint.pt")
        return FileLock(path)

    monkeypatch.setattr(lsac, "FileLock", lock_after_a_save)
    lsac.stop_signals.append(signal.SIGTERM)
    with pytest.raises(SystemExit):
        resume_run("run")
    assert read_step("run") == 300


def test_a_file_system_without_flock_is_named(monkeypatch):
    monkeypatch.setattr(FileLock, "acquire", Mock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    with pytest.raises(SystemExit, match="file system that supports flock"):
        train_run("run")


def test_a_directory_renamed_during_the_run_loses_nothing():
    def rename_directory(reward):
        if not Path("renamed").exists() and Path("run/metrics.jsonl").read_text():
            os.rename("run", "renamed")
        return reward

    with pytest.raises(SystemExit, match="cannot write to run .*renamed or deleted"):
        train_run("run", wrap=lambda env: gym.wrappers.TransformReward(env, rename_directory))
    assert read_step("run") == 200
    resume_run("run")
    assert len(read_series("run", "eval/episodic_return")) == 2


def test_a_run_can_be_moved_and_extended():
    os.rename(train_run("short"), "moved")
    resume_run("moved", "--total-timesteps", 450)
    train_run("long", "--total-timesteps", 450)
    assert read_series("moved", "eval/episodic_return") == read_series("long", "eval/episodic_return")
    assert read_metrics("moved")[-2:] == read_metrics("long")[-2:] and not Path("short").exists()


@pytest.mark.parametrize(
    "flags", ["--gamma 0.5", "--seed 2", "--env-id Hopper-v4", "--num-chains 4", "--run-dir b", "--action-repeat 2"]
)
def test_a_contradicting_flag_is_refused_by_name(flags):
    train_run("run", "--total-timesteps", 101)
    resume_run("run", "--gamma", 0.99, "--num-chains", 2)  # agreeing ones are fine
    with pytest.raises(SystemExit, match=f"this run has {flags.split()[0]} "):
        resume_run("run", *flags.split())


def test_a_new_run_never_overwrites_an_old_one():
    before = read_metrics(train_run("run"))
    with pytest.raises(SystemExit, match="already holds a run"):
        train_run("run", "--seed", 2)
    with pytest.raises(SystemExit, match="raise --total-timesteps"):
        resume_run("run", "--total-timesteps", 200)
    assert read_metrics("run") == before
    with ExitStack() as cleanup:
        assert len({lsac.RunDirectory(lsac.Args(), cleanup).path for _ in range(20)}) == 20


def test_a_live_run_cannot_be_resumed():
    attempts = []

    def try_resume(reward):
        if not attempts and Path("live/metrics.jsonl").read_text():  # rows that no checkpoint has yet
            attempts.append(run_script("--resume", "live"))
        return reward

    train_run("live", wrap=lambda env: gym.wrappers.TransformReward(env, try_resume))
    assert attempts[0].returncode == 1 and "lock" in attempts[0].stderr and "in use by a run" in attempts[0].stderr
    assert_same_run("live", train_run("alone"))


def test_only_filled_rows_are_saved():
    train_until(10, "run", "--total-timesteps", "1e6", "--synthetic-ratio", 0)
    assert Path("run/checkpoint.pt").stat().st_size < 100_000  # the whole buffer is 36 MB


def test_a_buffer_of_several_chunks_comes_back_whole():
    full, empty = lsac.ReplayBuffer(150_000, 1), lsac.ReplayBuffer(150_000, 1)
    for rows in torch.rand(200_000, 1).split(10_000):
        full.add(rows)
    empty.load_state_dict(full.state_dict())
    assert torch.equal(empty.rows, full.rows) and empty.added_count == empty.added_tensor == 200_000


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_leaves_the_last_checkpoint():
    before = Path(train_run("run"), "checkpoint.pt").read_bytes()
    Path("run/checkpoint.tmp").symlink_to("/dev/full")
    with pytest.raises(SystemExit, match="cannot save the checkpoint.*disk space"):
        resume_run("run", "--total-timesteps", 400)
    assert Path("run/checkpoint.pt").read_bytes() == before and not Path("run/checkpoint.tmp").is_symlink()


@pytest.mark.parametrize("interval", [1, 100])
def test_a_diverged_update_leaves_the_last_good_checkpoint(monkeypatch, interval):
    update = lsac.Agent.update

    def diverge(agent, number):
        update(agent, number)
        if number == 30:
            agent.critic.weights[0].data[:] = torch.nan

    monkeypatch.setattr(lsac.Agent, "update", diverge)
    with pytest.raises(SystemExit, match=r"is not finite at step 2[23]\d"):
        train_run("run", "--checkpoint-interval", interval, "--update-interval", 1)
    state = lsac.load_checkpoint("run")["agent"]
    assert all(value.isfinite().all() for value in state.values() if torch.is_tensor(value))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_checkpoint_moves_between_cuda_and_a_machine_without_it():
    train_run("run", "--cuda")
    assert run_script("--resume", "run", "--total-timesteps", 450, CUDA_VISIBLE_DEVICES="").returncode == 0
    resume_run("run", "--total-timesteps", 600)
    assert len(read_series("run", "eval/episodic_return")) == 4


def test_tensors_that_were_saved_from_a_gpu_open_on_the_cpu(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        train_until(200, "run")
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load("run/checkpoint.pt")
    resume_run("run")
    assert_same_run("run", train_run("whole"))


def test_a_checkpoint_of_format_1_with_a_diffusion_model_still_opens():
    """Written by release 0.1.0, its largest matrices zeroed so that it packs small. Never regenerate it."""
    Path("run").mkdir()
    Path("run/checkpoint.pt").write_bytes(gzip.decompress((ROOT / "tests/data/format-1.pt.gz").read_bytes()))
    resume_run("run", "--total-timesteps", 450)
    assert read_step("run") == 450 and not lsac.load_checkpoint("run")["args"]["bound_synthetic"]


def evaluate_and_resume_fixture(name, capsys, monkeypatch):
    """Check that a stored run keeps its return and its metrics. Returns its config before and after the resume."""
    shutil.copytree(ROOT / "tests/data" / name, "run")
    stored_rows, stored_config = read_metrics("run"), json.loads(Path("run/config.json").read_text())
    monkeypatch.setattr(sys, "argv", ["lsac", "--resume", "run", "--eval-only"])
    lsac.main()
    assert float(capsys.readouterr().out.split()[1]) == pytest.approx(stored_rows[-1]["eval/episodic_return"], abs=0.1)

    resume_run("run", "--total-timesteps", 450)
    assert "new episode" not in capsys.readouterr().out and read_metrics("run")[: len(stored_rows)] == stored_rows
    return stored_config, json.loads(Path("run/config.json").read_text())


def test_a_run_directory_of_format_2_evaluates_to_the_same_return_and_keeps_its_method(capsys, monkeypatch):
    """Written by commit 87b6f0b. Never regenerate it."""
    _, config = evaluate_and_resume_fixture("format-2-run", capsys, monkeypatch)
    expected = {"exploration_bonus": 0.1, "adapt_to_sparsity": False, "recency": 1, "update_interval": 1}
    expected["weight_synthetic"] = False
    assert {name: config[name] for name in expected} == expected


def test_a_run_directory_of_format_1_evaluates_to_the_same_return_and_keeps_its_method(capsys, monkeypatch):
    """Written by commit 469f360, and stopped within an episode. Never regenerate it."""
    stored_config, config = evaluate_and_resume_fixture("format-1-run", capsys, monkeypatch)
    assert {name for name in stored_config if config[name] != stored_config[name]} == {"resume", "total_timesteps"}
    assert not config["shared_target"] and not config["exploration_bonus"] and not config["center_rewards"]
    # Any other new flag must have a default that behaves as before it existed, or an entry in IMPLIED_FLAGS.
    assert {name: config[name] for name in config.keys() - stored_config.keys() - lsac.IMPLIED_FLAGS.keys()} == {
        "action_repeat": 1,
        "env_kwargs": {},
        "preset": "lsac",
        "target_entropy_scale": 0.5,
        "target_network_frequency": 1,
        "tensorboard": False,
    }
