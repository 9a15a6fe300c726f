"""The contenders. Each fits a problem and times the fit alone, not the pooling or later draws."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import pyro
import torch
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal
from pyro.infer.mcmc.util import initialize_model
from pyro.ops.integrator import potential_grad

import pyrofed
from inference.simulated import Data, Model
from inference.speed.problems import Problem
from inference.speed.pyro_twins import twin

# Draws from a fitted approximation: enough that their noise, 0.01 sd, hides no error.
SCORING_DRAWS = 10_000


@dataclass(frozen=True)
class Effort:
    """How long the peers run. `limit` is the seconds after which Pyro's NUTS is stopped."""

    steps: int = 5_000
    warmup: int = 500
    draws: int = 1_000
    limit: float = float("inf")
    seed: int = 0


@dataclass(frozen=True)
class Fit:
    """`draws` is None if the fit was stopped, and `seconds` is then a lower bound."""

    seconds: float
    draws: Data | None


def federated(problem: Problem, effort: Effort) -> Fit:
    start = perf_counter()
    posterior = pyrofed.fit(
        problem.model, problem.clients, local=problem.local, seed=effort.seed, progress=False
    )
    return Fit(perf_counter() - start, posterior.sample(SCORING_DRAWS))


def pyro_svi(problem: Problem, effort: Effort) -> Fit:
    with _pyro_at_its_fastest(problem, effort.seed) as (model, data):
        start = perf_counter()
        guide = AutoMultivariateNormal(model)
        # A constant rate would end in noise, so it falls from 0.1 to 0.001.
        optimiser = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.01 ** (1 / effort.steps)})
        svi = SVI(model, guide, optimiser, Trace_ELBO())
        for _ in range(effort.steps):
            svi.step(**data)
        seconds = perf_counter() - start
        with torch.no_grad(), pyro.plate("draws", SCORING_DRAWS, dim=-2):
            return Fit(seconds, {site: x.squeeze(1) for site, x in guide(**data).items()})


def pyro_nuts(problem: Problem, effort: Effort) -> Fit:
    def watch(*_: object) -> None:
        if perf_counter() - start > effort.limit:
            raise TimeoutError

    with _pyro_at_its_fastest(problem, effort.seed) as (model, data):
        start = perf_counter()
        mcmc = MCMC(NUTS(model), effort.draws, effort.warmup, hook_fn=watch, disable_progbar=True)
        try:
            mcmc.run(**data)
        except TimeoutError:
            return Fit(perf_counter() - start, None)
        return Fit(perf_counter() - start, mcmc.get_samples())


def numpyro_nuts(problem: Problem, effort: Effort) -> Fit:
    import jax
    from numpyro import enable_x64, infer

    from inference.speed.numpyro_twins import TWINS

    enable_x64()
    data = {key: value.numpy() for key, value in problem.pooled().items()}
    # Compiling is part of the time, so nothing may be left from a fit of the same model.
    jax.clear_caches()
    start = perf_counter()
    kernel = infer.NUTS(TWINS[problem.name])
    # Without a progress bar NumPyro compiles the whole chain, which is its fastest way.
    mcmc = infer.MCMC(
        kernel, num_warmup=effort.warmup, num_samples=effort.draws, progress_bar=False
    )
    mcmc.run(jax.random.key(effort.seed), **data)
    draws = {site: torch.from_numpy(np.array(x)) for site, x in mcmc.get_samples().items()}
    return Fit(perf_counter() - start, draws)


@contextmanager
def _pyro_at_its_fastest(problem: Problem, seed: int) -> Iterator[tuple[Model, Data]]:
    """The pooled model and data in float64, unvalidated, on the number of threads that suits."""
    model, data = twin(problem), problem.pooled()
    dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
    torch.set_default_dtype(torch.float64)
    try:
        with pyro.validation_enabled(False), pyro.get_param_store().scope():
            costs = {count: _gradient_seconds(model, data, count) for count in {1, threads}}
            torch.set_num_threads(min(costs, key=costs.__getitem__))
            torch.manual_seed(seed)
            yield model, data
    finally:
        torch.set_default_dtype(dtype)
        torch.set_num_threads(threads)


def _gradient_seconds(model: Model, data: Data, threads: int) -> float:
    torch.set_num_threads(threads)
    point, potential, *_ = initialize_model(model, model_kwargs=data)
    times = []
    for _ in range(30):
        start = perf_counter()
        potential_grad(potential, point)
        times.append(perf_counter() - start)
    return float(np.median(times))


FITTERS: dict[str, Callable[[Problem, Effort], Fit]] = {
    "pyrofed": federated,
    "numpyro-nuts": numpyro_nuts,
    "pyro-svi": pyro_svi,
    "pyro-nuts": pyro_nuts,
}
