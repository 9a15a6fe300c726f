"""Time and peak memory on large inputs: `python -m inference.scale [NAME ...]`.

Each measurement runs in a process of its own, so that its peak memory is its own.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

import pyrofed

Job = Callable[[], Any]
FAMILIES: dict[str, Callable[[Tensor], Any]] = {
    "normal": lambda score: dist.Normal(score, 1.0),
    "bernoulli": lambda score: dist.Bernoulli(logits=score),
}


def regression(family: str, x: Tensor, y: Tensor | None = None) -> None:
    beta = pyro.sample("beta", dist.Normal(x.new_zeros(x.shape[1]), 1.0).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", FAMILIES[family](x @ beta), obs=y)


def regression_data(family: str, rows: int, predictors: int = 20) -> dict[str, Tensor]:
    x = torch.randn(rows, predictors, dtype=torch.float64)
    return {
        "x": x,
        "y": FAMILIES[family](x @ torch.linspace(-0.5, 0.5, predictors).double()).sample(),
    }


def visits(patient: Tensor, x: Tensor, y: Tensor | None = None) -> None:
    beta = pyro.sample("beta", dist.Normal(0.0, 2.0).expand([2]).to_event(1))
    tau = pyro.sample("tau", dist.HalfNormal(1.0))
    with pyro.plate("patients", int(patient.max()) + 1):
        effect = pyro.sample("effect", dist.Normal(0.0, tau))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=beta[0] + beta[1] * x + effect[patient]), obs=y)


def fit_patients(count: int) -> Job:
    """One client whose patients each have an effect and four binary outcomes."""
    patient, x = torch.arange(count).repeat_interleave(4), torch.randn(4 * count).double()
    y = dist.Bernoulli(logits=0.5 * x - 0.3 + torch.randn(count)[patient]).sample()
    clients = [{"patient": patient, "x": x, "y": y}]
    return lambda: pyrofed.fit(visits, clients, local=["effect"], progress=False)


def fit_rows(clients: int, rows: int) -> Job:
    data = [regression_data("bernoulli", rows) for _ in range(clients)]
    return lambda: pyrofed.fit(partial(regression, "bernoulli"), data, progress=False)


def _fitted(family: str) -> tuple[Any, pyrofed.Posterior]:
    model = partial(regression, family)
    return model, pyrofed.fit(model, [regression_data(family, 1000)], progress=False)


def predict(family: str) -> Job:
    posterior, x = _fitted(family)[1], regression_data(family, 10_000)["x"]
    return lambda: posterior.predict({"x": x}, draws=1000)


def pyro_predictive(family: str) -> Job:
    """Given the draws, so that it does not pay for a guide."""
    (model, posterior), x = _fitted(family), regression_data(family, 10_000)["x"]
    predictive = pyro.infer.Predictive(model, posterior.sample(1000))
    return lambda: predictive(x)


def random_numbers(family: str) -> Job:
    """The floor: as many of torch's fastest random numbers, written to a result of that size."""
    draw = torch.randn if family == "normal" else torch.rand

    def fill() -> None:
        for part in torch.empty(1000, 10_000, dtype=torch.float64).split(50):
            part.copy_(draw(part.shape, dtype=torch.float32))

    return fill


def ensemble_log_prob() -> Job:
    posterior, data = _fitted("bernoulli")[1], regression_data("bernoulli", 1_000_000)
    return lambda: posterior.ensemble({"x": data["x"]}, draws=1000)["y"].log_prob(data["y"])


JOBS: dict[str, Callable[[], Job]] = {
    "fit-500-patients": partial(fit_patients, 500),
    "fit-5000-patients": partial(fit_patients, 5000),
    "fit-1000x100-rows": partial(fit_rows, 1000, 100),
    "fit-10x100000-rows": partial(fit_rows, 10, 100_000),
    **{
        f"{prepare.__name__.replace('_', '-')}-{family}": partial(prepare, family)
        for family in FAMILIES
        for prepare in (predict, pyro_predictive, random_numbers)
    },
    "ensemble-million-rows": ensemble_log_prob,
}


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(name: str) -> tuple[float, float, float]:
    """Seconds, the process's peak in MB, and how much of that the job itself added."""
    torch.manual_seed(0)
    fit_patients(5)()  # pays for whatever torch loads on first use
    job = JOBS[name]()
    before, start = _peak_megabytes(), time.perf_counter()
    job()
    return time.perf_counter() - start, _peak_megabytes(), _peak_megabytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m inference.scale", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(JOBS)} (default: all)")
    names = parser.parse_args().names or list(JOBS)
    if unknown := [name for name in names if name not in JOBS]:
        parser.error(f"unknown name {unknown[0]!r}")
    print("| Job | Seconds | Peak MB | Added MB |\n|---|---|---|---|")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name, (seconds, peak, added) in zip(names, pool.map(measure, names), strict=True):
            print(f"| {name} | {seconds:.3g} | {peak:.0f} | {added:.0f} |", flush=True)


if __name__ == "__main__":
    main()
