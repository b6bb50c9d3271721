"""The command line of benchmark.sh."""

import os
import shlex
import sys
from importlib.util import find_spec

from benchmarks import jobs, launch, slurm
from benchmarks.suites import SUITES

COMMANDS = {
    "maze": "the exploration experiment",
    "speed": "the timing tables",
    "memory": "peak memory and checkpoint time with a full Humanoid buffer",
    "report": "report [DIR]: figures and tables for a directory of runs, by default RUNS",
}
VARIABLES = """
  ENVS, SEEDS, METHODS   lists, such as SEEDS="1 2"     STEPS      simulator steps in a run
  RUNS                   the output directory (runs)    JOBS       runs at a time (one for each core)
  DRY_RUN=1              only print the commands        SLURM=1    submit the runs with sbatch
  PYTHON                 the interpreter (python3)      MINUTES    end each run after this long
"""


def format_usage() -> str:
    descriptions = {name: suite.description for name, suite in SUITES.items()} | COMMANDS
    lines = "".join(f"  {name:12}{description}\n" for name, description in descriptions.items())
    return f"usage: [VARIABLE=value ...] benchmark.sh SUITE [flags for the script]\n\n{lines}{VARIABLES}"


def format_suite_help(name: str) -> str:
    suite = SUITES[name]
    return f"""usage: [VARIABLE=value ...] benchmark.sh {name} [flags for the script]

{suite.description}

  METHODS  {" ".join(suite.methods)}
  ENVS     {" ".join(suite.envs)}
  SEEDS    {" ".join(map(str, suite.seeds))}
  STEPS    {suite.steps}
{VARIABLES}
python lsac_continuous_action.py --help lists the flags."""


def run_command(name: str, words: list[str]) -> None:
    """Replace this process by one of COMMANDS."""
    command = [sys.executable, "-m", "lsac_maze" if name == "maze" else f"benchmarks.{name}"]
    if name == "speed":
        command += ["--out", str(jobs.RUNS / "speed.md")]
    if name == "maze":
        command += ["--run-dir", str(jobs.RUNS / "maze")]
        flags = {"SEEDS": "--seeds", "METHODS": "--methods", "STEPS": "--total-timesteps", "JOBS": "--jobs"}
        for variable, flag in flags.items():
            command += [flag, *jobs.read_list(variable)] if jobs.read_list(variable) else []
    if jobs.is_enabled("DRY_RUN"):
        print(shlex.join(command + words))
    else:
        os.execv(sys.executable, command + words)


def run_suite(name: str, words: list[str]) -> int:
    suite = SUITES[name]
    if name == "compare":
        suite, words = jobs.add_copies(suite, words)
    if name == "sweep":
        suite, words = jobs.add_grid(suite, words)
    if suite.notice:
        print(suite.notice)
    planned = jobs.plan_jobs(suite, words)
    pending = [job for job in planned if not job.is_finished]
    print(f"# {len(planned)} runs in {jobs.RUNS}, {len(planned) - len(pending)} of them finished already", flush=True)
    report_command = [sys.executable, "-m", "benchmarks.report", str(jobs.RUNS), *suite.report_flags]
    if jobs.is_enabled("DRY_RUN"):
        print(*(shlex.join(job.build_command()) for job in pending), sep="\n")
    if jobs.is_enabled("SLURM") and pending:
        slurm.submit_jobs(pending, jobs.read_count("JOBS") or suite.job_count, report_command)
    elif not jobs.is_enabled("DRY_RUN"):
        return launch.run_locally(pending, jobs.read_count("JOBS") or suite.job_count, report_command)
    return 0


def main() -> int:
    name, *words = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(format_usage())
    elif name not in SUITES | COMMANDS:
        print(f"error: there is no suite '{name}'\n{format_usage()}", file=sys.stderr)
        return 2
    elif name in SUITES and {"-h", "--help"} & set(words):
        print(format_suite_help(name))
    elif name != "maze" and not find_spec("scipy"):  # now, and not when the report fails after hours of training
        advice = 'in the clone, run pip install ".[benchmark]"'
        print(f"error: {sys.executable} lacks the benchmark extra: {advice}", file=sys.stderr)
        return 2
    elif name in COMMANDS:
        run_command(name, words)
    else:
        return run_suite(name, words)
    return 0


if __name__ == "__main__":
    sys.exit(main())
