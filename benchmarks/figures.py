"""Draws the double well in docs/algorithm.md, and compares a run's synthetic transitions with the simulator."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from matplotlib.figure import Figure

import lsac_continuous_action as lsac


@dataclass
class Args:
    run: tyro.conf.Positional[Path]  # a finished run on Hopper, Walker2d or HalfCheetah
    out: Path = Path("docs/figures")  # the output directory


def plot_double_well() -> Figure:
    figure = Figure((9, 3), layout="constrained")
    landscape, *panels = figure.subplots(1, 3, sharey=True, width_ratios=(1, 2, 2))
    psi = torch.linspace(-1.6, 1.6, 100)
    landscape.plot((psi**2 - 1) ** 2, psi, "black")
    landscape.set(xlabel="loss (ψ² − 1)²", ylabel="weight ψ")
    for axes, beta, title in zip(panels, (np.inf, 2.5), ("4 chains, no noise", "4 chains, β = 2.5"), strict=True):
        torch.manual_seed(1)
        psi = torch.linspace(0.2, 1.6, 4)
        path = []
        sampler = lsac.AdaptiveLangevin([psi], 0.005, beta, a=0)
        for _ in range(6000):
            path.append(psi.tolist())
            psi.grad = 4 * psi * (psi**2 - 1)
            sampler.step()
        axes.plot(path, linewidth=0.6)
        axes.set(title=title, xlabel="step")
    return figure


def simulate_steps(env_id: str, obs: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """The simulator's (r, s′ − s, d) for each (s, a). These tasks observe their whole state but for the x position."""
    env = lsac.make_env(env_id)
    outcomes = []
    body: Any = env.unwrapped
    for s, a in zip(obs, actions, strict=True):
        env.reset(seed=0)
        body.set_state(np.r_[0, s[: body.model.nq - 1]], s[body.model.nq - 1 :])
        next_obs, reward, done, *_ = env.step(a)
        outcomes.append([reward, *next_obs - s, done])
    return np.array(outcomes)


def compare_transitions(run: Path) -> Figure:
    """The synthetic rows are those in the checkpoint, so their actions include all moves since the last refit."""
    checkpoint = lsac.load_checkpoint(run)
    scaler = lsac.load_actor(run).scaler
    env_id = checkpoint["args"]["env_id"]
    n, k = checkpoint["dims"]
    usable = env_id.startswith(("Hopper", "Walker2d", "HalfCheetah")) and checkpoint["args"]["synthetic_ratio"]
    lsac.require(usable, "name a run on Hopper, Walker2d or HalfCheetah that has synthetic rows")
    figure = Figure((10, 3.2), layout="constrained")
    panels = figure.subplots(1, 3)
    for name, colour in (("real", "C0"), ("synthetic", "C1")):
        rows = torch.cat(checkpoint["agent"][f"{name}._extra_state"][1]).numpy()
        rows = np.random.default_rng(0).choice(rows, 2000)
        obs, stored = rows[:, :n] + scaler.origin.numpy(), rows[:, n + k :]
        true = simulate_steps(env_id, obs, rows[:, n : n + k])
        error = np.abs(stored - true)[:, :-1] / scaler.mean_and_std[1, n + k : -1].numpy()
        print(
            f"{name}: median error in standard deviations: s′ − s {np.median(error[:, 1:]):.3f}, "
            f"r {np.median(error[:, 0]):.3f}; wrong d {np.mean(stored[:, -1] != true[:, -1]):.2%}; "
            f"terminal {stored[:, -1].mean():.2%}"
        )
        style = {"s": 3, "color": colour, "alpha": 0.5, "linewidths": 0}
        panels[0].scatter(obs[:, 0], obs[:, n // 2 + 1], label=name, **style)
        panels[1].scatter(obs[:, n // 2], stored[:, 0], **style)
    panels[2].scatter(true[:, -2], stored[:, -2], **style)
    panels[2].axline((0, 0), slope=1, color="black", linewidth=0.5)
    panels[0].set(xlabel="height", ylabel="vertical speed")
    panels[0].legend(markerscale=4)
    panels[1].set(xlabel="forward speed", ylabel="reward", title=env_id)
    panels[2].set(xlabel="change in the foot's speed, simulated", ylabel="generated")
    return figure


if __name__ == "__main__":
    args = tyro.cli(Args, description=__doc__)
    args.out.mkdir(parents=True, exist_ok=True)
    compare_transitions(args.run).savefig(args.out / "synthetic.png", dpi=110)
    plot_double_well().savefig(args.out / "double-well.png", dpi=110)
