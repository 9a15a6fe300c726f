"""A quadratic that stands in for a client's many rows, in its shared and local values together.

The rows enter through a predictor, so one pass gives the quadratic. A few of them are kept, to show
how far the predictor is from linear, as it is in ``tau * raw``. The local values make up for that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian
from pyrofed.io.records import record
from pyrofed.model.inputs.data import Bound
from pyrofed.model.marginal.linear_losses import LinearLosses
from pyrofed.model.marginal.modes import Conditional
from pyrofed.model.runs.batch import Batch
from pyrofed.model.runs.fastest import Obstacle, equal_to_rounding
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.predictor import AfterTotal, find_predictor
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation.packing import Packed
from pyrofed.solvers.expectation import Expectation

#: Derivatives in the shared values are differences over a step within these bounds.
STEPS = (1e-12, 1e-7)
#: A local value that adds less than this share to the predictor's moves is taken to add nothing.
DEPENDENT = 1e-6


@record("Expansion")
class Expansion:
    """The rows' loss around one point for each member."""

    #: The shared and then the local values, at which the loss has these ``derivatives``.
    origin: Tensor
    derivatives: Expectation
    #: The kept rows' predictors there, and their slopes in all the values.
    predictors: Tensor
    slopes: Tensor
    #: (members, kept rows, all values): the move of the local values that shifts each predictor.
    making_up: Tensor

    def plane_and_bend(self, values: Tensor, predictors: Tensor) -> tuple[Tensor, Tensor]:
        """The loss's two parts, (members, points), from the values and kept rows' predictors."""
        move = values - self.origin[:, None]
        beyond_linear = predictors - self.predictors[:, None] - move @ self.slopes
        move = move + beyond_linear @ self.making_up
        value, gradient, curvature = vars(self.derivatives).values()
        plane = value[:, None] + (move @ gradient[..., None])[..., 0]
        return plane, (move * (move @ curvature)).sum(-1) / 2


