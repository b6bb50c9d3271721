"""The report's figures."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.report.runs import Curve, Groups, list_methods, read_rows
from benchmarks.report.statistics import Estimate, compute_band, estimate_statistic


def save_figure(figure: Figure, directory: Path, name: str) -> None:
    for suffix in ("png", "pdf"):
        figure.savefig(directory / f"{name}.{suffix}", dpi=110)


def plot_curves(groups: Groups, get_x: Callable[[Curve], np.ndarray], x_label: str) -> Figure:
    methods = list_methods(groups)
    column_count = 2 if len(groups) == 4 else min(len(groups), 3)
    row_count = math.ceil(len(groups) / column_count)
    # The figure grows to hold the legend below the axes. An inch holds about 11 characters.
    width = max(7, 4.2 * column_count)
    labels = [textwrap.fill(method, int(11 * width) - 8) for method in methods]
    legend_columns = max(1, min(4, int(11 * width) // (max(map(len, methods)) + 8)))
    legend_lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / legend_columns)
    figure = Figure((width, 3.2 * row_count + 0.8 + 0.22 * legend_lines), layout="constrained")
    handles = {}
    for task_index, (task, runs_of_method) in enumerate(groups.items()):
        axes = figure.add_subplot(row_count, column_count, task_index + 1, title=task, xlabel=x_label, ylabel="return")
        for method, runs in runs_of_method.items():
            x, mean, low, high = compute_band(runs, get_x)
            index = methods.index(method)
            style = ("-", "--", ":")[index // 10 % 3] + "o" * (len(x) < 3)
            color = f"C{index}"
            has_every_seed = x <= min(get_x(run)[-1] for run in runs)  # after that, a jump may be only a seed ending
            axes.plot(x, mean, style, color=color, linewidth=0.8, alpha=0.4)
            linewidth = 2.2 if index == 0 else 1.4
            (handles[method],) = axes.plot(x[has_every_seed], mean[has_every_seed], style, color=color, lw=linewidth)
            axes.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)
        axes.set_xlim(left=0)
        if axes.get_xlim()[1] > 1000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    figure.suptitle("Mean over seeds, with 95% bootstrap intervals; faint where some seeds have ended", fontsize=10)
    lines = [handles[method] for method in methods]
    figure.legend(lines, labels, loc="outside lower center", ncols=legend_columns, frameon=False)
    return figure


def plot_diagnostics(run_dir: Path) -> Figure:
    """One panel for each metric that the run logged, with one line for each element of a vector."""
    series = defaultdict(list)
    for row in read_rows(run_dir):
        for key in row.keys() - {"global_step", "elapsed_seconds"}:
            series[key].append(np.r_[row["global_step"], np.ravel(row[key])])
    row_count = max(1, math.ceil(len(series) / 4))
    figure = Figure((14, 2.4 * row_count + 0.4), layout="constrained")
    figure.suptitle(f"{run_dir.resolve().name}, against simulator steps")
    for index, key in enumerate(sorted(series)):
        points = np.array(series[key])
        axes = figure.add_subplot(row_count, 4, index + 1, title=key)
        axes.plot(points[:, 0], points[:, 1:], ".-" if len(points) < 30 else "-", linewidth=1)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    return figure


def get_error_lengths(estimates: list[Estimate]) -> np.ndarray:
    return np.abs([[estimate.value - estimate.low, estimate.high - estimate.value] for estimate in estimates]).T


def plot_sweep(groups: Groups, flags: tuple[str, ...]) -> Figure:
    """The final score against each flag, pooled over the seeds and over the other flags' values."""
    figure = Figure((max(6, 3.6 * len(flags)), 2.8 * len(groups) + 0.4), layout="constrained")
    figure.suptitle("Final score, pooled over the other flags, with 95% bootstrap intervals", fontsize=10)
    panels = figure.subplots(len(groups), len(flags), squeeze=False, sharey="row")
    for row, (task, methods) in zip(panels, groups.items(), strict=True):
        for axes, flag in zip(row, flags, strict=True):
            scores = defaultdict(list)
            for run in (run for runs in methods.values() for run in runs):
                score = run.compute_score(run.config["total_timesteps"])
                if score is not None and flag in run.config:
                    scores[run.config[flag]].append(score)
            values = sorted(scores)
            estimates = [estimate_statistic([np.array(scores[value])]) for value in values]
            ticks = [f"{value:g}" if isinstance(value, float) else str(value) for value in values]
            if estimates:
                means = [estimate.value for estimate in estimates]
                axes.errorbar(ticks, means, get_error_lengths(estimates), fmt="o-", capsize=3)
            axes.set(title=task, xlabel="--" + flag.replace("_", "-"), ylabel="score")
            axes.grid(alpha=0.3)
    return figure


def plot_effects(effects: dict[str, dict[str, Estimate]]) -> Figure:
    figure = Figure((4.6 * len(effects) + 1, 3.2), layout="constrained")
    figure.suptitle("What each part adds to the final score, with 95% intervals", fontsize=11)
    for axes, (task, parts) in zip(figure.subplots(1, len(effects), squeeze=False)[0], effects.items(), strict=True):
        estimates = list(parts.values())
        labels = [f"{part}{' (ours)' * (part == 'bonus')}, n={estimate.n}" for part, estimate in parts.items()]
        axes.axvline(0, color="black", linewidth=0.8)
        means = [estimate.value for estimate in estimates]
        axes.errorbar(means, labels, xerr=get_error_lengths(estimates), fmt="o", capsize=3)
        axes.set_title(task, fontsize=10)
        axes.invert_yaxis()
        axes.grid(alpha=0.3)
    return figure
