"""The fits that pyrofed promises to handle: many clients, many rows, many predictors, two ranks."""

import multiprocessing
import os
import socket
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, distributed

from inference.speed.after_the_fit import predict
from inference.speed.fitters import Effort, pyro_svi
from inference.speed.interfaces import python
from inference.speed.jobs import Job
from inference.speed.problems import Problem
from inference.speed.regressions import against_laplace
from inference.speed.workloads import regression, seeded_rows

SPAWN = multiprocessing.get_context("spawn")
SVI_STEPS = 500
FIRST_FIT = """
import time, pyro, torch
x, started = torch.randn(3, 200, 4), time.perf_counter()
import pyrofed

def model(x, y):
    beta = pyro.sample("beta", pyro.distributions.Normal(0.0, 1.0).expand([4]).to_event(1))
    effect = pyro.sample("effect", pyro.distributions.Laplace(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", pyro.distributions.Bernoulli(logits=effect + x @ beta), obs=y)

clients, times = list(zip(x, torch.bernoulli(x[..., 0].sigmoid()))), []
for _ in range(2):
    pyrofed.fit(model, clients, progress=False, {options})
    times.append(time.perf_counter())
print(times[0] - started, times[1] - times[0])
"""


def logistic(clients: int, rows: int, predictors: int, beside_svi: bool = False) -> Job:
    workload = regression("logistic", clients, rows, predictors)

    def svi(_: Any) -> float:
        problem = Problem("logistic", workload.model, {"all": workload.pooled})
        return pyro_svi(problem, Effort(steps=SVI_STEPS)).seconds

    note = partial(against_laplace, "logistic", workload.clients)
    if beside_svi:
        return Job(workload.fit, f"{SVI_STEPS} steps of Pyro's SVI", svi, note)
    return Job(workload.fit, note=note)


def beyond_memory(clients: int, rows: int, predictors: int, gigabytes: float) -> Job:
    """Functions simulate the clients' rows, again whenever those have been dropped."""
    os.environ["PYROFED_MEMORY_GB"] = str(gigabytes)
    loaders: Any = [partial(seeded_rows, k, rows, predictors) for k in range(clients)]
    workload = replace(regression("logistic", 1, 1, predictors), clients=loaders)
    size = 8 * clients * rows * (predictors + 1) / 2**30
    return Job(workload.fit, note=lambda _: f"{size:.2f} GB of rows in {gigabytes} GB")


def _timed_fit(size: tuple[int, int, int], rank: int, ranks: int, folder: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    regression("logistic", 2, 10, 2).fit()
    workload = regression("logistic", *size)
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback
    distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=ranks)
    distributed.barrier()
    started = perf_counter()
    posterior = workload.fit(device="cpu")
    torch.save((perf_counter() - started, posterior.gaussian.loc), folder / str(rank))
    distributed.destroy_process_group()


def _on_ranks(size: tuple[int, int, int], ranks: int) -> tuple[float, Tensor]:
    """The slowest rank's seconds, and each rank's means."""
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(ranks, SPAWN) as pool:
        folder = Path(name)
        list(pool.map(partial(_timed_fit, size, ranks=ranks, folder=folder), range(ranks)))
        seconds, means = zip(*(torch.load(folder / str(r)) for r in range(ranks)), strict=True)
    return max(seconds), torch.stack(means)


def two_ranks(clients: int, rows: int, predictors: int) -> Job:
    alone = cache(partial(_on_ranks, (clients, rows, predictors), 1))
    return Job(
        partial(_on_ranks, (clients, rows, predictors), 2),
        "one rank",
        lambda _: alone()[0],
        lambda found: f"the means differ by {(found[1] - alone()[1]).abs().max():.0e}",
        part=lambda found: found[0],
    )


def first_fit(options: str) -> Job:
    """From the moment that Pyro is imported."""
    return Job(
        lambda: list(map(float, python(FIRST_FIT.format(options=options)).split())),
        "the second fit",
        lambda times: times[1],
        part=lambda times: times[0],
    )


JOBS: dict[str, Callable[[], Job]] = {
    "1000-clients": partial(logistic, 1000, 100, 20, beside_svi=True),
    "10000-clients": partial(logistic, 10_000, 100, 20),
    "10-million-rows": partial(logistic, 10, 1_000_000, 20),
    "10000-clients-10-million-rows": partial(logistic, 10_000, 1000, 20),
    "beyond-memory": partial(beyond_memory, 100, 40_000, 20, 0.125),
    "two-ranks": partial(two_ranks, 8, 100_000, 30),
    "predict/normal": partial(predict, "normal", 10_000),
    "predict/binary": partial(predict, "logistic", 10_000),
    "first-fit/default": partial(first_fit, ""),
    "first-fit/local-sites": partial(first_fit, "local='effect'"),
    "first-fit/ivon-admm": partial(first_fit, "method=pyrofed.IVONADMM(), rounds=3"),
}
