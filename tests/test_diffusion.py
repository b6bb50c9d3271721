"""The model of transitions, and the action gradient."""

import numpy as np
import pytest
import torch
from helpers import make_agent, predict_values


def draw_two_modes(rng):
    """s is near −2 or +2, and decides the action, the reward and whether the episode ends. s[1] never changes."""
    side = rng.choice([-1, 1], p=[0.3, 0.7])
    obs = np.array([2 * side + rng.normal(0, 0.2), 7.0])
    action = np.clip([-0.8 * side + rng.normal(0, 0.2)], -1, 1)
    return obs, action, 10 * obs[0], obs + [0.1 * action[0], 0], side < 0


def test_it_recovers_a_joint_distribution_with_two_modes():
    agent = make_agent(draw_two_modes, 3000, diffusion_steps=1200, synthetic_size=2500)
    agent.refit_diffusion()
    obs, action, reward, obs_delta, done = agent.synthetic.rows.split(agent.scaler.widths, 1)
    s, action, reward, done = (obs + agent.scaler.origin)[:, 0], action[:, 0], reward[:, 0], done[:, 0]
    assert (s > 0).float().mean() == pytest.approx(0.7, abs=0.05)
    assert (s.abs() < 1).float().mean() < 0.01  # a Gaussian would put 30% between the modes
    assert s[s > 1].mean() == pytest.approx(2, abs=0.05) and s[s > 1].std() == pytest.approx(0.2, rel=0.25)
    assert (done == (s < 0)).float().mean() > 0.99 and (action * s < 0).float().mean() > 0.99
    assert (reward - 10 * s).abs().median() < 0.5 and (obs_delta[:, 0] - 0.1 * action).abs().median() < 0.003
    assert action.abs().max() == 1
    assert not obs[:, 1].any() and not obs_delta[:, 1].any()


def test_a_task_that_never_terminates_gets_no_terminals_even_from_a_poor_model():
    agent = make_agent(lambda rng: (*draw_two_modes(rng)[:4], False), diffusion_steps=1)
    agent.refit_diffusion()
    assert agent.synthetic.rows.isfinite().all() and not agent.synthetic.rows[:, -1].any()


def test_the_action_gradient_raises_each_chains_own_q_and_moves_nothing_else():
    agent = make_agent(action_gradient_lr=0.002, synthetic_ratio=1.0, shared_target=False)
    batches = []
    for lr in (0, 0.002):
        agent.hyper.action_gradient_lr.fill_(lr)
        torch.manual_seed(0)
        batches.append(agent.sample_batch()[0])
    before, after = (predict_values(agent, rows)[0].min(1).values for rows in batches)
    assert (after > before).float().mean(1).min() > 0.9
    assert (batches[0] != batches[1]).any(0).any(0).nonzero().flatten().tolist() == [5, 6]


def test_moved_actions_respect_the_bounds():
    agent = make_agent(action_gradient_lr=100.0, synthetic_ratio=1.0)
    assert agent.scaler.decode(agent.sample_batch()[0]).action.abs().max() == 1


@pytest.mark.parametrize("bound", [True, False])
def test_values_cannot_diverge_where_only_the_model_goes(bound):
    """Real rows end at once, with no reward. Synthetic ones circle far from them at −1 a step, which sums to −100."""
    flags = {"autotune": False, "alpha": 0.0, "tau": 0.5, "distributional": False, "synthetic_ratio": 0.5}
    flags["weight_synthetic"] = False
    agent = make_agent(
        lambda rng: (*draw_two_modes(rng)[:2], 0.0, np.array([2.0, 7]), True), bound_synthetic=bound, **flags
    )
    agent.synthetic.rows[:] = torch.tensor([0, 5, 0, -1, 0, 0, 0])
    for _ in range(300):
        agent.update_critics()
        agent.update_targets()
    q, _ = predict_values(agent, agent.synthetic.rows[None, :1])
    assert q.min() > -4 if bound else q.max() < -20


@pytest.mark.parametrize("bound", [True, False])
def test_a_poor_model_neither_invents_nor_hides_a_rare_reward(bound):
    """States above 0.9 pay 1 and terminate."""

    def draw(rng):
        obs = rng.uniform(-1, 1, 1)
        return obs, rng.uniform(-1, 1, 1), float(obs[0] > 0.9), obs, obs[0] > 0.9

    agent = make_agent(draw, 2000, synthetic_size=2000, bound_outcomes=bound)
    agent.refit_diffusion()
    columns = agent.scaler.split_columns(agent.synthetic.rows)
    is_at_goal = (columns.obs + agent.scaler.origin > 0.9).float()
    errors = [(column - is_at_goal).abs().mean() for column in (columns.reward, columns.terminated)]
    assert max(errors) < 0.005 if bound else min(errors) > 0.03


@pytest.mark.parametrize(
    ("weight_synthetic", "synthetic_error", "expected_gradient"), [(True, 4, 0.25), (True, 0.5, 0.5), (False, 4, 4)]
)
@pytest.mark.parametrize("distributional", [True, False])
def test_synthetic_rows_lose_weight_only_while_their_errors_exceed_the_real_ones(
    distributional, weight_synthetic, synthetic_error, expected_gradient
):
    """Real rows have the error 1. `expected_gradient` is a synthetic row's gradient in Q, relative to a real row's."""
    agent = make_agent(
        batch_size=8, synthetic_ratio=0.25, distributional=distributional, weight_synthetic=weight_synthetic
    )
    q = torch.zeros(agent.args.num_chains, 2, 8, requires_grad=True)
    y = torch.tensor([[1.0] * 6 + [synthetic_error] * 2])
    agent.compute_critic_loss(q, torch.ones_like(q), y, torch.zeros_like(y)).sum().backward()
    assert torch.allclose(q.grad / q.grad[..., :1], torch.tensor([1.0] * 6 + [expected_gradient] * 2))


def test_no_synthetic_share_builds_no_model():
    agent = make_agent(synthetic_ratio=0.0)
    agent.update(0)
    assert not hasattr(agent, "diffusion") and not len(agent.synthetic.rows)
    assert not any(name.startswith("diffusion") for name in agent.metrics)
