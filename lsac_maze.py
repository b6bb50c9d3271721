"""Compare how methods explore: train each in a maze with two hidden goals, and plot where it went.

    python lsac_maze.py
    python lsac_maze.py --methods sac lsac --seeds 1 2 --map my_maze.txt --inverse-temperature 1e3

Any other flag is one of lsac_continuous_action.py's. It applies to every method, except where it defines the method.
"""

import contextlib
import hashlib
import io
import json
import math
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, cast

import gymnasium as gym
import mujoco
import numpy as np
import torch
import tyro
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from tqdm import tqdm

import lsac_continuous_action as lsac
from lsac_continuous_action import Args, exit_on_error, require

DEFAULT_MAP = """
###############
#...#.....#..G#
#.#####.#.#.###
#.......#.#...#
#.#####.#.###.#
#...#...#...#.#
#.#####.###.#.#
#.#.#..S..#.#.#
#.#.###.#####.#
#.#...#...#...#
#.###.#.#####.#
#...#.#.......#
###.#.#.#####.#
#G..#.....#...#
###############
"""
MAX_SIDE = 51  # cells
GOAL_RADIUS = 0.45  # as in Gymnasium-Robotics

# The agent has the main script's defaults, with smaller networks and fewer updates to save time.
SETTINGS: dict[str, Any] = {
    "hidden_dim": 64,
    "updates_per_step": 0.5,
    "diffusion_interval": 50_000,
    "eval_interval": 1_000_000,
    "eval_episodes": 1,
    "cuda": False,
}
RANDOM = lsac.PRESETS["sac"] | {"learning_starts": 2**53, "compile": False}  # a warm-up that never ends
Method = Literal[
    "random", "random-held", "sac", "dsac-t", "lsac-no-noise", "lsac-no-bonus", "lsac", "lsac-actor-per-chain"
]
METHODS: dict[Method, tuple[str, dict[str, Any]]] = {
    "random": ("Random actions", RANDOM | {"warmup_hold": 1}),
    "random-held": ("Random actions, held", RANDOM),
    "sac": ("SAC", lsac.PRESETS["sac"] | {"actor_per_chain": False}),
    "dsac-t": ("DSAC-T", lsac.PRESETS["dsac-t"] | {"actor_per_chain": False, "distributional": True}),
    "lsac-no-noise": ("LSAC without noise", {"inverse_temperature": math.inf}),
    "lsac-no-bonus": ("LSAC without our bonus", {"exploration_bonus": 0.0}),
    "lsac": ("LSAC with our bonus (default)", {}),
    "lsac-actor-per-chain": ("LSAC, one actor per chain (ours)", {"actor_per_chain": True}),
}


@dataclass
class MazeArgs:
    methods: tuple[Method, ...] = ("random", "random-held", "sac", "lsac-no-bonus", "lsac")  # what to compare
    seeds: tuple[int, ...] = (1, 2, 3)  # one run of each method for each
    total_timesteps: lsac.Count = 500_000  # simulator steps in each run
    hold_steps: lsac.Count = 64  # simulator steps for which random-held keeps an action
    run_dir: Path = Path("runs/maze")  # for the runs, the figures and summary.json
    map: Path | None = None  # your own map, one row a line: # wall, . free, S start, G goal
    ant: bool = False  # AntMaze instead of PointMaze
    jobs: int | None = None  # runs at a time, by default one for each core


# ------------------------------------------------------ The map ------------------------------------------------------
def read_map(path: Path) -> np.ndarray:
    with exit_on_error(f"cannot read {path}", "give --map a UTF-8 text file", OSError, UnicodeError):
        require(path.stat().st_size <= 100_000, f"{path} is too large: a map has at most {MAX_SIDE} cells a side")
        return parse_map(path.read_text("utf-8-sig"), str(path))


