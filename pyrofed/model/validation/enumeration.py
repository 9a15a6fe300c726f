"""Discrete latent sites: whether they can be summed out, all values at once."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pyrofed.errors import ModelError
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.handlers import Chooser
from pyrofed.model.runs.program import Program, at, free_values, near_centre, total, with_role
from pyrofed.model.runs.sites import ModelSite, Role, with_trailing
from pyrofed.model.runs.supports import is_enumerable
from pyrofed.model.runs.terms import log_terms

#: The share of a log density that rounding may explain.
ROUNDING = 1e-8


def check_discrete(site: ModelSite, program: Program, owner: str) -> None:
    name = site.name
    fn = site.message["fn"]
    if "num_samples" in site.message["infer"] or not is_enumerable(fn):
        advice = (
            "A latent is summed out only over all of finitely many values, and with a plate in "
            "place of `to_event`."
        )
        raise _unobserved(name, owner, advice)
    if not program.is_local(name):
        advice = f"If it is a latent of the client's own, pass `local=[{name!r}]` to sum it out."
        raise _unobserved(name, owner, advice)
    axes = enumerate(fn.batch_shape, -len(fn.batch_shape))
    if any(size > 1 and dim not in site.plates.values() for dim, size in axes):
        raise ModelError(f"Discrete site {name!r} on {owner} needs a plate for each batch axis.")


def _unobserved(name: str, owner: str, advice: str) -> ModelError:
    advice = (
        "It comes from `obs_mask`: hide missing outcomes with `pyro.poutine.mask` instead."
        if name.endswith("_unobserved")
        else f"If it is an outcome, put it in the client's data. {advice}"
    )
    return ModelError(f"Site {name!r} on {owner} is discrete and not observed. {advice}")


@torch.no_grad()
def check_enumeration(bound: Bound, program: Program, point: Chooser) -> None:
    """Refuse a model that mixes a discrete site's values, as by a sum along their axis.

    Changing the discrete values must change the log density alike in a plain run and in the run
    that has them all. The continuous latents are at ``point``.
    """
    if program.nesting is None:
        return
    values = free_values(program.unsummed.run(bound, point), Role.SHARED, Role.LOCAL)
    everything = program.run(bound, at(values))
    summed = with_role(everything, Role.SUMMED)

    def gap(choice: int) -> tuple[float, float]:
        plain = program.unsummed.run(bound, at(values, near_centre(0.0, choice)))
        tilts = {name: _only(choice, site, program) for name, site in summed.items()}
        picked = total(log_terms(everything, program, tilts=tilts).values())
        expected = total(log_terms(plain, program.unsummed).values())
        return float(picked - expected), float(expected.abs())

    first, size = gap(0)
    second, other_size = gap(1)
    if abs(first - second) > ROUNDING * (1 + size + other_size):
        raise ModelError(
            f"On {bound.owner}, the model gives another density when it gets all values of "
            f"{list(summed)[:5]} at once, along a new axis on the left, than for one at a time. "
            "Count axes from the right, as in `.sum(-1)`, and index with "
            "`pyro.ops.indexing.Vindex`."
        )


def _only(choice: int, site: ModelSite, program: Program) -> Tensor:
    """Log weights that leave the one value that `near_centre` picks for this seed."""
    count = len(site.value)
    weights = torch.where(torch.arange(count) == count - 1 - choice % count, 0.0, -math.inf)
    return with_trailing(weights, program.nesting or 0)
