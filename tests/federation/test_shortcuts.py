"""Shortcuts for large data: a surrogate in the correction, and ensembles in chunks of rows."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from scale_tools import logistic
from torch.testing import assert_close

import pyrofed
from pyrofed.methods.correction.polynomial import FEWEST_DRAWS
from pyrofed.model.forward.simulation import CHUNK_ROWS

ROWS = 3000
LEVELS = torch.tensor([0.05, 0.5, 0.95], dtype=torch.float64)


def fit_events(prior, events):
    """A few events in many rows, so that the posterior of their rate is skewed."""

    def model(y):
        rate = pyro.sample("rate", prior)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Poisson(rate / ROWS), obs=y)

    y = (torch.arange(ROWS) < events).double()
    posterior = pyrofed.fit(model, [(part,) for part in y.split(1000)], progress=False)
    return posterior, posterior.history.query("stage == 'correction'")


def test_a_few_draws_give_a_skewed_posterior_and_its_evidence():
    prior, exact = dist.Gamma(1.0, 0.1), dist.Gamma(11.0, 1.1)
    posterior, correction = fit_events(prior, events=10)
    assert len(correction) == 1 and correction.effective_size.item() < 1.2 * FEWEST_DRAWS
    found = exact.cdf(posterior.sample(20_000)["rate"].quantile(LEVELS))
    # Four standard errors of a 5% level at 5,000 effective draws. The Gaussian alone is 0.015 off.
    assert (found - LEVELS).abs().max() < 0.012
    rate = torch.tensor(10.0)
    evidence = prior.log_prob(rate) + 10 * (rate / ROWS).log() - rate - exact.log_prob(rate)
    assert abs(posterior.log_evidence - evidence) < 4 * posterior.log_evidence_se < 0.05


def test_a_density_that_no_polynomial_follows_gets_all_its_draws():
    weights, scales = torch.tensor([0.985, 0.015]), torch.tensor([1.0, 0.015])
    bump = dist.MixtureSameFamily(dist.Categorical(weights), dist.LogNormal(3.45, scales))
    posterior, correction = fit_events(bump, events=25)
    assert len(correction) > 1 and correction.effective_size.iloc[0] < 1.2 * FEWEST_DRAWS
    grid = torch.linspace(5, 70, 20_000, dtype=torch.float64)
    cdf = (bump.log_prob(grid) + 25 * grid.log() - grid).softmax(0).cumsum(0)
    found = cdf[torch.searchsorted(grid, posterior.sample(20_000)["rate"].quantile(LEVELS))]
    assert (found - LEVELS).abs().max() < 0.03  # two standard errors at 1,200 independent draws


@pytest.fixture(scope="module")
def many_rows():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2 * CHUNK_ROWS + 5, 3, generator=generator, dtype=torch.float64)
    return x, torch.bernoulli(x[:, 0].sigmoid(), generator=generator)


def test_an_ensemble_of_many_rows_is_that_of_each_half(many_rows):
    x, y = many_rows
    posterior = pyrofed.fit(logistic, [(x[:50], y[:50])], progress=False)
    whole, *halves = (posterior.ensemble((part,), draws=20)["y"] for part in (x, *x.chunk(2)))
    assert whole._parts and not halves[0]._parts
    for figure in ("mean", "variance", "probs"):
        assert_close(getattr(whole, figure), torch.cat([getattr(h, figure) for h in halves]))
    y = torch.where(torch.arange(len(y)) == 7, 2.0, y)
    expected = torch.cat([half.log_prob(own) for half, own in zip(halves, y.chunk(2), strict=True)])
    assert_close(whole.log_prob(y), expected)
    assert expected[7] == -torch.inf


def test_rows_that_a_model_couples_only_when_many_are_left_whole(many_rows):
    def model(x, y=None):
        logistic(x - x.mean(0) if len(x) > 5000 else x, y)

    x, y = many_rows
    posterior = pyrofed.fit(model, [(x[:50], y[:50])], progress=False)
    assert not posterior.ensemble((x,), draws=5)["y"]._parts
