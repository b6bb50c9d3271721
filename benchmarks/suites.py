"""Every suite of runs, as data."""

from dataclasses import dataclass, field
from itertools import product

MAIN_SCRIPT = "lsac_continuous_action"


@dataclass(frozen=True)
class Method:
    flags: str = ""  # these define the method, so the user's flags do not override them
    script: str = MAIN_SCRIPT  # a module, or the path of a .py file


@dataclass(frozen=True)
class Suite:
    description: str
    methods: dict[str, Method]
    envs: tuple[str, ...] = ("Hopper-v4",)
    seeds: tuple[int, ...] = (1, 2, 3)
    distinct_seeds: bool = False  # each method's seed is 1000 · seed + its index, so that all runs are independent
    steps: int = 100_000
    flags: str = ""  # for every method; the user's flags override them
    env_steps: dict[str, int] = field(default_factory=dict)  # exceptions to `steps`
    report_flags: tuple[str, ...] = ()
    job_count: int | None = None  # runs at a time, by default one for each core
    notice: str = ""


def list_dmc_envs(*tasks: str) -> tuple[str, ...]:
    return tuple(f"dm_control/{task}-v0" for task in tasks)


def list_sb3_methods(*algorithms: str) -> dict[str, Method]:
    names = {algorithm: algorithm if algorithm.startswith("sbx") else f"sb3-{algorithm}" for algorithm in algorithms}
    return {name: Method(f"--algorithm {algorithm}", "benchmarks.baselines.sb3") for algorithm, name in names.items()}


# Each axis lists its levels in order, and each level adds the part that it is named after to the level before it.
# 1e30 and 1e-30 remove the noise and the action gradient in float32 without changing the compiled program.
FACTORIAL_AXES = (
    {"": "--no-distributional", "distribution": ""},
    {"": "--inverse-temperature 1e30", "noise": ""},
    {"": "--num-chains 1", "chains": "--exploration-bonus 0", "bonus": ""},
    {"": "--synthetic-ratio 0", "diffusion": "--action-gradient-lr 1e-30", "action-gradient": ""},
)


def format_factorial_name(levels: tuple[str, ...]) -> str:
    return "+".join(["base", *filter(None, levels)])


FACTORIAL_METHODS = {
    format_factorial_name(levels): Method(" ".join(map(dict.__getitem__, FACTORIAL_AXES, levels)))
    for levels in product(*FACTORIAL_AXES)
}
LSAC = {"lsac": Method()}
SAC = {"sac": Method("--preset sac")}
ACTOR_CRITIC = {"one-step-actor-critic": Method(script="benchmarks.baselines.actor_critic")}
MUJOCO_ENVS = ("Hopper-v4", "Walker2d-v4", "HalfCheetah-v4", "Ant-v4", "Humanoid-v4", "Swimmer-v4")
DMC_FLAGS = "--action-repeat 2"  # for every dm_control/ task, in every suite

SUITES = {
    "smoke": Suite(
        "the whole pipeline in miniature",
        {"lsac": Method("--hidden-dim 32 --learning-starts 200 --diffusion-steps 50 --synthetic-size 512")}
        | ACTOR_CRITIC
        | list_sb3_methods("a2c"),
        envs=("Pendulum-v1",),
        seeds=(1, 2),
        steps=600,
        flags="--eval-interval 200 --eval-episodes 1 --no-compile",
    ),
    "mujoco": Suite("LSAC and SAC on six MuJoCo tasks", LSAC | SAC, MUJOCO_ENVS),
    "dmc": Suite(
        "LSAC and SAC on seven DeepMind Control tasks",
        LSAC | SAC,
        list_dmc_envs("cheetah-run", "reacher-hard", "finger-turn_hard", "fish-swim", "cartpole-swingup_sparse")
        + list_dmc_envs("hopper-stand", "hopper-hop"),
    ),
    "sparse": Suite(
        "LSAC and SAC on four tasks that need exploration",
        LSAC | SAC,
        (*list_dmc_envs("cartpole-swingup_sparse", "pendulum-swingup", "acrobot-swingup"), "MountainCarContinuous-v0"),
        seeds=(1, 2, 3, 4, 5),
        flags="--eval-interval 10000",
        env_steps={"MountainCarContinuous-v0": 50_000},
    ),
    "ablations": Suite(
        "LSAC without each of its parts",
        LSAC
        | {
            "no-noise": Method("--inverse-temperature inf"),
            "adam": Method("--critic-optimizer adam"),
            "one-chain": Method("--num-chains 1"),
            "no-distribution": Method("--no-distributional"),
            "no-diffusion": Method("--synthetic-ratio 0"),
            "no-action-gradient": Method("--action-gradient-lr 0"),
            "no-bonus": Method("--exploration-bonus 0"),
            "actor-per-chain": Method("--actor-per-chain"),
        },
        envs=("Hopper-v4", "HalfCheetah-v4"),
        steps=50_000,
    ),
    "factorial": Suite(
        "the effect of each part, from every combination of parts at a small size",
        FACTORIAL_METHODS,
        envs=("HalfCheetah-v4", *list_dmc_envs("cartpole-swingup_sparse")),
        distinct_seeds=True,  # runs with one seed share their warm-up, which would count as the effect of a part
        steps=15_000,
        flags="--hidden-dim 64 --batch-size 64 --eval-episodes 0",
        env_steps={"dm_control/cartpole-swingup_sparse-v0": 50_000},
        report_flags=("--factorial",),
    ),
    "baselines": Suite(
        "from one-step actor-critic up to LSAC",
        ACTOR_CRITIC
        | {"a3c": Method(script="benchmarks.baselines.a3c")}
        | list_sb3_methods("a2c", "trpo", "ppo", "ddpg", "td3", "sac")
        | SAC
        | {"dsac-t": Method("--preset dsac-t")}
        | LSAC,
    ),
    "peers": Suite(
        "LSAC beside the fastest SAC libraries (needs: pip install sbx-rl)",
        LSAC | list_sb3_methods("sac", "sbx-sac", "sbx-crossq"),
        steps=300_000,
        job_count=1,
    ),
    "paper": Suite(
        "the authors' settings and schedule: weeks of computing",
        {"lsac-paper-size": Method()},
        MUJOCO_ENVS,
        seeds=tuple(range(1, 11)),
        steps=20_000_000,
        flags="--preset paper --updates-per-step 0.05 --diffusion-interval 200000 --eval-interval 100000 "
        "--checkpoint-interval 500000",
        notice="Cost: a run is 20M steps and 1M updates at the authors' sizes, so the 60 runs take weeks on 2 cores.",
    ),
    "compare": Suite("compare FILE...: your modified copies of the script beside the original", LSAC),
    "sweep": Suite("sweep --FLAG A,B ...: every combination of the listed values", {}),
}
