"""The curvature with which a client starts a round, and the one that it reports afterwards.

An untempered fit needs true variances, and uses the unbiased `hessian_diagonal`. Among a network's
many weights that is mostly noise, so a tempered fit uses squared gradients, scaled to match it.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.methods.minibatch.messages import TrainingRound
from pyrofed.training.curvature import hessian_diagonal
from pyrofed.training.ivon import AnchoredIVON
from pyrofed.training.trainer import Group

#: The pairs of gradients in a full estimate.
PAIRS = 8
#: Under the paper's penalty, noise alone changes a precision by about this share in one step.
PRECISION_JITTER = 0.02


@dataclass(frozen=True)
class RoundCurvature:
    #: To start training with. It is at least the server's.
    precision: Tensor
    #: See `HessianEstimate`. It serves for ``steps_left`` steps after this round.
    overstatement: Tensor
    steps_left: Tensor
    #: Of the mean loss. Only an untempered fit has it.
    diagonal: Tensor | None


@dataclass(frozen=True)
class CurvatureEstimator:
    #: An untempered fit takes one pair for this many steps, so long rounds give better variances.
    steps_per_pair: int = 8
    #: A tempered fit measures again after this many steps, so short rounds do not pay each time.
    lifetime: int = 32
    #: At first the server's precision is a guess, and draws that wide can saturate a network.
    #: So a tempered fit's first estimate uses this share of their width.
    first_width: float = 0.01

    def before(
        self,
        group: Group,
        request: TrainingRound,
        dual: Tensor,
        overstatement: Tensor,
        steps_left: Tensor,
    ) -> RoundCurvature:
        """From the dual of the mean loss, and the last two as the client's last round left them."""
        shared = request.shared
        mean = group.each(request.loc)
        weight = request.rows / request.temperature
        is_due = steps_left <= 0
        steps_left = steps_left.masked_fill(is_due, self.lifetime) - group.steps
        if not request.is_tempered:
            pairs = (group.steps // self.steps_per_pair).clamp(min=PAIRS)
            estimate = hessian_diagonal(group, mean, shared.scale, dual, pairs)
            precision = shared.precision.maximum(weight * estimate.diagonal)
            return RoundCurvature(precision, estimate.overstatement, steps_left, estimate.diagonal)
        if request.start is not None:
            pairs = torch.full_like(group.rows, PAIRS)
            estimate = hessian_diagonal(group, mean, self.first_width * shared.scale, dual, pairs)
            precision = estimate.squares * (weight / estimate.overstatement)
            precision = shared.precision.maximum(precision)
            return RoundCurvature(precision, estimate.overstatement, steps_left, None)
        if is_due.any():
            estimate = hessian_diagonal(
                group, mean, shared.scale, dual, torch.ones_like(group.rows)
            )
            overstatement = estimate.overstatement.where(is_due, overstatement)
        return RoundCurvature(group.each(shared.precision).clone(), overstatement, steps_left, None)

    def after(
        self, group: Group, request: TrainingRound, before: RoundCurvature, ivon: AnchoredIVON
    ) -> Tensor:
        """The curvature of each client's summed loss."""
        if before.diagonal is not None:
            return before.diagonal * group.rows
        # Above its floor, IVON's precision is half the tempered curvature of all clients' rows.
        share = group.rows / request.rows
        return (ivon.precision - ivon.floor) * (2 * request.temperature * share)


def default_beta2(group: Group, mean: Tensor, precision: Tensor, weight: Tensor) -> Tensor:
    """The decay at which the paper's estimate, from one draw a step, has `PRECISION_JITTER`."""
    no_dual = mean.new_zeros(())
    pairs = torch.full_like(weight, PAIRS)
    estimate = hessian_diagonal(group, mean, precision.rsqrt(), no_dual, pairs)
    # The variance of Ŝ / S grows with the weight, and with the residuals far from the optimum.
    variance = weight / group.batch_rows * estimate.overstatement
    return 1 - PRECISION_JITTER * variance.clamp(min=1).rsqrt()
