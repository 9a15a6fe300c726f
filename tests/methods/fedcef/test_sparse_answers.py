"""With nothing tuned, FedCEF finds what pooled solvers find."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.optimize
import torch
from sklearn.linear_model import ElasticNet as PooledElasticNet
from sklearn.linear_model import Lasso, LogisticRegression
from sparse_tools import Regression, dealt, estimate, randn
from torch.testing import assert_close

import pyrofed
from pyrofed import (
    L1,
    Box,
    ElasticNet,
    FedCEF,
    GroupLasso,
    NuclearNorm,
    Quantise,
    RandomK,
    Sign,
    TopK,
)

SIZES = (60, 40, 20)
DATA = Regression()


def pooled(problem):
    if problem.family == "normal":
        solver = Lasso(problem.weight / len(problem.y), tol=1e-12, max_iter=100_000)
    else:
        options = {"solver": "saga", "tol": 1e-8, "max_iter": 100_000, "random_state": 0}
        solver = LogisticRegression(C=1 / problem.weight, l1_ratio=1, **options)
    return torch.from_numpy(solver.fit(problem.x.numpy(), problem.y.numpy()).coef_.ravel())


def linear(shape):
    def model(x, y=None):
        beta = pyro.param("beta", torch.zeros(shape))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ beta, 1.0).to_event(len(shape) - 1), obs=y)

    return model


@pytest.mark.parametrize("fraction", [1.0, 0.1, 0.01])
@pytest.mark.parametrize("family, weight", [("normal", 40.0), ("bernoulli", 8.0)])
def test_the_lasso_matches_scikit_learn(family, weight, fraction):
    problem = Regression(family, dim=200, sizes=(150, 80, 40, 20, 10), weight=weight)
    found, expected = problem.fit(FedCEF(TopK(fraction))).values["beta"], pooled(problem)
    assert_close(found, expected, rtol=0, atol=1e-4)
    assert torch.equal(found != 0, expected != 0) and 3 < found.count_nonzero() < 60


@pytest.mark.parametrize("compressor", [RandomK(0.1), Sign(), Quantise(2), None], ids=repr)
def test_any_compressor_finds_the_same_answer(compressor):
    assert_close(DATA.fit(FedCEF(compressor)).values["beta"], pooled(DATA), rtol=0, atol=1e-6)


@pytest.mark.parametrize("family", ["normal", "bernoulli", "poisson"])
def test_raw_predictors_need_no_rescaling(family):
    problem = Regression(family, dim=12, weight=3.0, raw=True)
    # Ten times the tolerance, since the residual is measured in another metric.
    assert problem.violation(problem.fit(FedCEF()).values) < 1e-6


@pytest.mark.parametrize("sizes", [(120,), (3,) * 40, (118, 1, 1)])
def test_any_number_of_clients_will_do(sizes):
    found = estimate(DATA.model, dealt(sizes, x=DATA.x, y=DATA.y), FedCEF())
    assert DATA.violation(found.values) < 1e-6


def test_laplace_priors_may_have_any_loc_and_scale():
    loc, scale = torch.linspace(-0.1, 0.1, 30).double(), torch.linspace(0.02, 0.2, 30).double()

    def model(x, y=None):
        with pyro.plate("columns", 30), pyro.poutine.scale(scale=2.0):
            beta = pyro.sample("beta", dist.Laplace(loc, scale))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ beta, 1.0), obs=y)

    # In units of its own scale, each distance from the loc has the same penalty.
    solver = Lasso(2 / 120, fit_intercept=False, tol=1e-13, max_iter=100_000)
    expected = loc + scale * torch.from_numpy(
        solver.fit(DATA.x * scale, DATA.y - DATA.x @ loc).coef_
    )
    found = estimate(model, DATA.clients, FedCEF()).values["beta"]
    assert_close(found, expected, rtol=0, atol=1e-6)
    assert torch.equal(found == loc, expected == loc) and (found == loc).any()


def smooth(x, y=None):
    shares = pyro.sample("shares", dist.Dirichlet(torch.full((3,), 2.0)))
    gain = pyro.sample("gain", dist.LogNormal(0.0, 1.0))
    level = pyro.sample("level", dist.Normal(1.0, 0.3))
    sigma = pyro.sample("sigma", dist.HalfCauchy(1.0))
    pyro.factor("belief", -((gain - level) ** 2))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.StudentT(4.0, level + gain * x[:, :3] @ shares, sigma), obs=y)


@pytest.mark.parametrize("method", [FedCEF(), FedCEF(TopK(0.5), local_steps=2)])
def test_a_smooth_model_matches_pooled_auto_delta(method):
    with pyrofed.model.runs.scope.isolated():
        guide = pyro.infer.autoguide.AutoDelta(smooth)
        elbo = pyro.infer.Trace_ELBO()(smooth, guide)
        elbo(DATA.x, DATA.y)
        options = {"tolerance_grad": 1e-9, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
        optimiser = torch.optim.LBFGS(elbo.parameters(), max_iter=60, **options)

        def closure():
            optimiser.zero_grad()
            (loss := elbo(DATA.x, DATA.y)).backward()
            return loss

        optimiser.step(closure)
        expected = {name: value.detach() for name, value in guide(DATA.x, DATA.y).items()}
    # L-BFGS stops where the loss no longer resolves its steps.
    assert_close(estimate(smooth, DATA.clients, method).values, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("problem", [DATA, Regression(raw=True)], ids=["plain", "raw"])
def test_the_group_lasso_meets_its_optimality_conditions(problem):
    penalties = {"beta": GroupLasso(60.0, torch.arange(30) // 3)}
    beta = estimate(linear((30,)), problem.clients, FedCEF(penalties=penalties)).values["beta"]
    slopes, groups = (problem.x.T @ (problem.x @ beta - problem.y)).view(10, 3), beta.view(10, 3)
    kept, units = groups.any(1), problem.x.norm(dim=0).view(10, 3)
    breach = slopes + 60 * groups / groups.norm(dim=1, keepdim=True)
    assert 0 < kept.sum() < 10 and (breach / units)[kept].abs().max() < 1e-6
    assert slopes[~kept].norm(dim=1).max() < 60


@pytest.mark.parametrize("spread", [0, 1.5], ids=["plain", "raw"])
def test_the_nuclear_norm_meets_its_optimality_conditions(spread):
    y = DATA.x[:, :6] @ randn(6, 2, seed=3) @ randn(2, 5, seed=4) + randn(120, 5, seed=5)
    x = DATA.x[:, :6] * torch.logspace(0, spread, 6)
    method = FedCEF(penalties={"beta": NuclearNorm(200.0)})
    beta = estimate(linear((6, 5)), dealt(SIZES, x=x, y=y), method).values["beta"]
    left, values, right = torch.linalg.svd(beta, full_matrices=False)
    rank, subgradient = int((values > 1e-12).sum()), x.T @ (y - x @ beta) / 200
    assert 0 < rank < 5 and torch.linalg.matrix_norm(subgradient, 2) < 1 + 1e-6
    assert_close(subgradient @ right[:rank].T, left[:, :rank], rtol=0, atol=1e-6)


@pytest.mark.parametrize("positive", [False, True])
def test_the_elastic_net_matches_scikit_learn_within_a_box_too(positive):
    penalties = {"b*": [ElasticNet(6.0, 18.0), *[Box(lower=0)] * positive]}
    found = estimate(linear((30,)), DATA.clients, FedCEF(penalties=penalties)).values["beta"]
    solver = PooledElasticNet(
        24 / 120, l1_ratio=0.25, fit_intercept=False, positive=positive, tol=1e-13
    )
    expected = torch.from_numpy(solver.fit(DATA.x, DATA.y).coef_)
    assert_close(found, expected, rtol=0, atol=1e-6)
    assert torch.equal(found == 0, expected == 0)


def test_a_box_matches_bounded_least_squares():
    method = FedCEF(penalties={"beta": Box(-0.05, 0.3)})
    found = estimate(linear((30,)), DATA.clients, method).values["beta"]
    expected = scipy.optimize.lsq_linear(DATA.x, DATA.y, (-0.05, 0.3), method="bvls").x
    assert_close(found, torch.from_numpy(expected), rtol=0, atol=1e-6)
    assert (found == 0.3).any() and (found == -0.05).any()


def test_local_sites_are_integrated_out():
    """A Gamma rate for each client gives a negative binomial total, with the rate's Jacobian."""

    def model(x, y=None):
        beta = pyro.sample("beta", dist.Laplace(0.0, 0.1).expand([2]).to_event())
        frailty = pyro.sample("frailty", dist.Gamma(3.0, 3.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Poisson(frailty * (x @ beta).exp()), obs=y)

    x = torch.stack([torch.ones(120).double(), DATA.x[:, 0]], 1)
    clients = dealt((10,) * 12, x=x, y=(1.5 + 0.3 * x[:, 1] + DATA.x[:, 9] / 3).exp().round())

    def loss(beta):
        parts = [(c["x"].numpy() @ beta, c["y"].numpy()) for c in clients]
        terms = [(3 + y.sum()) * np.log(3 + np.exp(eta).sum()) - y @ eta for eta, y in parts]
        return sum(terms) + 10 * np.abs(beta).sum()

    expected = scipy.optimize.minimize(loss, np.ones(2), method="Nelder-Mead", tol=1e-9).x
    found = estimate(model, clients, FedCEF(), local="frailty").values["beta"]
    # A fiftieth of the level's standard error, which is about 0.15.
    assert_close(found, torch.from_numpy(expected), rtol=0, atol=3e-3)


def test_a_direction_that_the_data_leaves_open_does_not_run_away():
    def model(x, y=None):
        weights = pyro.sample("weights", dist.Laplace(0.0, 0.2).expand([4, 3]).to_event())
        with pyro.plate("rows", len(x)):
            logits = pyro.param("levels", torch.zeros(3)) + x @ weights
            pyro.sample("y", dist.Categorical(logits=logits), obs=y)

    x, y = DATA.x[:, :4], (DATA.x[:, :3] + randn(120, 3, seed=3)).argmax(1)
    found = estimate(model, dealt(SIZES, x=x, y=y), FedCEF()).values
    fitted = (found["levels"] + x @ found["weights"]).softmax(1).sum(0)
    assert_close(fitted, y.bincount().double(), rtol=0, atol=1e-5)
    assert found["levels"].abs().max() < 10


@pytest.mark.parametrize(
    ("shape", "method"),
    [((3, 1), FedCEF()), ((3,), FedCEF()), ((3,), FedCEF(TopK(1.0), local_steps=2))],
)
def test_factors_leave_the_saddle_at_zero(shape, method):
    def model(x, y=None):
        left = pyro.sample("left", dist.Normal(0.0, 1.0).expand(shape).to_event())
        right = pyro.sample("right", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x[:, :3] @ left.flatten() * right, 1.0), obs=y)

    found = estimate(model, DATA.clients, method).values
    # Normal priors on two factors are a norm on their product.
    product, x = found["left"].flatten() * found["right"], DATA.x[:, :3]
    assert_close(x.T @ (DATA.y - x @ product), product / product.norm(), rtol=0, atol=1e-5)


