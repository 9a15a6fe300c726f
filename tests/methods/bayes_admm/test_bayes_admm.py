"""Whole fits, against closed forms, textbook iterations and optimisation on pooled data."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import F64, Conjugate, fit, linear, logistic, logistic_data, randn, regression, split
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

import pyrofed
from pyrofed import BayesADMM
from pyrofed.baselines import ADMM, PVI, BregmanADMM

GUIDES = ["full", "diagonal", "isotropic"]


def sd_of(gaussian):
    precision = gaussian.precision
    return (
        torch.linalg.inv(precision).diagonal().sqrt() if precision.dim() == 2 else precision.rsqrt()
    )


def assert_same_gaussian(gaussian, loc, sd, tolerance):
    assert ((gaussian.loc - loc) / sd).abs().max() < tolerance
    assert (sd_of(gaussian) / sd).log().abs().max() < tolerance


@pytest.mark.parametrize("sizes", [(60,), (30, 30), (2, 8, 50)])
def test_one_round_is_exact_on_conjugate_regression(sizes):
    data, exact = regression(correlation=0.8)
    result = fit(linear, split(data, sizes), method=BayesADMM(rho=1 / len(sizes)), rounds=1)
    # The loss is quadratic and ρ = 1/K, so only rounding is left.
    assert_close(result.gaussian.loc, exact.mean, rtol=1e-9, atol=1e-11)
    assert_close(result.gaussian.precision, exact.precision, rtol=1e-9, atol=1e-11)
    assert list(result.history["stage"]) == ["set-up", "round"]


def quadratic_losses(clients):
    """Each client's natural parameter, written as the matrix [S | S m]."""
    return torch.stack(
        [c["x"].T @ torch.cat([c["x"], c["y"][:, None]], 1) for c in clients.values()]
    )


def test_the_fixed_iteration_follows_the_papers_equations():
    rho, gamma, alpha, tau = 3.0, 0.5, 0.2, 2.0
    clients, iterates = split(regression()[0], (10, 20, 30)), []
    method = BayesADMM(rho=rho, damping=gamma, server_weight=alpha, temperature=tau)
    fit(linear, clients, method=method, rounds=4, callback=lambda r: iterates.append(r.gaussian))
    losses = quadratic_losses(clients)
    prior = torch.eye(3, 4, dtype=F64) / 4
    shared, duals = prior, torch.zeros_like(losses)
    for iterate in iterates:
        local = shared + (losses / tau - duals) / rho
        duals = duals + gamma * rho * (local - shared)
        shared = (1 - alpha) * local.mean(0) + alpha * (prior + duals.sum(0))
        assert_close(iterate.precision, shared[:, :3])
        assert_close(iterate.precision @ iterate.loc, shared[:, 3])
    assert len(iterates) == 4


def test_fixed_variance_iterates_are_textbook_admm():
    rho, clients, iterates = 4.0, split(regression()[0], (10, 20, 30)), []
    fit(
        linear,
        clients,
        method=ADMM(rho),
        rounds=8,
        callback=lambda r: iterates.append(r.values["beta"]),
    )
    # Consensus ADMM in its scaled form, with a ridge at the server.
    z, u, eye = torch.zeros(3, dtype=F64), torch.zeros(3, 3, dtype=F64), torch.eye(3, dtype=F64)
    for iterate in iterates:
        x = torch.stack(
            [
                torch.linalg.solve(
                    c["x"].T @ c["x"] + rho * eye, c["x"].T @ c["y"] + rho * (z - own)
                )
                for c, own in zip(clients.values(), u, strict=True)
            ]
        )
        u = u + x - z
        z = rho * (x + u).sum(0) / (1 / 4 + 3 * rho)
        assert_close(iterate, z)
    assert len(iterates) == 8


def test_classical_admm_reaches_scikit_learns_estimate():
    data = logistic_data()
    result = fit(logistic, split(data, (50, 150)), method=ADMM(rho=10.0))
    pooled = LogisticRegression(C=4.0, fit_intercept=False, tol=1e-10).fit(data["x"], data["y"])
    # ADMM stops at a relative gap of 1e-6; the distance left is a small multiple of it.
    assert_close(result.values["beta"], torch.tensor(pooled.coef_[0]), rtol=0, atol=1e-4)
    assert isinstance(result, pyrofed.Estimate)


