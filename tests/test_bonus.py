"""The shared target and the exploration bonus."""

import pytest
import torch
from helpers import draw_sparse_transition, make_agent, predict_values


def compute_bonus(agent, rows):
    targets = []
    for weight in (0.0, 0.5):
        torch.manual_seed(0)
        agent.hyper.exploration_bonus.fill_(weight)
        targets.append(agent.compute_target(agent.scaler.decode(rows))[0])
    return (targets[1] - targets[0])[0]


def test_real_rows_get_a_bonus_of_mean_zero_and_synthetic_rows_none():
    agent = make_agent(draw_sparse_transition, synthetic_ratio=0.25)
    bonus = compute_bonus(agent, agent.sample_batch()[0])
    assert bonus[:24].mean() == pytest.approx(0, abs=1e-5) and bonus[:24].std() > 0.05 and not bonus[24:].any()


@pytest.mark.parametrize(
    ("reward_rate", "terminates", "expected_scale"),
    [(0, "at random", 1), (0.04, "never", 0.8**2), (0.25, "never", 0.5**2), (0.04, "at a reward", 0.8**2 / 2.6)],
)
def test_the_bonus_fades_as_rewards_become_frequent_or_a_goal_is_reached(reward_rate, terminates, expected_scale):
    """A reward of 1 at the rate p has the sparsity 1 − √p, and 2,000 rows hold 2,000 p goals."""

    def draw(rng):
        obs, action, _, next_obs, terminated = draw_sparse_transition(rng)
        is_paid = rng.random() < reward_rate
        terminated = {"at random": terminated, "never": False, "at a reward": is_paid}[terminates]
        return obs, action, float(is_paid), next_obs, terminated

    bonus_sizes = []
    for adapts in (True, False):
        agent = make_agent(draw, 2000, synthetic_ratio=0.0, batch_size=2000, adapt_to_sparsity=adapts)
        bonus_sizes.append(compute_bonus(agent, agent.real.rows[None, :2000]).std())
    assert bonus_sizes[0] / bonus_sizes[1] == pytest.approx(expected_scale, rel=0.1)


def test_the_chains_disagree_where_data_is_missing():
    def draw(rng):
        obs = rng.normal(size=2)
        return obs, rng.uniform(-1, 1, 1), obs[0], obs, True

    agent = make_agent(draw, synthetic_ratio=0.0, exploration_bonus=0.0, batch_size=64)
    for update_index in range(400):
        agent.update(update_index)
    visited = agent.real.rows[None, :500]
    unvisited = visited + torch.tensor([6, 6, 0, 0, 0, 0, 0])
    near, far = (predict_values(agent, rows)[0].amin(1).std(0).mean() for rows in (visited, unvisited))
    assert far > 2 * near
