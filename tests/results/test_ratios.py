"""`summary(exp=True)` exponentiates the draws of coefficients, and of nothing else."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import fit, randn
from pyro.infer.reparam import LocScaleReparam, TransformReparam
from scipy import stats

import pyrofed


@pyro.poutine.reparam(config={"shifted": LocScaleReparam(0.0), "tau": TransformReparam()})
def model(y):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    pyro.deterministic("odds_ratio", slope.exp())
    bounded = pyro.sample("bounded", dist.Uniform(-3.0, 3.0))
    shifted = pyro.sample("shifted", dist.Normal(1.0, 0.5))
    pyro.sample("sigma", dist.LogNormal(0.0, 0.5))
    pyro.sample("tau", dist.LogNormal(0.0, 0.5))
    pyro.sample("rho", dist.Uniform(-1.0, 1.0))
    gaps = dist.Normal(torch.zeros(2), 0.5).to_event(1)
    pyro.sample("cuts", dist.TransformedDistribution(gaps, dist.transforms.OrderedTransform()))
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    spread = pyro.sample("log_spread", dist.Normal(0.0, 0.3)).exp()
    centred = pyro.sample("centred", dist.Normal(mu, spread))
    logits = bounded + shifted + centred + spread * pyro.sample("z", dist.Normal(0.0, 1.0))
    pyro.sample("event", dist.Bernoulli(logits=logits), obs=(y[0] > 0).double())
    pyro.sample("y", dist.Normal(slope, 1.0).expand(y.shape).to_event(1), obs=y)


Y = randn(3, seed=0)


@pytest.fixture(scope="module")
def posterior():
    return fit(model, [{"y": Y}], method=pyrofed.BayesADMM(correct=False))


def test_a_normal_coefficient_becomes_a_lognormal_ratio(posterior):
    row = posterior.summary(0.95, exp=True).loc["slope"]
    exact = stats.lognorm(0.5, scale=np.exp(float(Y.sum()) / 4))
    # The draws are quasi-random, and 1% is under the error of 20,000 independent ones in a tail.
    expected = [exact.mean(), exact.std(), *exact.interval(0.95)]
    np.testing.assert_allclose(row[["mean", "sd", "2.5%", "97.5%"]], expected, 0.01)


def test_scales_correlations_cutpoints_and_deterministic_sites_stay(posterior):
    plain, ratios = posterior.summary(), posterior.summary(exp=True)
    expected = ["slope", "bounded", "shifted", "mu", "centred"]
    assert list(plain.index[plain["mean"] != ratios["mean"]]) == expected
    assert f"Exponentiated: {', '.join(expected)}." in repr(ratios)


def test_sites_can_be_named(posterior):
    plain, ratios = posterior.summary(), posterior.summary(exp=["cuts"])
    assert list(plain.index[plain["mean"] != ratios["mean"]]) == ["cuts[0]", "cuts[1]"]
    with pytest.raises(pyrofed.SettingsError, match="'slop'"):
        posterior.summary(exp="slop")