def pooled_optimum(data, guide):
    """Minimise the exact ELBO of logistic regression: each row needs one Gauss-Hermite sum."""
    x, y = data["x"], data["y"]
    nodes, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(40))
    loc, raw = (torch.zeros(s, dtype=F64, requires_grad=True) for s in (3, (3, 3)))

    def root():
        diagonal = raw[0, :1].expand(3) if guide == "isotropic" else raw.diagonal()
        return torch.diag(diagonal.exp()) + raw.tril(-1) * (guide == "full")

    def objective():
        optimiser.zero_grad()
        logits = (x @ loc)[:, None] + (x @ root()).norm(dim=1)[:, None] * nodes
        fit_term = (
            (torch.nn.functional.softplus(logits) - y[:, None] * logits) @ weights / weights.sum()
        )
        value = (
            fit_term.sum()
            + (loc.square().sum() + root().square().sum()) / 8
            - root().diagonal().log().sum()
        )
        value.backward()
        return value

    optimiser = torch.optim.LBFGS(
        [loc, raw], max_iter=500, tolerance_change=1e-14, line_search_fn="strong_wolfe"
    )
    optimiser.step(objective)
    return loc.detach(), root().detach().norm(dim=1)


@pytest.mark.parametrize("guide", GUIDES)
@pytest.mark.parametrize("correlation", [0.0, 0.99])
def test_each_guide_reaches_its_familys_optimum_on_pooled_data(guide, correlation):
    data = logistic_data(correlation=correlation)
    result = fit(logistic, split(data, (5, 45, 150)), method=BayesADMM(guide))
    # 32 balanced draws get third and higher moments only roughly, which costs about 0.01 sd.
    assert_same_gaussian(result.gaussian, *pooled_optimum(data, guide), 0.03)


@pytest.mark.parametrize(
    "method",
    [
        BayesADMM(rho=0.5),
        BayesADMM("diagonal", rho=1.0),
        BayesADMM("isotropic", rho=1.0),
        PVI(damping=0.7),
    ],
    ids=["full", "diagonal", "isotropic", "PVI"],
)
def test_the_fixed_point_does_not_depend_on_the_penalty(method):
    data = logistic_data()
    result = fit(logistic, split(data, (90, 110)), method=method)
    assert_same_gaussian(
        result.gaussian, *pooled_optimum(data, method.guide.replace("auto", "full")), 0.03
    )


def test_bregman_admm_moves_its_duals_by_differences_of_moments():
    rho, clients, iterates = 0.1, split(regression()[0], (25, 35)), []
    fit(
        linear,
        clients,
        method=BregmanADMM(rho),
        rounds=3,
        callback=lambda r: iterates.append(r.gaussian),
    )

    def moments(natural):
        covariance = torch.linalg.inv(natural[..., :3])
        mean = covariance @ natural[..., 3:]
        return torch.cat([-(covariance + mean @ mean.mT) / 2, mean], -1)

    losses, prior, alpha = (
        quadratic_losses(clients),
        torch.eye(3, 4, dtype=F64) / 4,
        1 / (1 + 2 * rho),
    )
    shared, duals = prior, torch.zeros_like(losses)
    for iterate in iterates:
        local = shared + (losses - duals) / rho
        duals = duals + rho * (moments(local) - moments(shared))
        shared = (1 - alpha) * local.mean(0) + alpha * (prior + duals.sum(0))
        assert_close(iterate.precision, shared[:, :3])
        assert_close(iterate.precision @ iterate.loc, shared[:, 3])
    assert len(iterates) == 3


