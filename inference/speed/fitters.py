"""The contenders. Each fits a problem and takes the CPU time of the fit alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import process_time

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
#: nutpie's time is that to this many effective draws of every shared value.
EFFECTIVE_DRAWS = 1000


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
    #: Further seconds, where compiling is timed apart.
    compiling: float | None = None


class NoTwin(Exception):
    """The problem has not been written for this peer."""


def federated(problem: Problem, effort: Effort) -> Fit:
    start = process_time()
    posterior = pyrofed.fit(
        problem.model, problem.clients, local=problem.local, seed=effort.seed, progress=False
    )
    return Fit(process_time() - start, posterior.sample(SCORING_DRAWS))


def pyro_svi(problem: Problem, effort: Effort) -> Fit:
    with _pyro_at_its_fastest(problem, effort.seed) as (model, data):
        start = process_time()
        guide = AutoMultivariateNormal(model)
        # A constant rate would end in noise, so it falls from 0.1 to 0.001.
        optimiser = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.01 ** (1 / effort.steps)})
        svi = SVI(model, guide, optimiser, Trace_ELBO())
        for _ in range(effort.steps):
            svi.step(**data)
        seconds = process_time() - start
        with torch.no_grad(), pyro.plate("draws", SCORING_DRAWS, dim=-2):
            return Fit(seconds, {site: x.squeeze(1) for site, x in guide(**data).items()})


def pyro_nuts(problem: Problem, effort: Effort) -> Fit:
    def watch(*_: object) -> None:
        if process_time() - start > effort.limit:
            raise TimeoutError

    with _pyro_at_its_fastest(problem, effort.seed) as (model, data):
        start = process_time()
        mcmc = MCMC(NUTS(model), effort.draws, effort.warmup, hook_fn=watch, disable_progbar=True)
        try:
            mcmc.run(**data)
        except TimeoutError:
            return Fit(process_time() - start, None)
        return Fit(process_time() - start, mcmc.get_samples())


def numpyro_nuts(problem: Problem, effort: Effort) -> Fit:
    import jax
    from numpyro import enable_x64, infer

    from inference.speed.numpyro_twins import TWINS

    if problem.name not in TWINS:
        raise NoTwin
    enable_x64()
    data = {key: value.numpy() for key, value in problem.pooled().items()}
    # Compiling is part of the time, so nothing may be left from a fit of the same model.
    jax.clear_caches()
    start = process_time()
    kernel = infer.NUTS(TWINS[problem.name])
    # Without a progress bar NumPyro compiles the whole chain, which is its fastest way.
    mcmc = infer.MCMC(
        kernel, num_warmup=effort.warmup, num_samples=effort.draws, progress_bar=False
    )
    mcmc.run(jax.random.key(effort.seed), **data)
    draws = {site: torch.from_numpy(np.array(x)) for site, x in mcmc.get_samples().items()}
    return Fit(process_time() - start, draws)


def nutpie_nuts(problem: Problem, effort: Effort) -> Fit:
    """One chain with nutpie's defaults. The time after its tuning is scaled to the draws needed."""
    import arviz
    import nutpie
    import pymc

    from inference.speed.pymc_twins import TWINS

    if problem.name not in TWINS:
        raise NoTwin
    start = process_time()
    with pymc.Model() as model:
        TWINS[problem.name](**{key: value.numpy() for key, value in problem.pooled().items()})
    compiled = nutpie.compile_pymc_model(model)
    middle = process_time()
    trace = nutpie.sample(
        compiled, draws=2 * effort.draws, chains=1, cores=1, seed=effort.seed, progress_bar=False
    )
    seconds = process_time() - middle
    shared = trace.posterior[list(problem.reference or trace.posterior)]
    size = min(float(sizes.min()) for sizes in arviz.ess(shared).values())
    tuning, sampling = (
        float(s.n_steps.sum()) for s in (trace.warmup_sample_stats, trace.sample_stats)
    )
    share = (tuning + sampling * EFFECTIVE_DRAWS / size) / (tuning + sampling)
    draws = {site: torch.from_numpy(values.to_numpy()[0]) for site, values in shared.items()}
    return Fit(seconds * share, draws, compiling=middle - start)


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
        start = process_time()
        potential_grad(potential, point)
        times.append(process_time() - start)
    return float(np.median(times))


FITTERS: dict[str, Callable[[Problem, Effort], Fit]] = {
    "pyrofed": federated,
    "nutpie": nutpie_nuts,
    "numpyro-nuts": numpyro_nuts,
    "pyro-svi": pyro_svi,
    "pyro-nuts": pyro_nuts,
}