def parse_map(text: str, name: str = "the map") -> np.ndarray:
    """The map as an array of characters, or an error that names the line and column."""
    require(not text.lstrip().startswith("["), f"{name} is a list of lists; write one row a line, such as #S..G#")
    lines = [line.rstrip() for line in text.upper().rstrip().split("\n")]
    skipped = next((i for i, line in enumerate(lines) if line), 0)
    rows = lines[skipped:]

    def format_location(row: int, column: int) -> str:
        return f"{name}, line {skipped + row + 1}, column {column + 1}"

    for r, row in enumerate(rows):
        end = format_location(r, len(row) - 1)
        require(max(r, len(row) - 1) < MAX_SIDE, f"{end}: a map has at most {MAX_SIDE} cells a side")
        for c, cell in enumerate(row):
            require(cell in "#.SG", f"{format_location(r, c)}: unknown character {cell!r}; use # . S or G")
        width = len(rows[0])
        require(
            len(row) == width, f"{format_location(r, min(len(row), width))}: {len(row)} cells in this row, not {width}"
        )
    grid = np.array([list(row) for row in rows], str)
    for r, c in np.argwhere(grid != "#"):
        require(
            0 < r < len(rows) - 1 and 0 < c < width - 1, f"{format_location(r, c)}: the border is open; close it with #"
        )
    starts, goals = np.argwhere(grid == "S"), np.argwhere(grid == "G")
    require(len(starts), f"{name} has no start: mark one cell with S")
    require(len(starts) == 1, f"{format_location(*starts[-1])}: a second start; keep one S")
    require(len(goals), f"{name} has no goal: mark a cell with G")
    reachable = compute_distances(grid)
    for r, c in goals:
        require(
            (r, c) in reachable, f"{format_location(r, c)}: this goal cannot be reached from the start; remove a wall"
        )
    return grid


def compute_distances(grid: np.ndarray) -> dict[tuple[int, int], int]:
    """Moves from the start to each cell that can be reached."""
    queue = [(r, c) for r, c in np.argwhere(grid == "S")]
    distances = dict.fromkeys(queue, 0)
    for r, c in queue:
        for cell in ((r - 1, c), (r + 1, c), (r, c - 1), (r, c + 1)):
            if grid[cell] != "#" and cell not in distances:
                distances[cell] = distances[r, c] + 1
                queue.append(cell)
    return distances


# -------------------------------------------------- The environment --------------------------------------------------
class HiddenGoalMaze(gym.Env):
    """Gymnasium-Robotics' maze with every goal active and none observed. Reaching one pays 1 and ends the episode."""

    def __init__(self, grid: np.ndarray, ant: bool, render_mode: str | None = None) -> None:
        with contextlib.redirect_stderr(io.StringIO()):  # on import, it prints a notice about other environments
            import_module("gymnasium_robotics")
        cells = [[{"#": 1, ".": 0, "S": "r", "G": "g"}[cell] for cell in row] for row in grid]
        env_id = "AntMaze_UMaze-v5" if ant else "PointMaze_UMaze-v3"
        self.simulator = cast(Any, gym.make(env_id, maze_map=cells, render_mode=render_mode).unwrapped)
        os.remove(self.simulator.tmp_xml_file_path)
        self.ant = ant
        self.shape = grid.shape
        self.cell_size = self.simulator.maze.maze_size_scaling
        self.goals = [self.simulator.maze.cell_rowcol_to_xy(cell).tolist() for cell in np.argwhere(grid == "G")]
        self.render_mode = render_mode
        self.metadata = self.simulator.metadata
        self.action_space = self.simulator.action_space
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset()[0].shape, np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        state, _ = self.simulator.reset(seed=seed)
        if self.ant:  # the maze moves the ant's x and y to achieved_goal
            return np.concatenate([state["achieved_goal"], state["observation"]]), {}
        return state["observation"], {}

    def step_point(self, action: np.ndarray) -> np.ndarray:
        """PointEnv.step without its two extra physics passes, which take most of its time."""
        point = self.simulator.point_env
        point.data.qvel = point.data.qvel.clip(-5, 5)
        point.data.ctrl = action
        mujoco.mj_step(point.model, point.data)
        return np.concatenate([point.data.qpos, point.data.qvel])

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs = self.simulator.ant_env.step(action)[0] if self.ant else self.step_point(action)  # it begins with x and y
        x, y = obs[:2].tolist()
        goal = next((index for index, xy in enumerate(self.goals) if math.dist(xy, (x, y)) <= GOAL_RADIUS), -1)
        row = self.shape[0] / 2 - y / self.cell_size  # in cells from the top left
        column = self.shape[1] / 2 + x / self.cell_size
        return obs, float(goal >= 0), goal >= 0, False, {"visit": (row, column, goal)}

    def render(self) -> Any:
        return self.simulator.render()

    def close(self) -> None:
        self.simulator.close()


