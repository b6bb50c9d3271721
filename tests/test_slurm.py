"""The Slurm array against a real one-node Slurm, with a requeue and a time-limit warning in mid-run."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, read_series, run_benchmark, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("slurmctld") or os.geteuid() != 0, reason="needs slurm-wlm and root")


def run_slurm(command):
    return subprocess.run(command.split(), capture_output=True, text=True).stdout


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm/slurm.conf"))
    with open("daemons.log", "w") as log:
        daemons = subprocess.Popen([ROOT / "tests/local_slurm.sh", "slurm"], stdout=log, stderr=log)
    try:
        wait_until(lambda: Path("slurm/slurmd.pid").exists() and "idle" in run_slurm("sinfo"), 40)
        yield
        wait_until(lambda: not run_slurm("squeue -h"))
    finally:
        run_slurm("scancel --user root")
        daemons.terminate()
        daemons.wait()


def test_a_requeued_job_resumes_and_the_report_follows(cluster):
    flags = "--no-compile --synthetic-ratio 0 --hidden-dim 16 --num-chains 1 --learning-starts 200 --eval-episodes 1"
    variables = {"SLURM": "1", "ENVS": "Pendulum-v1", "SEEDS": "1", "STEPS": "4000", "RUNS": "my 100% runs"}
    result = run_benchmark("mujoco", *flags.split(), METHODS="lsac", **variables)
    assert result.returncode == 0, result.stderr
    array, runs = result.stdout.split("submitted job ")[1].strip(), Path("my 100% runs")

    def count_episodes():
        return sum(path.read_text().count("episodic_length") for path in runs.glob("*/metrics.jsonl"))

    for interrupt in (f"scontrol requeue {array}_0", f"scancel --batch --signal=USR1 {array}_0"):
        seen = count_episodes()
        wait_until(lambda: count_episodes() > seen + 1)  # noqa: B023
        run_slurm(interrupt)
        wait_until(lambda: run_slurm(f"squeue -h -o %T -j {array}").strip() == "PENDING")
        # Shorten Slurm's pause before a restart. With none, the node refuses a job that ended in the same second.
        run_slurm(f"scontrol update job={array}_0 StartTime=now+3seconds")
    wait_until(lambda: (runs / "report/report.md").exists())

    (log,), (run,) = runs.glob("logs/Pendulum*.log"), runs.glob("Pendulum*")
    assert log.read_text().count("Stopped. Resume with") == 2
    assert read_series(run, "charts/episodic_length") == [200] * 20
    assert "4,000 steps" in (runs / "report/report.md").read_text()
