"""The predictive density of each observation, averaged over a simulation's draws."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import pyro
import torch
from torch import Tensor

from pyrofed.errors import ModelError
from pyrofed.model.forward.observations import number_observations
from pyrofed.model.forward.pointwise import pointwise
from pyrofed.model.forward.simulation import Simulation, Values
from pyrofed.model.forward.weights import Unweighted, is_weighted, per_copy, weigh_observations
from pyrofed.model.marginal.forest import find_forest
from pyrofed.model.runs.batch import Batch
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Sites, with_role
from pyrofed.model.runs.sites import Role
from pyrofed.model.runs.supports import bijection, declared_support, is_discrete
from pyrofed.model.validation.packing import Packed

#: Integrals are taken for this many observations × draws at a time.
CHUNK_DENSITIES = 2**23


def log_mean(parts: Iterable[Tensor], draws: int) -> Tensor:
    """The log of the mean density, from log densities that come in chunks of draws."""
    log_sum = torch.tensor(-math.inf)
    for part in parts:
        log_sum = torch.logaddexp(log_sum, part.logsumexp(0) if len(part) > 1 else part[0])
    return log_sum - math.log(draws)


def row_densities(
    simulation: Simulation, names: Sequence[str], owners: Mapping[str, str]
) -> tuple[Tensor, Tensor]:
    """The log density of one copy of each observation, and its weight. Hidden rows are left out.

    ``names`` are observed sites of a conditioned simulation.
    """
    sites = simulation.sites
    rows = simulation.rows
    terms = {name: sites[name].log_density() for name in names}
    shapes = {name: term.shape for name, term in terms.items()}
    by_row = number_observations(sites, shapes, rows, owners)
    numbers: Mapping[str, Tensor] = by_row
    weights = None
    if any(is_weighted(sites[name]) for name in names):
        numbers, (weights,) = weigh_observations([(sites, terms)], by_row)
    counted = torch.tensor(False)

    def noting_counted(parts: Iterable[Tensor]) -> Iterator[Tensor]:
        nonlocal counted
        for part in parts:
            counted = counted | (part != 0).any(0)
            yield part

    if not needs_integral(simulation, rows):
        parts = _drawn(simulation, numbers)
        parts = parts if weights is None else (per_copy(part, weights) for part in parts)
    elif numbers is by_row:
        parts = integrated(simulation, names, rows, owners=owners)
    else:
        raise ModelError(
            f"The outcomes of a row on {simulation.bound.owner} share a latent site but differ in "
            "weight, so they have no density as one observation or as several."
        )
    densities = log_mean(noting_counted(parts), simulation.draws)
    weights = torch.ones_like(densities) if weights is None else weights
    return densities[counted], weights[counted]


def _drawn(simulation: Simulation, numbers: Mapping[str, Tensor]) -> Iterator[Tensor]:
    flat = torch.cat([number.flatten() for number in numbers.values()])

    def read(run: Sites) -> Values:
        return {"terms": torch.cat([run[name].log_density().flatten() for name in numbers])}

    for part in simulation.map(read):
        yield torch.zeros(len(part["terms"]), int(flat.max()) + 1).index_add_(
            1, flat, part["terms"]
        )


def _own_latents(simulation: Simulation, rows: int) -> list[str]:
    """The continuous latents that are drawn afresh for a single observation."""
    fresh = simulation.fresh if rows == 1 else simulation.fresh & simulation.per_row
    return [
        n
        for n, site in simulation.sites.items()
        if n in fresh and not is_discrete(site.message["fn"])
    ]


def _others(simulation: Simulation, excluded: Iterable[str]) -> Sites:
    sites = with_role(simulation.sites, Role.SHARED, Role.LOCAL, Role.OBSERVED)
    return {n: s for n, s in sites.items() if n not in excluded and not s.message["is_observed"]}


def needs_integral(simulation: Simulation, rows: int, outcome: str = "") -> bool:
    """Whether there are such latents, and all else is a continuous site that can be held fixed.

    Draws from their prior miss a likelihood that is much narrower, as in a meta-analysis.
    """
    own = _own_latents(simulation, rows)
    others = _others(simulation, [*own, outcome])
    holdable = not any(is_discrete(site.message["fn"]) for site in others.values())
    return bool(own) and holdable and set(simulation.shared) <= others.keys()


def integrated(
    simulation: Simulation,
    names: Sequence[str],
    rows: int,
    outcomes: Mapping[str, Tensor] | None = None,
    owners: Mapping[str, str] | None = None,
) -> Iterator[Tensor]:
    """Chunks of (draws, observations), with each observation's own latents integrated out."""
    own = _own_latents(simulation, rows)
    held = list(_others(simulation, [*own, *names]))
    model = pyro.condition(simulation.bound.model, dict(outcomes or {}))
    if any(map(is_weighted, simulation.sites.values())):
        model = Unweighted()(model)
    bound = replace(simulation.bound, model=model)

    def free(sites: Sites, chosen: list[str]) -> Values:
        return {
            n: bijection(declared_support(sites[n].message["fn"])).inv(sites[n].value)
            for n in chosen
        }

    outer, inner = (Layout.of(free(simulation.sites, chosen)) for chosen in (held, own))
    theta = torch.cat(
        [
            part["theta"]
            for part in simulation.map(lambda sites: {"theta": outer.pack(free(sites, held))})
        ]
    )
    typical = outer.pack(free(simulation.sites, held))
    start = inner.pack(free(simulation.sites, own))[None]
    batch = Batch(
        simulation.program.unsummed,
        simulation.evaluator,
        [bound],
        outer,
        inner,
        rows,
        roles=(),
        names=(*own, *names),
    )
    part = Packed(
        batch.measured(typical, start[0]), torch.zeros(1, dtype=torch.long), start, typical
    )
    forest = find_forest(part.batch, typical, start)
    for chunk in theta.split(max(1, CHUNK_DENSITIES // rows)):
        yield pointwise(part, forest, rows, chunk, owners or {})[0][0].mT
