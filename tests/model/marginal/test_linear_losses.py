"""Expectations through a linear predictor, against plain Pyro and against closed forms."""

from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import statsmodels.api as sm
import torch
from model_tools import SetUp, coefficient, in_float64, observe
from problems import Conjugate, design, fit, linear, logistic, rand, randn, split
from torch.testing import assert_close

from pyrofed.gaussians.families import FullGaussian
from pyrofed.model.marginal.linear_losses import LinearLosses
from pyrofed.model.runs.scope import isolated
from pyrofed.survival import PartialLikelihood

DIM = 12
SIZES = (40, 9, 31)
ROWS = sum(SIZES)


def product(x, y):
    observe(dist.Bernoulli(logits=coefficient("a") + x @ coefficient("w", DIM)), y)


def summed(x, y):
    observe(dist.Poisson((x * coefficient("w", DIM)).sum(-1).exp()), y)


def term_by_term(x, y):
    logits = sum(coefficient(f"w{j}") * x[:, j] for j in range(DIM))
    observe(dist.Bernoulli(logits=logits), y)


def as_a_column(x, y):
    mean = torch.nn.functional.linear(x, coefficient("w", DIM)[None])
    observe(dist.Normal(mean.squeeze(-1), pyro.sample("sd", dist.HalfNormal(1.0))), y)


def indexed(x, y):
    effects = coefficient("w", DIM)[x.argmax(1)]
    observe(dist.StudentT(4.0, coefficient("scale").exp() * effects, 1.0), y)


def ordinal(x, y):
    first = coefficient("cut")
    cutpoints = torch.stack([first, first + 1])
    observe(dist.OrderedLogistic(x @ coefficient("w", DIM), cutpoints), y.long())


def four_levels(x, y):
    cutpoints = coefficient("cuts", 3).exp().cumsum(0) - 3
    observe(
        dist.OrderedLogistic(x @ coefficient("w", DIM), cutpoints), (y + 2 * (x[:, 0] > 0)).long()
    )


def as_a_factor(x, y):
    log_hazard = x @ coefficient("w", DIM)
    with pyro.plate("rows", len(x)):
        pyro.factor("y", y * log_hazard - log_hazard.exp())


def shrunk(x, y):
    beta = coefficient("w", DIM) * coefficient("log_scales", DIM).exp()
    observe(dist.Bernoulli(logits=x @ beta), y)


def two_predictors(x, y):
    observe(dist.Normal(x @ coefficient("w", DIM), (x @ coefficient("v", DIM) / 9).exp()), y)


def cox(x, y):
    observe(PartialLikelihood(x @ coefficient("w", DIM), 1 + x[:, 0].abs()), y)


@pytest.fixture
def pooled():
    return {"x": design(ROWS, DIM, seed=0) / 2, "y": (rand(ROWS, seed=1) < 0.4).double()}


def narrow_gaussians(dim, count, width):
    root = randn(count, dim, 2 * dim, seed=2)
    return FullGaussian(0.3 * randn(count, dim, seed=3), root @ root.mT / dim / width**2)


@pytest.mark.parametrize(
    ("model", "direct"),
    [
        (product, 0),
        (summed, 0),
        (term_by_term, 0),
        (as_a_column, 1),
        (indexed, 1),
        (ordinal, 1),
        (four_levels, 3),
        (as_a_factor, 0),
        (two_predictors, DIM),
    ],
)
def test_each_clients_derivatives_are_those_of_plain_pyro(model, direct, pooled):
    clients = split(pooled, SIZES)
    found = SetUp(model, clients)
    q = narrow_gaussians(found.prior.shared.dim, len(SIZES), width=1e-4)
    with isolated():
        losses = found.likelihood.linear
        actual = losses.expect(q)
    assert losses.predictor.direct.sum() == direct
    for number, data in enumerate(clients.values()):

        def loss(theta, data=data):
            free = found.prior.shared.unpack(theta)
            values = {name: v.exp() if name == "sd" else v for name, v in free.items()}
            trace = pyro.poutine.trace(pyro.poutine.condition(model, values)).get_trace(**data)
            return -trace.log_prob_sum(lambda name, _: name == "y")

        with in_float64():
            at = q.loc[number]
            value, slope = loss(at), torch.autograd.functional.jacobian(loss, at)
            curvature = torch.autograd.functional.hessian(loss, at)
        # Over this Gaussian, an expectation is its value at the mean to about the width squared.
        for ours, theirs in zip(vars(actual).values(), (value, slope, curvature), strict=True):
            assert_close(ours[number], theirs, rtol=1e-5, atol=1e-4)


