import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.report import __main__ as report
from benchmarks.report import figures, runs, statistics
from benchmarks.suites import FACTORIAL_METHODS


def write_run(name, returns, seed=1, env_id="Task-v0", exp_name="lsac", **flags):
    """One evaluation every 50 steps."""
    Path(name).mkdir(parents=True)
    Path(name, "config.json").write_text(json.dumps({"env_id": env_id, "exp_name": exp_name, "seed": seed} | flags))
    rows = [{"global_step": 50 * i, "elapsed_seconds": i * seed, runs.EVALUATION: r} for i, r in enumerate(returns, 1)]
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def run_report(monkeypatch):
    def call_main(*flags):
        monkeypatch.setattr(sys, "argv", ["report", *flags, "--out", "out"])
        report.main()
        return Path("out/report.md").read_text("utf-8")

    return call_main


def test_the_score_is_the_last_tenth_and_counts_only_runs_that_got_there(run_report):
    write_run("runs/a", [0] * 5 + [9999] + [0] * 12 + [100, 200])
    write_run("runs/b", [0] * 18 + [300, 400], seed=2)
    write_run("runs/deeper/unfinished", [30] * 10, seed=3)
    write_run("runs/just-started", [], seed=4)
    with open("runs/deeper/unfinished/metrics.jsonl", "a") as file:
        file.write('{"global_step": 550, "eval/episodic_return": 1')
    expected = run_report("runs", "--steps", "500", "1e3")
    assert "| Task-v0 | lsac | 10 [0, 30] (n=3) | 250 [150, 350] (n=2) |" in expected
    Path("out").rename("kept")
    assert run_report("kept", "--steps", "500", "1e3") == expected  # redrawn from curves.jsonl alone


def test_time_to_a_return_counts_a_run_that_never_arrives_as_the_slowest(run_report):
    write_run("runs/a", [0, 5, 0, 9], seed=30)
    write_run("runs/b", [0, 0, 7], seed=60)
    write_run("runs/c", [4], seed=6)
    assert "| lsac | 150 | 3.0 | over 0.1, 1.0, 3.0 |" in run_report("runs", "--reach", "5")
    assert "| lsac | – | – | over 0.1, 2.0, over 3.0 |" in run_report("runs", "--reach", "8")


def test_a_curve_never_extends_a_short_run():
    write_run("runs/long", [10, 10, 10])
    write_run("runs/short", [20, 20], seed=2)
    x, mean, low, _ = statistics.compute_band(read_curves(), lambda run: run.steps)
    assert x.tolist() == [50, 100, 150] and mean.tolist() == [15, 15, 10] and np.isnan(low).tolist() == [0, 0, 1]


def test_a_curve_is_faint_once_a_seed_has_ended():
    write_run("runs/long", [10, 10, 10])
    write_run("runs/short", [20, 20], seed=2)
    figure = figures.plot_curves(runs.group_curves(read_curves()), lambda run: run.steps, "steps")
    faint, solid = figure.axes[0].lines
    assert faint.get_alpha() < 1 and faint.get_ydata().tolist() == [15, 15, 10]
    assert solid.get_alpha() is None and solid.get_ydata().tolist() == [15, 15]


def test_the_interquartile_mean_is_on_each_tasks_own_range(run_report):
    for seed, (small, large) in enumerate([(0.2, -900), (1, -400)], 1):
        write_run(f"runs/small{seed}", [0, small], seed)
        write_run(f"runs/large{seed}", [-1000, large], seed, "Large-v0")
    write_run("runs/other", [0, 0], env_id="Large-v0", exp_name="other")
    overall = run_report("runs").split("Across tasks")[1]
    assert "| lsac | 0.4 [" in overall and "| other | – |" in overall  # of 0.1, 0.2, 0.6 and 1


def test_different_flags_never_share_a_curve_and_a_repeated_seed_counts_once():
    write_run("runs/a", [1], tau=0.1)
    write_run("runs/b", [1, 2], tau=0.1)
    write_run("runs/c", [1], tau=0.2)
    methods = runs.group_curves(read_curves())["Task-v0"]
    assert {name: [len(run.steps) for run in curves] for name, curves in methods.items()} == {
        "lsac tau=0.1": [2],
        "lsac tau=0.2": [1],
    }


