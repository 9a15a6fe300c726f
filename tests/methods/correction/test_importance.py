"""The importance correction and the log evidence."""

import math
import warnings

import arviz
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import (
    F64,
    fit,
    grid_moments,
    linear,
    logistic,
    logistic_data,
    randn,
    regression,
    split,
)

import pyrofed
from pyrofed.solvers.psis import smooth


def test_the_evidence_of_conjugate_regression_is_exact(unrounded_losses):
    data, exact = regression()
    posterior = fit(linear, split(data, (10, 50)))
    assert posterior.log_evidence == pytest.approx(exact.log_evidence, abs=1e-6)


def test_the_error_of_the_evidence_covers_the_rounding_of_losses():
    data, exact = regression()
    posterior = fit(linear, split(data, (10, 50)))
    # All that errs is the clients' rounding of their losses: 0.003 nats at each of 3,000 draws.
    assert abs(posterior.log_evidence - exact.log_evidence) < 4 * posterior.log_evidence_se < 4e-4
    assert not posterior.approximate


def test_a_skewed_posterior_and_its_evidence_match_the_gamma_poisson():
    def model(y):
        rate = pyro.sample("rate", dist.Gamma(0.7, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    y = torch.tensor([0.0, 1, 0, 0], dtype=F64)
    posterior = fit(model, split({"y": y}, (1, 3)))
    exact, prior, one = dist.Gamma(1.7, 5.0), dist.Gamma(0.7, 1.0), torch.tensor(1.0)
    evidence = prior.log_prob(one) + dist.Poisson(one).log_prob(y).sum() - exact.log_prob(one)
    assert abs(posterior.log_evidence - evidence) < 4 * posterior.log_evidence_se < 0.05
    levels = torch.tensor([0.05, 0.5, 0.95], dtype=F64)
    reached = exact.cdf(posterior.sample(20_000)["rate"].quantile(levels))
    # A quantile's level has a standard error of at most 0.01 at 2,500 effective draws.
    assert (reached - levels).abs().max() < 0.02
    plain = posterior.gaussian
    assert (
        exact.cdf((plain.loc - 1.645 * plain.precision[0].rsqrt()).exp()) > 0.07
    )  # which needed it


def test_no_draws_are_spent_where_the_gaussian_is_right():
    posterior = fit(logistic, split(logistic_data(rows=40_000), (10_000, 30_000)))
    assert "correction" not in set(posterior.history["stage"])
    assert not posterior.approximate
    assert posterior.log_evidence_se < 0.05


def fit_flagged(model, clients):
    """The posterior, once it is checked that a warning and the result's own flag agree."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        posterior = fit(model, clients)
    warned = any(w.category is pyrofed.ApproximationWarning for w in caught)
    assert warned == posterior.approximate == ("Approximate" in repr(posterior))
    return posterior


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("gap", [1.0, 2.5])
def test_two_close_modes_of_unequal_width_are_right_or_flagged(gap, seed):
    def log_likelihood(mu, y):
        return torch.logaddexp(
            dist.Normal(mu, 0.1).log_prob(y), dist.Normal(mu - gap, 0.6).log_prob(y)
        )

    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 3.0))
        pyro.factor("y", log_likelihood(mu, y))

    y = 0.3 * randn(1, seed=seed)[0]
    posterior = fit_flagged(model, [{"y": y}])
    grid = torch.linspace(-10, 10, 20_001, dtype=F64)
    mean, sd, _ = grid_moments(grid, dist.Normal(0.0, 3.0).log_prob(grid) + log_likelihood(grid, y))
    row = posterior.summary().loc["mu"]
    assert posterior.approximate or (
        abs(row["mean"] - mean) < 0.1 * sd and abs(row["sd"] / sd - 1) < 0.1
    )


def test_a_curved_ridge_is_reached_by_adapting_the_proposal():
    def model(y):
        a, b = pyro.sample("a", dist.Normal(0.0, 1.0)), pyro.sample("b", dist.Normal(0.0, 10.0))
        pyro.sample("y", dist.Normal(b - a**2, 0.3), obs=y)

    posterior = fit(model, [{"y": 0.0}])
    grid = torch.linspace(-6, 6, 2401, dtype=F64)
    _, sd, _ = grid_moments(grid, -(grid**2) / 2 - grid**4 / (2 * 100.09))
    assert (posterior.history["stage"] == "correction").sum() > 1
    assert posterior.summary().loc["a", "sd"] == pytest.approx(sd, rel=0.07)


@pytest.mark.skipif(not hasattr(arviz, "psislw"), reason="ArviZ 1 has no psislw")
@pytest.mark.parametrize("spread", [0.3, 1.0, 3.0])
def test_smoothing_matches_arviz(spread):
    ratios = spread * randn(4, 2000, seed=0)
    torch.set_default_dtype(F64)
    try:
        weights, shapes = smooth(ratios)
    finally:
        torch.set_default_dtype(torch.float32)
    expected_weights, expected_shapes = map(torch.tensor, arviz.psislw(ratios.numpy()))
    torch.testing.assert_close(weights, expected_weights)
    torch.testing.assert_close(shapes, expected_shapes)


@pytest.mark.parametrize("seed", range(2))
def test_two_distant_modes_appear_with_their_weights(seed):
    def model(y):
        root = pyro.sample("root", dist.Normal(0.3, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(root**2 + root / 2, 0.5), obs=y)

    y = 3 + 0.5 * randn(40, seed=0)
    posterior = fit(model, split({"y": y}, (15, 25)), seed=seed)
    grid = torch.linspace(-4, 4, 8001, dtype=F64)
    log_joint = dist.Normal((grid**2 + grid / 2)[:, None], 0.5).log_prob(y).sum(-1)
    log_joint += dist.Normal(0.3, 1.0).log_prob(grid)
    share = float(log_joint.softmax(0)[grid < 0].sum())
    assert 0.05 < share < 0.2
    # Four binomial errors at 2,500 effective draws.
    assert float((posterior.sample(20_000)["root"] < 0).double().mean()) == pytest.approx(
        share, abs=0.03
    )
    assert abs(posterior.log_evidence - (log_joint.logsumexp(0) + math.log(0.001))) < 0.05
    assert not posterior.approximate
