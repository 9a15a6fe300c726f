"""The method of multipliers for a `BlockProblem` whose h has groups or nuclear norms."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pyrofed.solvers.block_prox import BlockProblem

#: Accelerated gradient steps come first: this many for each entry, and checked every so often.
STEPS_PER_ENTRY = 0.5
CHECK_PERIOD = 10
#: The smoothing of h, in units of the metric's diagonal, in each stage of the multiplier method.
SMOOTHINGS = (1e5, 1e4, 1e3, 1e2, 1e1, 1, *[0.1] * 6)
MOST_NEWTON_STEPS = 12
#: The relative step of the differences that give a Jacobian.
DIFFERENCE = 1e-8
#: The shares of Newton's step that its line search tries.
SHARES = 2.0 ** -torch.arange(12, dtype=torch.float64, device="cpu")
#: Relative to the slope at the start of a step: it may end this far uphill, and if a full step
#: leaves a slope this small, Newton's method has converged.
UPHILL = 0.1
CONVERGED = 1e-3


def by_multipliers(problem: BlockProblem) -> tuple[Tensor, float]:
    """The minimum, and a bound on the answer's distance from it in the metric.

    If gradient steps do not find it, Newton's method minimises with h replaced by an ever closer
    Moreau envelope, which is shifted by an estimate of h's subgradient. Its cost does not depend
    on the metric's condition.
    """
    best, distance = _accelerated(problem)
    x = best
    subgradient = -problem.gradient(best)
    for smoothing in SMOOTHINGS:
        if problem.is_negligible(distance, best):
            break
        rate = smoothing / problem.units.square()
        x = _smoothed_minimum(problem, x, rate * subgradient, rate)
        candidate = problem.regulariser.prox(x + rate * subgradient, rate)
        subgradient = subgradient + (x - candidate) / rate
        bound = _distance(problem, candidate, subgradient)
        if bound < distance:
            best = candidate
            distance = bound
    return best, 0.0 if problem.is_negligible(distance, best) else distance


def _distance(problem: BlockProblem, x: Tensor, subgradient: Tensor) -> float:
    """The problem is strongly convex in the metric, so any subgradient bounds the distance."""
    slope = (problem.gradient(x) + subgradient).T
    return float(torch.linalg.solve_triangular(problem.root, slope, upper=False).norm())


def _accelerated(problem: BlockProblem) -> tuple[Tensor, float]:
    """FISTA, restarted whenever its momentum points uphill."""
    x = extrapolated = problem.origin
    streak = 0
    distance = math.inf
    checks = math.ceil(2 + STEPS_PER_ENTRY * x.shape[1] / CHECK_PERIOD)
    for number in range(checks * CHECK_PERIOD + 1):
        before = extrapolated - problem.rate * problem.gradient(extrapolated)
        old = x
        x = problem.regulariser.prox(before, problem.rate)
        if number % CHECK_PERIOD == 0:
            distance = _distance(problem, x, (before - x) / problem.rate)
            if problem.is_negligible(distance, x):
                break
        streak = 0 if ((extrapolated - x) * (x - old) / problem.rate).sum() > 0 else streak + 1
        extrapolated = x + streak / (streak + 3) * (x - old)
    return x, distance


def _smoothed_minimum(problem: BlockProblem, x: Tensor, shift: Tensor, rate: Tensor) -> Tensor:
    """Newton's method from ``x``, with h replaced by its shifted Moreau envelope."""

    def slopes(points: Tensor) -> Tensor:
        shifted = points + shift
        return problem.gradient(points) + (shifted - problem.regulariser.prox(shifted, rate)) / rate

    for _ in range(MOST_NEWTON_STEPS):
        curvature = (torch.eye(x.shape[1]) - _jacobian(problem, x + shift, rate)) / rate
        solved = torch.linalg.solve_ex(
            problem.metric + (curvature + curvature.T) / 2, -slopes(x)[0]
        )
        step = solved.result.nan_to_num(0, 0, 0)[None]
        # The function is convex, so it falls as long as its slope along the step is negative.
        shares = SHARES.to(x)[:, None]
        along = (slopes(torch.cat([x, x + shares * step])) * step).sum(1)
        falls = along[1:] <= -UPHILL * along[0]
        share = float(shares[falls.int().argmax()]) if falls.any() else float(shares[-1])
        x = x + share * step
        if share == 1 and abs(along[1]) <= CONVERGED * abs(along[0]):
            break
    return x


def _jacobian(problem: BlockProblem, before: Tensor, rate: Tensor) -> Tensor:
    """Of the proximal map. It joins only entries that have the same units."""
    sizes = problem.regulariser.levelled(before.abs()) + DIFFERENCE / problem.units
    moved = before + torch.diag(DIFFERENCE * sizes[0])
    images = problem.regulariser.prox(torch.cat([before, moved]), rate)
    return (images[1:] - images[:1]).T / (moved - before).diagonal()
