"""Hamiltonian Monte Carlo, bridge sampling and Monte Carlo errors, against closed forms."""

import math

import pytest
import torch
from problems import randn

from pyrofed.model.runs.scope import isolated
from pyrofed.solvers import hmc
from pyrofed.solvers.bridge import log_normaliser
from pyrofed.solvers.monte_carlo import least_effective_size, standard_errors


@pytest.fixture(autouse=True)
def scope():
    with isolated():
        yield


def log_gamma(x):
    """The logs of Gamma(3) variables, without the normaliser Γ(3) = 2 of each."""
    return (3 * x - x.exp()).sum(-1), 3 - x.exp()


def force(x):
    return log_gamma(x)[1]


def test_a_wrong_force_leaves_the_density_as_it_is():
    chains = hmc.Chains.at(log_gamma, torch.distributions.Gamma(3.0, 1.0).sample((8000, 1)).log())
    metric = hmc.Metric(0.6 * torch.eye(1), 1.0)
    for seed in range(30):
        chains, _ = hmc.transition(log_gamma, lambda x: force(x) + 0.5, chains, metric, 0.3, seed)
    # Four standard errors. The force alone would lead to a mean of 3.5.
    assert chains.position.exp().mean() == pytest.approx(3, abs=4 * math.sqrt(3 / 8000))


def test_chains_find_a_skewed_density_from_far_away():
    chains = hmc.Chains.at(log_gamma, randn(2000, 4, seed=0) - 4)
    metric = hmc.Metric(0.6 * torch.eye(4), 1.0)
    step = 0.1
    for seed in range(60):
        chains, acceptance = hmc.transition(log_gamma, force, chains, metric, step, seed)
        step = hmc.tuned(step, acceptance)
    draws = chains.position.exp()
    # Four standard errors of 8,000 independent draws, whose kurtosis is 5.
    assert draws.mean() == pytest.approx(3, abs=4 * math.sqrt(3 / 8000))
    assert draws.var() == pytest.approx(3, abs=4 * 3 * math.sqrt(4 / 8000))


def test_the_metric_of_a_gaussian_is_its_covariance_wherever_the_points_lie():
    root = randn(5, 5, seed=0) * torch.logspace(-3, 3, 5)
    covariance = root.T @ root
    points = (3 + 0.1 * randn(50, 5, seed=1)) @ root
    metric = hmc.Metric.of(points, -torch.linalg.solve(covariance, points.T).T)
    torch.testing.assert_close(metric.root.T @ metric.root, covariance, rtol=1e-4, atol=0)


def test_the_bridge_finds_a_normaliser_within_its_own_error():
    draws = torch.distributions.Gamma(3.0, 1.0).sample((8000, 10)).log()
    value, error = log_normaliser(lambda x: log_gamma(x)[0], draws, seed=0)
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
