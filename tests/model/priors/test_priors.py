"""The prior counts once, whatever statement it is written as."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from model_tools import (
    PER_CLIENT,
    SetUp,
    assert_density,
    assert_pooled,
    coefficient,
    fit,
    observe,
    plain_pyro,
    refusal,
    split,
    table,
)
from pyro.nn import PyroModule, PyroParam
from torch.distributions import constraints
from torch.testing import assert_close

from pyrofed import Client, FedCEF, baselines
from pyrofed.model.runs.scope import isolated

POOLED = table("matrix", "y")


def likelihood(w, matrix, y):
    observe(dist.Normal(matrix @ w, 1.0), y)


def penalty_first(matrix, y):
    w = coefficient("w", 2)
    pyro.factor("penalty", -w.diff().square().sum())
    likelihood(w, matrix, y)


def penalty_last(matrix, y):
    w = coefficient("w", matrix.shape[1])
    likelihood(w, matrix, y)
    pyro.factor("penalty", -w.diff().square().sum())


def pseudo_observation(matrix, y):
    w = coefficient("w", 2)
    pyro.sample("penalty", dist.Normal(w.sum(), 0.1), obs=torch.zeros(()))
    likelihood(w, matrix, y)


@pytest.mark.parametrize("model", [penalty_first, penalty_last, pseudo_observation])
def test_a_term_that_is_really_a_prior_counts_once(model):
    assert assert_pooled(model, POOLED).prior.specification.factors == ("penalty",)


def test_a_prior_factor_counts_once_among_clients_with_their_own_models():
    def without(matrix, y):
        likelihood(coefficient("w", 2), matrix, y)

    for models in ([penalty_last, without, None], [without] * 3):
        clients = list(map(Client, split(POOLED).values(), models))
        assert_density(SetUp(penalty_first, clients), plain_pyro(penalty_first, POOLED))


def test_a_prior_factor_that_differs_on_one_client_is_refused():
    clients = split(POOLED)
    clients["kobe"] = Client(clients["kobe"], pseudo_observation)
    refusal(penalty_first, clients, "'penalty'", "'kobe'", "another prior")


def test_a_prior_factor_that_the_server_cannot_reach_is_refused():
    def model(matrix, y):
        w = coefficient("w", 2)
        assert len(y) > 5
        likelihood(w, matrix, y)
        pyro.factor("penalty", -w.square().sum())

    refusal(model, split(POOLED, (10, 9)), "'penalty'", "'oslo'", "before any work on the data")


def test_a_factor_that_few_rows_touch_is_still_data():
    def model(matrix, y):
        w = coefficient("w", 2)
        likelihood(w, matrix, y)
        pyro.factor("rare", -((y < -1e4) * w[0].exp()).sum())

    pooled = POOLED | {"y": POOLED["y"].index_fill(0, torch.tensor(18), -2e4)}
    set_up = SetUp(model, split(pooled))
    assert set_up.prior.specification.factors == ()
    assert_density(set_up, plain_pyro(model, pooled), PER_CLIENT, atol=1e-4)  # rounding of 2e8


def test_a_shared_site_whose_prior_depends_on_a_local_one_is_refused():
    def model(y):
        observe(dist.Normal(pyro.sample("w", dist.Normal(coefficient("u"), 1.0)), 1.0), y)

    refusal(model, split(table("y")), "'w'", "'oslo'", "on a local site", local=["u"])


@pytest.mark.parametrize(
    ("prior", "entries"),
    [
        (lambda: dist.HalfNormal(1.0).expand([2]), lambda v: v),
        (lambda: dist.Uniform(-1.0, 3.0).expand([2]).to_event(1), lambda v: v),
        (lambda: dist.Dirichlet(torch.ones(3)), lambda v: v[:2]),
        (lambda: dist.LKJCholesky(3, 1.0), lambda v: v[[1, 2, 2], [0, 0, 1]]),
        (
            lambda: dist.Wishart(torch.tensor(5.0), torch.eye(3)),
            lambda v: v[tuple(torch.tril_indices(3, 3))],
        ),
        (
            lambda: dist.ImproperUniform(constraints.lower_cholesky, (), (2, 2)),
            lambda v: v[[0, 1, 1], [0, 0, 1]],
        ),
    ],
)
def test_the_jacobian_is_that_of_the_map_to_the_free_entries(prior, entries):
    set_up = SetUp(
        lambda y: observe(dist.Normal(pyro.sample("w", prior()).sum(), 1.0), y), [table("y")]
    )
    theta, dim = set_up.draws(1), set_up.prior.shared.dim
    moves = 1e-6 * torch.eye(dim, dtype=torch.float64)
    with isolated():
        values, jacobians = set_up.prior.change_variables(
            torch.cat([theta + moves, theta - moves, theta])
        )
    up, down = torch.stack([entries(value) for value in values["w"][:-1]]).chunk(2)
    # Central differences lose about 1e-16 / 1e-6 to rounding.
    assert_close(jacobians["w"][-1], ((up - down) / 2e-6).slogdet()[1], rtol=0, atol=1e-8)


def assert_moments(draws, mean, sd):
    """The correction has over 1,000 effective draws, so 0.12 is about four standard errors."""
    assert ((draws.mean(0) - mean).abs() < 0.12 * sd).all()
    assert ((draws.std(0) / sd - 1).abs() < 0.12).all()


def test_flat_priors_give_least_squares_and_an_untouched_site_keeps_its_prior():
    def model(matrix, y):
        pyro.sample("spare", dist.LogNormal(1.0, 0.5))
        likelihood(pyro.sample("w", dist.ImproperUniform(constraints.real, (), (2,))), matrix, y)

    draws, (x, y) = fit(model, split(POOLED)).sample(4000), POOLED.values()
    covariance = (x.T @ x).inverse()
    assert_moments(draws["w"], covariance @ x.T @ y, covariance.diagonal().sqrt())
    assert_moments(draws["spare"].log(), 1.0, 0.5)


def test_a_wishart_prior_gives_the_conjugate_posterior():
    def model(matrix):
        precision = pyro.sample("precision", dist.Wishart(torch.tensor(4.0), torch.eye(2)))
        observe(dist.MultivariateNormal(torch.zeros(2), precision_matrix=precision), matrix)

    x = POOLED["matrix"]
    exact = dist.Wishart(torch.tensor(4.0 + len(x)).double(), (torch.eye(2) + x.T @ x).inverse())
    draws = fit(model, split({"matrix": x})).sample(4000)["precision"]
    assert_moments(draws, exact.mean, exact.stddev)


def test_draws_respect_a_support_that_a_latent_sets():
    def model(y):
        top = pyro.sample("top", dist.LogNormal(0.0, 0.5))
        observe(dist.Normal(pyro.sample("below", dist.Uniform(0.0, top)), 3.0), y)

    draws = fit(model, split(table("y"))).sample(1000)
    assert (draws["below"] < draws["top"]).all()


class Parameters(PyroModule):
    def __init__(self):
        super().__init__()
        self.w = PyroParam(torch.zeros(2))
        self.sigma = PyroParam(torch.tensor(1.0), constraints.positive)

    def forward(self, matrix, y):
        observe(dist.Normal(matrix @ self.w, self.sigma), y)


def parameters(initial):
    def model(matrix, y):
        w = pyro.param("w", initial(y))
        sigma = pyro.param("sigma", torch.tensor(1.0), constraint=constraints.positive)
        observe(dist.Normal(matrix @ w + 0 * pyro.param("w").sum(), sigma), y)

    return model


@pytest.mark.parametrize(
    "model",
    [
        Parameters(),
        parameters(lambda y: y.mean().tanh().expand(2)),
    ],
)
@pytest.mark.parametrize("method", [baselines.ADMM(), FedCEF()])
def test_parameters_are_estimated_without_a_penalty(model, method):
    with pyro.get_param_store().scope():
        pyro.param("w", torch.full((2,), 7.0))
        values = fit(model, split(POOLED), method=method).values
        assert pyro.param("w").tolist() == [7, 7]
    x, y = POOLED.values()
    w = torch.linalg.solve(x.T @ x, x.T @ y)
    # A twentieth of a standard error, which is about 0.3: the iteration stops short of the optimum.
    assert_close(values["w"], w, rtol=0, atol=0.015)
    assert_close(values["sigma"], (y - x @ w).square().mean().sqrt(), rtol=0, atol=0.015)


@pytest.mark.parametrize("initial", [lambda y: torch.randn(2), lambda y: lambda: torch.randn(2)])
def test_a_random_initial_value_is_no_difference_between_priors(initial):
    result = fit(parameters(initial), split(POOLED), method=baselines.ADMM(), rounds=1)
    assert list(result.values) == ["w", "sigma"]


def test_parameters_that_cannot_be_set_are_refused_for_an_estimate():
    def registered(matrix, y):
        observe(dist.Normal(pyro.module("net", torch.nn.Linear(2, 1))(matrix)[:, 0], 1.0), y)

    clients, method = split(POOLED), baselines.ADMM()
    refusal(registered, clients, "'net$$$weight'", "'oslo'", "belongs to a module", method=method)
    refusal(Parameters(), clients, "'w'", "'oslo'", "cannot be local", method=method, local=["w"])