def save_spread(run_dir: Path, name: str, maze: HiddenGoalMaze, obs: np.ndarray) -> None:
    """Store the checkpoint's standard deviation of Q over chains, for `obs` moved to each point of a fine grid."""
    height, width = maze.shape
    rows, columns = (np.mgrid[: 4 * height, : 4 * width].reshape(2, -1) + 0.5) / 4
    states = np.tile(obs, (len(rows), 1))
    states[:, 0] = (columns - width / 2) * maze.cell_size
    states[:, 1] = (height / 2 - rows) * maze.cell_size
    actor = lsac.load_actor(run_dir)
    q, _ = lsac.load_critic(run_dir)(states, [actor.act(state) for state in states])
    step = lsac.load_checkpoint(run_dir)["progress"][0]
    np.savez(run_dir / f"spread-{name}.npz", spread=q.std(0).reshape(4 * height, 4 * width), step=step)


class RecordVisits(gym.Wrapper):
    """Writes each step's (row, column, goal or -1) to a memory-mapped file, so that a resumed run has them all."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        self.args = args
        self.run_dir = Path(str(args.run_dir))
        self.visits: Any = None
        self.step_index = 0
        if args.resume:  # the interrupted episode is replayed from its start
            progress = lsac.Progress(*lsac.load_checkpoint(args.resume)["progress"])
            self.step_index = progress.step - progress.episode_length

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        if self.visits is None:  # the run directory is locked by now
            shape = (self.args.total_timesteps + self.args.action_repeat, 3)
            mode: Any = "r+" if self.args.resume else "w+"
            self.visits = np.lib.format.open_memmap(self.run_dir / "partial.npy", mode, np.float32, shape)
        has_checkpoint = self.step_index >= self.args.checkpoint_interval + self.args.action_repeat
        if self.args.num_chains > 1 and has_checkpoint and not (self.run_dir / "spread-early.npz").exists():
            save_spread(self.run_dir, "early", cast(HiddenGoalMaze, self.unwrapped), obs)
        return obs, info

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.visits[self.step_index] = result[-1]["visit"]
        self.step_index += 1
        return result


# ------------------------------------------------------ The runs ------------------------------------------------------
@dataclass
class MazeRun:
    args: Args
    label: str  # the method's title, and the user's flags that took effect on it

    @property
    def path(self) -> Path:
        return Path(str(self.args.run_dir))


def compute_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def plan_runs(maze: MazeArgs, grid: np.ndarray, flags: list[str]) -> list[MazeRun]:
    """A run's directory is named after all its settings, so a changed setting makes a new run."""
    given = {word.split("=")[0].removeprefix("--").removeprefix("no-").replace("-", "_") for word in flags}
    reserved = " and ".join(map(lsac.format_flag, sorted(given & {"env_id", "exp_name", "seed", "resume"})))
    require(not reserved, f"the maze sets {reserved} itself: see --map, --methods, --seeds and --run-dir")
    defaults: dict[str, Any] = SETTINGS | {
        "env_id": f"{'Ant' if maze.ant else 'Point'}Maze_{compute_digest(grid.tolist())}-v0",
        "action_repeat": 2 if maze.ant else 8,
        "total_timesteps": maze.total_timesteps,
        "checkpoint_interval": max(1, maze.total_timesteps // 10),
    }
    shared = lsac.parse_args(flags, **defaults)
    for name in given:
        is_fixed = all(name in METHODS[method][1] for method in maze.methods)
        require(not is_fixed, f"{lsac.format_flag(name)} defines {' and '.join(maze.methods)}, so it cannot be changed")
    runs = []
    for method in dict.fromkeys(maze.methods):
        title, settings = METHODS[method]
        if method == "random-held":
            title += f" for {maze.hold_steps} steps"
            settings = settings | {"warmup_hold": maze.hold_steps}
        args = replace(shared, exp_name=method, **settings)
        plain = asdict(Args(**defaults | settings))
        changed = [name for name in plain if name in given and plain[name] != getattr(args, name)]
        changed = [name for name in changed if name not in lsac.RunArgs.__annotations__ and "random" not in method]
        if changed:
            title = title.removesuffix(" with our bonus (default)")
        label = "\n".join([title, *(f"{name}={getattr(args, name)}" for name in changed)])
        for seed in dict.fromkeys(maze.seeds):
            seeded = replace(args, seed=seed)
            run_dir = maze.run_dir / f"{method}__{seed}__{compute_digest(asdict(seeded))}"
            runs.append(MazeRun(replace(seeded, run_dir=str(run_dir)), label))
    return runs


training_lock = threading.Lock()  # held by a worker while it trains


def start_worker() -> None:
    """Make a worker save at a signal, and also when its parent has been killed."""

    def stop_after_parent() -> None:
        cast(Any, multiprocessing.parent_process()).join()
        lsac.stop_signals.append(signal.SIGTERM)
        with training_lock:
            os._exit(1)

    lsac.install_signal_handlers()
    threading.Thread(target=stop_after_parent, daemon=True).start()
    torch.set_num_threads(1)


def train_run(run: MazeRun, grid: np.ndarray, ant: bool) -> None:
    """Start or resume one run, in a worker process. visits.npy marks it as finished."""
    args = replace(run.args, resume=str(run.path) if (run.path / "checkpoint.pt").exists() else None)
    if args.env_id not in gym.registry:
        time_limit = (100 if ant else 30) * max(compute_distances(grid).values())
        options = {"grid": grid, "ant": ant}
        gym.register(args.env_id, "lsac_maze:HiddenGoalMaze", max_episode_steps=time_limit, kwargs=options)
    with training_lock, contextlib.redirect_stderr(io.StringIO()):  # the parent draws the only progress bar
        if lsac.stop_signals:
            return
        lsac.train(args, wrap=lambda env: RecordVisits(env, args))
        if args.num_chains > 1:
            with HiddenGoalMaze(grid, ant) as maze:
                save_spread(run.path, "late", maze, maze.reset(seed=0)[0])
        np.save(run.path / "complete.npy", np.load(run.path / "partial.npy")[: args.total_timesteps])
        (run.path / "complete.npy").replace(run.path / "visits.npy")
        (run.path / "partial.npy").unlink()


def train_runs(runs: list[MazeRun], grid: np.ndarray, maze: MazeArgs) -> None:
    """At a signal or an error, every worker saves its run and exits before this returns."""
    pending_runs = [run for run in runs if not (run.path / "visits.npy").exists()]
    lsac.install_signal_handlers()
    pool = ProcessPoolExecutor(maze.jobs or torch.get_num_threads(), multiprocessing.get_context("spawn"), start_worker)
    pending = {pool.submit(train_run, run, grid, maze.ant) for run in pending_runs}
    try:
        with tqdm(total=len(pending), unit="run", disable=None) as bar:
            while pending and not lsac.stop_signals:
                finished, pending = wait(pending, timeout=0.2, return_when=FIRST_EXCEPTION)
                for future in finished if not lsac.stop_signals else ():
                    future.result()
                    bar.update()
    finally:
        for worker in multiprocessing.active_children() if pending else ():
            worker.terminate()
        pool.shutdown(cancel_futures=True)
    if lsac.stop_signals:
        print("Stopped. The same command resumes.")
        sys.exit(128 + lsac.stop_signals[0])


# ---------------------------------------------------- The results ----------------------------------------------------
def get_cell_indices(visits: np.ndarray, grid: np.ndarray) -> np.ndarray:
    return visits[:, 0].astype(int) * grid.shape[1] + visits[:, 1].astype(int)


def compute_coverage(visits: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """The share of the reachable cells that have been visited, after each step."""
    reachable = [row * grid.shape[1] + column for row, column in compute_distances(grid)]
    cells, first_steps = np.unique(get_cell_indices(visits, grid), return_index=True)
    return np.bincount(first_steps[np.isin(cells, reachable)], minlength=len(visits)).cumsum() / len(reachable)


def summarise_run(args: Args, visits: np.ndarray, grid: np.ndarray) -> dict[str, Any]:
    shares = np.unique(get_cell_indices(visits, grid), return_counts=True)[1] / len(visits)
    arrivals = [np.flatnonzero(visits[:, 2] == goal) for goal in range((grid == "G").sum())]
    return {
        "method": args.exp_name,
        "seed": args.seed,
        "coverage": float(compute_coverage(visits, grid)[-1]),
        "effective_cells": float(np.exp(-(shares * np.log(shares)).sum())),
        "goals_found": sum(len(steps) > 0 for steps in arrivals),
        "first_goal_steps": [int(steps[0]) + 1 if len(steps) else None for steps in arrivals],  # in reading order
    }


def print_table(summary: list[dict[str, Any]]) -> None:
    print(f"{'method':22}{'seed':>6}{'coverage':>10}{'effective cells':>17}{'goals':>7}  first reached at step")
    for run in summary:
        steps = ", ".join(str(step or "never") for step in run["first_goal_steps"])
        numbers = f"{run['seed']:6}{run['coverage']:10.0%}{run['effective_cells']:17.1f}{run['goals_found']:7}"
        print(f"{run['method']:22}{numbers}  {steps}")


def draw_map(axes: Axes, values: np.ndarray, scale: LogNorm, grid: np.ndarray) -> Any:
    """Draw `values` below the walls, the start and the goals. Returns their image, for a colour bar."""
    options: dict[str, Any] = {"extent": (0, grid.shape[1], grid.shape[0], 0), "interpolation": "nearest"}
    image = axes.imshow(np.ma.masked_equal(values, 0), "plasma_r", scale, **options)
    axes.imshow(np.ma.masked_equal(grid == "#", False), ListedColormap(["#3b4252"]), **options)
    for cell, marker, colour, label in (("S", "o", "white", "start"), ("G", "^", "#1b9e77", "goal")):
        y, x = np.argwhere(grid == cell).T + 0.5
        axes.scatter(x, y, 900 / max(grid.shape), colour, marker=marker, edgecolors="black", label=label)
    axes.set(xticks=[], yticks=[])
    return image


def compute_density(visits: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """The share of the steps in each bin of a grid that is finer than the map."""
    height, width = grid.shape
    bins_per_cell = max(1, 45 // max(grid.shape))
    bins = bins_per_cell * height, bins_per_cell * width
    return np.histogram2d(visits[:, 0], visits[:, 1], bins, ((0, height), (0, width)))[0] / len(visits)


def plot_density(visits: dict[str, list[np.ndarray]], summaries: dict[str, list[dict]], grid: np.ndarray) -> Figure:
    column_count = len(visits) if len(visits) <= 5 else 4
    row_count = math.ceil(len(visits) / column_count)
    panel_height = 2.8 * min(grid.shape[0] / grid.shape[1], 2) + 0.8
    figure = Figure((2.9 * column_count + 1, panel_height * row_count), layout="constrained")
    densities = {label: compute_density(np.concatenate(runs), grid) for label, runs in visits.items()}
    highest = max(density.max() for density in densities.values())
    for index, (label, density) in enumerate(densities.items()):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        image = draw_map(axes, density, LogNorm(highest / 1e4, highest), grid)
        runs = summaries[label]
        cells = np.mean([run["effective_cells"] for run in runs])
        complete_count = sum(None not in run["first_goal_steps"] for run in runs)
        axes.set_title(label, fontsize=10.5)
        axes.set_xlabel(f"{cells:.1f} effective cells; all goals in {complete_count} of {len(runs)}", fontsize=9)
    figure.colorbar(image, ax=figure.axes, shrink=0.8, extend="min", label="share of steps (white: never visited)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def plot_spread(run: MazeRun, grid: np.ndarray) -> Figure:
    """For one run, where it had been and where its chains disagreed, early and late."""
    snapshots = [np.load(path) for path in sorted(run.path.glob("spread-*.npz"))]
    visits = np.load(run.path / "visits.npy")
    figure = Figure((3.4 * len(snapshots) + 1, 6.6), layout="constrained")
    panels = figure.subplots(2, len(snapshots), squeeze=False)
    for (top, bottom), snapshot in zip(panels.T, snapshots, strict=True):
        density = compute_density(visits[: snapshot["step"]], grid)
        density_image = draw_map(top, density, LogNorm(1e-5, 1e-1), grid)
        spread = snapshot["spread"] / np.median(snapshot["spread"])
        spread_image = draw_map(bottom, spread, LogNorm(0.2, 5), grid)
        top.set_title(f"after {snapshot['step']:,} steps", fontsize=10.5)
    figure.colorbar(density_image, ax=panels[0], label="share of steps")
    figure.colorbar(spread_image, ax=panels[1], extend="both", label="chains' spread of Q / its median")
    figure.suptitle(f"{run.label}, seed {run.args.seed}", fontsize=10.5)
    return figure


def plot_coverage(visits: dict[str, list[np.ndarray]], grid: np.ndarray) -> Figure:
    figure = Figure((7, 4.6), layout="constrained")
    axes = figure.add_subplot(xlabel="simulator steps", ylabel="reachable cells visited (%)", ylim=(0, 101))
    for index, (label, runs) in enumerate(visits.items()):
        steps = np.linspace(1, len(runs[0]), 200).astype(int)
        curves = np.array([100 * compute_coverage(run, grid)[steps - 1] for run in runs])
        resampled = np.random.default_rng(0).choice(curves, (1000, len(curves))).mean(1)
        colour = f"C{index}"
        axes.plot(steps, curves.mean(0), color=colour, label=label)
        axes.fill_between(steps, *np.percentile(resampled, (2.5, 97.5), axis=0), color=colour, alpha=0.15, linewidth=0)
    axes.set_title(f"Mean and 95% bootstrap interval over seeds (n = {len(runs)})", fontsize=10)
    axes.margins(x=0)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def main() -> None:
    maze, flags = tyro.cli(MazeArgs, description=__doc__, return_unknown_args=True)
    lsac.validate_flags(maze)
    require(maze.methods and maze.seeds, "--methods and --seeds each need at least one value")
    require(maze.jobs is None or maze.jobs >= 1, "--jobs must be at least 1")
    grid = read_map(maze.map) if maze.map else parse_map(DEFAULT_MAP)
    runs = plan_runs(maze, grid, flags)
    train_runs(runs, grid, maze)

    visits: dict[str, list[np.ndarray]] = {}
    summaries: dict[str, list[dict]] = {}
    for run in runs:
        run_visits = np.load(run.path / "visits.npy")
        visits.setdefault(run.label, []).append(run_visits)
        summaries.setdefault(run.label, []).append(summarise_run(run.args, run_visits, grid))
    summary = [row for rows in summaries.values() for row in rows]
    (maze.run_dir / "summary.json").write_text(json.dumps(summary, indent=1))
    plot_density(visits, summaries, grid).savefig(maze.run_dir / "density.png", dpi=130)
    plot_coverage(visits, grid).savefig(maze.run_dir / "coverage.png", dpi=130)
    chain_runs = sorted((run for run in runs if run.args.num_chains > 1), key=lambda run: run.args.exp_name != "lsac")
    if chain_runs:
        plot_spread(chain_runs[0], grid).savefig(maze.run_dir / "spread.png", dpi=110)
    print_table(summary)
    print(f"The figures and summary.json are in {maze.run_dir}")


if __name__ == "__main__":
    main()
