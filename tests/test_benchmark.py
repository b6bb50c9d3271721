"""benchmark.sh and its launcher."""

import json
import re
import shlex
import venv
from pathlib import Path

import pytest
from helpers import SCRIPT, read_metrics, read_series, run_benchmark

import lsac_continuous_action as lsac
from benchmarks import jobs, launch
from benchmarks.report.figures import plot_diagnostics


def plan_commands(*words, **variables):
    result = run_benchmark(*words, DRY_RUN="1", **variables)
    assert result.returncode == 0 and not Path("runs").exists(), result.stderr
    return [
        shlex.split(line) for line in result.stdout.splitlines() if " -m " in line and not line.startswith("sbatch")
    ]


def test_smoke_runs_reports_and_then_skips_or_resumes():
    result = run_benchmark("smoke", RUNS="my runs", SEEDS="1")
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(Path("my runs/report", name).exists() for name in ("steps.png", "time.png", "diagnostics.png"))
    assert Path("my runs/report/report.md").read_text().count("| Pendulum-v1 |") == 3

    runs = sorted(Path("my runs").glob("Pendulum*"))
    before = [read_metrics(run) for run in runs]
    (runs[0] / "finished.json").unlink()
    again = run_benchmark("smoke", RUNS="my runs", SEEDS="1")
    assert (
        again.returncode == 0 and "2 of them finished" in again.stdout and before == [read_metrics(run) for run in runs]
    )
    assert "--resume" in Path("my runs/logs", runs[0].name + ".log").read_text()


def test_a_failed_run_is_named_and_stops_no_other():
    result = run_benchmark(
        "smoke", ENVS="CartPole-v1 Pendulum-v1", SEEDS="1", METHODS="one-step-actor-critic", JOBS="1"
    )
    (log,) = Path("runs/logs").glob("CartPole*")
    assert result.returncode == 1 and str(log) in result.stdout and "continuous" in log.read_text()
    (run,) = Path("runs").glob("Pendulum*")
    assert len(read_series(run, "eval/episodic_return")) == 3 and Path("runs/report/report.md").exists()
    assert json.loads((run / "finished.json").read_text())["threads"] >= 1


def test_a_run_that_is_out_of_time_counts_as_finished():
    one = {"SEEDS": "1", "STEPS": "1e8", "METHODS": "one-step-actor-critic"}
    result = run_benchmark("smoke", MINUTES="0.3", **one)
    assert result.returncode == 0, result.stdout + result.stderr
    (run,) = Path("runs").glob("Pendulum*")
    assert (run / "finished.json").exists() and 0 < lsac.load_checkpoint(run)["progress"][0] < 1e8
    assert "1 of them finished" in run_benchmark("smoke", MINUTES="0.3", DRY_RUN="1", **one).stdout
    assert "0 of them finished" in run_benchmark("smoke", MINUTES="5", DRY_RUN="1", **one).stdout