@dataclass(frozen=True, eq=False, kw_only=True)
class StandIn(AfterTotal):
    """The local sites' terms, less the expansion of the rows' loss."""

    expansion: Expansion

    def apart(self, theta: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Those terms, and the expansion's plane and bend, as (members, draws, nodes)."""
        found = super()._evaluate(theta, z, elementwise=True)
        values = torch.cat([theta[:, :, None].expand(*z.shape[:3], -1), z], -1).flatten(1, 2)
        plane, bend = self.expansion.plane_and_bend(values, found[..., 1:].flatten(1, 2))
        return found[..., 0], plane.view(z.shape[:3]), bend.view(z.shape[:3])

    def _evaluate(self, theta: Tensor, z: Tensor | None, elementwise: bool) -> Tensor:
        assert z is not None
        local, plane, bend = self.apart(theta, z)
        return local - plane - bend


@dataclass(frozen=True, eq=False)
class Expander:
    """Makes a `StandIn` for the members of some parts, in their order."""

    #: Of the observed terms, with the local values counted among the shared ones.
    rows: LinearLosses
    #: All the members, with their kept rows and their local sites' terms.
    kept: AfterTotal

    @classmethod
    def of(cls, parts: Sequence[Packed]) -> Expander:
        places = torch.arange(sum(len(part.batch) for part in parts))
        by_part = places.split([len(part.batch) for part in parts])
        joined = list(map(_with_local_as_shared, parts, by_part))
        first = joined[0]
        is_local = torch.arange(len(first.theta)) >= len(parts[0].theta)
        predictor = find_predictor(first.batch, first.rows, first.theta, affine_in=is_local)
        if predictor is None:
            raise Obstacle("the local sites do not reach the rows through one predictor")
        whole = partial(AfterTotal.of, place=predictor.place, roles=(Role.LOCAL,))
        count = _unmistakable_count(parts[0].batch)
        members: list[Bound] = []
        expected = []
        for part in parts:
            found = _at_start(whole(part.batch, rows=part.rows), part.theta, part.start)
            chosen = _telling_rows(found[..., 1:], count)
            members += map(part.row_arguments.take, part.batch.members, chosen)
            terms = torch.nn.functional.pad(chosen + 1, (1, 0))
            expected.append(found.take_along_dim(terms[:, None], -1))
        stacked = {k: torch.stack([m.arguments[k] for m in members]) for k in members[0].tensors}
        size = count + len(first.theta)
        kept = whole(
            parts[0].batch, rows=count, members=members, stacked=stacked, real=None, work=size
        )
        start = torch.cat([part.start for part in parts])
        if not equal_to_rounding(_at_start(kept, parts[0].theta, start), torch.cat(expected)):
            raise Obstacle("a few of a client's rows cannot be run by themselves")
        return cls(LinearLosses(joined, predictor, len(places)), kept)

    def around(self, theta: Tensor, sds: Tensor, modes: Conditional, active: Tensor) -> Expansion:
        """At ``theta`` (members, dim), whose draws have these ``sds``, and the modes there.

        The derivatives are averaged over the local values' spread. That carries the pull of the
        rows' skewness on the shared values, which adds up over clients.
        """
        steps = sds.clamp(*STEPS)
        origin = torch.cat([theta, modes.loc[:, 0]], -1)
        root = torch.vmap(torch.block_diag)(steps.diag_embed(), modes.root[:, 0])
        covariance = root @ root.mT
        q = FullGaussian(origin, torch.linalg.inv_ex(covariance).inverse)
        expected = self.rows.expect(q, active, blind=True)
        if expected is None:
            raise Obstacle("the rows' loss has no quadratic here")
        at_origin = expected.value - (expected.curvature * covariance).sum((1, 2)) / 2
        predictors, slopes = self._linearised(origin, q.scale)
        is_free = ~self.rows.predictor.direct & (torch.arange(q.dim) >= theta.shape[1])
        moves = (slopes * (q.scale * is_free)[..., None]).nan_to_num(0.0, 0.0, 0.0)
        making_up = torch.linalg.pinv(moves, rtol=DEPENDENT) * q.scale[:, None]
        return Expansion(origin, replace(expected, value=at_origin), predictors, slopes, making_up)

    def stand_in(self, expansion: Expansion) -> StandIn:
        kept = self.kept
        return StandIn.of(kept, place=kept.place, rows=kept.rows, expansion=expansion)

    @torch.no_grad()
    def _linearised(self, origin: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        corners = origin[:, None] + torch.nn.functional.pad(steps.diag_embed(), (0, 0, 1, 0))
        theta, z = corners.split([self.kept.shared.dim, self.kept.local.dim], -1)
        predictors = self.kept(theta, z[:, :, None], elementwise=True)[:, :, 0, 1:]
        return predictors[:, 0], (predictors[:, 1:] - predictors[:, :1]) / steps[..., None]


def _with_local_as_shared(part: Packed, places: Tensor) -> Packed:
    layout = Layout(part.batch.shared.shapes | part.batch.local.shapes)
    batch = replace(part.batch, shared=layout, local=Layout({}), roles=(Role.OBSERVED,))
    theta = torch.cat([part.theta, part.start[0]])
    return replace(part, batch=batch, clients=places, start=part.start[:, :0], theta=theta)


def _unmistakable_count(batch: Batch) -> int:
    """A predictor is known by its length, so no other axis may be as long as the kept rows."""
    shapes = [*batch.shared.shapes.values(), *batch.local.shapes.values()]
    shapes += [tensor.shape for tensor in batch.members[0].tensors.values()]
    taken = {size for shape in shapes for size in shape}
    count = batch.local.dim + 4
    while count in taken:
        count += 1
    return count


@torch.no_grad()
def _at_start(batch: AfterTotal, theta: Tensor, start: Tensor) -> Tensor:
    """(members, 1 + local dim, terms): at the start, and with each local value moved from it."""
    moves = torch.nn.functional.pad(torch.eye(start.shape[1]), (0, 0, 1, 0))
    return batch(theta[None, None], (start[:, None] + moves)[:, None], elementwise=True)[:, 0]


def _telling_rows(predictors: Tensor, count: int) -> Tensor:
    """(members, count): first those whose predictors tell the local values apart best."""
    moves = (predictors[:, 1:] - predictors[:, :1]).mT
    swaps = torch.linalg.lu_factor_ex(moves).pivots.long() - 1
    order = torch.arange(moves.shape[1]).repeat(len(moves), 1)
    members = torch.arange(len(moves))
    for row, other in enumerate(swaps.T):
        order[members, row], order[members, other] = order[members, other], order[members, row]
    return order[:, :count]
