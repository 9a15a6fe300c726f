"""Rounds stop once the correction can take over, and never on an improper posterior."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import F64, fit, logistic, logistic_data, randn, split
from stepping import Stepper

import pyrofed
from pyrofed import BayesADMM
from pyrofed.model.runs.scope import isolated


def path_of(model, clients, method):
    with isolated():
        return Stepper(model, clients, method).to_the_end()


def distance_from_optimum(model, clients, gaussian):
    polished = path_of(model, clients, BayesADMM(tolerance=1e-4))[-1].outcome.gaussian
    return float(polished.distance_to(gaussian))


def test_a_regression_is_handed_over_within_three_rounds_and_a_part_of_an_sd():
    clients = split(logistic_data(), (20, 30, 150))
    path = path_of(logistic, clients, BayesADMM())
    assert path[-1].outcome.converged and len(path) - 1 <= 3
    # At this distance, importance weights lose a tenth of their draws.
    assert distance_from_optimum(logistic, clients, path[-1].outcome.gaussian) < 0.3


@pytest.mark.parametrize("method", [BayesADMM(correct=False), BayesADMM(tolerance=0.05)])
def test_without_the_correction_or_with_a_tolerance_the_gaussian_is_polished(method):
    path = path_of(logistic, split(logistic_data(), (20, 30, 150)), method)
    assert path[-1].figures["remaining"] <= 0.05


def test_a_gaussian_that_stands_without_draws_is_accurate():
    data = logistic_data(rows=20_000)
    clients = split(data, (100, 900, 19_000))
    outcome = path_of(logistic, clients, BayesADMM())[-1].outcome
    # The tolerance of rounds that no correction follows.
    assert distance_from_optimum(logistic, clients, outcome.gaussian) < 0.05


def test_rounds_do_not_creep_down_a_funnel():
    def horseshoe(x, y):
        tau = pyro.sample("tau", dist.HalfCauchy(0.1))
        with pyro.plate("predictors", x.shape[1]):
            lam = pyro.sample("lam", dist.HalfCauchy(1.0))
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ (tau * lam * z), 1.0), obs=y)

    x = randn(90, 10, seed=0)
    clients = split({"x": x, "y": 2 * x[:, 0] - x[:, 1] + randn(90, seed=1)}, (30, 30, 30))
    early = path_of(horseshoe, clients, BayesADMM())
    polished = path_of(horseshoe, clients, BayesADMM(correct=False))
    assert early[-1].outcome.converged and len(early) - 1 <= 8 < len(polished) - 1
    # Half a nat for each value is what an error of one standard deviation in all of them costs.
    assert early[-1].figures["objective"] - polished[-1].figures["objective"] < 21 / 2


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("exposed", [1, 10])
def test_a_separated_posterior_is_never_handed_over(seed, exposed):
    def flat(x, y):
        beta = pyro.sample("beta", dist.Normal(torch.zeros(3), 1.0).to_event(1).mask(False))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Poisson((x @ beta).exp()), obs=y)

    is_exposed = (torch.arange(150) < exposed).to(F64)
    x = torch.stack([torch.ones_like(is_exposed), is_exposed, randn(150, seed=seed)], 1)
    y = torch.tensor(np.random.default_rng(seed).poisson(1.0, 150)) * (1 - is_exposed)
    with pytest.raises(pyrofed.ConvergenceError):
        fit(flat, split({"x": x, "y": y}, (50, 50, 50)), seed=seed)
