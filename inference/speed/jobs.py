"""Timing one job beside its peer, in a process of its own so that its peak memory is its own."""

import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch

#: A job is repeated until it has taken this many seconds, or run this often.
ENOUGH_SECONDS = 1.0
MOST_REPEATS = 5


@dataclass(frozen=True)
class Job:
    run: Callable[[], Any]
    #: What it is compared with, and the seconds of that, given the job's result.
    peer: str = ""
    peer_seconds: Callable[[Any], float] | None = None
    #: Anything else to report about the result.
    note: Callable[[Any], str] = lambda _: ""
    #: The seconds that count, if they are only a part of the run.
    part: Callable[[Any], float] | None = None


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_megabytes: float
    #: How much of the peak the job added to its data and the libraries.
    added_megabytes: float
    peer: str
    peer_seconds: float | None
    note: str


def cpu_seconds() -> float:
    """Of this process and of its children that have ended. Other work hardly changes them."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def timed(run: Callable[[], Any], part: Callable[[Any], float] | None = None) -> tuple[float, Any]:
    """The median CPU seconds, and the last result."""
    times: list[float] = []
    started = time.perf_counter()
    while len(times) < MOST_REPEATS and time.perf_counter() - started < ENOUGH_SECONDS:
        result, start = None, cpu_seconds()  # so that two results never add to the peak
        result = run()
        times.append(cpu_seconds() - start if part is None else part(result))
    return median(times), result


def seconds_of(run: Callable[[], Any]) -> Callable[[Any], float]:
    return lambda _: timed(run)[0]


def _peak_megabytes() -> float:
    whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    peak = max(resource.getrusage(who).ru_maxrss for who in whose)
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def _measure(prepare: Callable[[], Job]) -> Timing:
    from inference.speed.workloads import regression

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    regression("poisson", 2, 10, 2).fit()  # pays for whatever torch loads on first use
    job = prepare()
    before = _peak_megabytes()
    seconds, result = timed(job.run, job.part)
    peak = _peak_megabytes()
    theirs = job.peer_seconds and job.peer_seconds(result)
    return Timing(seconds, peak, peak - before, job.peer, theirs, job.note(result))


def measure(prepare: Callable[[], Job]) -> Timing:
    """On one thread. The process is forked from one that has imported the libraries."""
    context = multiprocessing.get_context("forkserver")
    libraries = ["pyrofed.public", "pyrofed.formulas.parsing", "inference.speed.features"]
    context.set_forkserver_preload(libraries)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_measure, prepare).result()
