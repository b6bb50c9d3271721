"""Langevin Soft Actor-Critic (LSAC; Ishfaq, Wang, Islam and Precup, ICLR 2025, arXiv:2501.17827).

    python lsac_continuous_action.py --env-id Hopper-v4     # train
    python lsac_continuous_action.py --resume runs/NAME     # resume; add --eval-only to evaluate the policy

LSAC is SAC with another way to learn the critic:
1. A critic predicts a Gaussian over the soft return, not only its mean           (Critic, compute_gaussian_loss)
2. Its weights are sampled by Langevin Monte Carlo, not optimised                 (AdaptiveLangevin)
3. Several chains sample in parallel, and each actor update draws one of them     (StackedMLP, update_actor)
4. Part of each batch comes from a diffusion model, after gradient ascent on Q    (Diffusion, sample_batch)

What is marked "ours" is not in the paper, and --preset paper turns it off. Above all, our chains fit one target, the
actor follows their mean, and their spread is an exploration bonus while rewards are sparse (compute_target).

Shapes: C chains, 2 twin critics in a chain, B rows in a batch, and G batches: 1 if the chains share it, otherwise C.
"""

import copy
import errno
import json
import math
import operator
import os
import random
import re
import shlex
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, fields
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple, Self, cast

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock
from gymnasium.spaces import Box, flatdim, flatten
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor, nn
from tqdm import tqdm


# ------------------------------------------------------- Flags -------------------------------------------------------
def parse_with(parse: Callable[[str], Any], metavar: str) -> Any:
    """A type annotation that tells tyro how to read a flag's text."""
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar=metavar,
        instance_from_str=lambda words: parse(words[0]),
        is_instance=lambda value: True,
        str_from_instance=lambda value: [str(value)],
    )


# A flag's type states its range.
JsonObject = Annotated[dict, parse_with(json.loads, "JSON")]
Integer = Annotated[int, parse_with(float, "INT")]  # so that it may be typed as 1e6
Count = Annotated[Integer, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(gt=0, le=1)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0)]


@dataclass
class TaskArgs:
    """What identifies a run."""

    env_id: str = "Hopper-v4"  # a Gymnasium id, dm_control/cheetah-run-v0, or my_module:MyEnv-v0
    env_kwargs: JsonObject = field(default_factory=dict)  # arguments of gymnasium.make, as a JSON object
    action_repeat: Count = 1  # simulator steps for each action; every step count is in simulator steps
    exp_name: str = Path(__file__).stem  # the name under which reports group this run
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1  # one seed gives one run
    seed_bits: tyro.conf.Suppress[int] = 31  # size of an episode's seed, which some simulators store as int32

    def __post_init__(self) -> None:
        validate_flags(self)


@dataclass
class RunArgs(TaskArgs):
    """The flags that may change when a run is resumed."""

    total_timesteps: Count = 1_000_000  # simulator steps, warm-up included
    run_dir: str | None = None  # the run directory, by default a new one under runs/
    resume: str | None = None  # resume the run in this directory, with the flags that it started with
    eval_only: bool = False  # with --resume: evaluate the stored policy and exit
    eval_interval: Count = 5_000  # steps between evaluations
    eval_episodes: Annotated[Integer, Field(ge=0, le=100_000)] = 5  # in an evaluation; 0 builds no second environment
    checkpoint_interval: Count = 50_000  # steps between checkpoints
    capture_video: bool = False  # record the first episode of each evaluation
    tensorboard: bool = False  # write TensorBoard event files into the run directory
    track: bool = False  # send the config, script, metrics and videos to wandb
    wandb_project_name: str = "lsac"  # the wandb project
    wandb_entity: str | None = None  # the wandb user or team
    cuda: bool = True  # train on the GPU, if there is one
    compile: bool = True  # compile the update, if torch.compile works on this machine
    bf16: bool = True  # multiply hidden layers in bfloat16, if the hardware has it
    torch_deterministic: bool = True  # sets torch.backends.cudnn.deterministic


@dataclass
class Args(RunArgs):
    """The method."""

    preset: Literal["lsac", "paper", "sac", "dsac-t"] = "lsac"  # a named set of defaults; other flags override it

    buffer_size: Count = 1_000_000  # real transitions kept
    learning_starts: Count = 2_500  # steps of random actions before the first update
    updates_per_step: Annotated[Weight, Field(gt=0)] = 1.0  # critic updates per action; 0.05 is one every 20
    update_interval: Count = 32  # actions between rounds of updates; consecutive updates keep the CPU's caches warm
    batch_size: Count = 128  # rows in a batch
    hidden_dim: Count = 128  # width of the actor's and the critics' hidden layers
    num_layers: Annotated[Count, Field(le=100)] = 2  # number of those layers
    gamma: Fraction = 0.99  # discount factor per action
    tau: Rate = 0.03  # rate at which the target critics follow the critics
    target_network_frequency: Count = 1  # critic updates per target update
    distributional: bool = True  # fit a Gaussian over the return; otherwise only its mean, by squared error
    policy_lr: Rate = 1e-3  # Adam's step size for the actor and alpha
    policy_frequency: Count = 2  # critic updates per actor update
    autotune: bool = True  # tune the entropy weight alpha
    alpha: Weight = 0.2  # alpha under --no-autotune, in the environment's reward units
    target_entropy_scale: Weight = 0.5  # the target entropy is minus this times the action dimension

    num_chains: Count = 2  # Langevin chains, each a twin pair of critics
    critic_optimizer: Literal["langevin", "adam"] = "langevin"  # sample the critics' weights, or optimise them
    q_lr: Rate = 1e-3  # the critics' step size eta
    inverse_temperature: Positive = 1e5  # beta: smaller is noisier, and inf turns the noise off
    bias_factor: Weight = 1.0  # a, the weight of the adaptive drift; 0 is plain Langevin Monte Carlo
    max_grad_norm: Positive = 0.7  # each critic's gradient is clipped to this norm; inf turns clipping off

    synthetic_ratio: Fraction = 0.125  # share of each critic batch that is generated; 0 builds no diffusion model
    action_gradient_lr: Weight = 0.003  # step size of a synthetic action's gradient ascent on Q; 0 turns it off
    diffusion_interval: Count = 5_000  # steps between refits, each of which refills the synthetic buffer
    diffusion_steps: Count = 250  # gradient steps in a refit
    diffusion_hidden_dim: Count = 128  # width of the diffusion model
    synthetic_size: Count = 4_096  # rows in the synthetic buffer, raised to those of one update if fewer

    shared_target: bool = True  # ours: all chains fit one batch to one target, and the actor follows their mean
    exploration_bonus: Weight = 0.5  # ours: weight of the chains' spread in the reward; needs --shared-target
    adapt_to_sparsity: bool = True  # ours: the sparser the rewards, the more bonus and the less the twins' minimum
    recency: Annotated[Count, Field(le=100)] = 2  # ours: if episodes terminate, replay the newest of this many draws
    sine_frequency: Weight = 3.0  # ours: of one twin's first layer, for up to 10 observations and actions; 0 is ReLU
    center_rewards: bool = True  # ours: remove a constant from rewards whose mean is far above their deviation
    bound_synthetic: bool = True  # ours: keep a synthetic row's next value within the range of the batch's real rows
    bound_outcomes: bool = True  # ours: keep its reward and termination within the range of its nearest real rows
    weight_synthetic: bool = True  # ours: lower the synthetic rows' weight while their errors exceed the real rows'
    warmup_hold: Count | None = None  # ours: steps to hold a warm-up action; by default the state's time constant
    actor_per_chain: bool = False  # ours: each chain has its own actor and target, and each episode follows one

    def __post_init__(self) -> None:
        super().__post_init__()
        self.shared_target = self.shared_target and self.num_chains > 1 and not self.actor_per_chain
        self.exploration_bonus = self.exploration_bonus if self.shared_target else 0.0
        self.batch_count = 1 if self.shared_target else self.num_chains  # G
        self.synthetic_rows = math.ceil(self.synthetic_ratio * self.batch_size)  # in each batch
        self.synthetic_size = max(self.synthetic_size, self.batch_count * self.synthetic_rows)


NO_ADDITIONS = {
    "shared_target": False,
    "exploration_bonus": 0.0,
    "adapt_to_sparsity": False,
    "recency": 1,
    "sine_frequency": 0.0,
    "center_rewards": False,
    "bound_synthetic": False,
    "bound_outcomes": False,
    "weight_synthetic": False,
    "warmup_hold": 1,
}
AUTHORS_SIZES = {"num_chains": 10, "hidden_dim": 256, "num_layers": 3, "batch_size": 256, "synthetic_ratio": 0.5}
AUTHORS_RATES = {"tau": 0.005, "target_network_frequency": 2, "q_lr": 1e-3, "policy_lr": 1e-4, "policy_frequency": 2}
AUTHORS_OTHERS = {"learning_starts": 1_000, "diffusion_interval": 10_000, "target_entropy_scale": 1.0}
DSAC_T = {
    "num_chains": 1,
    "critic_optimizer": "adam",
    "synthetic_ratio": 0.0,
    "adapt_to_sparsity": False,
    "sine_frequency": 0.0,
}
PRESETS: dict[str, dict[str, Any]] = {
    "lsac": {},
    "paper": NO_ADDITIONS | AUTHORS_SIZES | AUTHORS_RATES | AUTHORS_OTHERS,
    "dsac-t": DSAC_T,
    "sac": DSAC_T | {"distributional": False},
}


def validate_flags(args: Any) -> None:
    """Check each flag against its type's range, and convert it to that type."""
    for flag in fields(args):
        value = getattr(args, flag.name)
        try:
            setattr(args, flag.name, TypeAdapter(cast(Any, flag.type)).validate_python(value))
        except ValidationError as error:
            sys.exit(f"error: {format_flag(flag.name)} {value}: {error.errors()[0]['msg']}")


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require(condition: object, problem: str) -> None:
    """Exit with one line, and no traceback, unless `condition` holds."""
    if not condition:
        sys.exit(f"error: {problem}")


