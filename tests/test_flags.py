"""Presets, and flags that depend on other flags."""

import pytest
from helpers import read_series, resume_run, train_run

import lsac_continuous_action as lsac


def test_the_paper_preset_has_the_authors_settings_and_none_of_ours():
    args = lsac.parse_args(["--preset", "paper"])
    assert (args.num_chains, args.hidden_dim, args.num_layers, args.batch_size) == (10, 256, 3, 256)
    assert (args.tau, args.target_network_frequency, args.policy_lr, args.target_entropy_scale) == (0.005, 2, 1e-4, 1)
    assert not any([args.shared_target, args.exploration_bonus, args.center_rewards, args.bound_synthetic])
    assert not any([args.bound_outcomes, args.actor_per_chain, args.adapt_to_sparsity, args.sine_frequency])
    assert (args.warmup_hold, args.recency, args.weight_synthetic) == (1, 1, False)


@pytest.mark.parametrize("words", ["--preset sac --num-chains 3", "--num-chains 3 --preset sac"])
def test_a_flag_overrides_the_preset(words):
    args = lsac.parse_args(words.split())
    assert (args.num_chains, args.critic_optimizer, args.distributional) == (3, "adam", False)


@pytest.mark.parametrize("preset", lsac.PRESETS)
def test_each_preset_trains_and_resumes(preset):
    resume_run(train_run("run", "--preset", preset), "--total-timesteps", 320)
    assert len(read_series("run", "losses/qf_loss")) == 2
    assert lsac.load_checkpoint("run")["args"]["preset"] == preset


@pytest.mark.parametrize("words", ["--preset sac", "--preset dsac-t", "--actor-per-chain", "--no-shared-target"])
def test_the_bonus_needs_chains_that_share_a_target(words):
    args = lsac.parse_args(words.split())
    assert lsac.Args().exploration_bonus > 0 and (args.shared_target, args.exploration_bonus) == (False, 0)
