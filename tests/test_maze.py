import json
import signal
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from helpers import ROOT, read_step, run_script, start_script, wait_until

import lsac_maze as maze
from lsac_continuous_action import Args

CORRIDOR = "#######\n#G.S.G#\n#######\n"


def read_text_as_map(content):
    Path("map.txt").write_bytes(content.encode())
    return maze.read_map(Path("map.txt"))


@pytest.mark.parametrize("text", [maze.DEFAULT_MAP, (ROOT / "benchmarks/second_map.txt").read_text()])
def test_our_maps_start_in_the_centre_with_goals_equally_far_in_opposite_corners(text):
    grid = maze.parse_map(text)
    side = len(grid)
    assert np.argwhere(grid == "S").tolist() == [[side // 2, side // 2]]
    assert np.argwhere(grid == "G").tolist() == [[1, side - 2], [side - 2, 1]]
    assert maze.compute_distances(grid)[1, side - 2] == maze.compute_distances(grid)[side - 2, 1] >= 12


@pytest.mark.parametrize(
    "text",
    [
        CORRIDOR.replace("\n", "\r\n"),
        "\ufeff" + CORRIDOR,
        CORRIDOR.lower(),
        CORRIDOR.replace("\n", " \t\n"),
        f"\n \n{CORRIDOR}\n\n",
        CORRIDOR.strip(),
    ],
)
def test_a_map_reads_the_same_however_it_was_saved(text):
    assert ["".join(row) for row in read_text_as_map(text)] == CORRIDOR.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n####\n#SG##\n####", "line 4, column 5: 5 cells in this row, not 4"),
        ("####\n\n#SG#\n####", "line 2, column 1: 0 cells"),
        ("#####\n#SxG#\n#####", "line 2, column 3: unknown character"),
        ("####\n#SG#\n##.#", "line 3, column 3: the border is open"),
        ("####\n#.G#\n####", "no start"),
        ("", "no start"),
        ("[[1, 1], [1, 0]]", "list of lists; write one row a line"),
        ("####\n#S.#\n####", "no goal"),
        ("#####\n#SGS#\n#####", "line 2, column 4: a second start"),
        ("######\n#GS#G#\n######", "line 2, column 5: this goal cannot be reached"),
        ("#" * 52, "line 1, column 52: .*at most 51"),
        ("#\n" * 52, "line 52, column 1: .*at most 51"),
        ("#\n" * 60_000, "too large"),
    ],
    ids=range(13),
)
def test_a_bad_map_names_the_location(text, message):
    with pytest.raises(SystemExit, match=message):
        read_text_as_map(text)


@pytest.mark.parametrize(("push", "goal"), [(-1, 0), (1, 1)])
def test_both_goals_are_active_and_hidden(push, goal):
    env = maze.HiddenGoalMaze(maze.parse_map(CORRIDOR), ant=False)
    for seed in range(4):  # the simulator picks a goal of its own at each reset
        obs, rewards, terminated = env.reset(seed=seed)[0], [], False
        while not terminated and len(rewards) < 200:
            obs, reward, terminated, _, info = env.step(np.float32([push, 0]))
            rewards.append(reward)
        assert obs.shape == (4,) and terminated and sum(rewards) == rewards[-1] == 1
        assert [int(x) for x in info["visit"]] == [1, 3 + 2 * push, goal]


def test_the_point_moves_as_in_gymnasium_robotics():
    ours, theirs = (maze.HiddenGoalMaze(maze.parse_map(maze.DEFAULT_MAP), ant=False) for _ in range(2))
    ours.reset(seed=0)
    theirs.reset(seed=0)
    for action in np.random.default_rng(0).choice([-1.0, 1.0], (10, 2)).repeat(50, 0):
        np.testing.assert_allclose(ours.step(action)[0], theirs.simulator.step(action)[0]["observation"], atol=1e-6)


def test_the_ant_observes_its_position_and_visits_are_in_cells():
    env = maze.HiddenGoalMaze(maze.parse_map("#####\n#S..#\n#..G#\n#####"), ant=True)
    obs, *_, info = env.step(np.zeros(8))
    assert np.abs(obs[:2] - [-4, 2]).max() < 1.5 and [int(x) for x in info["visit"]] == [1, 1, -1]


