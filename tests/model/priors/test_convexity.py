"""Without data, the server tells models that may have several modes from those that have one."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import randn
from stepping import Stepper

import pyrofed
from pyrofed.model.priors.convexity import may_have_several_modes
from pyrofed.model.runs.scope import isolated


def real(name="a"):
    return pyro.sample(name, dist.Normal(0.0, 3.0))


def positive(name="s"):
    return pyro.sample(name, dist.HalfNormal(2.0))


def between(low, high):
    return pyro.sample("u", dist.Uniform(low, high))


def line(x):
    return real("a") + real("b") * x


def negative_binomial(x):
    size = positive()
    return dist.NegativeBinomial(size, logits=line(x) - size.log())


def broken_stick(x):
    year = between(1900.0, 2000.0)
    return dist.Normal(real() * (year - x).relu(), 1.0)


#: A covariate → the outcome's distribution.
ONE_MODE = {
    "linear": lambda x: dist.Normal(line(x), positive()),
    "a rare indicator": lambda x: dist.Normal(line(x > 65), positive()),
    "a bounded scale": lambda x: dist.Normal(line(x), between(0.0, 100.0)),
    "a precision": lambda x: dist.Normal(line(x), positive().rsqrt()),
    "a log-linear scale": lambda x: dist.Normal(real("m"), line(x).exp()),
    "added variances": lambda x: dist.Normal(real(), (x**2 + positive() ** 2).sqrt()),
    "logistic by probabilities": lambda x: dist.Bernoulli(line(x).sigmoid()),
    "probit": lambda x: dist.Bernoulli(dist.Normal(0.0, 1.0).cdf(line(x))),
    "binomial by probabilities": lambda x: dist.Binomial(10, line(x).sigmoid()),
    "a rate with exposure": lambda x: dist.Poisson(positive() * x),
    "negative binomial": negative_binomial,
    "quantile regression": lambda x: dist.Laplace(line(x), positive()),
}
SEVERAL = {
    "heavy tails": lambda x: dist.Cauchy(real(), 1.0),
    "a period": lambda x: dist.Normal((x / positive()).sin(), 1.0),
    "a period in the scale": lambda x: dist.Normal(0.0, (x / positive()).sin().exp()),
    "saturation": lambda x: dist.Normal(real() * x / (positive() + x), 1.0),
    "a concave curve far below the made-up rows": lambda x: dist.Normal(-real().cosh() - 50, 1.0),
    "a product of signed sites": lambda x: dist.Normal(real("a") * real("b") * x, 1.0),
    "a kink far from the made-up rows": broken_stick,
    "a step that made-up rows never reach": lambda x: dist.Normal(
        (x - 1e4 - between(0.0, 1.0)).relu(), 1.0
    ),
}


def is_suspect(outcome, exempt=()):
    def model(x, y):
        fn = outcome(x)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", fn, obs=y)

    rows = {"x": randn(20, seed=0).sigmoid(), "y": (randn(20, seed=1) > 0).double()}
    with isolated():
        prior = Stepper(model, [rows], pyrofed.BayesADMM()).server.prior
        return may_have_several_modes(prior, exempt)


@pytest.mark.parametrize("name", ONE_MODE)
def test_a_convex_likelihood_needs_no_search(name):
    assert not is_suspect(ONE_MODE[name])


@pytest.mark.parametrize("name", SEVERAL)
def test_any_other_likelihood_is_searched(name):
    assert is_suspect(SEVERAL[name])


def test_an_exempt_site_is_no_reason_to_search():
    def scaled(x):
        return dist.Normal(torch.exp(real("log_scale")) * real("effect") * x, 1.0)

    assert is_suspect(scaled) and not is_suspect(scaled, exempt=["log_scale"])


def test_an_index_into_one_group_is_no_reason_to_search():
    def model(group, y):
        with pyro.plate("groups", 1):
            effect = pyro.sample("effect", dist.Normal(real(), positive()))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Bernoulli(logits=effect[group]), obs=y)

    rows = {"group": torch.zeros(20, dtype=torch.long), "y": (randn(20, seed=1) > 0).double()}
    with isolated():
        assert not may_have_several_modes(Stepper(model, [rows], pyrofed.BayesADMM()).server.prior)