@contextmanager
def exit_on_error(problem: str, advice: str, *errors: type[Exception]) -> Iterator[None]:
    """Turn the listed exceptions into one line that gives their cause and `advice`."""
    try:
        yield
    except errors as error:
        cause = str(error).strip().split("\n")[0]
        sys.exit(f"error: {problem} ({cause}); {advice}")


# ---------------------------------------------------- Environment ----------------------------------------------------
class FlatEnv(gym.Wrapper):
    """An environment as the agent sees it: flat float64 observations, flat actions in [-1, 1], finite values."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        box: Any = env.action_space
        is_continuous = isinstance(box, Box) and np.issubdtype(box.dtype, np.floating)
        is_bounded = is_continuous and np.abs([box.low, box.high]).max() < 1e9  # larger bounds stand for infinity
        require(is_bounded, f"the actions are {box}, but LSAC needs continuous, bounded ones: a float Box within 1e9")
        self.low = box.low.astype(float)
        self.high = box.high.astype(float)
        self.action_space = Box(-1, 1, (flatdim(box),))
        self.observation_space = Box(-np.inf, np.inf, (flatdim(env.observation_space),), np.float64)
        self.simulator_steps = 0  # in this episode

    def flatten_obs(self, obs: Any) -> np.ndarray:
        obs = np.array(flatten(self.env.observation_space, obs), np.float64)
        expected = self.observation_space.shape
        require(obs.shape == expected, f"an observation has the shape {obs.shape}; observation_space has {expected}")
        require(np.isfinite(obs).all(), f"the observation is not finite at step {self.simulator_steps} of an episode")
        return obs

    def reset(self, **options: Any) -> Any:
        self.simulator_steps = 0
        obs, info = self.env.reset(**options)
        return self.flatten_obs(obs), info

    def step(self, action: np.ndarray) -> Any:
        action = self.low + (np.reshape(action, self.low.shape) + 1) / 2 * (self.high - self.low)
        action = action.clip(self.low, self.high).astype(self.env.action_space.dtype)
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.simulator_steps += 1
        reward = float(np.asarray(reward).item())  # some environments return an array of shape (1,)
        require(math.isfinite(reward), f"the reward is not finite at step {self.simulator_steps} of an episode")
        return self.flatten_obs(obs), reward, bool(terminated), bool(truncated), info


Wrap = Callable[[gym.Env], gym.Env]


def make_env(
    env_id: str, render: bool = False, action_repeat: int = 1, env_kwargs: dict | None = None, wrap: Wrap = gym.Wrapper
) -> gym.Env:
    """The agent's environment. `wrap` goes inside the action repeat, so it sees every simulator step."""
    # Of the warnings of Gymnasium's checker, only those about the old Gym API matter here.
    warnings.filterwarnings("ignore", ".*WARN: ")
    warnings.filterwarnings("error", ".*WARN: .*(old step API|was not a tuple|`Env.reset` can be passed)")
    options = dict(env_kwargs or {})
    if render:
        options["render_mode"] = "rgb_array"
        if sys.platform == "linux" and "DISPLAY" not in os.environ:
            os.environ.setdefault("MUJOCO_GL", "egl")
    is_dm_control = env_id.startswith("dm_control/")
    advice = "check --env-id and --env-kwargs" + render * " and --capture-video"
    advice += is_dm_control * ', and install the dmc extra: pip install ".[dmc]"'
    with exit_on_error(f"cannot make {env_id}", advice, gym.error.Error, ImportError, TypeError):
        env = gym.make(f"shimmy:{env_id}" if is_dm_control else env_id, **options)
    if is_dm_control:  # Shimmy gives the time step in milliseconds as the frame rate
        env.metadata["render_fps"] = 1 / env.get_wrapper_attr("dt")
    return gym.wrappers.RepeatAction(wrap(FlatEnv(env)), action_repeat)


# ------------------------------------------------------ Replay -------------------------------------------------------
class Transition(NamedTuple):
    """One step as arrays, or a batch of steps as tensors."""

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    discount: Any  # the target weighs the next value by γ · discount: 0 after a termination, otherwise 1


class Columns(NamedTuple):
    """The parts of a stored row (s, a, r, s′ − s, d). The diffusion model generates whole rows."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    obs_delta: Tensor
    terminated: Tensor


class ReplayBuffer(nn.Module):
    """A ring buffer of rows. It is a Module so that a checkpoint includes it."""

    def __init__(self, capacity: int, width: int) -> None:
        super().__init__()
        self.rows = torch.empty(capacity, width)
        self.added_count = 0
        self.added_tensor = torch.tensor(0)  # the same count, for the compiled update

    def add(self, rows: Tensor) -> None:
        self.added_count += len(rows)
        self.added_tensor.fill_(self.added_count)
        self.rows[self.get_latest_indices(len(rows))] = rows.to(self.rows.device, non_blocking=True)

    def get_latest_indices(self, row_count: int) -> Tensor:
        return torch.arange(self.added_count - row_count, self.added_count, device=self.rows.device) % len(self.rows)

    def draw_ages(self, *shape: int) -> Tensor:
        """Uniform over the filled rows. The newest row has the age 0."""
        size = self.added_tensor.clamp(1, len(self.rows))  # the lower bound is for Triton, which can trap on % 0
        return torch.randint(2**62, shape, device=self.rows.device) % size

    def get_rows(self, ages: Tensor) -> Tensor:
        return self.rows[(self.added_tensor - 1 - ages) % len(self.rows)]

    def get_extra_state(self) -> tuple[int, list[Tensor]]:
        """What state_dict() stores: the filled rows. By way of numpy, a slice is saved without the rest of `rows`."""
        chunks = self.rows[: self.added_count].split(2**16)
        return self.added_count, [torch.from_numpy(chunk.cpu().numpy()) for chunk in chunks]

    def set_extra_state(self, state: tuple[int, list[Tensor]]) -> None:
        self.added_count, chunks = state
        self.added_tensor.fill_(self.added_count)
        for destination in self.rows[: self.added_count].split(2**16):
            destination.copy_(chunks.pop(0))  # popped, so that memory never holds the buffer twice


class Scaler(nn.Module):
    """Converts between transitions, stored rows and the networks' units, by each column's running mean and variance."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.widths = [obs_dim, action_dim, 1, obs_dim, 1]
        self.center_rewards = args.center_rewards
        self.gamma = torch.tensor(args.gamma)
        self.offset = torch.zeros(1)  # see update_value_scale
        self.unit = torch.ones(1)
        self.mean_and_std = nn.Buffer(torch.zeros(2, sum(self.widths)))
        self.moments = nn.Buffer(torch.zeros(3, sum(self.widths), dtype=torch.float64, device="cpu"))
        # Rows hold s relative to the first s, so that float32 can tell 1e9 from 1e9 + 1.
        self.origin = nn.Buffer(torch.zeros(obs_dim, dtype=torch.float64, device="cpu"))

    def update(self, rows: np.ndarray) -> None:
        """Merge new rows into the running moments."""
        count, mean, variance = self.moments.numpy()
        # An outlier counts as 30 deviations at most, or one sensor glitch would set the scale of a whole run.
        median = np.median(rows, 0)
        deviation = np.maximum(np.quantile(abs(rows - median), 0.9, 0), np.sqrt(variance))
        limit = np.where(deviation > 0, 30 * deviation, np.inf)
        deltas = rows.clip(median - limit, median + limit) - mean
        count += len(rows)
        share = len(rows) / count
        mean += share * deltas.mean(0)
        variance += share * (deltas.var(0) - variance + (1 - share) * deltas.mean(0) ** 2)
        self.mean_and_std.copy_(torch.from_numpy(np.array([mean, np.sqrt(variance)])))
        self.update_value_scale()

    def split_columns(self, rows: Tensor) -> Columns:
        return Columns(*rows.split(self.widths, -1))

    def standardize(self, x: Tensor, limit: float = 10.0) -> Tensor:
        """For whole rows, or for observations, which are their first columns. A constant column is not scaled."""
        mean, std = self.mean_and_std[:, : x.shape[-1]]
        return ((x - mean) / torch.where(std > 0, std, 1)).clamp(-limit, limit)

    def standardize_obs(self, obs: np.ndarray) -> Tensor:
        """For observations as the environment returns them."""
        return self.standardize(torch.from_numpy((obs - self.origin.numpy()).astype(np.float32)))

    def update_value_scale(self) -> None:
        """Set the offset and the unit of values: Q in the environment's units is offset + unit · Q in the networks'.

        The unit is the root mean square of the rewards r − kV that the networks see, for the offset V and
        k = 1 − γ(1 − d). Subtracting a constant V from every value leaves the best policy unchanged.
        """
        mean, std = (self.split_columns(moment) for moment in self.mean_and_std)
        k_mean = 1 - self.gamma * (1 - mean.terminated)
        k_std = self.gamma * std.terminated
        k_rms = torch.hypot(k_mean, k_std).clamp(min=1e-6)
        # A constant V can cancel one part of the rewards. With no terminations, the two parts are their mean and std.
        constant = mean.reward * k_mean / k_rms
        varying = torch.hypot(std.reward, mean.reward * k_std / k_rms)
        # Ours: cancel what exceeds 3 times the varying part. Cancelling all of it slows HalfCheetah down.
        uncancelled = constant.clamp(-3 * varying, 3 * varying) if self.center_rewards else constant
        self.offset.copy_((constant - uncancelled) / k_rms)
        unit = torch.hypot(varying, uncancelled)
        self.unit.copy_(torch.where(unit > 0, unit, 1))

    def encode(self, transition: Transition) -> Tensor:
        """A transition as a row [1, width]."""
        obs, action, reward, next_obs, discount = transition
        row = np.concatenate([obs - self.origin.numpy(), action, [reward], next_obs - obs, [1 - discount]])
        return torch.from_numpy(row[None].astype(np.float32))

    def decode(self, rows: Tensor) -> Transition:
        """Rows as a batch of transitions in the networks' units."""
        columns = self.split_columns(rows)
        discount = 1 - columns.terminated[..., 0]
        return Transition(
            obs=self.standardize(columns.obs),
            action=columns.action,
            reward=(columns.reward[..., 0] - (1 - self.gamma * discount) * self.offset) / self.unit,
            next_obs=self.standardize(columns.obs + columns.obs_delta),
            discount=discount,
        )


