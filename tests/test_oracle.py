"""The stacked update against the plain oracle, on the same batches and noise."""

import math
from types import ModuleType

import numpy as np
import pytest
import torch
from helpers import DEVICES, draw_sparse_transition, draw_transition, make_agent
from oracle import Oracle

import lsac_continuous_action as lsac

PLAIN_GRADIENT = {"bias_factor": 0.0, "inverse_temperature": math.inf}
BASE = {"inverse_temperature": 1e4, "action_gradient_lr": 0.05, "tau": 0.1, "q_lr": 1e-3, "policy_lr": 1e-3}


def flatten_weights(weights):
    return torch.cat([weight.detach().flatten() for weight in weights])


@pytest.fixture
def fixed_draws(monkeypatch):
    """One stored draw for each shape, because the compiler may draw in another order."""
    stored, randn, randint = {}, torch.randn, torch.randint

    def draw_once(key, draw):
        if key not in stored:
            stored[key] = draw()
        return stored[key].clone()

    def draw_normal(*shape, device):
        shape = shape[0] if len(shape) == 1 else shape
        return draw_once(("normal", math.prod(shape)), lambda: randn(shape, device=device)).view(shape)

    def draw_integers(*sizes, **options):
        return draw_once(str(sizes), lambda: randint(*sizes, **options))

    patched_torch = ModuleType("torch_with_fixed_draws")
    vars(patched_torch).update(vars(torch), __name__=patched_torch.__name__, randn=draw_normal, randint=draw_integers)
    for module in ("lsac_continuous_action", "oracle"):
        monkeypatch.setattr(f"{module}.torch", patched_torch)


def measure_error(updates=6, part="", **flags):
    """The largest |agent − oracle|, as a share of how far the oracle moved that part. NaN if any is NaN."""
    agent = make_agent(seed=1, **BASE | flags)
    oracle = Oracle(agent)

    def list_parts():
        for name, net, plain in ("critic", agent.critic, oracle.critics), ("target", agent.target, oracle.targets):
            for pair in oracle.pairs:
                yield f"{name} {pair}", [weight[pair] for weight in net.weights], plain[pair]
        for i, plain in enumerate(oracle.actors):
            yield f"actor {i}", [weight[i] for weight in agent.actor.weights], plain
        yield "alpha", agent.log_alpha, oracle.log_alphas
        if agent.args.synthetic_rows and agent.args.action_gradient_lr:
            yield "synthetic", [agent.synthetic.rows], [oracle.synthetic]

    start = {name: flatten_weights(plain) for name, _, plain in list_parts()}
    for learner in (agent, oracle):
        torch.manual_seed(1)
        for update_index in range(updates):
            learner.update(update_index)
    errors = [
        (flatten_weights(ours) - flatten_weights(plain)).norm(1) / (flatten_weights(plain) - start[name]).norm(1)
        for name, ours, plain in list_parts()
        if name.startswith(part)
    ]
    return torch.stack(errors).max().item()


