"""The report's tables, as Markdown and as CSV."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.report import statistics
from benchmarks.report.runs import Groups, list_methods
from benchmarks.report.statistics import Estimate, collect_scores, estimate_statistic

Cell = str | Estimate


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return re.sub(r"([\\|`*<&]|\b_|_\b|\](?=\())", r"\\\1", " ".join(cell.split()))
    if np.isnan(cell.value):
        return "–"
    interval = "" if np.isnan(cell.low) else f" [{format_number(cell.low)}, {format_number(cell.high)}]"
    return f"{format_number(cell.value)}{interval} (n={cell.n})"


def format_markdown(header: list[str], rows: list) -> str:
    return "\n".join(f"| {' | '.join(map(format_cell, row))} |" for row in [header, ["---"] * len(header), *rows])


@dataclass
class Table:
    name: str  # of its CSV file
    title: str
    caption: str
    header: list[str]
    rows: list[list[Cell]]

    def to_markdown(self) -> str:
        return f"## {self.title}\n\n{self.caption}\n\n{format_markdown(self.header, self.rows)}\n"

    def write_csv(self, directory: Path) -> None:
        """An estimate takes four columns. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

        def expand_cell(cell: Cell) -> list:
            if isinstance(cell, str):
                return [re.sub(r"^(?=\s*[=+\-@]|[\t\r])", "'", cell)]
            return ["" if np.isnan(number) else number for number in cell]

        header = []
        for title, cell in zip(self.header, self.rows[0] if self.rows else self.header, strict=True):
            header += [title] if isinstance(cell, str) else [title, f"{title} low", f"{title} high", f"{title} n"]
        with open(directory / f"{self.name}.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *(sum(map(expand_cell, row), []) for row in self.rows)])


def format_step_titles(steps: list[int]) -> list[str]:
    return [f"{step:,} steps" for step in steps]


def tabulate_scores(groups: Groups, steps: list[int]) -> Table:
    caption = """A run's score is its mean evaluation return over the last 10% of the steps. Each cell has the mean over
the n seeds that have come so far, and a 95% bootstrap interval, which is optimistic when n is small."""
    rows: list[list[Cell]] = [
        [task, method, *(estimate_statistic([collect_scores(runs, step)]) for step in steps)]
        for task, methods in groups.items()
        for method, runs in methods.items()
    ]
    return Table("scores", "Scores", caption, ["Task", "Method", *format_step_titles(steps)], rows)


def tabulate_aggregates(groups: Groups, steps: list[int]) -> Table:
    caption = """The interquartile mean of all runs' scores, for methods that have every task, with seeds resampled
within each task. Each task is normalised so that its lowest evaluation in this report is 0 and its highest is 1."""

    def estimate_aggregate(method: str, step: int) -> Estimate:
        samples = [statistics.normalise_scores(task, method, step) for task in groups.values()]
        return estimate_statistic(samples, statistics.compute_interquartile_mean)

    rows: list[list[Cell]] = [
        [method, *(estimate_aggregate(method, step) for step in steps)] for method in list_methods(groups)
    ]
    return Table("aggregates", "Across tasks", caption, ["Method", *format_step_titles(steps)], rows)


def tabulate_improvements(groups: Groups, steps: list[int], baseline: str) -> Table:
    caption = """The probability that a run of the method scores above a run of the baseline, averaged over the tasks
that both have. n counts the runs of both."""

    def estimate_improvement(method: str, step: int) -> Estimate:
        pairs = [[collect_scores(task.get(name, []), step) for name in (method, baseline)] for task in groups.values()]
        samples = [sample for pair in pairs if all(map(len, pair)) for sample in pair]
        return estimate_statistic(samples or [np.array([])], statistics.compute_improvement_probability)

    rows: list[list[Cell]] = [
        [method, baseline, *(estimate_improvement(method, step) for step in steps)]
        for method in list_methods(groups)
        if method != baseline
    ]
    header = ["Method", "Baseline", *format_step_titles(steps)]
    return Table("improvement", "Probability of improvement", caption, header, rows)


def tabulate_arrivals(groups: Groups, level: float, hold: int) -> Table:
    caption = f"""Up to the first of {hold} consecutive evaluation(s) at or above it. A run that has not reached it
counts as the slowest."""
    rows: list[list[Cell]] = []
    for task, methods in groups.items():
        for method, runs in methods.items():
            arrivals = np.array([run.find_arrival(level, hold) for run in runs])
            steps, seconds = np.median(arrivals, 0)
            medians = [f"{steps:,.0f}", f"{seconds / 60:.1f}"] if np.isfinite(steps) else ["–", "–"]
            minutes = [
                f"{seconds / 60:.1f}" if np.isfinite(seconds) else f"over {run.seconds[-1] / 60:.1f}"
                for run, seconds in zip(runs, arrivals[:, 1], strict=True)
            ]
            rows.append([task, method, *medians, ", ".join(minutes)])
    header = ["Task", "Method", "Median steps", "Median minutes", "Each seed's minutes"]
    return Table("arrivals", f"Until a return of {level:,g}", caption, header, rows)


def tabulate_effects(effects: dict[str, dict[str, Estimate]]) -> Table:
    caption = "The change in the final score that each part makes, over n pairs of runs, with a 95% t interval."
    rows: list[list[Cell]] = [[task, part, effect] for task in effects for part, effect in effects[task].items()]
    return Table("effects", "Effect of each part", caption, ["Task", "Part", "Effect"], rows)
