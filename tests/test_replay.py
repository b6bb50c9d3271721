"""The replay buffer and the running statistics."""

import itertools

import numpy as np
import pytest
import torch
from helpers import draw_transition, make_agent, make_transition

import lsac_continuous_action as lsac


def test_several_rows_can_be_added_across_the_end():
    buffer = lsac.ReplayBuffer(5, 1)
    for rows in torch.arange(8.0)[:, None].split(4):
        buffer.add(rows)
    assert buffer.rows.flatten().tolist() == [5, 6, 7, 3, 4] and buffer.get_latest_indices(4).tolist() == [4, 0, 1, 2]


@pytest.mark.parametrize("added_count", [60, 250])
def test_sampling_is_uniform_over_the_filled_rows(added_count):
    torch.manual_seed(0)
    buffer = lsac.ReplayBuffer(100, 1)
    for rows in torch.arange(float(added_count))[:, None].split(50):
        buffer.add(rows)
    size = min(100, added_count)
    ranks = buffer.get_rows(buffer.draw_ages(100_000)) - (added_count - size)
    assert ranks.min() == 0 and ranks.max() == size - 1
    assert (ranks < size / 2).float().mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("terminates", "recency", "older_share"), [(True, 2, 0.25), (True, 1, 0.5), (False, 2, 0.5)])
def test_newer_rows_are_favoured_only_where_episodes_terminate(terminates, recency, older_share):
    indices = itertools.count()

    def draw(rng):
        obs, action, _, next_obs, terminated = draw_transition(rng)
        return obs, action, next(indices), next_obs, terminated and terminates

    agent = make_agent(draw, recency=recency)
    rewards = agent.scaler.split_columns(agent.sample_real(100_000)).reward
    assert (rewards <= 250).float().mean() == pytest.approx(older_share, abs=0.01)


def test_the_chains_spread_uses_as_many_rows_after_the_buffer_wraps():
    agent, row_counts = make_agent(rows=5000, buffer_size=200), []
    agent.update(0)
    agent.critic.register_forward_pre_hook(lambda _, inputs: row_counts.append(inputs[0].shape[1]))
    assert agent.collect_metrics()["critic/chain_std"] > 0 and row_counts == [200]


def test_the_statistics_are_those_of_the_stored_rows():
    agent = make_agent()
    rows = agent.real.rows[:500]
    torch.testing.assert_close(agent.scaler.mean_and_std, torch.stack([rows.mean(0), rows.std(0, correction=0)]))


@pytest.mark.parametrize("outlier_step", [1, 55, 700])
def test_one_outlier_does_not_set_the_scale(outlier_step):
    agent, rng = make_agent(rows=0, synthetic_ratio=0.0), np.random.default_rng(0)
    for step in range(2000):
        transition = make_transition(*draw_transition(rng))
        if step == outlier_step:
            transition = transition._replace(obs=np.full(5, 1e6), reward=1e6)
        agent.observe(transition)
    std = agent.scaler.split_columns(agent.scaler.mean_and_std[1])
    assert std.obs.max() < 2 * 3 and std.reward < 2 * 2


def test_a_large_reward_offset_does_not_change_what_the_networks_see():
    def draw_shifted(rng, offset):
        obs, action, reward, next_obs, _ = draw_transition(rng)
        return obs, action, reward + offset, next_obs, False

    agents = [make_agent(lambda rng, offset=offset: draw_shifted(rng, offset)) for offset in (10, 1000)]
    plain, shifted = (agent.scaler.decode(agent.real.rows[:500]).reward for agent in agents)
    torch.testing.assert_close(plain, shifted, rtol=0, atol=1e-3)


def test_a_late_first_reward_does_not_inflate_q():
    def draw_unrewarded(rng):
        obs, action, _, next_obs, _ = draw_transition(rng)
        return obs, action, 0.0, next_obs, False

    agent, rng = make_agent(draw_unrewarded, 2000, gamma=0.0, synthetic_ratio=0.0), np.random.default_rng(1)
    agent.update(0)
    batch = agent.scaler.decode(agent.real.rows[None, :100])
    before = agent.critic(batch.obs, batch.action)[0] * agent.scaler.unit
    for step in range(100):
        agent.observe(make_transition(*draw_unrewarded(rng))._replace(reward=1e4 * (step == 50)))
    assert agent.scaler.unit > 100
    for critic in (agent.critic, agent.target):
        assert (critic(batch.obs, batch.action)[0] * agent.scaler.unit).abs().mean() < 2 * before.abs().mean()
