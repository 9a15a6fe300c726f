"""Hamiltonian Monte Carlo, bridge sampling and Monte Carlo errors, against closed forms."""

import math

import pytest
import torch
from problems import randn

from pyrofed.model.runs.scope import isolated
from pyrofed.solvers import hmc
from pyrofed.solvers.bridge import log_normaliser
from pyrofed.solvers.monte_carlo import least_effective_size, standard_errors
from pyrofed.solvers.unskewing import Unskewing


@pytest.fixture(autouse=True)
def scope():
    with isolated():
        yield


def log_gamma(x):
    """The logs of Gamma(3) variables, without the normaliser Γ(3) = 2 of each."""
    return hmc.Chains(x, (3 * x - x.exp()).sum(-1), 3 - x.exp(), x.exp())


def log_half_normal(x):
    """The log of a scale that may be near zero, beside a standard normal."""
    scale, other = x[:, 0].exp(), x[:, 1]
    values = x[:, 0] - (scale**2 + other**2) / 2
    return hmc.Chains(x, values, torch.stack([1 - scale**2, -other], 1), scale)


def test_a_wrong_gaussian_leaves_the_density_as_it_is():
    chains = log_gamma(torch.distributions.Gamma(3.0, 1.0).sample((8000, 1)).log())
    metric = hmc.Metric(torch.tensor([2.5]), 0.4 * torch.eye(1), 1.0)
    for seed in range(30):
        chains, _ = hmc.transition(log_gamma, chains, metric, 0.6, seed)
    # Four standard errors. The Gaussian alone would lead to a mean of 13.
    assert chains.draw.mean() == pytest.approx(3, abs=4 * math.sqrt(3 / 8000))


def test_chains_find_a_skewed_density_from_far_away():
    chains = log_gamma(randn(2000, 4, seed=0) - 4)
    metric = hmc.Metric(torch.zeros(4), 0.6 * torch.eye(4), 1.0)
    step = 0.1
    for seed in range(60):
        chains, acceptance = hmc.transition(log_gamma, chains, metric, step, seed)
        step = hmc.tuned(step, acceptance)
    # Four standard errors of 8,000 independent draws, whose kurtosis is 5.
    assert chains.draw.mean() == pytest.approx(3, abs=4 * math.sqrt(3 / 8000))
    assert chains.draw.var() == pytest.approx(3, abs=4 * 3 * math.sqrt(4 / 8000))


def test_the_metric_of_a_gaussian_is_its_covariance_wherever_the_points_lie():
    root = randn(5, 5, seed=0) * torch.logspace(-3, 3, 5)
    covariance = root.T @ root
    points = (3 + 0.1 * randn(50, 5, seed=1)) @ root
    metric = hmc.Metric.of(points, -torch.linalg.solve(covariance, points.T).T)
    torch.testing.assert_close(metric.root.T @ metric.root, covariance, rtol=1e-4, atol=0)
    assert metric.reach == pytest.approx(1, abs=1e-4)


def test_the_longest_step_is_exact_for_the_metrics_own_gaussian():
    root, centre = randn(200, 200, seed=0) / 30 + torch.eye(200), randn(200, seed=1)
    gaussian = torch.distributions.MultivariateNormal(centre, root.T @ root)

    def density(x):
        return hmc.Chains(x, gaussian.log_prob(x), (centre - x) @ gaussian.precision_matrix, x)

    chains, metric = density(gaussian.sample((50,))), hmc.Metric(centre, root, 1.0)
    _, acceptance = hmc.transition(density, chains, metric, hmc.LONGEST_STEP, seed=0)
    assert acceptance.min() == pytest.approx(1, abs=1e-9)  # rounding


@pytest.mark.parametrize("side", [1, -1])
def test_unskewing_makes_a_long_tail_normal_and_leaves_a_normal_alone(side):
    draws = randn(4000, 2, seed=0)
    draws[:, 0] = side * draws[:, 0].abs().log()
    unskewing = Unskewing.of(draws)
    z = unskewing.inverse(draws)
    torch.testing.assert_close(unskewing.forward(z)[0], draws)
    assert z[:, 1].equal(draws[:, 1])
    # The short tail is left a little short. Merely standardised, both would be off by over 0.7.
    levels = torch.tensor([0.01, 0.1, 0.5, 0.9, 0.99])
    assert (z[:, 0].quantile(levels) - torch.special.ndtri(levels)).abs().max() < 0.35


def test_the_unskewed_density_has_the_jacobian_and_its_gradient():
    unskewing = Unskewing.of(
        torch.cat([randn(500, 1, seed=0).abs().log(), randn(500, 1, seed=1)], 1)
    )
    z = randn(20, 2, seed=2).requires_grad_()
    x, log_det = unskewing.forward(z)
    (slopes,) = torch.autograd.grad(x.sum(), z, create_graph=True)
    expected = log_half_normal(x).log_density + slopes.abs().log().sum(-1)
    chains = unskewing.pulled_back(log_half_normal, z)
    torch.testing.assert_close(log_det, slopes.abs().log().sum(-1))
    torch.testing.assert_close(chains.log_density, expected)
    torch.testing.assert_close(chains.gradient, torch.autograd.grad(expected.sum(), z)[0])


def test_the_bridge_finds_a_normaliser_within_its_own_error():
    draws = torch.distributions.Gamma(3.0, 1.0).sample((8000, 10)).log()
    values = log_gamma(draws).log_density
    value, error = log_normaliser(lambda x: log_gamma(x).log_density, draws, values, seed=0)
    assert abs(value - 10 * math.log(2)) < 4 * error < 0.06


@pytest.mark.parametrize("rho", [0.0, 0.8])
def test_standard_errors_count_autocorrelation(rho):
    noise = randn(400, 128, 30, seed=0)
    draws = [noise[0]]
    for fresh in noise[1:]:
        draws.append(rho * draws[-1] + math.sqrt(1 - rho**2) * fresh)
    values = torch.cat(draws)
    weights = torch.full((len(values),), 1 / len(values))
    chain = torch.arange(len(values)) % 128
    size = len(values) * (1 - rho) / (1 + rho)
    # Each of the 30 errors is known to within 6%, and so their mean to about 1%.
    assert standard_errors(values, weights, chain).mean() == pytest.approx(size**-0.5, rel=0.05)
    assert size / 2 < least_effective_size(values, weights, chain) < 2 * size


def test_standard_errors_count_unequal_weights():
    weights = randn(20_000, seed=0).softmax(0)
    errors = standard_errors(randn(20_000, 30, seed=1), weights, torch.arange(20_000))
    assert errors.mean() == pytest.approx(float(weights.norm()), rel=0.05)
