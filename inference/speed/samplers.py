"""pyrofed's default fit beside nutpie, Pyro's SVI, and Pyro's and NumPyro's NUTS on pooled data.

SVI takes 5,000 steps with a full-covariance guide, on the models without local sites. NUTS takes
500 + 1,000 draws in one chain, and NumPyro's time includes compiling. Every library first fits one
tiny problem, untimed, so that no time includes loading its code.
"""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace

from inference.speed import problems, report
from inference.speed.fitters import FITTERS, Effort, NoTwin, numpyro_nuts
from inference.speed.problems import Problem

PEERS = [name for name in FITTERS if name != "pyrofed"]
REFERENCE_EFFORT = Effort(warmup=1_000, draws=10_000, seed=1_000)


def with_reference(problem: Problem) -> Problem:
    """A problem that brings no reference gets one from a longer, separate NUTS run."""
    if problem.reference is not None:
        return problem
    print(f"{'reference':13} {problem.name}", flush=True)
    draws = numpyro_nuts(problem, REFERENCE_EFFORT).draws or {}
    shared = {site: x for site, x in draws.items() if site not in problem.local}
    return replace(problem, reference=report.moments(shared))


def measure(fitter: str, chosen: list[Problem], effort: Effort) -> Iterator[report.Row]:
    first = FITTERS[fitter](problems.warm_up(), Effort(steps=10, warmup=10, draws=10))
    print(f"{fitter:13} {'(warm-up, not counted)':26} {first.seconds:.2f} s", flush=True)
    for problem in chosen:
        # A Gaussian over local sites as well would be a different and poorer approximation.
        if fitter == "pyro-svi" and problem.local:
            continue
        gc.collect()  # so that no fit pays for the garbage of the last
        try:
            fit = FITTERS[fitter](problem, effort)
        except NoTwin:
            continue
        errors = report.errors(fit.draws, problem.reference or {}) if fit.draws else ()
        yield report.Row(problem.name, fitter, fit.seconds, *errors)
        if fit.compiling is not None:
            with_compiling = fit.seconds + fit.compiling
            yield report.Row(problem.name, f"{fitter}, compiling", with_compiling, *errors)


def rows(chosen: list[Problem], peers: Sequence[str], effort: Effort) -> Iterator[report.Row]:
    chosen = [with_reference(problem) for problem in chosen]
    for fitter in ("pyrofed", *peers):
        for row in measure(fitter, chosen, effort):
            print(f"{row.fitter:13} {row.problem:26} {row}", flush=True)
            yield row
