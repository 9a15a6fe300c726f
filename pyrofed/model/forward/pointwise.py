"""The log likelihood of each observation under each draw, for leave-one-out scores."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial

import torch
from torch import Tensor

from pyrofed.errors import ModelError
from pyrofed.model.forward.observations import number_observations
from pyrofed.model.forward.weights import is_weighted, per_copy, weigh_observations
from pyrofed.model.marginal.forest import Forest
from pyrofed.model.marginal.local_draws import TOLERANCE, Picked, pick_continuous
from pyrofed.model.marginal.marginal import Marginal
from pyrofed.model.marginal.quadrature import integrate
from pyrofed.model.runs.batch import Batch
from pyrofed.model.runs.program import Sites, with_role
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation.packing import Packed


def pointwise(
    part: Packed,
    forest: Forest | None,
    rows: int,
    theta: Tensor,
    owners: Mapping[str, str],
    unscored: Collection[str] = (),
) -> tuple[Tensor, Tensor]:
    """(members, observations, draws) for one copy of each, and (members, observations) of weights.

    Padding and masked rows are zero. Local sites that only one observation depends on are
    integrated out, since without that observation nothing is known of them. The others are drawn
    from their posterior, which the ``unscored`` sites inform too.
    """
    batch = part.batch
    numbers, weights = _number_terms(part, rows, owners, unscored)
    count = weights.numel()
    if forest is None:
        chunks = theta.split(batch.draws_per_call())
        evaluate = torch.no_grad()(partial(batch, elementwise=True))
        parts = (_gather(evaluate(some[None]), numbers, count) for some in chunks)
    else:
        marginal = Marginal(batch, forest, part.start, TOLERANCE * len(batch))
        cells = _SoleCells(forest, numbers, weights.flatten())
        picks = pick_continuous(marginal, theta[None])
        parts = (cells.values(marginal, picked, count) for picked in picks)
    # Parts that waited to be joined would take as much room again, and fragment the heap.
    joined = torch.empty(count, len(theta))
    first = 0
    for some in parts:
        joined[:, first : first + some.shape[1]] = some[:-1]
        first += some.shape[1]
    values = joined.unflatten(0, (len(batch), -1))
    return (values if (weights == 1).all() else per_copy(values, weights[..., None])), weights


def _number_terms(
    part: Packed, rows: int, owners: Mapping[str, str], unscored: Collection[str]
) -> tuple[Tensor, Tensor]:
    """Each term's observation, numbered through the batch, and each member's weights.

    The number of all the observations stands for "none".
    """
    batch: Batch = part.batch
    sites = batch.run(part.theta, part.start[0], {})
    terms = batch.terms(part.theta, part.start[0], {}, None)
    for name in terms:
        if sites[name].role is Role.SUMMED and rows not in (1, *terms[name].shape):
            raise ModelError(
                f"Discrete site {name!r} ties the rows of {batch.members[0].owner} together, so "
                "one row cannot be left out. Use `score` on held-out clients instead."
            )
    shapes = {
        name: t.shape
        for name, t in terms.items()
        if sites[name].role is not Role.LOCAL and name not in unscored
    }
    known: Mapping[str, Tensor] = number_observations(sites, shapes, rows, owners)
    weights = None
    if any(map(is_weighted, with_role(sites, Role.OBSERVED).values())):
        runs = [_member_run(part, member) for member in range(len(batch))]
        known, weights = weigh_observations(runs, known, batch.program.nesting is not None)
    own = torch.cat([known.get(n, torch.full(t.shape, -1)).flatten() for n, t in terms.items()])
    each = int(own.max()) + 1
    numbers = own + each * torch.arange(len(batch))[:, None]
    numbers = numbers.masked_fill(own < 0, each * len(batch)).flatten()
    return numbers, torch.ones(len(batch), each) if weights is None else weights


def _member_run(part: Packed, member: int) -> tuple[Sites, dict[str, Tensor]]:
    batch = part.batch
    theta = part.theta.clone().requires_grad_()
    z = part.start[member]
    data = {key: tensor[member] for key, tensor in batch.stacked.items()}
    real = None if batch.real is None else batch.real[member]
    sites = batch.run(theta, z, data)
    terms = batch.terms(theta, z, data, real)
    # An outcome that is summed out with a discrete site has no term of its own.
    latents = [site for site in with_role(sites, Role.SUMMED).values() if site.name in terms]
    for name, site in with_role(sites, Role.OBSERVED).items():
        scale = torch.as_tensor(site.message["scale"])
        if name not in terms and not any(
            ((scale == latent.message["scale"]) | (scale == 0)).all() for latent in latents
        ):
            raise ModelError(
                f"The copies of a weighted row of site {name!r} share a discrete site, so one "
                "cannot be left out. Put that site inside the `poutine.scale`, or use `score`."
            )
    return sites, terms


def _gather(terms: Tensor, numbers: Tensor, count: int) -> Tensor:
    """(observations + 1, draws), from terms of (members, draws, terms)."""
    flat = terms.expand(-1, -1, len(numbers) // len(terms)).mT.flatten(0, 1)
    return torch.zeros(count + 1, terms.shape[1]).index_add_(0, numbers, flat)


class _SoleCells:
    """The topmost cells whose subtrees hold exactly one observation."""

    def __init__(self, forest: Forest, numbers: Tensor, weights: Tensor) -> None:
        self.none = none = len(weights)
        cells = forest.cell_of_term
        where = cells[numbers != none]
        which = numbers[numbers != none]
        # The copies of a weighted row share its cell, so it spans more than one number.
        lowest = _bounds(forest, where, which, none, "amin")
        highest = _bounds(forest, where, which + (weights[which] != 1), -1, "amax")
        covered = [torch.zeros(forest.members, dtype=torch.bool)]
        self.observations = []
        for level, low, high in zip(forest.levels, lowest, highest, strict=True):
            above = covered[-1][level.parent]
            self.observations.append(torch.where((low == high) & ~above, low, none))
            covered.append(above | (low == high))
        self.numbers = numbers.masked_fill(torch.cat(covered)[cells], none)

    @torch.no_grad()
    def values(self, marginal: Marginal, picked: Picked, count: int) -> Tensor:
        joint = marginal.joint
        terms = marginal.batch(picked.theta, joint.vector(picked.nodes(marginal)), elementwise=True)
        values = _gather(terms[:, :, 0], self.numbers, count)
        for depth, observations in enumerate(self.observations):
            if (observations != self.none).any():
                rules = [*picked.rules[:depth], *marginal.rules[depth:]]
                integral = integrate(joint, picked.theta, picked.gaussian, rules)
                values.index_add_(0, observations, integral.subtrees[depth][..., 0])
        return values


def _bounds(
    forest: Forest, cells: Tensor, numbers: Tensor, empty: int, reduce: str
) -> list[Tensor]:
    """By level, the lowest or the highest observation in each cell's subtree."""
    own = torch.full((forest.cells,), empty).scatter_reduce(0, cells, numbers, reduce)
    _, *bounds = forest.split(own)
    for depth in reversed(range(1, len(bounds))):
        parent = forest.levels[depth].parent
        bounds[depth - 1] = bounds[depth - 1].scatter_reduce(0, parent, bounds[depth], reduce)
    return bounds
