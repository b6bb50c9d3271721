"""The sampler on its own."""

import math

import numpy as np
import pytest
import torch

from lsac_continuous_action import AdaptiveLangevin


def sample(gradient, start, steps, lr, beta, a=0.0):
    torch.manual_seed(0)
    psi = start.clone()
    sampler = AdaptiveLangevin([psi], lr, beta, a)
    for _ in range(steps):
        psi.grad = gradient(psi)
        sampler.step()
    return psi


def test_step_matches_the_equation():
    eta, beta, a = 0.01, 50.0, 0.7
    ours = sample(torch.sin, torch.linspace(-2, 2, 10), 5, eta, beta, a)
    torch.manual_seed(0)
    psi, m, v = np.linspace(-2, 2, 10), 0, 0
    for _ in range(5):
        g = np.sin(psi)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        psi = psi - eta * (g + a * m / np.sqrt(v + 1e-16)) + np.sqrt(2 * eta / beta) * torch.randn(10).numpy()
    np.testing.assert_allclose(ours, psi, atol=1e-5)


@pytest.mark.parametrize(("curvature", "beta"), [(1.0, 1.0), (4.0, 100.0)])
def test_stationary_variance_on_a_quadratic(curvature, beta):
    """For L = kψ²/2 it is 1/βk, times the step's own factor 1/(1 − ηk/2)."""
    psi = sample(lambda psi: curvature * psi, torch.zeros(20_000), 400, 0.02, beta)
    assert psi.var() == pytest.approx(1 / (beta * curvature) / (1 - 0.01 * curvature), rel=0.03)


def test_warm_chains_cover_both_wells_and_a_cold_one_stays():
    def gradient(psi):  # of (ψ² − 1)²
        return 4 * psi * (psi**2 - 1)

    chains = sample(gradient, torch.ones(200), 3000, 0.01, 2.0)
    assert (chains < -0.5).float().mean() > 0.3 and (chains > 0.5).float().mean() > 0.3
    assert sample(gradient, torch.tensor([0.5]), 3000, 0.01, 1e4) == pytest.approx(1, abs=0.05)


def test_infinite_beta_draws_no_noise():
    assert not sample(torch.zeros_like, torch.zeros(5), 3, 0.01, math.inf).any()
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())