def test_a_bounded_site_does_not_stay_where_its_transform_is_flat():
    def model(x, y=None):
        beta = pyro.sample("beta", dist.Uniform(-5.0, 5.0).expand([4]).to_event())
        sigma = pyro.sample("sigma", dist.Uniform(0.0, 100.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)

    x = randn(300, 4, seed=0)
    x = (x + 2 * x[:, :1] + 3) * torch.tensor([1, 100, 1000, 0.1])
    y = x @ torch.tensor([4.5, -0.001, 0.002, 1.0]).double() + randn(300, seed=9)
    found = estimate(model, dealt((150, 150), x=x, y=y), FedCEF()).values
    # Under flat priors the mode is least squares, which lies within the bounds.
    assert_close(found["beta"], torch.linalg.lstsq(x, y).solution, rtol=1e-4, atol=0)


def test_a_posterior_without_a_mode_is_an_error():
    def funnel(x, y=None):
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        effects = pyro.sample("effects", dist.Normal(0.0, scale).expand([5]).to_event())
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(effects.sum(), 30.0), obs=y)

    with pytest.raises(pyrofed.ConvergenceError, match="no mode"):
        estimate(funnel, DATA.clients, FedCEF())


def test_a_laplace_prior_with_a_latent_scale_is_refused():
    def model(x, y=None):
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        beta = pyro.sample("beta", dist.Laplace(0.0, scale))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(beta * x[:, 0], 1.0), obs=y)

    with pytest.raises(pyrofed.ModelError, match="'beta' depends on another latent"):
        estimate(model, DATA.clients, FedCEF())


