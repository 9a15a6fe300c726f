"""Five regressions on real multi-centre data, each as a formula and as a hand-written model.

A hand-written model has the priors that its formula gets by default, so both fits find the same
posterior. It is written as a careful user would: on centred columns, made before the clock starts.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

DATA = Path(__file__).parents[2] / "models" / "data"


def _coefficients(x: Tensor, location: float = 0.0, unit: float = 1.0) -> Tensor:
    """For a column of ones and standardised columns."""
    means = torch.tensor([location] + [0.0] * (x.shape[1] - 1))
    return pyro.sample("beta", dist.Normal(means, 2.5 * unit).to_event(1))


def linear(x: Tensor, y: Tensor | None = None, mean: float = 0.0, sd: float = 1.0) -> None:
    beta = _coefficients(x, mean, sd)
    sigma = pyro.sample("sigma", dist.HalfNormal(2.5 * sd))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def multilevel_logistic(x: Tensor, y: Tensor | None = None) -> None:
    beta = _coefficients(x)
    spread = pyro.sample("spread", dist.HalfNormal(2.5))
    own = pyro.sample("own", dist.Normal(0.0, spread))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=x @ beta + own), obs=y)


def counts(x: Tensor, y: Tensor | None = None, mean: float = 1.0) -> None:
    beta = _coefficients(x, float(np.log(mean)))
    shape = pyro.sample("shape", dist.LogNormal(1.0, 2.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.NegativeBinomial(shape, logits=x @ beta - shape.log()), obs=y)


def ordinal(x: Tensor, y: Tensor | None = None) -> None:
    beta = _coefficients(x[:, 1:])
    steps = dist.Normal(0.0, 2.5).expand([3]).to_event(1)
    ordered = dist.TransformedDistribution(steps, dist.transforms.OrderedTransform())
    cutpoints = pyro.sample("cutpoints", ordered)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.OrderedLogistic(x[:, 1:] @ beta, cutpoints), obs=y)


@dataclass(frozen=True)
class Problem:
    file: str
    by: str
    formula: str
    family: str
    by_hand: Callable[..., None]
    covariates: list[str]
    #: The figures of the outcome that the hand-written priors need.
    constants: tuple[str, ...] = ()
    levels: dict[str, list[str]] = field(default_factory=dict)

    @property
    def local(self) -> list[str]:
        return ["own"] if "client" in self.formula else []

    def table(self) -> pd.DataFrame:
        table = pd.read_csv(DATA / self.file)
        ordered = {name: pd.CategoricalDtype(own, True) for name, own in self.levels.items()}
        return table.astype(ordered)

    def prepared(self) -> tuple[dict[str, Any], dict[str, float]]:
        """The hand-written model's clients and constants."""
        table = self.table()
        x = table[self.covariates]
        x = np.column_stack([np.ones(len(x)), (x - x.mean()) / x.std(ddof=0)])
        outcome = table[self.formula.split()[0]]
        y = outcome.cat.codes.to_numpy(int) if self.levels else outcome.to_numpy(float)
        rows = table.groupby(self.by).indices
        figures = {"mean": float(y.mean()), "sd": float(y.std())}
        clients = {str(name): {"x": x[own], "y": y[own]} for name, own in rows.items()}
        return clients, {name: figures[name] for name in self.constants}


PROBLEMS = {
    "birthweight": Problem(
        "birthweight.csv",
        "hospital",
        "grams ~ treated + age + smoked + hypertension",
        "gaussian",
        linear,
        ["treated", "age", "smoked", "hypertension"],
        ("mean", "sd"),
    ),
    "pancreatitis": Problem(
        "pancreatitis.csv",
        "hospital",
        "pancreatitis ~ treated + age + risk + (1 | client)",
        "bernoulli",
        multilevel_logistic,
        ["treated", "age", "risk"],
    ),
    "hospital deaths": Problem(
        "hospital_deaths.csv",
        "hospital",
        "died ~ aged_80 + urgent + emergency + (1 | client)",
        "bernoulli",
        multilevel_logistic,
        ["aged_80", "urgent", "emergency"],
    ),
    "doctor visits": Problem(
        "doctor_visits.csv",
        "site",
        "visits ~ coinsurance + age + female",
        "negative_binomial",
        counts,
        ["coinsurance", "age", "female"],
        ("mean",),
    ),
    "self-rated health": Problem(
        "self_rated_health.csv",
        "site",
        "health ~ age + female + schooling",
        "ordinal",
        ordinal,
        ["age", "female", "schooling"],
        levels={"health": ["poor", "fair", "good", "excellent"]},
    ),
}
