"""Every feature, on a small and a large input, beside its peer or its floor."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro.distributions as dist

import pyrofed
from inference.speed import after_the_fit, floors, interfaces, paper, plans
from inference.speed.jobs import Job
from inference.speed.workloads import Classification, Workload, grouped, regression
from pyrofed import baselines

FLOOR = "floor: its evaluations"
#: The budget of a method that is slow to converge.
ROUNDS = 5

#: Each method that works on all rows at once, with its budget of rounds.
ALL_ROWS: dict[str, tuple[Any, int | None]] = {
    "full-guide": (pyrofed.BayesADMM("full"), None),
    "diagonal-guide": (pyrofed.BayesADMM("diagonal"), None),
    "isotropic-guide": (pyrofed.BayesADMM("isotropic"), None),
    "pvi": (baselines.PVI(), ROUNDS),
    "bregman-admm": (baselines.BregmanADMM(), ROUNDS),
    "admm": (baselines.ADMM(), ROUNDS),
}
MINIBATCHES: dict[str, Any] = {
    "ivon-admm": pyrofed.IVONADMM(epochs=2),
    "fedavg": baselines.FedAvg(epochs=2),
    "fedprox": baselines.FedProx(epochs=2),
    "feddyn": baselines.FedDyn(epochs=2),
    "fedlap": baselines.FedLap(epochs=2),
    "fedlap-cov": baselines.FedLapCov(epochs=2),
}

#: They work on all rows of a regression, here with a Laplace prior, for SPARSE_ROUNDS at most.
SPARSE: dict[str, Any] = {
    "fedcef": pyrofed.FedCEF(pyrofed.TopK(0.1)),
    "uncompressed-fedcef": baselines.UncompressedFedCEF(),
    "fedcanon": baselines.FedCanon(),
    "fedda": baselines.FedDA(),
}
SPARSE_ROUNDS = 50


def _rounds(result: Any) -> str:
    return f"{result.rounds} rounds"


def fitting(workload: Workload, method: Any = None, rounds: int | None = None) -> Job:
    counts: Counter[bool] = Counter()

    def run() -> Any:
        with floors.counting(counts):
            return workload.fit(method=method or pyrofed.BayesADMM(), rounds=rounds)

    return Job(run, FLOOR, lambda _: floors.evaluations(workload, counts), _rounds)


def on_all_rows(name: str, clients: int, rows: int, predictors: int) -> Job:
    return fitting(regression("poisson", clients, rows, predictors), *ALL_ROWS[name])


def sparse(name: str, clients: int, rows: int, predictors: int) -> Job:
    workload = regression("logistic", clients, rows, predictors, dist.Laplace)
    return fitting(workload, SPARSE[name], SPARSE_ROUNDS)


def with_effects(
    family: str, clients: int, groups: int, rows: int, prior: Any = dist.Normal
) -> Job:
    return fitting(grouped(family, clients, groups, rows, prior))


def correction(clients: int, rows: int, predictors: int) -> Job:
    workload, counts = regression("logistic", clients, rows, predictors), Counter[bool]()

    def run() -> Any:
        with floors.counting(counts):
            return workload.fit(callback=lambda _: counts.clear())

    def part(result: Any) -> float:
        return result.history.query("stage == 'correction'").seconds.sum()

    return Job(run, FLOOR, lambda _: floors.evaluations(workload, counts), part=part)


def on_minibatches(name: str, clients: int, rows: int, inputs: int, hidden: int) -> Job:
    task, method = Classification.of(clients, rows, inputs, hidden), MINIBATCHES[name]
    steps = ROUNDS * method.epochs * clients * math.ceil(rows / method.batch_size)
    return Job(
        lambda: task.fit(method=method, rounds=ROUNDS),
        "floor: its minibatch gradients",
        lambda _: floors.minibatch_gradients(task, steps, method.batch_size),
        _rounds,
    )


#: Name → what prepares its job, and the arguments of that for a small and for a large input.
FEATURES: dict[str, tuple[Callable[..., Job], tuple[Any, ...], tuple[Any, ...]]] = {
    **{name: (partial(on_all_rows, name), (5, 200, 6), (12, 5000, 25)) for name in ALL_ROWS},
    "client-effects": (partial(with_effects, "poisson"), (12, 1, 30), (500, 1, 100)),
    "patient-effects": (partial(with_effects, "logistic"), (1, 500, 4), (1, 5000, 4)),
    "laplace-effects": (
        partial(with_effects, "poisson", prior=dist.Laplace),
        (3, 10, 4),
        (3, 100, 4),
    ),
    "correction": (correction, (5, 60, 6), (12, 200, 60)),
    **{
        name: (partial(on_minibatches, name), (5, 200, 20, 16), (10, 2000, 300, 100))
        for name in MINIBATCHES
    },
    **{name: (partial(sparse, name), (5, 200, 20), (10, 2000, 300)) for name in SPARSE},
    **after_the_fit.FEATURES,
    **interfaces.FEATURES,
    **paper.FEATURES,
    **plans.FEATURES,
}

JOBS: dict[str, Callable[[], Job]] = {
    f"{name}/{size}": partial(prepare, *arguments)
    for name, (prepare, *sizes) in FEATURES.items()
    for size, arguments in zip(("small", "large"), sizes, strict=True)
}
