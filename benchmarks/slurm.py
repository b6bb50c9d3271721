"""Submits jobs as Slurm arrays. Each task of an array runs this module, as `python -m benchmarks.slurm JOBS.json`."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks import launch
from benchmarks.jobs import RUNS, Job, is_enabled, read_count


def get_max_array_size() -> int:
    """An array's indices must be below the cluster's MaxArraySize, which is 1001 by default."""
    config = subprocess.getoutput("scontrol show config")
    match = re.search(r"^MaxArraySize\s*=\s*(\d+)", config, re.MULTILINE)
    return max(1, int(match[1])) if match else 1001


def submit_command(command: list[str], *options: str) -> str:
    """Returns the Slurm job's id."""
    output = str(RUNS / "logs").replace("%", "%%") + "/slurm-%j.log"
    words = ["sbatch", "--parsable", "--open-mode=append", f"--output={output}", *options]
    words += [*shlex.split(os.environ.get("SBATCH_FLAGS", "")), f"--wrap=exec {shlex.join(command)}"]
    if is_enabled("DRY_RUN"):
        print(shlex.join(words))
        return "ARRAY"
    result = subprocess.run(words, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        sys.exit("error: sbatch refused the job; see its message above, and SBATCH_FLAGS")
    print(f"submitted job {result.stdout.strip()}")
    return result.stdout.strip().split(";")[0]


def submit_jobs(jobs: list[Job], job_count: int | None, report_command: list[str]) -> None:
    """One array task for each job, warned by SIGUSR1 a minute before its time limit, and a report after them all."""
    if not is_enabled("DRY_RUN") and not shutil.which("sbatch"):
        sys.exit("error: SLURM is set, but sbatch is not on the PATH")
    array_size = get_max_array_size()
    array_ids: list[str] = []
    for start in range(0, len(jobs), array_size):
        array_jobs = jobs[start : start + array_size]
        listing = RUNS / "logs" / f"jobs-{time.time_ns()}.json"
        if not is_enabled("DRY_RUN"):
            listing.parent.mkdir(parents=True, exist_ok=True)
            listing.write_text(json.dumps([asdict(job) for job in array_jobs], indent=1))
        throttle = f"%{job_count}" if job_count else ""
        options = ["--job-name=lsac", f"--array=0-{len(array_jobs) - 1}{throttle}", "--requeue", "--signal=B:USR1@60"]
        if job_count and array_ids:  # a throttle counts within one array only
            options.append(f"--dependency=afterany:{array_ids[-1]}")
        array_ids.append(submit_command([sys.executable, "-m", "benchmarks.slurm", str(listing)], *options))
    submit_command(report_command, "--job-name=lsac-report", f"--dependency=afterany:{':'.join(array_ids)}")


def run_task(listing: Path) -> int:
    """Slurm requeues a pre-empted task by itself; one that is near its time limit has to ask."""
    launch.install_signal_handlers()
    job = Job(**json.loads(listing.read_text())[int(os.environ["SLURM_ARRAY_TASK_ID"])])
    if launch.execute_job(job, read_count("SLURM_CPUS_PER_TASK") or 1):
        return 0
    if signal.SIGUSR1 in launch.stop_signals:
        task = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        subprocess.run(["scontrol", "requeue", task])
    return 1


if __name__ == "__main__":
    sys.exit(run_task(Path(sys.argv[1])))
