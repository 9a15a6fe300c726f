"""Fits that must not depend on how their clients are divided, one for each kind of method."""

from dataclasses import dataclass, field
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from torch.testing import assert_close

import pyrofed
from pyrofed import baselines

SIZES = (40, 7, 90, 1, 25, 60, 33)


def logistic(x, y=None):
    beta = pyro.sample("beta", dist.Normal(0.0, 2.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


def multilevel(x, y=None):
    beta = pyro.sample("beta", dist.Normal(0.0, 2.0).expand([x.shape[1]]).to_event(1))
    effect = pyro.sample("effect", dist.Normal(0.0, pyro.sample("tau", dist.LogNormal(0.0, 0.3))))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=effect + x @ beta), obs=y)


def rows_of(k, dtype=torch.float64):
    generator = torch.Generator().manual_seed(k)
    x = torch.randn(SIZES[k], 3, generator=generator, dtype=dtype)
    chance = (x @ x.new_tensor([1.0, -0.5, 0.0])).sigmoid()
    return {"x": x, "y": torch.bernoulli(chance, generator=generator)}


def loaders(count=None, load=rows_of):
    return {f"c{k}": partial(load, k) for k in range(count or len(SIZES))}


@dataclass(frozen=True)
class Case:
    options: dict = field(default_factory=dict)
    model: object = logistic
    clients: int | None = None
    #: For the means. Where sums are only taken in another order, rounding is all that is left.
    tolerance: float = 1e-8

    def fit(self, **more):
        options = {"device": "cpu", "progress": False} | self.options | more
        return pyrofed.fit(self.model, options.pop("clients", loaders(self.clients)), **options)

    def check(self, found, expected):
        assert type(found) is type(expected)
        assert found.converged == expected.converged
        assert list(found.evaluators) == list(expected.evaluators)
        assert_close(means(found), means(expected), rtol=0, atol=self.tolerance)
        if self.tolerance < 1e-6:
            ours, theirs = (r.history.query("stage == 'round'") for r in (found, expected))
            for column in ("bytes_up", "bytes_down"):
                assert ours[column].tolist() == theirs[column].tolist()


def means(result):
    if isinstance(result, pyrofed.Estimate):
        return result.values["beta"]
    return result.sample(4000)["beta"].mean(0)


CASES = {
    "guarded": Case(),
    "diagonal": Case({"method": pyrofed.BayesADMM("diagonal", rho=1.0), "rounds": 3}),
    "admm": Case({"method": baselines.ADMM(), "rounds": 3}),
    "two clients": Case(clients=2),
    # Each batch picks its own quadrature, so other draws are resampled: with sds of 0.15, four
    # standard errors of the difference between two means of 2,000 effective draws.
    "local sites": Case({"local": "effect"}, multilevel, tolerance=0.02),
    "ivon, some clients": Case(
        {"method": pyrofed.IVONADMM(epochs=2, participation=0.3), "rounds": 6}
    ),
    "fedcef, minibatches": Case(
        {"method": pyrofed.FedCEF(pyrofed.RandomK(0.5), batch_size=16), "rounds": 4}
    ),
    "fedcef, local sites": Case(
        {"method": pyrofed.FedCEF(), "rounds": 4, "local": "effect"}, multilevel, tolerance=0.02
    ),
    "fedcef": Case({"method": pyrofed.FedCEF(pyrofed.Quantise(4)), "rounds": 6}),
    "feddyn, some clients": Case(
        {"method": baselines.FedDyn(epochs=1, lr=0.05, participation=0.5), "rounds": 4}
    ),
}