@pytest.mark.parametrize(
    ("suite", "count"),
    [("mujoco", 36), ("dmc", 42), ("ablations", 54), ("paper", 60), ("sparse", 40), ("factorial", 216)],
)
def test_every_planned_command_is_valid_and_has_its_own_directory(suite, count):
    commands = plan_commands(suite)
    assert len({lsac.parse_args(words[3:]).run_dir for words in commands[:: count // 6][:6]}) == 6
    assert len({words[-1] for words in commands}) == count


def test_factorial_runs_have_distinct_seeds_that_do_not_depend_on_the_selected_methods():
    commands = plan_commands("factorial", ENVS="Hopper-v4")
    assert len({words[words.index("--seed") + 1] for words in commands}) == 108
    (selected,) = plan_commands("factorial", ENVS="Hopper-v4", SEEDS="2", METHODS="base+noise")
    assert selected in commands


def test_flags_pass_through_as_text_and_make_new_runs():
    one = {"ENVS": "Hopper-v4", "SEEDS": "7 7", "STEPS": "1e4", "METHODS": "one-chain"}
    (plain,), (odd,) = (plan_commands("ablations", *flags, **one) for flags in ([], ["--wandb-entity", "a $(b) 'c"]))
    plain, odd = lsac.parse_args(plain[3:]), lsac.parse_args(odd[3:])
    assert (plain.seed, plain.total_timesteps, odd.wandb_entity) == (7, 10_000, "a $(b) 'c")
    assert plain.run_dir != odd.run_dir and plain.exp_name != odd.exp_name


def test_a_flag_that_defines_a_method_changes_neither_it_nor_its_label():
    runs = [lsac.parse_args(words[3:]) for words in plan_commands("sparse", "--num-chains", "9", SEEDS="1")]
    assert {(args.exp_name, args.num_chains) for args in runs} == {("lsac --num-chains 9", 9), ("sac", 1)}
    assert [(args.action_repeat, args.total_timesteps) for args in runs[::2]] == [(2, 100_000)] * 3 + [(1, 50_000)]


TINY = "--no-compile --hidden-dim 8 --batch-size 8 --learning-starts 100 --synthetic-ratio 0 --eval-episodes 1".split()


def test_a_sweep_runs_the_grid_and_plots_it():
    words = "sweep", "--inverse-temperature", "1e2,inf", "--distributional=true,false", *TINY
    result = run_benchmark(*words, ENVS="toy_envs:Match-v0", SEEDS="1", STEPS="120")
    assert result.returncode == 0, result.stdout + result.stderr
    configs = [json.loads(path.read_text()) for path in Path("runs").glob("*/config.json")]
    points = {(config["inverse_temperature"], config["distributional"], config["hidden_dim"]) for config in configs}
    assert points == {(beta, switch, 8) for beta in (100, float("inf")) for switch in (True, False)}
    assert Path("runs/report/sweep.pdf").exists() and Path("runs/report/scores.csv").read_text().count("sweep") == 4


def test_copies_get_only_the_flags_that_they_know_and_their_metrics_are_drawn():
    source = SCRIPT.read_text("utf-8")
    Path("a.py").write_text(source, "utf-8")
    source = source.replace('    """The method."""\n', "    my_flag: float = 0.0\n")
    metric = '"my/vector": self.hyper.my_flag * torch.arange(3), "critic/grad_norm":'
    Path("b.py").write_text(source.replace('"critic/grad_norm":', metric), "utf-8")
    words = "compare", "a.py", "b.py", "--my-flag", "2", "--tensorboard", *TINY
    result = run_benchmark(*words, ENVS="toy_envs:Match-v0", SEEDS="1", STEPS="120")
    assert result.returncode == 0 and result.stdout.count("finished toy") == 3, result.stdout + result.stderr
    (run_dir,) = Path("runs").glob("*__b@*")
    assert read_series(run_dir, "my/vector") == [[0, 2, 4]] and lsac.load_actor(run_dir).act([0.0]).shape == (1,)
    (panel,) = (axes for axes in plot_diagnostics(run_dir).axes if axes.get_title() == "my/vector")
    assert len(panel.lines) == 3


def test_minutes_count_over_all_attempts_and_exported_threads_are_kept(monkeypatch):
    """The job's first attempt used all but a second of an hour."""
    monkeypatch.setattr(jobs, "RUNS", Path("runs").absolute())
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    program = "import os, time; print('threads', os.environ['OMP_NUM_THREADS'], flush=True); time.sleep(20); exit(1)"
    job = jobs.Job("job", ["-c", program], [], minutes=60)
    job.run_dir.mkdir(parents=True)
    (job.run_dir / "checkpoint.pt").touch()
    (job.run_dir / "seconds.txt").write_text("3599")
    assert launch.execute_job(job, 1) and "threads 3" in job.log_path.read_text()
    assert float((job.run_dir / "seconds.txt").read_text()) >= 3600


def test_slurm_arrays_stay_below_the_maximum_size():
    result = run_benchmark("mujoco", DRY_RUN="1", SLURM="1", SEEDS=" ".join(map(str, range(100))), SLURM_CONF="none")
    assert re.findall(r"--array=(\S+)", result.stdout) == ["0-1000", "0-198"]
    assert "afterany:ARRAY:ARRAY" in result.stdout


@pytest.mark.parametrize("suite", ["mujoco", "sweep", "compare"])
def test_a_suite_prints_its_help(suite):
    result = run_benchmark(suite, "--help")
    assert result.returncode == 0 and f"benchmark.sh {suite}" in result.stdout and not Path("runs").exists()


def test_an_edited_copy_gets_runs_of_its_own():
    plans = set()
    for text in ("a = 1", "a = 2"):
        Path("my copy.py").write_text(text)
        plans.add(run_benchmark("compare", "my copy.py", DRY_RUN="1", METHODS="copy").stdout)
    assert len(plans) == 2 and all(plan.count("my copy.py") == 3 for plan in plans)


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        (["nope"], {}, "no suite 'nope'"),
        (["mujoco"], {"SEEDS": "one"}, "SEEDS takes whole numbers"),
        (["mujoco"], {"MINUTES": "0"}, "MINUTES takes a number above 0"),
        (["mujoco"], {"METHODS": "ppo"}, "no method 'ppo'"),
        (["mujoco", "--seed", "4"], {}, "use SEEDS"),
        (["mujoco", "--tua", "1"], {}, "--tua applies to no method"),
        (["sweep", "--tau", "0.1"], {}, "several values"),
        (["sweep", "--tau", "0.1,7"], {}, "--tau 7"),
        (["compare", "missing.py"], {}, "name your copies"),
    ],
)
def test_bad_input_is_named(words, variables, message):
    result = run_benchmark(*words, **variables)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr


def test_a_missing_extra_is_named_before_any_run():
    venv.create("bare")
    result = run_benchmark("smoke", PYTHON="bare/bin/python")
    assert result.returncode == 2 and ".[benchmark]" in result.stderr and not Path("runs").exists()


def test_no_argument_lists_the_suites_and_paper_states_its_cost():
    assert "ablations" in run_benchmark().stdout and run_benchmark("paper", DRY_RUN="1").stdout.startswith("Cost:")


def test_the_floor_counts_the_products_of_an_update():
    from benchmarks.speed import count_update_flops

    def count_flops(layers):
        return count_update_flops(
            lsac.Args(num_chains=3, batch_size=8, hidden_dim=16, num_layers=layers, synthetic_ratio=0.5)
        )

    # Passes through one more layer. Critics: 3 to learn, 1 for the target, 2 on half a batch for the action gradient.
    critics, next_actions, actor_update = 6 * (3 + 1 + 1), 1, (3 + 6 * 2) / lsac.Args.policy_frequency
    assert count_flops(3) - count_flops(2) == 2 * 8 * 16 * 16 * (critics + next_actions + actor_update)
