"""The proximal map of a regulariser h in a metric that is a full matrix, as in proximal Newton.

It has no closed form. Here is the problem, and an active-set method for an h that is a sum over
single entries. `block_multipliers` solves it for any other h.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pyrofed.solvers.regulariser import Regulariser

#: A solve ends when its distance from the minimum is this small a share of the whole move.
ACCURACY = 1e-3
MOST_ITERATIONS = 100
#: The line search halves Newton's step up to this many times.
HALVINGS = 16
#: Relative to a value, the least change that is more than rounding.
ROUNDING = 1e-14
#: A step to a kink is made longer by this factor, so that rounding cannot leave it short.
OVERSHOOT = 1 + 1e-9


@dataclass(frozen=True, eq=False)
class BlockProblem:
    """Minimise slope · (x − origin) + ½ ‖rootᵀ (x − origin)‖² + h(x). Points are (count, dim)."""

    regulariser: Regulariser
    root: Tensor
    slope: Tensor
    origin: Tensor

    @cached_property
    def metric(self) -> Tensor:
        return self.root @ self.root.T

    @cached_property
    def units(self) -> Tensor:
        """The root of the metric's diagonal, made equal within each group."""
        return self.regulariser.levelled(self.metric.diagonal()[None]).sqrt()

    @cached_property
    def rate(self) -> Tensor:
        """A safe step for each entry, by Gershgorin's bound."""
        largest = ((1 / self.units) @ self.metric.abs() / self.units).max()
        return 1 / (largest * self.units.square())

    def length(self, step: Tensor) -> float:
        return float((step @ self.root).norm())

    def is_negligible(self, length: float, x: Tensor) -> bool:
        rounding = ROUNDING * float((self.origin * self.units).norm() + 1)
        return length <= ACCURACY * self.length(x - self.origin) + rounding

    def gradient(self, x: Tensor) -> Tensor:
        """Of the smooth part."""
        return self.slope + (x - self.origin) @ self.metric

    def descend(self, x: Tensor) -> Tensor:
        """One proximal-gradient step."""
        return self.regulariser.prox(x - self.rate * self.gradient(x), self.rate)

    def values(self, x: Tensor) -> Tensor:
        step = x - self.origin
        smooth = (step * self.slope).sum(1) + (step @ self.root).square().sum(1) / 2
        return (smooth + self.regulariser.value(x)).nan_to_num(torch.inf, torch.inf)


def by_active_set(problem: BlockProblem) -> tuple[Tensor, float]:
    """The minimum for a separable h, and how far from it the answer may still be in the metric.

    Each iteration solves for the fixed point of a proximal-gradient step, as if the present
    pattern of kinks were final. Entries that would cross a kink stop on it, and are pinned there
    until the others are at their best.
    """
    x = problem.origin
    regulariser = problem.regulariser
    pinned = torch.zeros_like(x, dtype=torch.bool)
    for _ in range(MOST_ITERATIONS):
        target = problem.descend(x).where(~pinned, x)
        step = _newton(problem, target - x, pinned | regulariser.on_kink(target))
        distance = problem.length(step)
        if problem.is_negligible(distance, x):
            if not pinned.any():
                return problem.descend(x + step), 0.0
            pinned = torch.zeros_like(pinned)
            continue
        crosses = _stopped(regulariser, x, target, x + step) != x + step
        crosses_at_once = crosses & regulariser.on_kink(x) & ~pinned
        if crosses_at_once.any():
            pinned = pinned | crosses_at_once
        else:
            x, pinned = _line_search(problem, x, target, step, pinned)
    return problem.descend(x), distance


def _newton(problem: BlockProblem, residual: Tensor, is_fixed: Tensor) -> Tensor:
    """Newton's step in the free entries. The fixed ones take their proximal-gradient step."""
    (free,) = (~is_fixed[0]).nonzero(as_tuple=True)
    step = residual * is_fixed
    ridge = problem.regulariser.ridge
    ridge = torch.zeros_like(step) + (0 if ridge is None else ridge)
    pull = residual * (1 / problem.rate + ridge) - step @ problem.metric
    system = problem.metric.index_select(0, free).gather(1, free.expand(len(free), -1))
    system.diagonal().add_(ridge[0, free])
    root, failed = torch.linalg.cholesky_ex(system)
    step[0, free] = torch.cholesky_solve(pull[:, free].T, root)[:, 0]
    return residual if failed or not step.isfinite().all() else step


def _stopped(regulariser: Regulariser, x: Tensor, target: Tensor, trials: Tensor) -> Tensor:
    """Trial points in which no entry has passed through a kink."""
    for kink in regulariser.kinks():
        side = x.where(x != kink, target) - kink
        trials = torch.where((trials - kink).sign() * side < 0, kink, trials)
    return regulariser.boxed(trials)


def _line_search(
    problem: BlockProblem, x: Tensor, target: Tensor, step: Tensor, pinned: Tensor
) -> tuple[Tensor, Tensor]:
    """The best of several shares of the step, and the entries that are pinned after it."""
    shares = [0.5 ** torch.arange(HALVINGS, dtype=x.dtype)]
    for kink in problem.regulariser.kinks():
        reached = (kink - x) / step
        shares.append(reached.where(reached > 0, 1).min().clamp(max=1)[None] * OVERSHOOT)
    free = x + torch.cat(shares)[:, None] * step
    trials = _stopped(problem.regulariser, x, target, free)
    values = problem.values(torch.cat([trials, target]))
    best = int((values <= values.min() + ROUNDING * values.min().abs()).int().argmax())
    if best == len(trials):
        return target, pinned
    return trials[best, None], pinned | (trials != free)[best]
