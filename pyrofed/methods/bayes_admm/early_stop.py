"""Two ways for a full guide's rounds to end early, unless the user has set a tolerance.

`Handover` leaves the rest to the correction, which checks and mends the Gaussian anyway. A wide
model's Gaussian must be accurate itself, and `Settling` says when it is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian, Gaussian
from pyrofed.methods.protocol import JointAtDraws
from pyrofed.solvers.search import Search


@dataclass(frozen=True)
class Handover:
    """Steps are in posterior standard deviations, and the objective and misfits are in nats.

    The *misfit* is the standard deviation of the log ratio of the posterior to the Gaussian.
    """

    #: Which shared values have a flat prior.
    flat: Tensor
    #: The longest last step. It leaves an error of two or three times its length times the misfit.
    last_step: float = 1.0
    #: The most that this product may be, for the correction's first draws to be well placed.
    error: float = 0.2
    #: Below this misfit the correction may let the Gaussian stand, which must then be accurate.
    standing_misfit: float = 0.1
    standing_error: float = 0.01
    #: It judges by the last round's draws, which can understate by half the misfit that follows a
    #: step. So a Gaussian that may stand is handed over early only if its misfit is below this.
    clear_misfit: float = 0.035
    #: In a funnel or along a curved ridge, steps only creep. Two rounds then gain less than this
    #: for each root of the dimension.
    creeping_gain: float = 0.5
    #: The mean is then within this of where the slope points, for each root of the dimension.
    creeping_slope: float = 1.5
    #: Where a flat prior leaves a plateau, a step below the first has a misfit above the second.
    plateau_step: float = 0.35
    plateau_misfit: float = 0.25
    #: On a plateau, each step also moves some value's mean or spread by more than this.
    settled: float = 0.05

    def ending(
        self, search: Search, objectives: Sequence[float], joint: JointAtDraws
    ) -> Gaussian | None:
        """The Gaussian to hand over, if it is time."""
        step = float(search.remaining.maximum(search.best.distance_to(search.candidate)))
        misfit = _misfit(search.candidate, joint)
        may_stand = misfit < self.standing_misfit
        if may_stand and misfit > self.clear_misfit:
            return None
        error = self.standing_error if may_stand else self.error
        is_near = search.accepted and step <= self.last_step and step * misfit <= error
        is_peak = step <= self.plateau_step and misfit <= self.plateau_misfit
        if is_near and (is_peak or not self.flat.any()):
            return search.candidate
        if not may_stand and self._is_creeping(search, objectives) and not self._may_drift(search):
            return search.best
        return None

    def _may_drift(self, search: Search) -> bool:
        """Whether a value with a flat prior is still on the move, perhaps to infinity."""
        return bool(
            self.flat.any() and not _marginal_steps(search)[self.flat].max() <= self.settled
        )

    def _is_creeping(self, search: Search, objectives: Sequence[float]) -> bool:
        if len(objectives) < 4:  # the first is the ball's, so it shows no gain
            return False
        q = search.best
        size = math.sqrt(q.dim)
        slope = q.whiten_gradient(search.objective.gradient).norm()
        # In a funnel, each entry of the curvature is noisy, so the step grows with the dimension.
        is_within_reach = slope < self.creeping_slope * size and search.remaining < 2 + q.dim / 2
        return bool(is_within_reach) and objectives[-3] - objectives[-1] < self.creeping_gain * size


@dataclass(frozen=True)
class Settling:
    """A step's length grows with the dimension, so a wide model's is judged value by value."""

    #: In standard deviations: the most that a step may move any value's mean or spread.
    settled: float = 0.05

    def ending(
        self, search: Search, objectives: Sequence[float], joint: JointAtDraws
    ) -> Gaussian | None:
        # The whole length covers combinations of values, which correlations could hide.
        longest = self.settled * math.sqrt(search.best.dim)
        if not (search.accepted and search.remaining <= longest):
            return None
        if not _marginal_steps(search).max() <= self.settled:
            return None
        is_short = search.best.distance_to(search.candidate) <= longest
        return search.candidate if is_short else search.best


def _misfit(q: Gaussian, joint: JointAtDraws) -> float:
    assert isinstance(q, FullGaussian)
    whitened = (joint.draws - q.loc[0]) @ q.cholesky[0]
    return float((joint.log_joint + whitened.square().sum(-1) / 2).std())


def _marginal_steps(search: Search) -> Tensor:
    """(dim,): how far a full step would move each value's mean, or the log of its spread."""
    q, objective = search.best, search.objective
    assert isinstance(q, FullGaussian)
    covariance = torch.cholesky_inverse(q.cholesky[0])
    variance = covariance.diagonal()
    of_mean = covariance @ objective.gradient[0] / variance.sqrt()
    narrowing = (covariance @ objective.curvature[0]).mul_(covariance).sum(-1) / variance - 1
    return torch.maximum(of_mean.abs(), narrowing.abs() / 2)