CASES = {
    "lsac": {},
    "no-sines": {"sine_frequency": 0.0},
    "large-bonus": {"exploration_bonus": 3.0, "adapt_to_sparsity": False},
    "sparse-reward": {"draw": draw_sparse_transition, "exploration_bonus": 3.0},
    "published": lsac.NO_ADDITIONS | {"target_network_frequency": 2, "target_entropy_scale": 1.0},
    "own-targets": {"shared_target": False},
    "actor-per-chain": {"actor_per_chain": True},
    "plain-gradient": PLAIN_GRADIENT | {"q_lr": 0.01},  # the gradient's size shows
    "unclipped": PLAIN_GRADIENT | {"max_grad_norm": math.inf},
    "fixed-alpha": {"autotune": False, "alpha": 1.0, "action_gradient_lr": 0.0, "bound_synthetic": False},
    "squared-error": {"distributional": False},
    "dsac-t": lsac.PRESETS["dsac-t"],
    "sac": lsac.PRESETS["sac"],
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_eager_update_matches(case, device):
    """On a GPU, 12 updates include replays of the CUDA graphs, which must draw fresh batches and noise to match."""
    assert measure_error(12, cuda=device == "cuda", **CASES[case]) < 5e-3


def test_one_norm_equals_a_norm_in_each_of_three_layers():
    """Only the critics: Adam would magnify the rounding error that is the gradient of an idle unit of the actor."""
    assert measure_error(1, "critic", num_layers=3, q_lr=0.01, **PLAIN_GRADIENT) < 1e-3


@pytest.mark.parametrize("termination_rate", [0, 0.05])
def test_the_update_matches_with_a_reward_offset(termination_rate):
    def draw(rng):
        obs, action, reward, next_obs, _ = draw_transition(rng)
        return obs, action, reward + 50, next_obs, rng.random() < termination_rate

    assert make_agent(draw, gamma=0.3).scaler.offset > 10 and measure_error(draw=draw, gamma=0.3) < 5e-3


def test_the_comparison_fails_on_nan(monkeypatch):
    monkeypatch.setattr(lsac.Agent, "get_alpha", lambda agent: torch.tensor(math.nan))
    assert np.isnan(measure_error(1))


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_update_matches_and_other_float_flags_reuse_its_code(device, capsys, recwarn, fixed_draws):
    from torch._dynamo.utils import counters

    measure_error(1, cuda=device == "cuda")  # makes the draws
    assert measure_error(12, compile=True, cuda=device == "cuda") < 5e-3
    counters.clear()
    others = {"tau": 0.3, "gamma": 0.8, "inverse_temperature": 1e3, "q_lr": 3e-3, "policy_lr": 2e-3}
    assert measure_error(6, compile=True, cuda=device == "cuda", exploration_bonus=2.0, **others) < 5e-3
    assert (counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"]) == (2, 0)
    assert not capsys.readouterr().out and not recwarn.list  # no fallback, and no deprecation warnings


def test_a_reassigned_python_value_is_not_ignored_by_the_compiled_update(capsys):
    agent = make_agent(compile=True, **BASE)
    agent.update(0)
    agent.optimizers["critic"].param_groups[0]["lr"] = 0.0
    before = flatten_weights(agent.critic.weights)
    agent.update(1)
    assert torch.equal(flatten_weights(agent.critic.weights), before)
    assert "update_critics runs uncompiled" in capsys.readouterr().out


@pytest.mark.parametrize("limit", [0.7, 1e6])
def test_the_gradient_norm_and_the_clipped_share_are_logged(limit):
    agent = make_agent(max_grad_norm=limit)
    oracle = Oracle(agent)
    for learner in (agent, oracle):
        torch.manual_seed(1)
        learner.update(0)
    metrics = agent.collect_metrics()
    assert metrics["critic/grad_norm"] == pytest.approx(np.mean(list(oracle.grad_norms.values())), rel=1e-3)
    assert metrics["critic/clipped_share"] == (limit < 1)


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_update_is_close(device, monkeypatch):
    """ζ is the gradient's sign at first, so rounding flips the whole step of weights whose gradient is near 0."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    flags = {"bf16": True, "cuda": device == "cuda", "hidden_dim": 128, "batch_size": 64}
    assert 5e-3 < measure_error(**flags) < 0.25
    assert measure_error(1, "critic", **flags | PLAIN_GRADIENT) < 0.1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_compiled_cuda_graph_replays_draw_fresh_noise_and_batches():
    agent = make_agent(cuda=True, compile=True, hidden_dim=128, q_lr=1e-9, inverse_temperature=0.1)  # only noise
    steps, losses = [], set()
    for _ in range(10):
        before = flatten_weights(agent.critic.weights)
        losses.add(round(agent.update_critics()["losses/qf_loss"].item()))
        steps.append((flatten_weights(agent.critic.weights) - before) / math.sqrt(2e-8))
    torch.testing.assert_close(torch.stack(steps).cov().cpu(), torch.eye(10), rtol=0, atol=0.03)
    assert len(losses) > 4
