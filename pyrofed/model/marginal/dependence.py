"""Which local value each term of a log density depends on, from Jacobian-vector products."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyrofed.gaussians.noise import normals, uniforms
from pyrofed.model.runs.batch import Batch, gradient

#: A hinge such as ``relu(t - z)`` has no slope on one side, so points this far away are read too.
LOCAL_SHIFTS = (3.0, -3.0, 30.0, -30.0, 1000.0, -1000.0)
SHARED_SHIFTS = (3.0, -3.0)
#: Beyond these sizes, the ratio of two slopes may be spoilt by underflow or overflow.
SMALLEST_SLOPE, LARGEST_SLOPE = 1e-290, 1e290
#: Codes for a term that depends on no index along an axis of a site, or on more than one.
UNTOUCHED, SEVERAL = -1, -2


@dataclass(frozen=True, eq=False)
class Units:
    """A partition of one site's coordinates such that no term depends on two parts."""

    name: str
    #: Positions in the flat local vector, for the coordinates that some term depends on.
    coordinates: np.ndarray
    of_coordinate: np.ndarray
    #: −1 for a term that does not depend on the site.
    of_term: np.ndarray
    #: The number of parts, including any that are unused.
    span: int

    @property
    def count(self) -> int:
        return len(np.unique(self.of_coordinate))


def find_dependence(batch: Batch, theta: Tensor, start: Tensor) -> tuple[list[Units], Tensor]:
    """Each local site's units, and for each term whether its value moved with the local sites."""
    positions = batch.local.unpack(torch.arange(start.numel()).view(start.shape))
    near = _Slopes(batch, theta[None], start[:, None])
    seen = {name: near.indices(where) for name, where in positions.items()}
    moving = torch.zeros_like(near.terms[0], dtype=torch.bool)
    for thetas, zs in _far_points(batch, theta, start):
        with suppress(Exception):  # a model need not run so far out
            far = _Slopes(batch, thetas, zs)
            for name, where in positions.items():
                seen[name] = torch.where(seen[name] == UNTOUCHED, far.indices(where), seen[name])
            change = (far.terms - near.terms)[(thetas == theta).all(1)].nan_to_num(0.0, 0.0, 0.0)
            moving |= (change.abs() > 1e-6 * (1 + near.terms.abs())).any(0)
    # Padding, and entries that a mask hides, have no density and stay where they start.
    alive = near.weighted_gradient.flatten() != 0
    return [_units(name, where, seen[name], alive) for name, where in positions.items()], moving


def _far_points(batch: Batch, theta: Tensor, start: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Stretches of shared values (points, dim) and local ones (members, points, local dim)."""
    if start.shape[1] == 1:  # a member's terms then need not be told apart
        return []

    def direction(shape: torch.Size) -> Tensor:
        return normals(shape, seed=0).sign() * (0.5 + uniforms(shape, seed=3))

    shifts = [*((0.0, s) for s in LOCAL_SHIFTS), *((s, 0.0) for s in SHARED_SHIFTS)]
    shared, local = torch.tensor(shifts).T[..., None]
    thetas = theta + shared * direction(theta.shape)
    zs = start[:, None] + local * direction(start.shape)[:, None]
    step = max(1, batch.draws_per_call() // 2)
    return list(zip(thetas.split(step), zs.split(step, 1), strict=True))


def _units(name: str, positions: Tensor, seen: Tensor, alive: Tensor) -> Units:
    """Split the site along each axis on which every term sees one index."""
    of_term = torch.zeros_like(seen[0])
    of_coordinate = torch.zeros_like(positions)
    span = 1
    for size, labels, index in zip(positions.shape, _grid(positions), seen, strict=True):
        if not (index == SEVERAL).any():
            of_term = of_term * size + index
            of_coordinate = of_coordinate * size + labels
            span *= size
    kept = alive[positions]
    parts = positions[kept], of_coordinate[kept], of_term.masked_fill(seen[0] == UNTOUCHED, -1)
    coordinates, units, terms = (part.cpu().numpy() for part in parts)
    return Units(name, coordinates, units, terms, span)


def _grid(positions: Tensor) -> tuple[Tensor, ...]:
    return torch.meshgrid(*map(torch.arange, positions.shape), indexing="ij")


class _Slopes:
    """The derivatives of a batch's terms in its local values, at a few points."""

    def __init__(self, batch: Batch, thetas: Tensor, zs: Tensor) -> None:
        zs = zs.clone().requires_grad_()
        terms = batch(thetas[None], zs[:, :, None], elementwise=True).transpose(0, 1).flatten(1)
        #: (points, the terms of one member after another's)
        self.terms = terms.detach()
        self.weights = (1 + uniforms(terms.shape, seed=0)).requires_grad_()
        self.weighted_gradient = gradient(terms * self.weights, zs, again=True)

    def indices(self, positions: Tensor) -> Tensor:
        """(axes, terms): the index that each term sees, at the first point where it has a slope."""
        weights = 1 + uniforms(positions.shape, seed=1)
        base = self._along(positions, weights)
        sloping = (base.abs() > SMALLEST_SLOPE) & (base.abs() < LARGEST_SLOPE)
        first = sloping.byte().argmax(0, keepdim=True)

        def ratio(factors: Tensor) -> Tensor:
            return (self._along(positions, weights * factors) / base).gather(0, first)[0]

        terms = torch.arange(base.shape[1])
        by_axis = [terms // (len(terms) // len(positions))]
        for size, labels in zip(positions.shape[1:], _grid(positions)[1:], strict=True):
            if size <= 1:
                by_axis.append(torch.zeros_like(terms))
                continue
            # A term that sees one index along this axis returns that index as a ratio.
            # Random marks on the indices then confirm that it was no average of several.
            guess = ratio(labels).nan_to_num().round().clamp(0, size - 1).long()
            marks = uniforms((size,), seed=2)
            confirmed = (ratio(marks[labels]) - marks[guess]).abs() < 1e-9
            by_axis.append(guess.masked_fill(~confirmed, SEVERAL))
        return torch.stack(by_axis).masked_fill(~sloping.any(0), UNTOUCHED)

    def _along(self, positions: Tensor, values: Tensor) -> Tensor:
        """The terms' derivatives along a tangent, by differentiating again in the weights."""
        members, _, dim = self.weighted_gradient.shape
        tangent = torch.zeros(members * dim).index_put_((positions,), values)
        return gradient(
            self.weighted_gradient * tangent.view(members, 1, dim), self.weights, keep=True
        )
