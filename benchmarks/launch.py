"""Runs jobs on this machine."""

import fcntl
import json
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.jobs import Job, read_count

stop_signals: list[int] = []  # those received so far


def install_signal_handlers() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(number, lambda number, _: stop_signals.append(number))


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def get_commit() -> str:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() if shutil.which("git") else ""


def execute_job(job: Job, thread_count: int) -> bool:
    """Start or resume the job, and forward a signal to it, at which it saves a checkpoint. True once it is finished."""
    thread_count = read_count("OMP_NUM_THREADS") or thread_count
    job.log_path.parent.mkdir(parents=True, exist_ok=True)
    with job.log_path.open("a") as log:
        fcntl.flock(log, fcntl.LOCK_EX)  # another launcher may be running this job
        if job.is_finished or stop_signals:
            return job.is_finished
        command = job.build_command()
        print("$", shlex.join(command), file=log, flush=True)
        record = {"command": shlex.join(["python", *job.script, *job.flags]), "commit": get_commit()}
        variables = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")
        environment = dict.fromkeys(variables, str(thread_count)) | dict(os.environ)
        # MINUTES limits the total over all attempts.
        seconds_path = job.run_dir / "seconds.txt"
        start = time.monotonic() - (float(seconds_path.read_text()) if seconds_path.exists() else 0)
        deadline = start + 60 * (job.minutes or math.inf)
        with subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process:
            while process.poll() is None and not stop_signals and time.monotonic() < deadline:
                time.sleep(0.1)
            timed_out = time.monotonic() >= deadline
            process.terminate()
        has_checkpoint = (job.run_dir / "checkpoint.pt").exists()
        if has_checkpoint and job.minutes:
            seconds_path.write_text(str(time.monotonic() - start))
        was_terminated = process.returncode in (128 + signal.SIGTERM, -signal.SIGTERM)  # while running, or starting
        if process.returncode == 0 or (timed_out and was_terminated and has_checkpoint):
            (job.run_dir / "finished.json").write_text(json.dumps(record | {"threads": thread_count}))
    outcome = "finished" if job.is_finished else "stopped" if stop_signals else "FAILED"
    print(f"{outcome} {job.name}" + (f": see {job.log_path}" if outcome == "FAILED" else ""), flush=True)
    return job.is_finished


def run_locally(jobs: list[Job], job_count: int | None, report_command: list[str]) -> int:
    """Run the jobs and then the report. Returns the exit status."""
    install_signal_handlers()
    job_count = job_count or count_cores() // (read_count("OMP_NUM_THREADS") or 1)
    job_count = max(1, min(job_count, len(jobs)))
    with ThreadPoolExecutor(job_count) as pool:
        finished = list(pool.map(lambda job: execute_job(job, max(1, count_cores() // job_count)), jobs))
    if stop_signals:
        print("Stopped. The same command resumes.")
        return 128 + stop_signals[0]
    status = subprocess.run(report_command).returncode
    if not all(finished):
        print(f"error: {finished.count(False)} of {len(jobs)} runs failed; their logs are named above", file=sys.stderr)
    return status or int(not all(finished))