@pytest.mark.parametrize("guide", GUIDES)
def test_the_answer_depends_on_neither_the_split_nor_the_order(guide):
    data, method = logistic_data(correlation=0.5), BayesADMM(guide, tolerance=1e-6, correct=False)
    whole = fit(logistic, [data], method=method).gaussian
    uneven = split(data, (1, 2, 40, 157))
    for clients in (uneven, dict(reversed(uneven.items())), split(data, (10,) * 20)):
        # All share one objective, and stop within about the tolerance of its minimum.
        assert_same_gaussian(
            fit(logistic, clients, method=method).gaussian, whole.loc, sd_of(whole), 1e-4
        )


@pytest.mark.parametrize("guide", ["full", "diagonal"])
def test_the_answer_does_not_depend_on_a_predictors_units(guide):
    data, method = logistic_data(correlation=0.5), BayesADMM(guide, tolerance=1e-6, correct=False)
    units = torch.tensor([1e6, 1.0, 1e-5], dtype=F64)
    plain = fit(logistic, split(data, (50, 150)), method=method).gaussian
    clients = split({**data, "x": data["x"] * units}, (50, 150))
    scaled = fit(logistic, clients, method=method, constants={"scale": 2 / units}).gaussian
    assert_same_gaussian(scaled, plain.loc / units, sd_of(plain) / units, 1e-4)


@pytest.mark.parametrize("clients", [1, 10, 1000])
def test_the_prior_counts_once(clients):
    data, _ = regression(rows=1000)
    exact = Conjugate(data["x"], data["y"], 0.03)  # a prior that weighs as much as the data
    result = fit(linear, split(data, (1000 // clients,) * clients), constants={"scale": 0.03})
    # The last Newton step is exact on a quadratic.
    assert_same_gaussian(result.gaussian, exact.mean, exact.sd, 1e-6)


def test_a_prior_that_is_not_gaussian_counts_once_under_the_fixed_iteration():
    def counts(y):
        rate = pyro.sample("rate", dist.Gamma(30.0, 3.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    y = torch.tensor([2.0, 4, 3, 1, 5, 3], dtype=F64)
    summary = fit(counts, split({"y": y}, (2, 2, 2)), method=BayesADMM(rho=1.0)).summary()
    exact = dist.Gamma(30 + y.sum(), 9.0)
    # 2,500 effective draws leave 0.02 sd.
    assert abs(summary.loc["rate", "mean"] - exact.mean) < 0.05 * exact.stddev


@pytest.mark.parametrize("size", [1e-6, 1e9])
def test_outcomes_of_any_size_need_no_rescaling(size):
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 100 * size))
        sigma = pyro.sample("sigma", dist.HalfNormal(1.0).mask(False))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mu, sigma), obs=y)

    y = size * (5 + randn(200, seed=0))
    summary = fit(model, split({"y": y}, (3, 47, 150))).summary()
    # Under so vague a prior the mean's posterior is Student-t about the sample mean.
    error = float(y.std()) / 200**0.5
    assert abs(summary.loc["mu", "mean"] - y.mean()) < 0.06 * error
    assert summary.loc["mu", "sd"] == pytest.approx(error, rel=0.06)


def test_a_laplace_prior_converges_despite_its_kink():
    def model(y):
        mu = pyro.sample("mu", dist.Laplace(0.0, 0.2))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    y = 0.3 + randn(20, seed=1)
    grid = torch.linspace(-3, 3, 6001, dtype=F64)
    weights = (-grid.abs() / 0.2 - (y - grid[:, None]).square().sum(1) / 2).softmax(0)
    summary = fit(model, split({"y": y}, (8, 12))).summary()
    assert abs(summary.loc["mu", "mean"] - weights @ grid) < 0.06 * summary.loc["mu", "sd"]


def test_a_large_diagonal_guide_finds_the_mean_with_small_messages():
    data, exact = regression(rows=900, dim=300)
    result = fit(linear, split(data, (300, 600)), method=BayesADMM("diagonal"))
    # Antithetic draws keep the mean exact; 64 pairs leave the precisions some 10% off.
    assert ((result.gaussian.loc - exact.mean) / exact.sd).abs().max() < 0.02
    assert (result.gaussian.precision / exact.precision.diagonal()).log().abs().mean() < 0.1
    assert result.history.query("stage == 'round'")["bytes_up"].max() < 2 * 8 * 300 * 6
