"""Bad input ends with one line that names the cause, and leaves nothing behind."""

import sys
from pathlib import Path

import pytest
import torch
from helpers import QUICK, read_step, resume_run, run_script, train_run
from toy_envs import select_variant

import lsac_continuous_action as lsac


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id Hoper-v4", "Hoper.*Did you mean.*check --env-id"),
        ("--env-id no_such_module:Env-v0", "no_such_module"),
        ("--env-id CartPole-v1", "Discrete.*continuous"),
        ("--env-id toy_envs:Buttons-v0", "MultiDiscrete.*continuous"),
        ("--env-id toy_envs:Integers-v0", "int64.*continuous"),
        ("--env-id toy_envs:Unbounded-v0", "inf.*bounded"),
        ("--env-id toy_envs:Float32Max-v0", "bounded"),
        ("--env-id toy_envs:TenBillion-v0", "bounded"),
        ("--env-id toy_envs:Match-v0 --capture-video", "render.*--capture-video"),
        ('--env-kwargs {"gravity":1}', "gravity.*--env-kwargs"),
        ("--env-kwargs [1]", "--env-kwargs .*dictionary"),
        ("--gamma 1.5", "--gamma 1.5: .*less than or equal to 1"),
        ("--tau 0", "--tau 0.0: .*greater than 0"),
        ("--q-lr nan", "--q-lr nan"),
        ("--inverse-temperature nan", "--inverse-temperature nan"),
        ("--updates-per-step inf", "--updates-per-step inf: .*finite"),
        ("--num-chains 0", "--num-chains 0"),
        ("--batch-size 2.5", "--batch-size 2.5: .*integer"),
        ("--total-timesteps inf", "--total-timesteps inf: .*finite"),
        ("--learning-starts=-1", "--learning-starts -1"),
        ("--seed=-1", "--seed -1"),
        ("--eval-only", "add --resume"),
        ("--eval-episodes 0 --capture-video", "--eval-episodes above 0"),
        ("--total-timesteps 2000 --learning-starts 2500", "--total-timesteps 2000 .*--learning-starts 2500"),
        ("--buffer-size 1e13", r"needs 360000.0 GB, and the limit is [\d.]+ GB: lower --buffer-size$"),
        ("--hidden-dim 1e6", "GB: lower --hidden-dim"),
        ("--batch-size 1e9", "GB: lower --batch-size"),
        ("--num-chains 1e6 --hidden-dim 128", "GB: lower .*--num-chains"),
        ("--synthetic-size 1e12", "GB: lower --synthetic-size$"),
        ("--num-layers 1e5", "--num-layers .*100"),
        ("--eval-episodes 1e10", "--eval-episodes .*100000"),
    ],
)
def test_it_is_refused_before_any_work(flags, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}") as refusal:
        train_run("run", *flags.split())
    assert "\n" not in str(refusal.value) and not Path("run").exists()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "shimmy", None)
    with pytest.raises(SystemExit, match="install the dmc extra"):
        train_run("run", "--env-id", "dm_control/cheetah-run-v0")


@pytest.mark.parametrize("name", ["Observation", "Reward"])
def test_a_non_finite_environment_is_named_with_its_step(name):
    with pytest.raises(SystemExit, match=f"the {name.lower()} is not finite at step 7 of an episode"):
        train_run("run", "--env-id", f"toy_envs:Bad{name}-v0")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (select_variant("old-reset"), "old Gym API.*was not a tuple"),
        (select_variant("old-step"), "old Gym API.*old step API"),
        (["--env-id", "toy_envs:OldSignature-v0"], "old Gym API.*`seed`"),
        (select_variant("wrong-shape"), r"shape \(2,\); observation_space has \(1,\)"),
    ],
)
def test_an_environment_that_breaks_the_api_gets_one_message(flags, message, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["lsac", *QUICK, *flags])
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        lsac.main()


@pytest.mark.parametrize("damage", ["missing", "empty", "truncated", "foreign", "newer"])
def test_an_unusable_checkpoint_is_named(damage):
    path = Path(train_run("run", "--total-timesteps", 101), "checkpoint.pt")
    if damage == "missing":
        path.unlink()
    elif damage in ("empty", "truncated"):
        path.write_bytes(path.read_bytes()[: 0 if damage == "empty" else -500])
    else:
        torch.save({"format": lsac.CHECKPOINT_FORMAT + 1} if damage == "newer" else {"weights": 1}, path)
    with pytest.raises(SystemExit, match="newer release" if damage == "newer" else "checkpoint.pt.*missing or damaged"):
        resume_run("run")


def test_the_command_line_shows_a_traceback_only_for_a_bug():
    refused = run_script("--env-id", "CartPole-v1")
    assert refused.returncode == 1 and refused.stderr.startswith("error: ") and refused.stderr.count("\n") == 1
    crashed = run_script(*QUICK, "--env-id", "toy_envs:Buggy-v0")
    assert crashed.returncode == 1 and "Traceback" in crashed.stderr and "toy_envs.py" in crashed.stderr
    assert read_step(*Path("runs").iterdir()) == 6


def test_names_stay_inside_the_runs_directory():
    lsac.train(args := lsac.parse_args([*QUICK, "--env-id", "toy_envs:Match-v0", "--exp-name", "../a b/$(c)"]))
    assert Path(args.run_dir).parent == Path("runs") and ":" not in args.run_dir
