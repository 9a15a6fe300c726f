"""Sparse regressions on clients that differ, and a fit that can be watched round by round."""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch

import pyrofed
from pyrofed.federation.in_process import InProcess
from pyrofed.federation.plan import Plan
from pyrofed.fitting.run import Run
from pyrofed.methods.protocol import Party
from pyrofed.methods.stages import Rounds
from pyrofed.model.inputs.clients import bind_clients
from pyrofed.model.runs.scope import isolated


def estimate(model, clients, method, **options):
    return pyrofed.fit(model, clients, method=method, progress=False, **options)


def randn(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def dealt(sizes, **columns):
    parts = zip(*(column.split(list(sizes)) for column in columns.values()), strict=True)
    return [dict(zip(columns, part, strict=True)) for part in parts]


@dataclass
class Regression:
    """Each client's predictors have their own mean. Five coefficients are not zero."""

    family: str = "normal"
    dim: int = 30
    sizes: tuple = (60, 40, 20)
    weight: float = 10.0
    raw: bool = False

    def __post_init__(self):
        rows, shifts = sum(self.sizes), randn(len(self.sizes), self.dim, seed=1)
        x = randn(rows, self.dim, seed=0) + shifts.repeat_interleave(torch.tensor(self.sizes), 0)
        signal, noise = x[:, :5].sum(1) / 2, randn(rows, seed=2)
        self.y = {
            "normal": signal + noise,
            "bernoulli": (signal + noise > 0).double(),
            "poisson": (200 * (signal / 3 + noise / 10).exp()).round(),
        }[self.family]
        # Raw predictors are correlated, far from zero, and on scales from 0.01 to 1,000.
        scales = torch.logspace(-2, 3, self.dim, dtype=torch.float64).flip(0)
        self.x = (x + 0.8 * x.roll(1, 1) + 10) * scales if self.raw else x
        self.clients = dealt(self.sizes, x=self.x, y=self.y)

    def model(self, x, y=None):
        level = pyro.param("level", torch.zeros(()))
        beta = pyro.sample("beta", dist.Laplace(0.0, 1 / self.weight).expand([self.dim]).to_event())
        with pyro.plate("rows", len(x)):
            pyro.sample("y", self.likelihood(level + x @ beta), obs=y)

    def likelihood(self, predictor):
        if self.family == "normal":
            return dist.Normal(predictor, 1.0)
        is_binary = self.family == "bernoulli"
        return dist.Bernoulli(logits=predictor) if is_binary else dist.Poisson(predictor.exp())

    def fit(self, method, **options):
        return estimate(self.model, self.clients, method, **options)

    def violation(self, values):
        """The largest breach of the optimality conditions, in conditional standard errors."""
        beta, predictor = values["beta"], values["level"] + self.x @ values["beta"]
        fitted, x = self.likelihood(predictor), torch.cat([self.x, self.x[:, :1] ** 0], 1)
        slope = x.T @ (fitted.mean - self.y)
        off = (slope[:-1].abs() - self.weight).clamp(min=0)
        breach = torch.where(beta == 0, off, slope[:-1] + self.weight * beta.sign())
        return float(
            (torch.cat([breach, slope[-1:]]).abs() / (fitted.variance @ x**2).sqrt()).max()
        )


def watched(model, clients, method, rounds):
    """The loop of a fit, after each of its rounds."""
    with isolated():
        party = Party(bind_clients(model, clients, {}), method)
        run = Run(model, InProcess(party), Plan(method, (), {}, 0, False), isolated)
        while run.loop.exchange(Rounds(rounds)):
            yield run.loop
