"""Large regressions beside plain Newton steps on the pooled rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

import pyrofed
from inference.simulated import Data, pool
from inference.speed.jobs import Job, seconds_of
from inference.speed.newton import laplace
from inference.speed.workloads import CUTPOINTS, regression, regression_rows

FORMULA_FAMILIES = {"logistic": "bernoulli", "poisson": "poisson", "ordinal": "ordinal"}
SIZES = {"million-rows": (10, 100_000, 20), "300-predictors": (10, 5000, 300)}


def ordinal(x: Tensor, y: Tensor | None = None) -> None:
    beta = pyro.sample("beta", dist.Normal(x.new_zeros(x.shape[1]), 1.0).to_event(1))
    steps = dist.Normal(x.new_zeros(len(CUTPOINTS)), 1.0).to_event(1)
    ordered = dist.TransformedDistribution(steps, dist.transforms.OrderedTransform())
    cutpoints = pyro.sample("cutpoints", ordered)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.OrderedLogistic(x @ beta, cutpoints), obs=y)


def multilevel(x: Tensor, y: Tensor | None = None) -> None:
    beta = pyro.sample("beta", dist.Normal(x.new_zeros(x.shape[1]), 1.0).to_event(1))
    own = pyro.sample("own", dist.Normal(0.0, pyro.sample("spread", dist.HalfNormal(1.0))))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=own + x @ beta), obs=y)


def against_laplace(family: str, clients: list[Data], posterior: Any) -> str:
    """For the coefficients."""
    mode, sd = laplace(family, **pool(clients))
    count = clients[0]["x"].shape[1]
    found = torch.tensor(posterior.summary()[["mean", "sd"]].to_numpy()[:count]).T
    shift, stretch = (found[0] - mode[:count]) / sd[:count], (found[1] / sd[:count]).log()
    return (
        f"{len(posterior.history)} exchanges; from Laplace {shift.abs().max():.3f} sd in a mean, "
        f"{stretch.abs().max():.3f} in a log sd"
    )


def _beside_newton(family: str, clients: list[Data], fit: Callable[[], Any], note: Any) -> Job:
    def newton(result: Any) -> float:
        return seconds_of(partial(laplace, family, **pool(clients)))(result)

    return Job(fit, "Newton", newton, note)


def _exchanges(posterior: Any) -> str:
    return f"{len(posterior.history)} exchanges"


def by_hand(family: str, count: int, rows: int, predictors: int) -> Job:
    clients = [regression_rows(family, rows, predictors) for _ in range(count)]
    model = ordinal if family == "ordinal" else regression(family, 1, 1, predictors).model
    fit = partial(pyrofed.fit, model, clients, progress=False)
    return _beside_newton(family, clients, fit, partial(against_laplace, family, clients))


def by_formula(family: str, count: int, rows: int, predictors: int) -> Job:
    clients = [regression_rows(family, rows, predictors) for _ in range(count)]
    names = [f"x{number}" for number in range(predictors)]
    tables = [pd.DataFrame(c["x"].numpy(), columns=names).assign(y=c["y"].numpy()) for c in clients]

    def fit() -> Any:
        model = pyrofed.formula(f"y ~ {' + '.join(names)}", FORMULA_FAMILIES[family])
        return pyrofed.fit(model, tables, progress=False)

    return _beside_newton(family, clients, fit, _exchanges)


def with_effects(count: int, rows: int, predictors: int) -> Job:
    """Newton's steps are for the same rows without the clients' effects."""
    effects = 0.5 * torch.randn(count)
    clients = [regression_rows("logistic", rows, predictors, float(own)) for own in effects]
    fit = partial(pyrofed.fit, multilevel, clients, local="own", progress=False)
    return _beside_newton("logistic", clients, fit, _exchanges)


JOBS: dict[str, Callable[[], Job]] = {
    **{
        f"{f}/{name}": partial(by_hand, f, *size)
        for f in FORMULA_FAMILIES
        for name, size in SIZES.items()
    },
    **{f"formula/{name}": partial(by_formula, "logistic", *size) for name, size in SIZES.items()},
    "multilevel/million-rows": partial(with_effects, 100, 10_000, 20),
}