# ----------------------------------------------------- Networks ------------------------------------------------------
class StackedMLP(nn.Module):
    """Independent networks whose matrices are stacked as [..., in, out], so that one batched product serves all."""

    def __init__(self, stack: tuple[int, ...], input_dim: int, output_dim: int, args: Args, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype  # of the hidden layers' products; bfloat16 is too coarse for the outputs
        sizes = [input_dim + 1, *[args.hidden_dim] * args.num_layers, output_dim]
        self.weights = nn.ParameterList((2 * torch.rand(*stack, m, n) - 1) / m**0.5 for m, n in pairwise(sizes))

    def multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        """x @ weight. bfloat16 has a high fixed cost, so float32 for small products saves a tenth of an update."""
        dtype = self.dtype if x.shape[-2] * weight.numel() >= 2**21 else torch.float32
        return x.to(dtype) @ weight.to(dtype)

    def activate_first_layer(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.relu(x)

    def apply_layers(self, x: Tensor, index: Tensor | slice | int) -> Tensor:
        """The outputs of the networks that `index` selects from the first dimension of the stack."""
        first, *others, head = (weight[index] for weight in self.weights.parameters(recurse=False))
        x = self.multiply(F.pad(x, (0, 1), value=1), first)  # a constant input replaces the biases
        for depth, weight in enumerate(others):
            x = F.relu(x) if depth else self.activate_first_layer(x, first)
            x = self.multiply(x, weight)
        # Without biases, ReLU layers pass a scale factor through, so one norm here equals a norm in every layer.
        x = F.relu(F.rms_norm(x.float(), x.shape[-1:]))
        return x @ head


class Critic(StackedMLP):
    """The soft return as a Gaussian, Z(s, a) ~ N(Q(s, a), σ(s, a)²), for each twin of each chain."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args, dtype: torch.dtype = torch.float32) -> None:
        super().__init__((args.num_chains, 2), obs_dim + action_dim, 2, args, dtype)
        # Data cannot fill a space of many dimensions, so there both twins have to generalise.
        self.sine_frequency = args.sine_frequency if obs_dim + action_dim <= 10 else 0

    def activate_first_layer(self, x: Tensor, weight: Tensor) -> Tensor:
        """Ours: sines in the second twin. They generalise only locally, so the chains disagree just beyond the data."""
        if not self.sine_frequency:
            return F.relu(x)
        # The weights grow during training, so their norm is divided out of the frequency.
        norm = weight[:, 1].square().sum(1, keepdim=True).mean(2, keepdim=True).sqrt()  # [C, 1, 1]
        return torch.stack([F.relu(x[:, 0]), torch.sin(self.sine_frequency / norm * x[:, 1])], 1)

    def forward(self, obs: Tensor, action: Tensor, chains: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Q and σ, each [C, 2, B], for observations and actions [G, B, ...]."""
        x = torch.cat([obs, action], -1)[:, None]  # [G, 1, B, obs + action]: the twins share their inputs
        q, std = self.apply_layers(x, chains).unbind(-1)
        return 10 * q, F.softplus(std) + 1e-4  # Q is many rewards large, and small outputs are easier to learn


class Actor(StackedMLP):
    """π(a|s), a Gaussian squashed into [-1, 1]. The chains share one, except under --actor-per-chain."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args, dtype: torch.dtype = torch.float32) -> None:
        self.count = args.num_chains if args.actor_per_chain else 1
        super().__init__((self.count,), obs_dim, 2 * action_dim, args, dtype)
        self.scaler = Scaler(obs_dim, action_dim, args)

    def predict_gaussian(self, obs: Tensor, index: slice | int) -> tuple[Tensor, Tensor]:
        """The mean and the log standard deviation, from -5 to 2, of the action before it is squashed."""
        mean, log_std = self.apply_layers(obs, index).chunk(2, -1)
        return mean, 3.5 * log_std.tanh() - 1.5

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Draw a ~ π(·|s) as [G, B, action], with log π(a|s) as [G, B]."""
        mean, log_std = self.predict_gaussian(obs.reshape(self.count, -1, obs.shape[-1]), slice(None))
        noise = torch.randn(mean.shape, device=mean.device)
        u = mean + log_std.exp() * noise
        # log π(tanh u) = log N(u) − log(1 − tanh² u), the last term in a form that cannot overflow
        log_normal = -0.5 * (noise**2 + math.log(2 * math.pi)) - log_std
        log_prob = log_normal - 2 * (math.log(2) - u - F.softplus(-2 * u))
        return u.tanh().view(*obs.shape[:2], -1), log_prob.sum(-1).view(obs.shape[:2])

    @torch.inference_mode()
    def act(self, obs: np.ndarray, index: int = 0, explore: bool = False) -> np.ndarray:
        """The action for one observation of a make_env environment. With several actors, `index` selects one."""
        mean, log_std = self.predict_gaussian(self.scaler.standardize_obs(obs)[None], index % self.count)
        u = mean + log_std.exp() * torch.randn_like(mean) if explore else mean
        return u.tanh().numpy()[0]


# ------------------------------------------------- The Langevin step -------------------------------------------------
class AdaptiveLangevin(torch.optim.Optimizer):
    """Adaptive Langevin Monte Carlo. With a = 0 the weights ψ are approximate samples from exp(−βL(ψ))."""

    def __init__(self, params: Iterable[Tensor], lr: float, inverse_temperature: float, a: float = 1.0) -> None:
        settings = {"lr": lr, "beta": inverse_temperature, "a": a}
        super().__init__(params, {name: torch.tensor(value) for name, value in settings.items()})
        self.is_noisy = inverse_temperature < math.inf
        for group in self.param_groups:
            for psi in group["params"]:
                self.state[psi] = {"m": torch.zeros_like(psi), "v": torch.zeros_like(psi)}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            eta, beta, a = group["lr"], group["beta"], group["a"]
            for psi in group["params"]:
                g, m, v = psi.grad, self.state[psi]["m"], self.state[psi]["v"]
                # m ← α₁m + (1 − α₁)g,   v ← α₂v + (1 − α₂)g²,   ζ = m / √(v + λ)
                m.copy_(0.9 * m + 0.1 * g)
                v.copy_(0.999 * v + 0.001 * g * g)
                zeta = m / (v + 1e-16).sqrt()
                # ψ ← ψ − η(g + aζ) + √(2η/β) ε,   ε ~ N(0, I)
                epsilon = torch.randn(psi.shape, device=psi.device) if self.is_noisy else 0
                psi.add_((2 * eta / beta) ** 0.5 * epsilon - eta * (g + a * zeta))


# ------------------------------------------------ The diffusion model ------------------------------------------------
class Diffusion(nn.Module):
    """An EDM denoiser (Karras et al., 2022) of standardised rows, as in SynthER (Lu et al., 2023)."""

    def __init__(self, width: int, hidden_dim: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.use_bf16 = dtype == torch.bfloat16
        self.frequencies = nn.Buffer(2 ** torch.linspace(-3, 2, 8))  # of the features that encode log σ
        self.input = nn.Linear(width + 16, hidden_dim)
        self.output = nn.Linear(hidden_dim, width)
        self.blocks = nn.ModuleList(nn.Linear(hidden_dim, hidden_dim, bias=False) for _ in range(4))

    def forward(self, x: Tensor, sigma: Tensor) -> Tensor:
        """The expected clean rows, given rows x [B, width] that carry noise of size σ."""
        # D(x, σ) = c²x + σc F(cx, log σ),   c = 1 / √(σ² + 1)
        c = (sigma**2 + 1).rsqrt()
        phase = (sigma.log() * self.frequencies).expand(len(x), -1)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.use_bf16):
            hidden = self.input(torch.cat([c * x, phase.sin(), phase.cos()], -1))
            for block in self.blocks:
                hidden = hidden + block(F.relu(hidden))
            return c**2 * x + sigma * c * self.output(F.relu(hidden))

    def compute_loss(self, x: Tensor) -> Tensor:
        # L = (σ² + 1) / σ² · |D(x + σε, σ) − x|²,   log σ ~ N(−1.2, 1.2²)
        sigma = (1.2 * torch.randn(len(x), 1, device=x.device) - 1.2).exp()
        denoised = self(x + sigma * torch.randn_like(x), sigma)
        return ((1 + sigma**-2) * (denoised - x) ** 2).mean()

    @torch.no_grad()
    def sample(self, row_count: int, step_count: int = 16) -> Tensor:
        """Follow dx/dσ = (x − D(x, σ)) / σ from pure noise down to σ = 0, by Heun's method."""
        sigmas = torch.linspace(20 ** (1 / 7), 0.005 ** (1 / 7), step_count).to(self.frequencies) ** 7
        x = sigmas[0] * torch.randn(row_count, self.output.out_features, device=sigmas.device)
        for sigma, next_sigma in pairwise(sigmas):
            derivative = (x - self(x, sigma)) / sigma
            euler_x = x + (next_sigma - sigma) * derivative
            next_derivative = (euler_x - self(euler_x, next_sigma)) / next_sigma
            x = x + (next_sigma - sigma) * (derivative + next_derivative) / 2
        return self(x, sigmas[-1])


# ---------------------------------------------------- The update -----------------------------------------------------
def compute_gaussian_loss(q: Tensor, std: Tensor, y: Tensor, y_sample: Tensor, mean_std: Tensor) -> Tensor:
    """The negative log-likelihood (y − Q)² / 2σ² + log σ, in DSAC-T's steadier form.

    Q is fitted to the target's mean y, and σ to a clipped sample y_z of it. b keeps both gradients finite, and the
    factor σ̄² + b makes them independent of the returns' scale.
    """
    b = 0.1
    sigma = std.detach()
    # ∂L/∂Q = −(σ̄² + b) (y − Q) / (σ² + b)
    mean_term = (y - q) ** 2 / (2 * (sigma**2 + b))
    # ∂L/∂σ = −(σ̄² + b) (e² − σ²) / (σ³ + b),   e = clip(y_z − Q, ±3σ̄)
    e = (y_sample - q.detach()).clamp(-3 * mean_std, 3 * mean_std)
    std_term = (e**2 / (2 * std**2) + std.log()) * sigma**3 / (sigma**3 + b)
    return (mean_std**2 + b) * (mean_term + std_term)


def combine_twins(q: Tensor, sparsity: Tensor) -> Tensor:
    """min(Q₁, Q₂), for q [C, 2, B]. Ours: the minimum penalises the unknown, so sparse rewards move it to the mean."""
    return q.min(1).values.lerp(q.mean(1), sparsity)


def set_gradients(loss: Tensor, weights: Sequence[Tensor]) -> None:
    """Like loss.backward(), but only for `weights`, and it replaces their gradients, so none can accumulate."""
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.grad = gradient


Metrics = dict[str, Tensor]


class Agent(nn.Module):
    """The networks, buffers and optimisers, and their updates. Values are in the units of update_value_scale."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.metrics: Metrics = {}
        self.device, dtype = select_device_and_dtype(args)
        width = 2 * obs_dim + action_dim + 2
        check_memory(args, width, self.device)
        with self.device:
            # The float flags as tensors: a compiled update reads them as inputs, so new values need no compilation.
            floats = {name: value for name, value in asdict(args).items() if isinstance(value, float)}
            self.hyper = SimpleNamespace(**{name: torch.tensor(value) for name, value in floats.items()})
            self.moves_actions = args.action_gradient_lr > 0

            self.real = ReplayBuffer(args.buffer_size, width)
            self.synthetic = ReplayBuffer(args.synthetic_size if args.synthetic_rows else 0, width)
            self.actor = Actor(obs_dim, action_dim, args, dtype)
            self.critic = Critic(obs_dim, action_dim, args, dtype)
            self.target = copy.deepcopy(self.critic).requires_grad_(False)
            self.scaler = self.actor.scaler
            self.mean_std = nn.Buffer(torch.ones(args.num_chains, 2, 1))  # σ̄
            self.log_alpha = nn.Parameter(torch.full((self.actor.count, 1), math.log(0.01)))

            self.actor_weights = [*self.actor.parameters(), self.log_alpha]
            self.optimizers: dict[str, torch.optim.Optimizer] = {"actor": Adam(self.actor_weights, args.policy_lr)}
            if args.critic_optimizer == "langevin":
                settings = args.q_lr, args.inverse_temperature, args.bias_factor
                self.optimizers["critic"] = AdaptiveLangevin(self.critic.parameters(), *settings)
            else:
                self.optimizers["critic"] = Adam(self.critic.parameters(), args.q_lr)
            if args.synthetic_rows:
                self.diffusion = Diffusion(width, args.diffusion_hidden_dim, dtype)
                self.optimizers["diffusion"] = Adam(self.diffusion.parameters(), 0.0)  # see refit_diffusion

    def get_alpha(self) -> Tensor:
        return self.log_alpha.detach().exp() if self.args.autotune else self.hyper.alpha / self.scaler.unit

    def unscale_mean(self, values: Tensor, power: int = 1, offset_sign: int = 0) -> Tensor:
        """The mean of `values` in the environment's units. Q contains the offset, and a spread does not."""
        return values.detach().mean() * self.scaler.unit[0] ** power + offset_sign * self.scaler.offset[0]

    def sample_real(self, *shape: int) -> Tensor:
        """Rows [*shape, width] of the real buffer."""
        ages = self.real.draw_ages(*shape, self.args.recency)
        # Ours. Where episodes terminate, old rows are mostly early failures, so take the newest of several draws.
        has_terminated = self.scaler.split_columns(self.scaler.mean_and_std[0]).terminated > 0
        return self.real.get_rows(torch.where(has_terminated, ages.amin(-1), ages[..., 0]))

    def ascend_actions(self, rows: Tensor) -> Tensor:
        """Rows [G, B, width] after a gradient-ascent step of their actions, on the chains that will train on them."""
        batch = self.scaler.decode(rows)

        def compute_value(action: Tensor) -> Tensor:
            q, _ = self.critic(batch.obs, action)
            return q.min(1).values.sum() * len(rows) / len(q)  # a shared batch follows the mean over chains

        # a ← clip(a + γ_a ∇ₐ min(Q₁, Q₂)(s, a))
        gradient = torch.func.grad(compute_value)(batch.action).detach()
        action = (batch.action + self.hyper.action_gradient_lr * gradient).clamp(-1, 1)
        columns = self.scaler.split_columns(rows)
        return torch.cat([columns.obs, action, columns.reward, columns.obs_delta, columns.terminated], -1)

    def sample_batch(self) -> tuple[Tensor, Metrics]:
        """Rows [G, B, width]: real ones, then synthetic ones, whose new actions are also stored."""
        args = self.args
        real = self.sample_real(args.batch_count, args.batch_size - args.synthetic_rows)
        if not args.synthetic_rows:
            return real, {}
        # Generated rows are independent, so consecutive ones are a random batch, and no two chains get the same row.
        start = torch.randint(2**62, (1,), device=self.device)
        indices = torch.arange(args.batch_count * args.synthetic_rows, device=self.device).view(args.batch_count, -1)
        indices = (start + indices) % args.synthetic_size
        stored = self.synthetic.rows[indices]
        synthetic = self.ascend_actions(stored) if self.moves_actions else stored
        self.synthetic.rows[indices] = synthetic
        rows = torch.cat([real, synthetic], 1)
        return rows, {
            "diffusion/action_shift": self.scaler.split_columns(synthetic - stored).action.abs().mean(),
            "diffusion/synthetic_share": rows.new_full((), synthetic.shape[1] / rows.shape[1]),
        }

    def measure_sparsity(self, batch: Transition) -> Tensor:
        """Ours: k = 1 − mean |r| / RMS r, as [G, 1]. It is near 1 for rare rewards, and 0.2 for Gaussian ones."""
        density = batch.reward.abs().mean(-1, keepdim=True)  # the RMS is the unit of a batch's rewards
        return (1 - density).clamp(min=0) * self.args.adapt_to_sparsity

    def compute_bonus_weight(self, sparsity: Tensor) -> Tensor:
        """Ours: w k² / (1 + n / 50), after a goal that ends the episode has been reached n times.

        Such a goal stays rare however well the task is solved, and an agent would avoid it to keep its bonus.
        """
        if not self.args.adapt_to_sparsity:
            return self.hyper.exploration_bonus
        mean, std = (self.scaler.split_columns(moment) for moment in self.scaler.mean_and_std)
        # A reward that is paid at the rate p has (mean / RMS)² = p.
        reward_rate = (mean.reward / torch.hypot(mean.reward, std.reward)).nan_to_num() ** 2
        goal_count = self.real.added_tensor * torch.minimum(reward_rate, mean.terminated)
        return self.hyper.exploration_bonus * sparsity**2 / (1 + goal_count / 50)

    @torch.no_grad()
    def compute_target(self, batch: Transition) -> tuple[Tensor, Tensor]:
        """The mean y and the standard deviation of the target's return distribution, each [G, B]."""
        args = self.args
        real_count = args.batch_size - args.synthetic_rows  # a batch's real rows come first
        next_action, log_prob = self.actor(batch.next_obs)
        twin_q, twin_std = self.target(batch.next_obs, next_action)  # [C, 2, B]
        sparsity = self.measure_sparsity(batch)
        next_q = combine_twins(twin_q, sparsity)  # [C, B]
        # σ′ comes from the target twin with the smaller Q′.
        next_std = torch.where(twin_q[:, 0] <= twin_q[:, 1], twin_std[:, 0], twin_std[:, 1])

        reward = batch.reward
        if args.shared_target:
            # Ours. Chains that fit one target disagree where data is missing, so their spread u is a bonus:
            # r ← r + weight · (u / mean u − 1),   u = std over chains of Q′,   Q′ ← mean over chains of Q′
            # Synthetic rows get none, or unrealistic ones would earn it. Relatives: SUNRISE, BRO and MaxInfoRL.
            spread = next_q[:, :real_count].std(0)
            bonus = self.compute_bonus_weight(sparsity) * (spread / (spread.mean() + 1e-8) - 1)
            reward = reward + F.pad(bonus, (0, args.synthetic_rows))
            next_q = next_q.mean(0, keepdim=True)
            next_std = next_std.mean(0, keepdim=True)
        if args.bound_synthetic and 0 < real_count < args.batch_size:
            # Ours. States that only the model visits bootstrap from one another, so their values could diverge.
            next_q = next_q.clamp(*next_q[:, :real_count].aminmax(dim=1, keepdim=True))

        # y = r + γ(1 − d)(Q′ − α log π(a′|s′))
        discount = self.scaler.gamma * batch.discount
        y = reward + discount * (next_q - self.get_alpha() * log_prob)
        return y, discount * next_std

    def compute_row_weights(self, squared_error: Tensor) -> Tensor | float:
        """Ours: inverse-variance weights [C, 2, B]: 1 for real rows, and min(1, real MSE / synthetic MSE) for the rest.

        A small model's rows have several times the real rows' errors, and would supply most of the gradient's noise.
        """
        args = self.args
        if not (args.weight_synthetic and 0 < args.synthetic_rows < args.batch_size):
            return 1.0
        real, synthetic = squared_error.detach().tensor_split([-args.synthetic_rows], -1)
        ratio = real.mean(-1, keepdim=True) / (synthetic.mean(-1, keepdim=True) + 1e-12)
        return torch.cat([torch.ones_like(real), ratio.clamp(max=1).expand_as(synthetic)], -1)

    def compute_critic_loss(self, q: Tensor, std: Tensor, y: Tensor, y_std: Tensor) -> Tensor:
        """The loss of each critic, [C, 2], from its Q and σ [C, 2, B] and its target [G, B]."""
        squared_error = (y[:, None] - q) ** 2
        row_weights = self.compute_row_weights(squared_error)
        if not self.args.distributional:
            return (row_weights * squared_error).mean(-1)
        # y_z = y + γ(1 − d) σ′ z,   z ~ N(0, 1) clipped to ±3
        y_sample = y + y_std * torch.randn(y.shape, device=y.device).clamp(-3, 3)
        row_losses = compute_gaussian_loss(q, std, y[:, None], y_sample[:, None], self.mean_std)
        return (row_weights * row_losses).mean(-1)

    def clip_gradients(self) -> Tensor:
        """g ← g · min(1, max norm / |g|), for each critic on its own. Returns the norms |g|."""
        weights = list(self.critic.weights)  # each [C, 2, in, out]
        norm = torch.stack([weight.grad.square().sum((2, 3), keepdim=True) for weight in weights]).sum(0).sqrt()
        for weight in weights:
            weight.grad = weight.grad * (self.hyper.max_grad_norm / norm).clamp(max=1)
        return norm

    def update_critics(self) -> Metrics:
        rows, metrics = self.sample_batch()
        batch = self.scaler.decode(rows)
        q, std = self.critic(batch.obs, batch.action)
        y, y_std = self.compute_target(batch)
        if self.args.distributional:
            # σ̄ ← σ̄ + τ(mean σ − σ̄)
            self.mean_std.lerp_(std.detach().mean(-1, keepdim=True), self.hyper.tau)
            metrics["critic/return_std"] = self.unscale_mean(std)
        loss = self.compute_critic_loss(q, std, y, y_std)
        set_gradients(loss.sum(), list(self.critic.weights))
        grad_norm = self.clip_gradients()
        self.optimizers["critic"].step()
        return metrics | {
            "losses/qf_loss": self.unscale_mean((y[:, None] - q) ** 2, power=2),
            "critic/q_mean": self.unscale_mean(q, offset_sign=1),
            "critic/grad_norm": grad_norm.mean(),
            "critic/clipped_share": (grad_norm > self.hyper.max_grad_norm).float().mean(),
        }

    def update_actor(self) -> Metrics:
        args = self.args
        batch = self.scaler.decode(self.sample_real(self.actor.count, args.batch_size))
        chains: Tensor | slice
        if args.shared_target or args.actor_per_chain:
            chains = slice(None)  # ours: the actor follows the mean over chains, or each actor follows its own chain
        else:  # Thompson sampling: one chain, drawn at random, is one sample of Q from the posterior
            chains = torch.randint(args.num_chains, (1,), device=self.device)
        # L(θ) = α log π(a|s) − Q(s, a),   a ~ π(·|s),   Q from combine_twins
        action, log_prob = self.actor(batch.obs)
        q, _ = self.critic(batch.obs, action, chains)
        value = combine_twins(q, self.measure_sparsity(batch))
        value = value.view(self.actor.count, -1, args.batch_size).mean(1)  # [actors, B]
        actor_loss = self.get_alpha() * log_prob - value
        # L(α) = −log α · (log π(a|s) + target entropy)
        target_entropy = -self.hyper.target_entropy_scale * action.shape[-1]
        alpha_loss = -self.log_alpha * (log_prob.detach() + target_entropy)
        set_gradients((actor_loss + alpha_loss).mean(-1).sum(), self.actor_weights)
        metrics = {
            "losses/actor_loss": self.unscale_mean(actor_loss, offset_sign=-1),
            "losses/alpha": self.unscale_mean(self.get_alpha()),
        }
        self.optimizers["actor"].step()
        return metrics

    @torch.no_grad()
    def update_targets(self) -> None:
        # ψ′ ← ψ′ + τ(ψ − ψ′)
        for target, weight in zip(self.target.parameters(), self.critic.parameters(), strict=True):
            target.lerp_(weight, self.args.tau)

    def update(self, update_index: int) -> None:
        self.metrics |= self.update_critics()
        if update_index % self.args.target_network_frequency == 0:
            self.update_targets()
        if update_index % self.args.policy_frequency == 0:
            self.metrics |= self.update_actor()

    def update_diffusion(self) -> Metrics:
        loss = self.diffusion.compute_loss(self.scaler.standardize(self.sample_real(256), math.inf))
        set_gradients(loss, list(self.diffusion.parameters()))
        self.optimizers["diffusion"].step()
        return {"diffusion/loss": loss.detach()}

    def bound_outcomes(self, synthetic: Columns) -> Columns:
        """Ours: clip r and d to their range over the 4 nearest of 4,096 real rows, by the distance between next states.

        The model blurs a sparse reward, so that it would pay near a goal and fail to pay at it.
        """
        real = self.scaler.split_columns(self.sample_real(4096))
        synthetic_next_obs = self.scaler.standardize(synthetic.obs + synthetic.obs_delta)
        real_next_obs = self.scaler.standardize(real.obs + real.obs_delta)
        nearest = torch.cdist(synthetic_next_obs, real_next_obs).topk(4, largest=False).indices  # [rows, 4]
        return synthetic._replace(
            reward=synthetic.reward.clamp(*real.reward[nearest].aminmax(dim=1)),
            terminated=synthetic.terminated.clamp(*real.terminated[nearest].aminmax(dim=1)),
        )

    def refit_diffusion(self) -> None:
        """Train the model further, with a step size that falls to 0, and replace every synthetic row."""
        for lr in np.linspace(3e-3, 0, self.args.diffusion_steps, endpoint=False):
            self.optimizers["diffusion"].param_groups[0]["lr"].fill_(lr)
            self.metrics |= self.update_diffusion()
        mean, std = self.scaler.mean_and_std
        for chunk in self.synthetic.rows.split(2048):
            # A constant column has std 0 and stays constant, so a task that never terminates gets no terminations.
            columns = self.scaler.split_columns(mean + std * self.diffusion.sample(len(chunk)))
            columns = self.bound_outcomes(columns) if self.args.bound_outcomes else columns
            columns = columns._replace(action=columns.action.clamp(-1, 1), terminated=columns.terminated > 0.5)
            self.synthetic.add(torch.cat(columns, -1))

    def observe(self, transition: Transition) -> None:
        """Store a transition, and update the statistics with every 100 of them."""
        if self.real.added_count == 0:
            self.scaler.origin.copy_(torch.as_tensor(transition.obs))
        self.real.add(self.scaler.encode(transition))
        if self.real.added_count % 100 == 0:
            self.update_statistics()

    @torch.no_grad()
    def update_statistics(self) -> None:
        """Give the scaler the rows that it has not seen."""
        old_unit = self.scaler.unit.item()
        new_count = self.real.added_count - int(self.scaler.moments[0, 0])
        if new_count:
            self.scaler.update(self.real.rows[self.real.get_latest_indices(new_count)].cpu().double().numpy())
        new_unit = self.scaler.unit.item()
        # Learning absorbs a slow drift of the unit. A jump, as at a late first reward, must not inflate what Q means.
        if new_unit > 2 * old_unit and self.metrics:
            for critic in (self.critic, self.target):
                critic.weights[-1][..., 0] *= old_unit / new_unit

    def compute_hold_count(self) -> int:
        """Ours: the number of actions in which the fastest observation changes as much as white noise does in one.

        The warm-up holds each random action this long. In a slow system, independent actions would cancel out.
        """
        if self.args.warmup_hold:
            return math.ceil(self.args.warmup_hold / self.args.action_repeat)
        std = self.scaler.split_columns(self.scaler.mean_and_std[1])
        change_rate = torch.where(std.obs > 0, std.obs_delta / std.obs, 0).max().item()
        return int(np.clip(math.sqrt(2) / change_rate, 1, 50)) if change_rate else 1

    @torch.no_grad()
    def collect_metrics(self) -> dict[str, Any]:
        """The latest updates' metrics, and the chains' spread on the policy's actions in up to 512 real states."""
        if not self.metrics:
            return {}
        filled_rows = self.real.rows[: self.real.added_count]
        obs = self.scaler.decode(filled_rows[None, :: len(filled_rows) // 512 + 1]).obs
        mean, _ = self.actor.predict_gaussian(obs, 0)
        q, _ = self.critic(obs, mean.tanh())
        metrics = self.metrics | {"critic/chain_std": self.unscale_mean(q.mean(1).std(0, correction=0))}
        return {name: value.tolist() for name, value in metrics.items()}

    def get_policy(self) -> Callable[..., np.ndarray]:
        """Actor.act on the CPU, where one action needs no round trip to a GPU."""
        return self.actor.act if self.device.type == "cpu" else copy.deepcopy(self.actor).cpu().act

    def get_checkpoint(self) -> dict[str, Any]:
        return {"dims": tuple(self.scaler.widths[:2]), "agent": self.state_dict()}

    def load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.load_state_dict(checkpoint["agent"])
        self.scaler.update_value_scale()

    def get_extra_state(self) -> tuple[Any, ...]:
        """What state_dict() stores beside the weights and buffers."""
        moments = {name: optimizer.state_dict()["state"] for name, optimizer in self.optimizers.items()}
        return self.metrics, torch.get_rng_state(), moments

    def set_extra_state(self, state: tuple[Any, ...]) -> None:
        self.metrics, rng_state, moments = state
        torch.set_rng_state(rng_state)
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments[name]})


# ---------------------------------------------- Evaluation and training ----------------------------------------------
MAX_EVAL_LENGTH = 1_000_000  # steps in an evaluation episode


class Progress(NamedTuple):
    """The position of a run. The seed and the actions of its current episode lead back to `obs` after a resume."""

    step: int = 0
    episode_index: int = 0
    actions: Any = ()
    episode_return: float = 0.0
    episode_length: int = 0
    obs: Any = None


def reset_env(env: gym.Env, args: TaskArgs, *episode_key: int) -> np.ndarray:
    """Start an episode with a seed of its own, also for environments that draw from the global generators."""
    episode_seed = hash((args.seed, *episode_key)) % 2**args.seed_bits
    random.seed(episode_seed)
    np.random.seed(episode_seed)
    obs, _ = env.reset(seed=episode_seed)
    return obs


def draw_actor_index(args: Args, episode_index: int) -> int:
    """The actor that a training episode follows: uniform, and a function of the seed and the episode."""
    return random.Random(f"{args.seed} {episode_index}").randrange(args.num_chains) if args.actor_per_chain else 0


def evaluate(act: Callable[[np.ndarray, int], Any], env: gym.Env, args: RunArgs, name: object) -> dict[str, list]:
    """Each episode's return under act(obs, episode_index), and its success if `info` reports one."""
    returns = []
    successes = []
    for episode_index in range(args.eval_episodes):
        obs = reset_env(env, args, episode_index, 1)
        video = VideoRecorder(env, args, name) if args.capture_video and episode_index == 0 else None
        episode_return = 0.0
        success_flags = []
        for action_index in range(math.ceil(MAX_EVAL_LENGTH / args.action_repeat)):
            if video:
                video.capture_frame(action_index)
            obs, reward, terminated, truncated, info = env.step(act(obs, episode_index))
            episode_return += float(reward)
            success_flags += [bool(info[key]) for key in ("is_success", "success") if key in info]
            if terminated or truncated:
                break
        advice = """pass --eval-episodes 0, or start with --env-kwargs '{"max_episode_steps": 1000}'"""
        require(terminated or truncated, f"an evaluation episode did not end in {MAX_EVAL_LENGTH} steps: {advice}")
        if video:
            video.save()
        returns.append(episode_return)
        successes.append(success_flags)
    results: dict[str, list] = {"eval/episodic_return": returns}
    if any(successes):
        results["eval/success_rate"] = [any(flags) for flags in successes]
    return results


def train(args: Args, wrap: Wrap = gym.Wrapper, wrap_eval: bool = False) -> None:
    """Train on wrap(environment), and with `wrap_eval` evaluate on one too. Sets args.run_dir."""
    # The supervisor is the environment, with step counts, logs, evaluations and checkpoints added.
    with Supervisor(args, wrap, wrap_eval) as env:
        action_dim = flatdim(env.action_space)
        agent = Agent(flatdim(env.observation_space), action_dim, args)
        env.start(agent)
        accelerate_updates(agent)
        warmup_count = math.ceil(args.learning_starts / args.action_repeat)
        refit_interval = math.ceil(args.diffusion_interval / args.action_repeat)
        act = agent.get_policy()

        while env.should_continue():
            progress = env.progress
            t = agent.real.added_count - warmup_count  # actions since the warm-up ended

            # Act: at random during the warm-up, then by the policy.
            if t >= 0:
                action = act(progress.obs, draw_actor_index(args, progress.episode_index), explore=True)
            elif len(progress.actions) % agent.compute_hold_count() == 0:
                action = 2 * torch.rand(action_dim).numpy() - 1
            else:
                action = np.array(progress.actions[-1], np.float32)

            # Learn. This comes before the step, so that a GPU is busy while the simulator runs.
            if t == 0:
                agent.update_statistics()
            if t >= 0 and args.synthetic_rows and t % refit_interval == 0:
                env.show_phase("fitting the diffusion model")
                agent.refit_diffusion()
            if t >= 0 and t % args.update_interval == 0:
                act = agent.get_policy()  # on a GPU this is a copy, which lacks the updates below
                done_count = int(max(t + 1 - args.update_interval, 0) * args.updates_per_step)
                for update_index in range(done_count, int((t + 1) * args.updates_per_step)):
                    env.show_phase("compiling" if args.compile and update_index == 0 else "training")
                    agent.update(update_index)

            # Step. A time limit is not a termination: the value of the next state still counts.
            next_obs, reward, terminated, truncated, _ = env.step(action)
            agent.observe(Transition(progress.obs, action, reward, next_obs, discount=1 - terminated))
            if terminated or truncated:
                env.reset()


# =====================================================================================================================
# Run infrastructure: speed, memory, the run directory, tracking and the command line.
# The method ends here. A reader can skip the rest.
# =====================================================================================================================
def select_device_and_dtype(args: Args) -> tuple[torch.device, torch.dtype]:
    """bfloat16 only where it is native: emulated, it is slower than float32."""
    if args.cuda and torch.cuda.is_available():
        device = torch.device("cuda")
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        device = torch.device("cpu")
        has_bf16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return device, torch.bfloat16 if args.bf16 and has_bf16 else torch.float32


def check_memory(args: Args, width: int, device: torch.device) -> None:
    """Refuse sizes that cannot fit. A weight has 6 float32 copies during an update, and an activation about 4."""
    unit_count = 3 * args.num_chains * args.num_layers * args.hidden_dim  # 2 critics and at most 1 actor in a chain
    float_counts = {
        "--buffer-size": args.buffer_size * width,
        "--hidden-dim or --num-chains": 6 * unit_count * max(args.hidden_dim, width),
        "--batch-size or --num-chains": 4 * args.batch_size * (unit_count + width),
    }
    if args.synthetic_rows:
        float_counts["--synthetic-size"] = args.synthetic_size * width
        float_counts["--diffusion-hidden-dim"] = 6 * args.diffusion_hidden_dim * (4 * args.diffusion_hidden_dim + width)
    if device.type == "cuda":
        limit = torch.cuda.mem_get_info()[0] / 1e9
    else:
        limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9 if os.name == "posix" else math.inf
    gigabytes = 4 * sum(float_counts.values()) / 1e9
    flags = " or ".join(name for name, count in float_counts.items() if 4e-9 * count > min(limit, gigabytes / 5))
    require(gigabytes < limit, f"this run needs {gigabytes:.1f} GB, and the limit is {limit:.1f} GB: lower {flags}")


class Adam(torch.optim.Optimizer):
    """torch.optim.Adam at its defaults. That class cannot be traced on a CPU with a tensor as its step size."""

    def __init__(self, params: Iterable[Tensor], lr: float) -> None:
        super().__init__(params, {"lr": torch.tensor(lr)})
        for weight in self.param_groups[0]["params"]:
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self.state[weight] = moments | {"step": torch.tensor(0.0)}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for weight, state in self.state.items():
            t = state["step"].copy_(state["step"] + 1)  # tracing would execute add_ on the real tensor
            g = cast(Tensor, weight.grad)
            m = state["exp_avg"].lerp_(g, 0.1) / (1 - 0.9**t)
            v = state["exp_avg_sq"].lerp_(g * g, 0.001) / (1 - 0.999**t)
            weight.sub_(self.param_groups[0]["lr"] * m / (v.sqrt() + 1e-8))


def replay_as_cuda_graph(update: Callable[[], Any]) -> Iterator[Any]:
    """Warm `update` up on a side stream, then record its kernels and replay them, with fresh random draws."""
    side_stream = torch.cuda.Stream()
    for _ in range(3):
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            result = update()
        torch.cuda.current_stream().wait_stream(side_stream)
        yield result
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = update()
    while True:
        graph.replay()
        yield result


def compile_update(update: Callable[[], Metrics], device: torch.device) -> Callable[[], Metrics]:
    """Trace `update` once, without running it, and compile its forward pass, backward pass and step as one program.

    This is torch.compile without the bytecode tracer, whose checks at every call cost a third of a default update.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    names: list[str] = []

    def get_metric_values() -> list[Tensor]:
        metrics = update()
        names.extend(metrics)
        return list(metrics.values())

    traced = make_fx(get_metric_values, tracing_mode="fake", _allow_non_fake_inputs=True)()
    # Every tensor that the update reads becomes an input, so that the compiler's cache depends on shapes alone.
    graph = traced.graph
    tensors = traced.state_dict()
    with graph.inserting_before(next(iter(graph.nodes))):
        placeholders = {name: graph.placeholder(name) for name in tensors}
    for node in graph.find_nodes(op="get_attr"):
        node.replace_all_uses_with(placeholders[node.target])
        graph.erase_node(node)
    options = {
        "fallback_random": True,  # torch's own random draws are faster on a CPU
        "cpp_wrapper": device.type == "cpu",  # a C++ caller avoids Python between the kernels
        "cpp_wrapper_build_separate": True,  # the caller needs no optimising, which is slow
        "cpp.vec_isa_ok": True,  # trust the CPU's flags, and run no test programs
    }
    inputs = list(tensors.values())
    compiled = torch._inductor.standalone_compile(
        torch.fx.GraphModule({}, graph),
        inputs,
        dynamic_shapes="from_example_inputs",
        options={"config_patches": options},
    )
    return lambda: dict(zip(names, compiled(*inputs), strict=True))


def run_accelerated(agent: Agent, update: Callable[[], Any], should_compile: bool) -> Iterator[Any]:
    """Each item is one call of `update`. It runs as plain Python if it cannot be compiled or replayed correctly."""

    def get_python_values() -> list[Any]:
        groups = [group for optimizer in agent.optimizers.values() for group in optimizer.param_groups]
        return [value for scope in (*map(vars, [agent, agent.args, agent.hyper]), *groups) for value in scope.values()]

    recorded_values = get_python_values()
    fast_update = update
    if should_compile:
        try:
            with warnings.catch_warnings(action="ignore"):  # dm_control turns on torch's own deprecation warnings
                fast_update = compile_update(update, agent.device)
        except Exception as error:
            if stop_signals:  # Ctrl-C also ends the compiler
                raise
            print(f"Cannot compile {update.__name__}, so it will be slower ({str(error).strip().splitlines()[0]})")
    if agent.device.type == "cuda":
        fast_update = replay_as_cuda_graph(fast_update).__next__
    # A recording holds Python values as constants, so it is wrong once a modified script assigns to one.
    while fast_update is update or all(map(operator.is_, get_python_values(), recorded_values)):
        yield fast_update()
    print(f"A Python value has changed, so {update.__name__} runs uncompiled: keep it in a tensor, and use fill_.")
    while True:
        yield update()


def accelerate_updates(agent: Agent) -> None:
    """Replace the agent's updates by compiled code and, on a GPU, by CUDA graphs."""
    for name in ("update_critics", "update_actor", "update_targets", "update_diffusion"):
        should_compile = agent.args.compile and name in ("update_critics", "update_actor")
        setattr(agent, name, run_accelerated(agent, getattr(agent, name), should_compile).__next__)


# A stored run that lacks one of these flags began before the flag existed, and so with this behaviour.
IMPLIED_FLAGS: dict[str, Any] = NO_ADDITIONS | {"update_interval": 1, "diffusion_hidden_dim": 256, "seed_bits": 32}
CHECKPOINT_FORMAT = 2


def load_checkpoint(run_dir: str | Path, mmap: bool = True) -> dict[str, Any]:
    """With `mmap`, tensors are read only when they are used."""
    path = Path(run_dir, "checkpoint.pt")
    with exit_on_error(f"{path} is missing or damaged", "name the current path of an intact run directory", Exception):
        checkpoint = torch.load(path, "cpu", weights_only=True, mmap=mmap)
        require(checkpoint["format"] <= CHECKPOINT_FORMAT, f"{path} is from a newer release: upgrade to open it")
    return checkpoint


def load_network(run_dir: str | Path, network_class: Any, name: str) -> Any:
    """The flags are not validated, so that the checkpoint of a copy with extra flags opens too."""
    checkpoint = load_checkpoint(run_dir)
    with torch.random.fork_rng(devices=[]):  # initial weights must not advance the caller's generator
        network = network_class(*checkpoint["dims"], SimpleNamespace(**IMPLIED_FLAGS | checkpoint["args"]))
    network.load_state_dict({key: checkpoint["agent"][f"{name}.{key}"] for key in network.state_dict()})
    return network.requires_grad_(False)


def load_actor(run_dir: str | Path) -> Actor:
    return load_network(run_dir, Actor, "actor")


def load_critic(run_dir: str | Path) -> Callable[[Any, Any], tuple[np.ndarray, np.ndarray]]:
    """A function from observations and actions [..., n] to each chain's Q and σ [C, ...], in the environment's units.

    A chain's values are those of its twin with the smaller Q.
    """
    critic = load_network(run_dir, Critic, "critic")
    scaler = load_actor(run_dir).scaler
    scaler.update_value_scale()

    def predict(obs: Any, action: Any) -> tuple[np.ndarray, np.ndarray]:
        obs = scaler.standardize_obs(np.asarray(obs))
        action = torch.tensor(np.asarray(action, np.float32))
        twin_q, twin_std = critic(obs.reshape(1, -1, obs.shape[-1]), action.reshape(1, -1, action.shape[-1]))
        q, twin = twin_q.min(1, keepdim=True)
        shape = len(q), *obs.shape[:-1]
        q = scaler.offset + scaler.unit * q
        std = scaler.unit * twin_std.gather(1, twin)
        return q.view(shape).numpy(), std.view(shape).numpy()

    return predict


class VideoRecorder:
    """Records the first 1,000 steps of an episode in real time, at up to 30 frames a second."""

    def __init__(self, env: gym.Env, args: RunArgs, name: object) -> None:
        self.env = env
        self.path = Path(str(args.run_dir), "videos", f"{name}.mp4")
        actions_per_second = (env.metadata.get("render_fps") or 30) / args.action_repeat
        self.frame_indices = range(0, math.ceil(1000 / args.action_repeat), math.ceil(actions_per_second / 30))
        self.fps = actions_per_second / self.frame_indices.step
        self.frames: list[Any] = []

    def capture_frame(self, action_index: int) -> None:
        if action_index in self.frame_indices:
            self.frames.append(render_frame(self.env))

    def save(self) -> None:
        self.path.parent.mkdir(exist_ok=True)
        import_module("imageio.v2").mimwrite(self.path, self.frames, fps=self.fps, macro_block_size=2)


def render_frame(env: gym.Env) -> np.ndarray:
    with exit_on_error("cannot render", "install EGL or pygame, set MUJOCO_GL, or drop --capture-video", Exception):
        frame = np.array(env.render())
    require(frame.ndim == 3, "cannot render: render() returns no image, so drop --capture-video")
    return frame


class RunDirectory:
    """A run's files, locked against other processes, and mirrored to wandb and TensorBoard on request."""

    def __init__(self, args: RunArgs, cleanup: ExitStack) -> None:
        name = re.sub(r"[^\w.-]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns()}")
        args.run_dir = args.resume or args.run_dir or f"runs/{name}"
        self.args = args
        self.path = Path(args.run_dir)
        # Lock first and read second, or a run that is still saving would be resumed from an older checkpoint.
        with self.exit_on_os_error("lock"):
            cleanup.enter_context(FileLock(self.path / ".lock").acquire(timeout=0))  # this creates the directory
        is_used = any((self.path / file).exists() for file in ("config.json", "metrics.jsonl", "checkpoint.pt"))
        require(args.resume or not is_used, f"{self.path} already holds a run: --resume it, or change --run-dir")
        self.checkpoint = load_checkpoint(self.path, mmap=False) if args.resume else {}
        self.id = self.checkpoint.get("id", os.urandom(8).hex())
        self.start_time = time.time() - self.checkpoint.get("elapsed_seconds", 0)
        self.lines: list[str] = self.checkpoint.get("metrics", "").splitlines(keepends=True)

    @contextmanager
    def exit_on_os_error(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, NotImplementedError) as error:  # older versions of filelock raise the second without flock
            code = getattr(error, "errno", errno.ENOSYS)
            advice = "check its permissions and the free disk space"
            if isinstance(error, TimeoutError):
                advice = "it is in use by a run, which has to exit first"
            elif code in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                advice = "choose a --run-dir on a file system that supports flock"
            elif code == errno.ENOENT:
                advice = "it was renamed or deleted during the run; --resume the path in this message"
            sys.exit(f"error: cannot {action} {self.path} ({error}); {advice}")

    def start_trackers(self, step: int, cleanup: ExitStack) -> None:
        args = self.args
        if args.tensorboard:
            with exit_on_error("cannot start TensorBoard", "pip install tensorboard", ImportError):
                self.writer = import_module("torch.utils.tensorboard").SummaryWriter(self.path, purge_step=step + 1)
            cleanup.enter_context(self.writer)
        if args.track:
            with exit_on_error("cannot start wandb", "pip install wandb, then run wandb login", Exception):
                self.wandb = import_module("wandb").init(
                    entity=args.wandb_entity,
                    project=args.wandb_project_name,
                    id=self.id,
                    name=self.path.name,
                    group=args.exp_name[:128],  # wandb's limit
                    config=asdict(args),
                    resume="allow",
                )
            cleanup.callback(self.wandb.finish)
            self.wandb.define_metric("*", step_metric="global_step")
            self.wandb.log_code(Path(__file__).parent, include_fn=lambda path: Path(path).name == Path(__file__).name)

    def write_files(self) -> None:
        """Rows logged after the checkpoint are dropped, because they will be logged again."""
        with self.exit_on_os_error("write to"):
            (self.path / "metrics.jsonl").write_text("".join(self.lines))
            (self.path / "config.json").write_text(json.dumps(asdict(self.args), indent=2))

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        row = {"global_step": step, "elapsed_seconds": round(time.time() - self.start_time, 3)} | metrics
        self.lines.append(json.dumps(row) + "\n")
        with self.exit_on_os_error("write to"), open(self.path / "metrics.jsonl", "a") as file:
            file.write(self.lines[-1])
        for name, value in metrics.items() if self.args.tensorboard else ():
            for index, number in np.ndenumerate(value):  # a vector gets one tag for each element
                self.writer.add_scalar("/".join([name, *map(str, index)]), number, step)
        if self.args.track:
            if self.args.capture_video and "eval/episodic_return" in row:
                row["videos"] = import_module("wandb").Video(self.path / "videos" / f"{step}.mp4", format="mp4")
            self.wandb.log(row)

    def save(self, state: dict[str, Any]) -> None:
        """Replace the checkpoint, once the new one is whole and on the disk."""
        checkpoint = state | {
            "format": CHECKPOINT_FORMAT,
            "args": asdict(self.args),
            "command": get_command(),
            "id": self.id,
            "elapsed_seconds": time.time() - self.start_time,
            "metrics": "".join(self.lines),
        }
        temporary_path = self.path / "checkpoint.tmp"
        with exit_on_error("cannot save the checkpoint", "check the free disk space", OSError, RuntimeError):
            self.path.mkdir(parents=True, exist_ok=True)  # it may have been renamed
            try:
                with open(temporary_path, "wb") as file:
                    torch.save(checkpoint, file)  # which flushes the file
                    os.fsync(file)
                temporary_path.replace(self.path / "checkpoint.pt")
            finally:
                temporary_path.unlink(missing_ok=True)


stop_signals: list[int] = []  # the signals that have asked this process to stop


class Supervisor(gym.Wrapper):
    """The training environment of LSAC and of every baseline. It logs, evaluates and saves on schedule, and on exit.

    Its learner has the methods get_policy, collect_metrics, get_checkpoint and load_checkpoint, as Agent has.
    """

    def __init__(self, args: RunArgs, wrap: Wrap = gym.Wrapper, wrap_eval: bool = False) -> None:
        self.args = args
        self.cleanup = ExitStack()
        self.is_started = False
        for seed_generator in (random.seed, np.random.seed, torch.manual_seed):
            seed_generator(args.seed)
        torch.backends.cudnn.deterministic = args.torch_deterministic
        if args.eval_episodes:
            self.eval_env = self.cleanup.enter_context(make_eval_env(args, wrap if wrap_eval else gym.Wrapper))
        env = make_env(args.env_id, False, args.action_repeat, args.env_kwargs, wrap)
        super().__init__(self.cleanup.enter_context(env))

    def start(self, learner: Any) -> None:
        """Open the run directory, and restore the learner and the episode if there is a checkpoint."""
        args = self.args
        self.learner = learner
        self.directory = RunDirectory(args, self.cleanup)
        checkpoint = self.directory.checkpoint
        # A baseline's checkpoint of format 1 has only a step count.
        self.progress = Progress(*checkpoint.get("progress", [checkpoint.get("steps", 0)]))
        step = self.progress.step
        self.reported_step = checkpoint.get("reported_step", step)  # the schedule has run up to this step
        require(step < args.total_timesteps + args.action_repeat, f"this run has {step} steps: raise --total-timesteps")
        if checkpoint:
            torch.manual_seed(hash((args.seed, step)))  # for the generators whose state is not stored
            learner.load_checkpoint(checkpoint)
            checkpoint.clear()
        self.replay_episode()
        self.directory.start_trackers(step, self.cleanup)
        if not args.resume:
            self.save()
        self.directory.write_files()
        self.bar = self.cleanup.enter_context(tqdm(initial=step, total=args.total_timesteps, unit="step", disable=None))
        self.is_started = True

    def start_episode(self, episode_index: int) -> None:
        obs = reset_env(self.env, self.args, episode_index)
        self.progress = Progress(self.progress.step, episode_index, actions=[], obs=obs)

    def replay_episode(self) -> None:
        """Bring the environment to the stored progress, or start a new episode if it does not get there."""
        stored = self.progress
        self.start_episode(stored.episode_index)
        for action in stored.actions:
            _, _, terminated, truncated, _ = self.advance(np.array(action, np.float32))
            if terminated or truncated:
                break
        else:
            is_same_obs = stored.obs is None or np.array_equal(stored.obs, self.progress.obs)  # format 1 has none
            if is_same_obs and stored.episode_return == self.progress.episode_return:
                self.progress = self.progress._replace(step=stored.step)
                return
        print("The environment did not repeat the interrupted episode, so a new episode starts.")
        self.progress = stored
        self.start_episode(stored.episode_index + 1)

    def advance(self, action: Any) -> Any:
        """Step the environment and update the progress, without logging."""
        if not np.isfinite(action).all():
            self.collect_metrics()  # names the loss that diverged, before the environment is blamed
        obs, reward, terminated, truncated, info = self.env.step(action)
        old = self.progress
        old.actions.append(action.tolist())
        episode_length = self.env.get_wrapper_attr("simulator_steps")
        step = old.step + episode_length - old.episode_length
        episode_return = old.episode_return + float(reward)
        self.progress = Progress(step, old.episode_index, old.actions, episode_return, episode_length, obs)
        return obs, reward, terminated, truncated, info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.advance(action)
        progress = self.progress
        self.bar.update(progress.step - self.bar.n)
        if terminated or truncated:
            row = {"charts/episodic_return": progress.episode_return, "charts/episodic_length": progress.episode_length}
            self.directory.log(progress.step, row)
            self.bar.set_postfix_str(f"return {progress.episode_return:.0f}", refresh=False)
        return obs, reward, terminated, truncated, info

    def reset(self, **_: Any) -> Any:
        self.start_episode(self.progress.episode_index + 1)
        return self.progress.obs, {}

    def show_phase(self, phase: str) -> None:
        if not self.bar.disable and not self.bar.desc.startswith(phase):
            self.bar.set_description(phase)

    def should_continue(self) -> bool:
        """Log, evaluate and save if it is time to. False at the end of the run, or after a signal."""
        args = self.args
        step = self.progress.step
        previous_step = self.reported_step
        is_finished = step >= args.total_timesteps

        def is_due(interval: int) -> bool:
            return step // interval > previous_step // interval or (is_finished and step > previous_step)

        if is_due(1000):
            speed = step / (time.time() - self.directory.start_time)
            self.directory.log(step, {"charts/SPS": speed} | self.collect_metrics())
        if is_due(args.eval_interval) and args.eval_episodes:
            python_state, numpy_state = random.getstate(), np.random.get_state()
            results = evaluate(self.learner.get_policy(), self.eval_env, args, step)
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            self.directory.log(step, {name: np.mean(values) for name, values in results.items()})
        self.reported_step = step
        if is_due(args.checkpoint_interval) and not is_finished:
            self.save()
        return not is_finished and not stop_signals

    def collect_metrics(self) -> dict[str, Any]:
        """The learner's metrics. A diverged run ends here, before it can replace a good checkpoint."""
        metrics = self.learner.collect_metrics()
        for name, value in metrics.items():
            problem = f"{name} is not finite at step {self.progress.step}"
            require(np.isfinite(value).all(), f"{problem}; train with a lower --q-lr or --policy-lr")
        return metrics

    def save(self) -> None:
        self.collect_metrics()
        progress = tuple(self.progress._replace(obs=self.progress.obs.tolist()))
        self.directory.save(self.learner.get_checkpoint() | {"progress": progress, "reported_step": self.reported_step})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> Any:
        """The one exit path: save, whatever ended the run, and then close everything."""
        with self.cleanup:
            if stop_signals:
                signal.signal(signal.SIGINT, signal.SIG_IGN)  # another Ctrl-C must not abort the save
            if self.is_started:
                self.save()
                if stop_signals:  # an error is then expected: Ctrl-C also ends simulators and compilers
                    self.bar.close()
                    print(f"Stopped. Resume with: {get_command()} --resume {shlex.quote(str(self.args.run_dir))}")
                    sys.exit(128 + stop_signals[0])


def make_eval_env(args: RunArgs, wrap: Wrap = gym.Wrapper) -> gym.Env:
    env = make_env(args.env_id, args.capture_video, args.action_repeat, args.env_kwargs, wrap)
    if args.capture_video:  # fail now, and not at the first evaluation
        env.reset()
        render_frame(env)
    return env


def get_command() -> str:
    """The command that started this process, without its flags."""
    return shlex.join([Path(sys.executable).name, *sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]])


def install_signal_handlers() -> None:
    """A signal stops the run after its current step. A further Ctrl-C interrupts that step."""

    def request_stop(number: int, frame: Any) -> None:
        stop_signals.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, request_stop)
    signal.signal(signal.SIGTERM, request_stop)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signal.signal(signal.SIGHUP, request_stop)