def test_one_run_with_an_odd_name(run_report):
    write_run("run", [5], exp_name="_a|b $\\frac{ $")
    assert "| Task-v0 | \\_a\\|b $\\\\frac{ $ | 5 (n=1) |" in run_report("run") and Path("out/diagnostics.png").exists()


def test_an_empty_directory_is_named(run_report):
    with pytest.raises(SystemExit, match="no runs in nowhere"):
        run_report("nowhere")


def read_curves():
    return runs.read_curves(Path("runs"), runs.find_runs(Path("runs")))


def test_a_return_counts_only_once_it_holds(run_report):
    write_run("runs/a", [9, 0, 9, 9, 9], seed=60)
    assert "| lsac | 150 | 3.0 | 3.0 |" in run_report("runs", "--reach", "5", "--hold", "3")


def test_foreign_and_untrained_runs_are_skipped(run_report, capsys):
    write_run("runs/trained", [1])
    write_run("runs/untrained", [7], seed=2, total_timesteps=50, learning_starts=2500)
    for name, config in (("other", '{"model": "x"}'), ("list", "[]"), ("broken", "{")):
        write_run(f"runs/{name}", [9])
        Path("runs", name, "config.json").write_text(config)
    assert "| lsac | 1 (n=1) |" in run_report("runs") and capsys.readouterr().err.count("skipped") == 4


def test_a_run_without_evaluations_is_scored_by_its_training_returns(run_report):
    write_run("runs/a", [0, 2, 4, 8], eval_episodes=0, eval_interval=100)
    path = Path("runs/a/metrics.jsonl")
    path.write_text(path.read_text().replace(runs.EVALUATION, runs.TRAINING))
    assert "| lsac (training return) | 1 (n=1) | 6 (n=1) |" in run_report("runs", "--steps", "100", "200")


def test_filters_labels_csv_pdf_and_the_probability_of_improvement(run_report):
    for seed, (ours, theirs) in enumerate([(3, 2), (5, 3), (1, 0)], 1):
        write_run(f"runs/lsac{seed}", [ours], seed)
        write_run(f"runs/sac{seed}", [theirs], seed, exp_name="sac")
        write_run(f"runs/other{seed}", [0], seed, exp_name="other")
    text = run_report("runs", "--include", "*sac", "--labels", "lsac", "=ours", "--baseline", "sac")
    assert "other" not in text and "| =ours | sac | 0.722 [" in text  # 6 wins and 1 tie in 9 pairs
    header, ours, _ = csv.reader(Path("out/scores.csv").read_text().splitlines())
    assert header[2:] == ["50 steps", "50 steps low", "50 steps high", "50 steps n"]
    assert ours[:3] == ["Task-v0", "'=ours", "3.0"] and Path("out/steps.pdf").read_bytes().startswith(b"%PDF")


def test_a_legend_of_twelve_long_labels_is_below_the_axes_and_inside_the_figure():
    for index in range(12):
        write_run(f"runs/{index}", [1, 2], exp_name=f"sweep --num-chains {index} " + "--inverse-temperature 1e4 " * 3)
    figure = figures.plot_curves(runs.group_curves(read_curves()), lambda run: run.steps, "steps")
    figure.draw_without_rendering()
    legend, axes = figure.legends[0].get_window_extent(), figure.axes[0].get_window_extent()
    assert 0 <= legend.x0 and legend.x1 <= figure.bbox.x1 and legend.y1 < axes.y0 and axes.height > 2 * figure.dpi


def test_factorial_effects_recover_additive_ones(run_report):
    rng = np.random.default_rng(0)
    for seed, name in enumerate([*FACTORIAL_METHODS] * 2):
        score = 100 * ("distribution" in name) + 20 * ("chains" in name) + 50 * ("bonus" in name) + rng.normal()
        write_run(f"runs/{seed}", [score], exp_name=name, seed=seed, total_timesteps=50)
    effects = statistics.estimate_effects(runs.group_curves(read_curves())["Task-v0"])
    expected = {"distribution": 100, "noise": 0, "chains": 20, "bonus": 30, "diffusion": 0, "action-gradient": 0}
    assert {part: effect.value for part, effect in effects.items()} == pytest.approx(expected, abs=1.5)
    assert [effect.n for effect in effects.values()] == [36, 36, 24, 24, 24, 24]
    assert "Effect of each part" in run_report("runs", "--factorial")
