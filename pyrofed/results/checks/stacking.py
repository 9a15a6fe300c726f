"""The weights of the mixture of models that predicts left-out rows best (Yao et al., 2018)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from pyrofed.io.records import record

#: Stacking stops when no weights could score higher by more than this many nats.
STACKING_GAP = 1e-4
MAX_STACKING_STEPS = 200
#: A study's sites try up to so many weights, which are up to so many steps apart.
MOST_TRIALS, MOST_STEPS = 128, 10
#: In steps: how far those keep from a weight of zero, at which one row could outweigh all others.
MARGIN = 0.1

#: Weights → the slope of the mixture's score there, and minus its Hessian.
Derivatives = Callable[[Tensor], tuple[Tensor, Tensor]]


def best_weights(derivatives: Derivatives, models: int) -> Tensor:
    """By Newton's method with a log barrier."""
    weights = torch.full((models,), 1 / models, device="cpu")
    barrier = 1.0
    for _ in range(MAX_STACKING_STEPS):
        slope, curvature = derivatives(weights)
        # The score is concave, so this bounds what is left to gain.
        gap = float(slope.max() - slope @ weights)
        if gap < STACKING_GAP:
            break
        barrier = min(barrier, gap / (4 * models))
        inverse = torch.linalg.inv(curvature + torch.diag(barrier / weights**2))
        uphill = inverse @ (slope + barrier / weights)
        across = inverse.sum(1)
        step = uphill - across * uphill.sum() / across.sum()
        weights = weights + step * min(1.0, 0.9 / float((-step / weights).max().clamp(min=1e-12)))
    return weights / weights.sum()


def trial_weights(models: int) -> Tensor:
    """(trials, models): an even grid, and equal weights. They are fixed, to take one exchange."""
    fits = [n for n in range(1, MOST_STEPS + 1) if math.comb(n + models - 1, n) <= MOST_TRIALS]
    picks = itertools.combinations_with_replacement(range(models), max(fits, default=1))
    steps = torch.tensor([list(map(pick.count, range(models))) for pick in picks], device="cpu")
    weights = torch.cat([steps, torch.ones_like(steps[:1])]).double() + MARGIN
    return weights / weights.sum(1, keepdim=True)


@record("MixtureFigures")
class MixtureFigures:
    """At each of the `trial_weights`, what `ClientScores.mixture` gives."""

    scores: Tensor
    slopes: Tensor
    curvatures: Tensor

    def best_weights(self) -> Tensor:
        """From the best trial. Each slope's reciprocal is taken to be linear in the weights.

        That is right to first order, and exact where each row is predicted by one model alone.
        """
        best = int(self.scores.argmax())
        slope, curvature = self.slopes[best].cpu(), self.curvatures[best].cpu()

        def derivatives(weights: Tensor) -> tuple[Tensor, Tensor]:
            change = slope / (curvature @ weights)
            return slope * change, change[:, None].square() * curvature

        return best_weights(derivatives, len(slope))
