"""One test for each way in which an LSAC can look right and be wrong."""

import math

import gymnasium as gym
import pytest
import torch
from helpers import SMALL, make_agent, read_metrics, read_stored_rows, train_run

import lsac_continuous_action as lsac


def test_sigma_gets_a_gradient():
    agent = make_agent()
    agent.update_critics()
    assert agent.critic.weights[-1].grad[..., 1].norm(dim=-1).min() > 1e-3


def test_the_action_gradient_leaks_nothing_into_the_critics():
    """With a step too small to move an action, the critics must learn exactly as without it."""
    weights = []
    for lr in (0.0, 1e-30):
        agent = make_agent(action_gradient_lr=lr)
        for number in range(5):
            agent.update(number)
        weights.append(list(agent.critic.weights))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("ratio", [0.25, 0.5, 0.75, 1.0])
def test_synthetic_rows_enter_the_batch_at_every_ratio(ratio):
    agent, batches = make_agent(synthetic_ratio=ratio, shared_target=False), []
    agent.synthetic.rows[:, 7] = 123  # the reward marks them
    agent.compute_target = lambda batch: batches.append(batch) or lsac.Agent.compute_target(agent, batch)
    assert agent.update_critics()["diffusion/synthetic_share"] == ratio
    assert (batches[0].reward > 20).float().mean(1).tolist() == [ratio] * 3


def test_moved_actions_are_stored():
    agent = make_agent(synthetic_ratio=1.0)
    before = agent.synthetic.rows.clone()
    rows, _ = agent.sample_batch()
    changed = agent.synthetic.rows[(agent.synthetic.rows != before).any(1)]
    assert torch.equal(changed.unique(dim=0), rows.flatten(0, 1).unique(dim=0))


def test_the_synthetic_buffer_holds_only_generated_rows():
    state = lsac.load_checkpoint(train_run("run"))["agent"]
    (_, real), (added, synthetic) = state["real._extra_state"], state["synthetic._extra_state"]
    assert added == 2 * 64  # two refits
    assert not torch.isin(synthetic[0][:, 5], real[0][:, 5]).any()  # a column of s′ − s


def test_the_actors_chain_is_uniform_however_large_q_is():
    agent, drawn = make_agent(shared_target=False), []
    agent.critic.weights[-1].data *= 1000
    agent.critic.register_forward_pre_hook(lambda _, inputs: drawn.append(int(inputs[2])))
    for _ in range(300):
        agent.update_actor()
    assert all(75 < drawn.count(chain) < 125 for chain in range(3))


def test_the_default_noise_reaches_the_weights_at_its_full_size():
    agents = []
    for flags in ({}, {"inverse_temperature": math.inf}):
        agents.append(make_agent(hidden_dim=128, **flags))
        agents[-1].update_critics()
    noise = (agents[0].critic.weights[1] - agents[1].critic.weights[1]).detach()
    assert noise.std() == pytest.approx(math.sqrt(2 * lsac.Args.q_lr / lsac.Args.inverse_temperature), rel=0.02)
    assert noise.std() > 0.01 * lsac.Args.q_lr


@pytest.mark.parametrize(("rate", "interval", "updates"), [(0.05, 1, 10), (1.5, 1, 300), (1.5, 32, 289)])
def test_global_step_counts_environment_steps(rate, interval, updates):
    """200 actions follow the warm-up. With an interval of 32, the last round of updates is at the 193rd."""
    steps = []
    train_run(
        "run",
        "--updates-per-step",
        rate,
        "--update-interval",
        interval,
        wrap=lambda env: gym.wrappers.TransformReward(env, lambda r: steps.append(r) or r),
    )
    assert read_metrics("run")[-1]["global_step"] == len(steps) == len(read_stored_rows("run")[0]) == 300
    actor_moments = lsac.load_checkpoint("run")["agent"]["_extra_state"][-1]["actor"][0]
    assert actor_moments["step"] == math.ceil(updates / lsac.Args.policy_frequency)


def test_checkpoints_hold_every_critic_and_its_sampler():
    trained, fresh = make_agent(), lsac.Agent(5, 2, lsac.Args(**SMALL))
    trained.update(0)
    torch.save(trained.state_dict(), "agent.pt")
    fresh.load_state_dict(torch.load("agent.pt", weights_only=True))
    ours, theirs = (
        [*agent.critic.weights, *agent.target.weights, agent.mean_std, *agent.optimizers["critic"].state.values()]
        for agent in (trained, fresh)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
