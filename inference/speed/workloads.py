"""Simulated clients of any size, each kind with its log likelihood written in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

import pyrofed
from inference.simulated import Data, Model, pool

CLASSES = 5
CUTPOINTS = (-1.0, 0.2, 1.5)
FAMILIES: dict[str, Callable[[Tensor], Any]] = {
    "logistic": lambda score: dist.Bernoulli(logits=score),
    "poisson": lambda score: dist.Poisson(score.exp()),
    "normal": lambda score: dist.Normal(score, 1.0),
    "ordinal": lambda score: dist.OrderedLogistic(score, score.new_tensor(CUTPOINTS)),
}
#: (scores, outcomes) → log likelihoods, less any constant.
PLAIN: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "logistic": lambda s, y: -binary_cross_entropy_with_logits(s, y.expand_as(s), reduction="none"),
    "poisson": lambda s, y: y * s - s.exp(),
    "normal": lambda s, y: -0.5 * (y - s).square(),
}


@dataclass(frozen=True)
class Workload:
    model: Model
    clients: list[Data]
    #: (draws, dim) and some rows → (draws, rows) of log likelihoods.
    plain: Callable[[Tensor, Data], Tensor]
    dim: int
    local: tuple[str, ...] = ()

    @property
    def pooled(self) -> Data:
        return pool(self.clients)

    def fit(self, **options: Any) -> Any:
        return pyrofed.fit(self.model, self.clients, local=self.local, progress=False, **options)


def regression_rows(family: str, rows: int, predictors: int, offset: float = 0.0) -> Data:
    x = torch.randn(rows, predictors, dtype=torch.float64)
    truth = torch.linspace(-1.7, 1.7, predictors, dtype=torch.float64) / predictors**0.5
    return {"x": x, "y": FAMILIES[family](x @ truth + offset).sample()}


def seeded_rows(seed: int, rows: int, predictors: int) -> Data:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return regression_rows("logistic", rows, predictors)


def regression(
    family: str, clients: int, rows: int, predictors: int, prior: Any = dist.Normal
) -> Workload:
    def model(x: Tensor, y: Tensor | None = None) -> None:
        beta = pyro.sample("beta", prior(x.new_zeros(x.shape[1]), 1.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", FAMILIES[family](x @ beta), obs=y)

    def plain(theta: Tensor, data: Data) -> Tensor:
        return PLAIN[family](theta @ data["x"].T, data["y"])

    data = [regression_rows(family, rows, predictors) for _ in range(clients)]
    return Workload(model, data, plain, predictors)


def grouped(
    family: str, clients: int, groups: int, rows: int, prior: Any = dist.Normal
) -> Workload:
    """Each client has an effect for each of its ``groups``, which have ``rows`` each."""

    def model(group: Tensor, x: Tensor, y: Tensor | None = None) -> None:
        beta = pyro.sample("beta", dist.Normal(0.0, 2.0).expand([2]).to_event(1))
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        with pyro.plate("groups", groups):
            effect = pyro.sample("effect", prior(0.0, spread))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", FAMILIES[family](beta[0] + beta[1] * x + effect[group]), obs=y)

    def plain(theta: Tensor, data: Data) -> Tensor:
        score = theta[:, :1] + theta[:, 1:2] * data["x"] + theta[:, 2:][:, data["group"]]
        return PLAIN[family](score, data["y"])

    def client() -> Data:
        group, x = torch.arange(groups).repeat_interleave(rows), torch.randn(groups * rows).double()
        effect = prior(0.0, 0.7).sample((groups,))
        return {"group": group, "x": x, "y": FAMILIES[family](0.5 * x + effect[group]).sample()}

    return Workload(model, [client() for _ in range(clients)], plain, 2 + groups, ("effect",))


@dataclass(frozen=True)
class Classification:
    module: nn.Module
    clients: list[Data]

    @classmethod
    def of(cls, clients: int, rows: int, inputs: int, hidden: int) -> "Classification":
        module = nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, CLASSES))
        truth, inputs_ = torch.randn(inputs, CLASSES), torch.randn(clients, rows, inputs)
        return cls(module, [{"x": x, "y": (x @ truth).argmax(1)} for x in inputs_])

    def fit(self, **options: Any) -> Any:
        network = pyrofed.bayesian(self.module)

        def model(x: Tensor, y: Tensor | None = None) -> None:
            with pyro.plate("rows", len(x)):
                pyro.sample("y", dist.Categorical(logits=network(x)), obs=y)

        return pyrofed.fit(model, self.clients, progress=False, **options)