def test_the_summary_of_known_visits():
    visits = np.array([[1.5, 3.5, -1], [1.2, 3.9, -1], [1.5, 4.5, -1], [1.5, 5.5, 1]])
    summary = maze.summarise_run(Args(), visits, maze.parse_map(CORRIDOR))
    assert summary["coverage"] == 3 / 5 and summary["effective_cells"] == pytest.approx(2**1.5)
    assert (summary["goals_found"], summary["first_goal_steps"]) == (1, [None, 4])


def test_an_unreachable_cell_does_not_count_against_coverage():
    visits = np.array([[1.5, 1.5, -1], [1.5, 2.5, 0]])
    assert maze.summarise_run(Args(), visits, maze.parse_map("######\n#SG#.#\n######"))["coverage"] == 1


def test_overrides_reach_all_methods_but_redefine_none_and_labels_say_so():
    grid = maze.parse_map(CORRIDOR)
    options = maze.MazeArgs(methods=("sac", "lsac"), seeds=(1, 1))
    sac, lsac = maze.plan_runs(options, grid, ["--hidden-dim", "7", "--num-chains", "5"])
    assert (sac.args.hidden_dim, lsac.args.hidden_dim, sac.args.num_chains, lsac.args.num_chains) == (7, 7, 1, 5)
    assert (sac.label, lsac.label) == ("SAC\nhidden_dim=7", "LSAC\nhidden_dim=7\nnum_chains=5")
    assert maze.plan_runs(options, grid, [])[1].path != lsac.path
    with pytest.raises(SystemExit, match="--num-chains defines sac"):
        maze.plan_runs(maze.MazeArgs(methods=("sac",)), grid, ["--num-chains", "10"])
    with pytest.raises(SystemExit, match="--total-timesteps 2000 .*--learning-starts"):
        maze.plan_runs(maze.MazeArgs(total_timesteps=2000), grid, [])


AGENT_FLAGS = "--no-compile --learning-starts 400 --diffusion-steps 5 --synthetic-size 256 --hidden-dim 16".split()
AGENT_FLAGS += "--batch-size 16 --updates-per-step 0.1".split()
FLAGS = [*"--map map.txt --run-dir out --jobs 1".split(), *AGENT_FLAGS]
SCRIPT = ROOT / "lsac_maze.py"


def test_the_command_draws_its_figures_tracks_each_run_and_repeats_none():
    Path("map.txt").write_text(CORRIDOR)
    stamps = []
    for _ in range(2):
        flags = "--methods random-held lsac --seeds 1 --total-timesteps 3e3 --track".split()
        result = run_script(*FLAGS, *flags, script=SCRIPT)
        assert result.returncode == 0 and "effective cells" in result.stdout, result.stderr
        stamps.append({path: path.stat().st_mtime_ns for path in Path("out").glob("*/visits.npy")})
    assert stamps[0] == stamps[1] and [len(np.load(path)) for path in stamps[0]] == [3000] * 2
    summary = json.loads(Path("out/summary.json").read_text())
    assert [(run["method"], run["seed"]) for run in summary] == [("random-held", 1), ("lsac", 1)]
    assert {path.name for path in Path("out").glob("*.png")} == {"density.png", "coverage.png", "spread.png"}
    assert len(list(Path("out").glob("lsac*/spread-*.npz"))) == len(list(Path("wandb").glob("offline-run-*"))) == 2


def test_workers_stop_with_the_parent_and_their_runs_resume():
    Path("map.txt").write_text(CORRIDOR)
    flags = [*FLAGS, *"--methods sac --seeds 1 --total-timesteps 3e4".split()]
    step = 0
    for number in (signal.SIGTERM, signal.SIGKILL):
        with start_script(*flags, script=SCRIPT) as process:
            wait_until(lambda: any(read_step(path.parent) > step for path in Path("out").glob("*/checkpoint.pt")))  # noqa: B023
            process.send_signal(number)
            process.communicate()  # returns once the workers have closed the pipe too
        (run_dir,) = Path("out").glob("sac*")
        with FileLock(run_dir / ".lock", timeout=0):
            step = read_step(run_dir)
    assert step < 30_000
    grid = maze.parse_map(CORRIDOR)
    for name in ("out", "whole"):
        options = maze.MazeArgs(methods=("sac",), seeds=(1,), total_timesteps=30_000, run_dir=Path(name))
        maze.train_run(*maze.plan_runs(options, grid, AGENT_FLAGS), grid, ant=False)
    assert list(Path("out").glob("sac*")) == [run_dir]
    assert np.array_equal(*(np.load(next(Path(name).glob("*/visits.npy"))) for name in ("out", "whole")))
