"""An estimate that runs off to infinity is not converged, and one that settles is."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special

import pyrofed
from pyrofed.baselines import ADMM

METHODS = [ADMM(), *map(pyrofed.BayesADMM, ("full", "diagonal", "isotropic"))]
RARE = np.arange(50) < 3
DIED = np.maximum(np.random.default_rng(0).uniform(size=(3, 50)) < 0.4, RARE) * 1.0


def fit(method, group, died):
    def flat(name):
        if method.point:
            return pyro.param(name, torch.zeros(()))
        return pyro.sample(name, dist.Normal(0.0, 1.0).mask(False))

    def model(group, died):
        logits = flat("level") + flat("diagnosis") * group
        with pyro.plate("rows", len(died)):
            pyro.sample("died", dist.Bernoulli(logits=logits), obs=died)

    return pyrofed.fit(model, [(1.0 * group, own) for own in died], method=method, progress=False)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("is_reference", [False, True])
def test_a_separating_covariate_is_named(method, is_reference):
    with pytest.raises(pyrofed.ConvergenceError, match=r"'diagnosis'.* infinity") as caught:
        fit(method, ~RARE if is_reference else RARE, DIED)
    assert ("'level'" in str(caught.value)) == is_reference
    assert not caught.value.result.converged


def test_a_covariate_that_repeats_the_intercept_is_refused():
    with pytest.raises(pyrofed.ConvergenceError, match="improper"):
        fit(pyrofed.BayesADMM(), np.ones(50), DIED)


@pytest.mark.parametrize("method", METHODS[:2])
def test_one_survivor_makes_the_estimate_finite(method):
    died = DIED.copy()
    died[0, 0] = 0
    result, deaths = fit(method, RARE, died), died[:, ~RARE].sum()
    # Under a flat prior a logit's mode is a difference of logs, and its mean one of digammas.
    of = np.log if method.point else special.digamma
    expected = of(8) - of(1) - of(deaths) + of(141 - deaths)
    values = result.values if method.point else result.summary()["mean"]
    # The sd is 1.3, and the correction's error under a twentieth of that.
    assert float(values["diagnosis"]) == pytest.approx(expected, abs=1e-3 if method.point else 0.1)
