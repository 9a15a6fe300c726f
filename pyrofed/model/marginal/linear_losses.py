"""Clients' losses whose expectations come from the model's linear predictor, and not from draws."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian, Gaussian
from pyrofed.model.runs.batch import Batch
from pyrofed.model.runs.fastest import Obstacle, fastest_agreeing
from pyrofed.model.runs.predictor import Predictor, find_predictor
from pyrofed.model.validation.packing import Packed
from pyrofed.solvers.expectation import Expectation
from pyrofed.solvers.predictor_rule import PredictorRule, node_count
from pyrofed.solvers.variational import draw_count
from pyrofed.support.slowdowns import note_slowdown

#: The nodes must be at most this share of the draws that they replace.
WORTHWHILE = 0.4
#: The share of a gradient that may be lost to rounding, in differences over a very narrow Gaussian.
ROUNDING = 1e-4


def usable_predictor(parts: Sequence[Packed]) -> Predictor | None:
    """None unless the model has one that saves time, and no local site to integrate."""
    part = max(parts, key=lambda part: part.rows)
    dim = part.batch.shared.dim
    if any(other.start.numel() or other.batch.steepness is not None for other in parts):
        return None
    found, _ = fastest_agreeing([partial(find_predictor, part.batch, part.rows, part.theta)])
    if found and node_count(int(found.direct.sum())) <= WORTHWHILE * draw_count(dim, is_full=True):
        return found
    return None


@dataclass(frozen=True, eq=False)
class LinearLosses:
    parts: Sequence[Packed]
    predictor: Predictor
    count: int

    def expect(
        self, q: Gaussian, active: Tensor | None = None, summed: bool = False, blind: bool = False
    ) -> Expectation | None:
        """Each client's, or their sum. None if some batch does not go through the predictor.

        ``q`` has a leading axis of clients or of one. Inactive clients' figures are arbitrary.
        It whitens the rows, which leaves a product that float32 gets right, unless it is ``blind``
        to their correlations.
        """
        assert isinstance(q, FullGaussian)
        rule = PredictorRule.of(q, self.predictor.direct)
        dtype = torch.float64 if blind else torch.float32
        expectation, reason = fastest_agreeing([partial(self._expect, rule, active, summed, dtype)])
        if expectation is None:
            note_slowdown("curvature is taken from draws", reason)
        return expectation

    def _expect(
        self, rule: PredictorRule, active: Tensor | None, summed: bool, dtype: torch.dtype
    ) -> Expectation:
        problems = 1 if summed else self.count
        values = torch.zeros(problems, len(rule.weights))
        gradients = torch.zeros(*values.shape, rule.q.dim)
        of_rows = torch.zeros(problems, rule.q.dim, rule.q.dim)
        for part in self.parts:
            if active is None or active[part.clients].any():
                own = part.clients if len(rule.theta) > 1 else slice(None)
                figures = self._of_batch(part.batch, part.rows, rule, own, dtype)
                for whole, figure in zip((values, gradients, of_rows), figures, strict=True):
                    whole.index_add_(0, part.clients * (not summed), figure)
        curvature = rule.curvature(of_rows, gradients)
        return Expectation(values @ rule.weights, rule.weights @ gradients, curvature)

    def _of_batch(
        self, batch: Batch, rows: int, rule: PredictorRule, own: Tensor | slice, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        """By member: the loss and its gradient at each node, and `PredictorRule.of_rows`."""
        corners = rule.corners[own]
        predictors = self.predictor.values(batch, rows, corners)
        design = predictors[:, 1:].sub_(predictors[:, :1]).to(dtype)
        sds = design.square().sum(1).sqrt_()
        shifts = (rule.along[:, None] * sds[:, None]).requires_grad_()
        theta = rule.theta[own].expand(len(batch), -1, -1).clone().requires_grad_()
        with torch.enable_grad():
            values = -self.predictor.shifted(batch, theta, shifts)
            gradients, slopes = torch.autograd.grad(values.sum(), (theta, shifts))
        moves = corners[:, 1:] - corners[:, :1]
        through_predictor = design @ slopes[:, 0, :, None].to(dtype)
        _require_equal(through_predictor, moves @ gradients[:, 0, :, None])
        return values.detach(), gradients, rule.of_rows(design, sds, slopes)


def _require_equal(through_predictor: Tensor, plain: Tensor) -> None:
    """The check against plain Pyro, on each batch. An overflow passes, since draws would too."""
    if (through_predictor - plain).norm() > ROUNDING * (plain.norm() + ROUNDING**2):
        raise Obstacle("the rows do not all enter through one linear predictor")
