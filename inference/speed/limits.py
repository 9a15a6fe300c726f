"""The memory that a fit adds near each limit of docs/limits.md, beside the state it needs."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor

import pyrofed
from inference.speed.jobs import Job, measure
from inference.speed.workloads import Classification, regression, seeded_rows

#: The peak comes once the server remembers its earlier steps.
ROUNDS = 4


@dataclass(frozen=True)
class Case:
    """``state`` counts the numbers that the method's own equations keep between rounds."""

    prepare: Callable[[], Callable[[], Any]]
    state: int


def _regression(method: Any, values: int, rows: int, rounds: int | None) -> Callable[[], Any]:
    workload = regression("logistic", 2, rows, values)
    for client in workload.clients:
        client["x"] /= values**0.5
    return partial(workload.fit, method=method, rounds=rounds)


def _network(method: Any, weights: int) -> Callable[[], Any]:
    return partial(Classification.of(2, 20, weights // 1006, 1000).fit, method=method, rounds=2)


def _fit(model: Any, clients: list[Any], **options: Any) -> Callable[[], Any]:
    return partial(pyrofed.fit, model, clients, progress=False, **options)


def _not_convex(values: int) -> Callable[[], Any]:
    def model(x: Tensor, y: Tensor | None = None) -> None:
        beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([values]).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.StudentT(4.0, x @ beta, 1.0), obs=y)

    return _fit(model, regression("normal", 2, 200, values).clients, rounds=ROUNDS)


def _time_series(values: int) -> Callable[[], Any]:
    def model(y: Tensor) -> None:
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        steps = pyro.sample("steps", dist.Normal(0.0, 0.1).expand([values]).to_event(1))
        pyro.sample("y", dist.Poisson((level + steps.cumsum(0)).exp()).to_event(1), obs=y)

    clients = [(dist.Poisson(3.0).sample((values,)),) for _ in range(2)]
    return _fit(model, clients, local="steps", coupled_rows=True, rounds=1)


def _diagonal(values: int, rows: int) -> Case:
    """A mean and a precision at the server and at each of two clients, who also have duals."""
    method = pyrofed.BayesADMM("diagonal")
    return Case(partial(_regression, method, values, rows, 2), 10 * values)


def _allowed(gigabytes: float, clients: int, values: int) -> Callable[[], Any]:
    """The clients load their own rows, and their states do not all fit."""
    os.environ["PYROFED_MEMORY_GB"] = str(gigabytes)
    loaders = [partial(seeded_rows, k, 4, values) for k in range(clients)]
    model = regression("logistic", 1, 1, values).model
    return _fit(model, loaders, rounds=2)


CASES = {
    # Half the limit, at which a fit takes eight times as long and has four times the memory.
    "full-guide-3072": Case(
        partial(_regression, pyrofed.BayesADMM(), 3072, 20, ROUNDS), 2 * 3072**2
    ),
    "full-guide-1024": Case(
        partial(_regression, pyrofed.BayesADMM(), 1024, 100, ROUNDS), 4 * 1024**2
    ),
    "modes-128": Case(partial(_not_convex, 128), 4 * 128**2),
    "local-values-400": Case(partial(_time_series, 400), 2 * 400**2),
    "diagonal-guide-200000": _diagonal(200_000, 20),
    "diagonal-guide-500000": _diagonal(500_000, 2),
    "allowed-half-a-gigabyte": Case(partial(_allowed, 0.5, 200, 300), 2 * 200 * 300**2),
    "ivon-admm-5-million": Case(partial(_network, pyrofed.IVONADMM(), 5_000_000), 10 * 5_000_000),
}


def _job(name: str) -> Job:
    return Job(CASES[name].prepare())


def row(name: str) -> dict[str, float]:
    found = measure(partial(_job, name))
    state = 8 * CASES[name].state / 2**20
    return {
        "seconds": found.seconds,
        "added MB": round(found.added_megabytes),
        "state MB": state,
        "ratio": found.added_megabytes / state,
    }
