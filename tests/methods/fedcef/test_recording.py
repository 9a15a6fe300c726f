"""Recorded graphs give plain Pyro's values, and models that have none still fit."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from sparse_tools import Regression, estimate, randn

import pyrofed
from pyrofed.methods.fedcef.recording import replayed
from pyrofed.model.inputs.clients import bind_clients
from pyrofed.model.marginal.likelihood import Likelihood
from pyrofed.model.runs.program import Program
from pyrofed.model.runs.scope import isolated
from pyrofed.model.validation.checked_clients import check_clients
from pyrofed.support.slowdowns import Slowdowns


@pytest.mark.parametrize("family", ["normal", "bernoulli", "poisson"])
def test_a_replay_is_plain_pyro_for_padded_clients_at_their_own_points(family):
    problem = Regression(family, dim=7)
    slowdowns = Slowdowns()
    with isolated(), slowdowns.collecting():
        bound = list(bind_clients(problem.model, problem.clients, {}).values())
        likelihood = Likelihood(check_clients(bound, Program((), True), False))
        theta = randn(3, 1, 8, seed=0) / 3
        actual = replayed(likelihood, ("beta",))[0].gradients(theta)
        torch.testing.assert_close(actual, likelihood.losses().gradients(theta), rtol=1e-12, atol=0)
    assert not slowdowns.notes


def test_a_model_that_branches_on_a_latent_is_run_plainly():
    def model(y):
        level = pyro.sample("level", dist.Normal(0.0, 1e6))
        pyro.sample("y", dist.Normal(level if level < 1 else 2 * level - 1, 1.0).expand([2]), obs=y)

    result = estimate(model, [{"y": torch.tensor([4.0, 6.0])}], pyrofed.FedCEF())
    assert float(result.values["level"]) == pytest.approx(3, abs=1e-6)
    assert "each step through Pyro's handlers" in result.evaluators["0"]