def parse_args(argv: list[str] | None = None, args_class: Any = Args, **defaults: Any) -> Any:
    """The command line overrides a resumed run's flags, which override the preset, which overrides `defaults`."""
    description = sys.modules[args_class.__module__].__doc__
    args = tyro.cli(args_class, default=args_class(**defaults), args=argv, description=description)
    defaults |= PRESETS[getattr(args, "preset", "lsac")]
    if args.resume:
        checkpoint = load_checkpoint(args.resume)
        command = checkpoint.get("command", "its own script, such as python -m benchmarks.baselines.sb3")
        unknown_flags = " ".join(map(format_flag, checkpoint["args"].keys() - asdict(args).keys()))
        require(not unknown_flags, f"this run has flags of another script ({unknown_flags}): resume it with {command}")
        defaults = {name: value for name, value in IMPLIED_FLAGS.items() if hasattr(args, name)} | checkpoint["args"]
        defaults |= {"resume": args.resume, "run_dir": args.resume}
        defaults["capture_video"] &= not args.eval_only
    default_args = args_class(**defaults)
    args = tyro.cli(args_class, default=default_args, args=argv)

    for name, value in asdict(default_args).items() if args.resume else ():
        is_changeable = name in RunArgs.__annotations__ and name != "run_dir"
        require(is_changeable or getattr(args, name) == value, f"this run has {format_flag(name)} {value}: omit it")
    require(args.resume or not args.eval_only, "--eval-only needs a run: add --resume DIR")
    uses_evaluation = args.eval_only or args.capture_video
    require(args.eval_episodes or not uses_evaluation, "--eval-only and --capture-video need --eval-episodes above 0")
    warmup = getattr(args, "learning_starts", 0)
    problem = f"--total-timesteps {args.total_timesteps} ends before the first update at --learning-starts {warmup}"
    require(args.total_timesteps > warmup or args.eval_only, f"{problem}: raise the first or lower the second")
    return args


def main() -> None:
    args = parse_args()
    with exit_on_error(f"{args.env_id} uses the old Gym API", "port it to Gymnasium's reset and step", Warning):
        if args.eval_only:
            with make_eval_env(args) as env:
                returns = evaluate(load_actor(args.resume).act, env, args, "eval-only")["eval/episodic_return"]
            print(f"return {np.mean(returns):.1f} ± {np.std(returns):.1f} over {len(returns)} episodes")
        else:
            install_signal_handlers()
            train(args)
            print(f"Finished. The run is in {args.run_dir}")


if __name__ == "__main__":
    main()
