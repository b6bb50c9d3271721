"""The installed package trains outside the clone."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import QUICK, ROOT, read_step, run_script


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(source):
    Path("clone").mkdir()
    for path in [
        *ROOT.glob("lsac_*.py"),
        *map(ROOT.joinpath, ["pyproject.toml", "requirements.txt", "README.md", "LICENSE"]),
    ]:
        shutil.copy(path, "clone")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    options = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *options, "./clone"], check=True)
        (requirement,) = Path().glob("*.whl")
    else:
        for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
            subprocess.run(["git", "-C", "clone", *words.split()], check=True)
        requirement = f"git+{Path('clone').absolute().as_uri()}"
    subprocess.run([*pip, "install", *options, "--target", "site", requirement], check=True)
    shutil.rmtree("clone")
    result = run_script(*QUICK, "--run-dir", "run", script="site/bin/lsac", PYTHONPATH="site")
    assert result.returncode == 0 and read_step("run") == 300, result.stderr
    assert {"lsac_continuous_action.py", "lsac_maze.py"} <= {path.name for path in Path("site").iterdir()}