@pytest.mark.parametrize(
    "model, penalties, cause",
    [
        (DATA.model, {"bta": L1(1.0)}, "the shared sites are"),
        (DATA.model, {"beta": L1([1.0, 2.0])}, "has the shape"),
        (DATA.model, {"beta": NuclearNorm(1.0)}, "needs a matrix"),
        (DATA.model, {"beta": [GroupLasso(1.0), Box(0)]}, "no known proximal map"),
        (DATA.model, {"beta": [Box(1, 2), Box(3, 4)]}, "lower bound"),
        (smooth, {"sigma": L1(1.0)}, "is constrained"),
    ],
)
def test_a_penalty_that_cannot_apply_is_refused(model, penalties, cause):
    with pytest.raises(pyrofed.SettingsError, match=cause):
        estimate(model, DATA.clients, FedCEF(penalties=penalties))


def test_a_wide_lasso_with_uneven_columns_converges():
    """Many entries come close to leaving zero here, and must not crowd out those that do."""
    problem = Regression("bernoulli", dim=1500, weight=6.0)
    problem.x = problem.x * (0.5 * randn(1500, seed=4)).exp()
    clients = dealt(SIZES, x=problem.x, y=problem.y)
    assert problem.violation(estimate(problem.model, clients, FedCEF()).values) < 1e-6
