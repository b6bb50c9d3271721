"""The code in the manual runs."""

import itertools
import re
import runpy
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK, ROOT, SCRIPT, make_agent, read_series, run_script, train_run


def read_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def apply_recipe(diff):
    """The script with a diff applied. Lines of @@ separate its hunks."""
    source = SCRIPT.read_text("utf-8")
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path("my_lsac.py").write_text(source, "utf-8")


@pytest.mark.parametrize("diff", read_blocks("ablations.md", "diff"), ids=itertools.count())
def test_each_recipe_is_small_and_changes_training(diff):
    assert sum(line[0] in "+-" for line in diff.splitlines()) < 20
    apply_recipe(diff)
    result = run_script(*QUICK, "--run-dir", "copy", script="my_lsac.py")
    assert result.returncode == 0, result.stderr
    original, modified = (read_series(run, "losses/qf_loss") for run in (train_run("original"), "copy"))
    assert np.isfinite(modified).all() and original != modified


def test_the_tempering_recipe_moves_the_lower_loss_to_the_colder_chain():
    (diff,) = (diff for diff in read_blocks("ablations.md", "diff") if "Metropolis" in diff)
    apply_recipe(diff)
    namespace = runpy.run_path("my_lsac.py")
    source = make_agent(num_chains=2)
    agent = namespace["Agent"](5, 2, namespace["Args"](**asdict(source.args)))
    agent.load_checkpoint(source.get_checkpoint())
    agent.critic.weights[-1].data[0, ..., 0] *= 100  # the cold chain has the larger loss
    for _ in range(3):  # one swap, and none back
        agent.update_critics()
        cold, hot = agent.critic.weights[-1].flatten(1).norm(dim=1)
        assert hot > 10 * cold


def test_the_policy_loads_as_shown(capsys):
    train_run("runs/NAME", "--env-id", "Hopper-v4")
    exec(*read_blocks("usage.md", "python"), {})
    assert float(capsys.readouterr().out.split()[0]) > 0


def test_link_targets_exist():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
