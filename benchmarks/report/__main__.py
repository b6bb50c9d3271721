"""Learning curves, tables of scores and a diagnostics sheet for any directory of runs, finished or not."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import matplotlib
import tyro

from benchmarks.report import figures, tables
from benchmarks.report.runs import Groups, filter_groups, find_runs, group_curves, list_methods, read_curves, read_rows
from benchmarks.report.statistics import estimate_effects
from lsac_continuous_action import Count, require, validate_flags

MILESTONES = (50_000, 100_000, 300_000, 1_000_000, 3_000_000, 10_000_000)


@dataclass
class Args:
    directory: tyro.conf.Positional[Path] = Path(os.environ.get("RUNS") or "runs")  # runs at any depth, or one run
    out: Path | None = None  # the output directory, by default DIRECTORY/report
    steps: tuple[Count, ...] = ()  # the tables' step counts, by default round ones and the runs' lengths
    include: tuple[str, ...] = ()  # only the methods that match one of these patterns, such as 'lsac*'
    exclude: tuple[str, ...] = ()  # not the methods that match one of these patterns
    tasks: tuple[str, ...] = ()  # only the tasks that match one of these patterns
    labels: dict[str, str] = field(default_factory=dict)  # pairs of a method and its new label
    baseline: str | None = None  # also tabulate each method's probability of improvement over this one
    reach: float | None = None  # also tabulate the steps and the time until this return
    hold: Count = 1  # consecutive evaluations for which that return has to hold
    sweep: tuple[str, ...] = ()  # also plot the final score against these flags, written as num_chains
    factorial: bool = False  # also give each part's effect, from the factorial suite's runs
    diagnose: Path | None = None  # the run for the diagnostics sheet, by default the first with a critic


def relabel_groups(groups: Groups, labels: dict[str, str]) -> Groups:
    methods = list_methods(groups)
    for method in labels:
        require(method in methods, f"--labels names no method {method!r}; the methods are {methods}")
    new_labels = [labels.get(method, method) for method in methods]
    require(len(set(new_labels)) == len(methods), "--labels gives two methods the same label")
    return {task: {labels.get(method, method): runs for method, runs in groups[task].items()} for task in groups}


def write_results(groups: Groups, args: Args, output_directory: Path) -> str:
    """Write the figures and the CSV files, and return the report's text."""
    curves = [run for methods in groups.values() for runs in methods.values() for run in runs]
    lengths = {min(curve.config.get("total_timesteps", curve.steps[-1]), curve.steps[-1]) for curve in curves}
    totals = {curve.config.get("total_timesteps", max(lengths)) for curve in curves}
    default_steps = {step for step in (*MILESTONES, *totals, max(lengths)) if step <= max(lengths)}
    steps = sorted(map(int, args.steps or default_steps))
    report_tables = [tables.tabulate_scores(groups, steps), tables.tabulate_aggregates(groups, steps)]
    report_figures = {
        "steps": figures.plot_curves(groups, lambda run: run.steps, "simulator steps"),
        "time": figures.plot_curves(groups, lambda run: run.seconds / 60, "wall time (minutes)"),
    }
    if args.baseline:
        baseline = args.labels.get(args.baseline, args.baseline)
        methods = list_methods(groups)
        require(baseline in methods, f"--baseline names no method {baseline!r}; the methods are {methods}")
        report_tables.append(tables.tabulate_improvements(groups, steps, baseline))
    if args.reach is not None:
        report_tables.append(tables.tabulate_arrivals(groups, args.reach, args.hold))
    if args.sweep:
        report_figures["sweep"] = figures.plot_sweep(groups, args.sweep)
    if args.factorial:
        effects = {task: estimate_effects(methods) for task, methods in groups.items()}
        effects = {task: parts for task, parts in effects.items() if parts}
        require(effects, "--factorial needs finished runs of the factorial suite that differ in one part")
        report_tables.append(tables.tabulate_effects(effects))
        report_figures["effects"] = figures.plot_effects(effects)

    for table in report_tables:
        table.write_csv(output_directory)
    for name, figure in report_figures.items():
        figures.save_figure(figure, output_directory, name)
    (output_directory / "curves.jsonl").write_text("".join(curve.to_json() + "\n" for curve in curves))
    images = "".join(f"![{name}]({name}.png)\n" for name in report_figures)
    return "\n".join(["# Report\n", *(table.to_markdown() for table in report_tables), images])


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    validate_flags(args)
    matplotlib.rcParams.update({"text.parse_math": False, "pdf.fonttype": 42})  # journals refuse Type 3 fonts
    configs = find_runs(args.directory)
    curves = read_curves(args.directory, configs)
    require(curves or configs, f"there are no runs in {args.directory}: name a directory that holds one, at any depth")
    groups = filter_groups(group_curves(curves), args.include, args.exclude, args.tasks)
    require(groups or not curves, "--include, --exclude and --tasks leave no run")
    groups = relabel_groups(groups, args.labels)

    output_directory = args.out or args.directory / "report"
    is_source = not configs and output_directory.resolve() == args.directory.resolve()
    require(not is_source, f"--out would overwrite {args.directory / 'curves.jsonl'}: choose another directory")
    output_directory.mkdir(parents=True, exist_ok=True)
    candidates = (run_dir for run_dir in sorted(configs) if len(configs) == 1 or read_rows(run_dir, "critic/"))
    diagnosed_run = args.diagnose or next(candidates, None)
    if diagnosed_run:
        figures.save_figure(figures.plot_diagnostics(diagnosed_run), output_directory, "diagnostics")
    text = write_results(groups, args, output_directory) if groups else "No trained run has been evaluated yet.\n"
    (output_directory / "report.md").write_text(text, "utf-8")
    print(*(line for line in text.splitlines() if line.startswith(("|", "##", "No trained"))), sep="\n")
    print(f"The report is in {output_directory}")


if __name__ == "__main__":
    main()
