"""What the critics learn, and that independent chains do not interact."""

import numpy as np
import pytest
import torch
from helpers import make_agent, predict_values

import lsac_continuous_action as lsac

KNOWN = {"synthetic_ratio": 0.0, "autotune": False, "alpha": 0.0, "batch_size": 128, "num_chains": 2, "tau": 0.05}


def fit_critics(transition, updates=1000, **flags):
    """Mean Q and σ, in the environment's units, after fitting only the critics."""
    agent = make_agent(transition, 4000, **KNOWN | flags)
    for update_index in range(updates):
        agent.optimizers["critic"].param_groups[0]["lr"] = 2e-3 * (1 - update_index / updates)
        agent.update_critics()
        agent.update_targets()
    q, std = predict_values(agent, agent.real.rows[None, :1000])
    return agent.unscale_mean(q, offset_sign=1).item(), agent.unscale_mean(std).item()


def test_one_step_episodes_give_the_mean_and_spread_of_the_reward():
    q, std = fit_critics(lambda rng: ([0.0], rng.uniform(-1, 1, 1), rng.normal(30, 20), np.zeros(1), True))
    assert q == pytest.approx(30, rel=0.05) and std == pytest.approx(20, rel=0.07)


@pytest.mark.parametrize("center_rewards", [True, False])
@pytest.mark.parametrize("distributional", [True, False])
def test_endless_episodes_give_the_discounted_sum(distributional, center_rewards):
    """Q = μ / (1 − γ), and σ² = s² / (1 − γ²)."""

    def transition(rng):
        return np.zeros(1), rng.uniform(-1, 1, 1), rng.normal(4, 1), np.zeros(1), False

    q, std = fit_critics(transition, gamma=0.8, distributional=distributional, center_rewards=center_rewards)
    assert q == pytest.approx(20, rel=0.05)
    assert not distributional or std == pytest.approx(1 / 0.6, rel=0.1)


def test_changing_one_chains_batch_changes_no_other_chain():
    agents = [make_agent(synthetic_ratio=0.0, bias_factor=0.0, shared_target=False) for _ in range(2)]
    indices = torch.arange(3 * 32).view(3, 32)
    agents[1].real.rows[indices[1]] *= 5
    for agent in agents:
        torch.manual_seed(0)
        agent.sample_real = lambda *shape, rows=agent.real.rows: rows[indices]
        for _ in range(3):
            agent.update_critics()
            agent.update_targets()
    per_chain = [[*agent.critic.weights, *agent.target.weights, agent.mean_std] for agent in agents]
    for first, second in zip(*per_chain, strict=True):
        assert [torch.equal(first[chain], second[chain]) for chain in range(3)] == [True, False, True]


def test_bf16_leaves_weights_moments_and_q_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    agent = make_agent(bf16=True)
    agent.update(0)
    moments = [
        x for optimizer in agent.optimizers.values() for state in optimizer.state.values() for x in state.values()
    ]
    q, _ = predict_values(agent, agent.real.rows[None, :100])
    assert agent.critic.dtype == torch.bfloat16
    assert {x.dtype for x in [*agent.parameters(), *moments, *agent.metrics.values(), q]} == {torch.float32}
    assert (q / 10 - (q / 10).bfloat16()).abs().max() > 1e-3  # not rounded on the way either


def test_bf16_needs_the_hardware(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_bf16": False})
    assert lsac.select_device_and_dtype(lsac.Args(cuda=False))[1] == torch.float32


def test_centring_keeps_the_value_of_survival():
    """State 0 pays 3 and repeats, and state 1 pays 3 and terminates."""

    def draw(rng):
        state = np.array([float(rng.random() < 0.02)])
        return state, rng.uniform(-1, 1, 1), 3.0, state, state[0] == 1

    agent = make_agent(draw, 1000, gamma=0.6, exploration_bonus=0.0, **KNOWN)
    for update_index in range(600):
        agent.update(update_index)
    rows = agent.real.rows[:1000]
    q, _ = predict_values(agent, rows[None])
    values = [agent.unscale_mean(q[..., rows[:, -1] == ended], offset_sign=1).item() for ended in (0, 1)]
    assert agent.scaler.offset > 2 and values == pytest.approx([7.5, 3], rel=0.1)