def test_expectations_under_a_wide_gaussian_are_the_poissons_closed_form(pooled):
    found = SetUp(summed, split(pooled, SIZES))
    q = narrow_gaussians(DIM, 1, width=0.15)
    with isolated():
        actual = found.likelihood.linear.expect(q, summed=True)
    x, y = pooled.values()
    variance = (x @ q.precision[0].inverse() * x).sum(1)
    rate = (x @ q.loc[0] + variance / 2).exp()
    assert 0.05 < variance.mean() < 0.1
    # Three nodes miss variance³ / 120 of a rate, and variance² / 20 of its curvature.
    assert_close(actual.gradient[0], x.T @ (rate - y), rtol=0, atol=5e-4)
    missed = (x.abs().T * rate * variance**2 / 20) @ x.abs()
    assert ((actual.curvature[0] - (x.T * rate) @ x).abs() < missed).all()


@pytest.mark.parametrize("model", [shrunk, cox])
def test_a_model_without_one_predictor_for_separate_rows_keeps_its_draws(model, pooled):
    found = SetUp(model, split(pooled, SIZES), coupled_rows=model is cox)
    with isolated():
        assert found.likelihood.linear is None


def test_a_batch_that_does_not_go_through_the_predictor_gives_up_the_shortcut(pooled):
    found = SetUp(as_a_column, split(pooled, SIZES))
    with isolated():
        right = found.likelihood.linear
        blind = replace(right.predictor, direct=torch.zeros_like(right.predictor.direct))
        losses = LinearLosses(right.parts, blind, right.count)
        assert losses.expect(narrow_gaussians(DIM + 1, 1, width=0.1)) is None


@pytest.fixture
def shortcuts(monkeypatch):
    """Whether each expectation through a predictor succeeded."""
    results, expect = [], LinearLosses.expect

    def recorded(*arguments, **options):
        results.append(expect(*arguments, **options))
        return results[-1]

    monkeypatch.setattr(LinearLosses, "expect", recorded)
    return results


def test_a_large_regression_on_collinear_raw_columns_is_exact(shortcuts):
    x = design(12_000, 20, seed=0, correlation=0.9999) * torch.logspace(-1, 3, 20) + 50
    exact = Conjugate(x, x @ randn(20, seed=1) / 100 + randn(12_000, seed=2))
    posterior = fit(linear, split({"x": x, "y": exact.y}, (9000, 2990, 10)))
    assert shortcuts and None not in shortcuts
    # The loss is quadratic, so only rounding is left, in a matrix whose condition is 1e11.
    assert ((posterior.gaussian.loc - exact.mean) / exact.sd).abs().max() < 1e-3
    assert_close(posterior.gaussian.precision.inverse().diag().sqrt(), exact.sd, rtol=1e-3, atol=0)


def test_a_rare_trait_in_a_large_regression_keeps_its_skewed_posterior(shortcuts):
    """Eight rows have the trait, and none of them the outcome."""
    x = design(20_000, 12, seed=0)
    x[:, 0] = (torch.arange(len(x)) % 2500 == 0).double()
    y = (rand(len(x), seed=1) < (x[:, 1:].sum(1) / 4).sigmoid()).double() * (1 - x[:, 0])
    posterior = fit(logistic, split({"x": x, "y": y}, (12_000, 5000, 3000)))
    assert shortcuts and None not in shortcuts
    draws = posterior.sample(20_000)["beta"]
    common = sm.Logit(y[x[:, 0] == 0].numpy(), x[x[:, 0] == 0, 1:].numpy()).fit(disp=0)
    # Three standard errors at 1,200 effective draws.
    assert np.abs((draws[:, 1:].mean(0).numpy() - common.params) / common.bse).max() < 0.1
    grid = torch.linspace(-14, 4, 4000, dtype=torch.float64)
    others = x[x[:, 0] == 1, 1:] @ torch.tensor(common.params)
    log_density = -torch.nn.functional.softplus(grid[:, None] + others).sum(1) - grid**2 / 8
    levels = torch.tensor([0.05, 0.5, 0.95], dtype=torch.float64)
    cdf = log_density.softmax(0).cumsum(0)[torch.searchsorted(grid, draws[:, 0].quantile(levels))]
    assert (cdf - levels).abs().max() < 0.03


def test_a_large_client_nears_its_mode_without_a_curvature_for_each_step(shortcuts):
    def counts(x, y):
        observe(dist.Poisson((x @ coefficient("w", DIM)).exp()), y)

    x = design(20_000, DIM, seed=0)
    y = torch.poisson((x.sum(1) / 3).exp(), torch.Generator().manual_seed(1))
    posterior = fit(counts, split({"x": x, "y": y}, (12_000, 8000)))
    # One in each round, and one at the clients' modes. Newton's steps to those would add four.
    assert len(shortcuts) <= len(posterior.history) + 1
    pooled = sm.Poisson(y.numpy(), x.numpy()).fit(disp=0)
    # With so many rows, the prior and the skew each move a mean by about 0.01 sd.
    assert np.abs((posterior.gaussian.loc.numpy() - pooled.params) / pooled.bse).max() < 0.05
