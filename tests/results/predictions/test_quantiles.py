"""Predictive quantiles against closed forms, and the name of an outcome under `obs_mask`."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import fit, randn
from torch.testing import assert_close

import pyrofed

LEVELS = torch.tensor([[0.025], [0.5], [0.9]], dtype=torch.float64)


def location(family, unit=1.0):
    def model(offset, y=None):
        centre = pyro.sample("centre", dist.Normal(0.0, unit))
        with pyro.plate("rows", len(offset)):
            pyro.sample("y", family(centre + offset, unit), obs=y)

    return model


@pytest.mark.parametrize(
    ("family", "unit"), [(dist.Normal, 1e-4), (dist.Normal, 1e6), (dist.LogNormal, 1.0)]
)
def test_quantiles_are_those_of_the_conjugate_predictive(family, unit):
    linear, offset = unit * randn(24, seed=0), unit * torch.tensor([-3.0, 0.0, 2.0]).double()
    y = linear if family is dist.Normal else linear.exp()
    posterior = fit(location(family, unit), [(0 * y, y)])
    found = posterior.ensemble(offset, draws=400)["y"].icdf(LEVELS)
    expected = dist.Normal(linear.sum() / 25 + offset, unit * (1 + 1 / 25) ** 0.5).icdf(LEVELS)
    # Four standard errors of the mean of 400 draws, whose sd is a fifth of a unit.
    found = found if family is dist.Normal else found.log()
    assert_close(found, expected, rtol=0, atol=4 * unit / 5 / 400**0.5)


def test_a_stacks_quantiles_invert_its_distribution_function():
    y = randn(24, seed=0)
    fits = {f.__name__: fit(location(f), [(0 * y, y)]) for f in (dist.Normal, dist.Cauchy)}
    mixed = pyrofed.Stack(fits, {"Normal": 3, "Cauchy": 1}).ensemble(y[:2], draws=50)["y"]
    assert_close(mixed.cdf(mixed.icdf(LEVELS)), LEVELS.expand(3, 2), rtol=0, atol=1e-10)


def test_a_bad_level_and_a_family_without_a_distribution_function_are_explained():
    counts = torch.tensor([0.0, 2.0, 1.0])
    posterior = fit(location(lambda log, _: dist.Poisson(log.exp())), [(0 * counts, counts)])
    predictive = posterior.ensemble(counts)["y"]
    with pytest.raises(pyrofed.SettingsError, match="between 0 and 1"):
        predictive.icdf(95)
    with pytest.raises(pyrofed.SettingsError, match="quantiles of draws"):
        predictive.icdf(0.95)


def test_an_outcome_under_obs_mask_keeps_its_name():
    def model(seen, y):
        centre = pyro.sample("centre", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(seen)):
            pyro.sample("y", dist.Normal(centre, 1.0), obs=y, obs_mask=seen)

    data = torch.arange(12) % 4 > 0, randn(12, seed=0)
    posterior = fit(model, [data], local=["y_unobserved"])
    assert list(posterior.ensemble(data)) == ["y"]
    assert posterior.score([data], site="y").log_density == posterior.score([data]).log_density
