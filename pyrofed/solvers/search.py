"""A guarded natural-gradient search for the Gaussian that minimises E[ℓ] − entropy.

The search is a pure state machine: it names a candidate, and is told the expectations under
it. A client steps it in a loop, over a leading axis of problems. The server steps it once a round.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian, Gaussian
from pyrofed.io.records import choose, record
from pyrofed.solvers.expectation import Expectation
from pyrofed.solvers.lbfgs import LBFGS

#: The most that one step may divide or multiply a precision by. This is the trust region.
WIDEN = 100.0
NARROW = 1e8
#: A candidate that is worse by fewer nats is still taken if it is nearer to stationary,
#: since numerical integrals make values and gradients disagree slightly.
SLACK = 0.1
MIN_FRACTION = 1e-7


@record("Search")
class Search:
    candidate: Gaussian
    best: Gaussian
    #: Under ``best``. Its value is the objective, which is infinite until a candidate is taken.
    slope: Expectation
    #: The length of the step that remains from ``best``, in its own standard deviations.
    remaining: Tensor
    #: The part of that step that leads to ``candidate``.
    fraction: Tensor
    #: Whether the last candidate became ``best``.
    taken: Tensor
    #: What is known of the curvature that a diagonal or isotropic precision leaves out.
    secants: LBFGS | None
    #: Whether to minimise ℓ at the mean. The precision is then only Newton's matrix.
    point: bool = False

    @classmethod
    def start(cls, q: Gaussian, point: bool = False) -> Search:
        unknown = torch.full(q.loc.shape[:-1], math.inf)
        slope = Expectation(unknown, torch.zeros_like(q.loc), q.precision)
        secants = None if isinstance(q, FullGaussian) else LBFGS.empty(q.loc)
        return cls(q, q, slope, unknown, torch.ones_like(unknown), unknown < 0, secants, point)

    @property
    def stalled(self) -> Tensor:
        # Far below a large count, a full step is so long that even this fraction of it overflows.
        return self.fraction * self.remaining.clamp(min=1) < MIN_FRACTION

    def advance(self, found: Expectation, active: Tensor | None = None) -> Search:
        """Take or reject the candidate, given the expectations under it, and name the next."""
        q, point = self.candidate, self.point
        found = Expectation(
            found.value - (0 if point else q.entropy), found.gradient, found.curvature
        )
        usable = found.finite & q.valid & (True if active is None else active)
        residual = _residual(q, found, point)
        worse = found.value - self.slope.value
        slack = (0 if point else SLACK) + 1e-13 * found.value.abs()
        nearer = residual < _residual(self.best, self.slope, point)
        taken = usable & ((worse < 0) | ((worse < slack) & nearer))
        secants = self.secants
        if secants is not None:
            known = taken & self.slope.value.isfinite()
            secants = secants.extended(
                q.loc - self.best.loc, found.gradient - self.slope.gradient, known
            )
        best, slope = choose(taken, (q, found), (self.best, self.slope))
        fraction = self._next_fraction(taken, found)
        if active is not None:
            fraction = torch.where(active, fraction, self.fraction)
        candidate, length = _step(best, slope, fraction, secants)
        remaining = torch.maximum(_residual(best, slope, point), length)
        # Until something is finite there is no slope to follow: try a smaller ball.
        started = slope.value.isfinite()
        candidate = choose(started, candidate, type(q)(q.loc, q.precision * 1e4))
        remaining = torch.where(started, remaining, math.inf)
        return Search(candidate, best, slope, remaining, fraction, taken, secants, point)

    def _next_fraction(self, taken: Tensor, found: Expectation) -> Tensor:
        move = self.candidate.loc - self.best.loc
        before, after = ((e.gradient * move).sum(-1) for e in (self.slope, found))
        # Down the wall of an exponential, full steps are all equally short: lengthen them.
        creeping = (before < -10) & (after < 0.3**self.fraction * before) & (self.fraction >= 1)
        creeping &= self.secants is None
        longer = torch.where(creeping, 2 * self.fraction, (3 * self.fraction).clamp(max=1))
        # Otherwise go to the minimum of the parabola through what is known, within bounds.
        parabola = -before / (2 * (found.value - self.slope.value - before))
        shorter = self.fraction * parabola.nan_to_num(0.0).clamp(0.1, 0.5)
        shorter = torch.where(self.fraction > 1, 1.0, shorter)
        return torch.where(taken, longer, torch.where(self.slope.value.isfinite(), shorter, 1.0))


def _residual(q: Gaussian, slope: Expectation, point: bool) -> Tensor:
    """The length of the natural gradient in the Fisher metric."""
    squared = q.whiten_gradient(slope.gradient).square().sum(-1)
    if not point:
        squared = squared + q.entries(q.whiten(slope.curvature - q.precision)).square().sum(-1) / 2
    return squared.sqrt()


def _step(
    q: Gaussian, slope: Expectation, fraction: Tensor, secants: LBFGS | None
) -> tuple[Gaussian, Tensor]:
    """Newton's step, made safe where curvature is negative or slight, and its full length."""
    values, rebuild = q.spectrum(q.whiten(slope.curvature))
    # Along negative curvature, step downhill as far as its size suggests, and widen gently.
    stiffness = values.abs().clamp(min=1 / WIDEN)
    precision = torch.where(values > 0, stiffness.clamp(max=NARROW), stiffness.clamp(max=0.5))
    precision = torch.where(values < -1, stiffness.clamp(max=NARROW), precision)
    inverse = rebuild(1 / stiffness)

    def solve(gradient: Tensor) -> Tensor:
        return q.colour(q.times(inverse, q.whiten_gradient(gradient)))

    move = solve(slope.gradient) if secants is None else secants.solve(slope.gradient, solve)
    length = (move * q.times(q.precision, move)).sum(-1).abs().sqrt()
    width = q.unwhiten(rebuild(precision ** fraction.clamp(max=1)[..., None]))
    return type(q)(q.loc - fraction[..., None] * move, width), length


def minimise(
    expectations: Callable[[Gaussian, Tensor], Expectation],
    search: Search,
    tolerance: float,
    max_steps: int,
) -> Search:
    """Step until each problem is within ``tolerance`` or stalls. Finished ones are inactive."""
    for _ in range(max_steps):
        active = ~(search.remaining <= tolerance) & ~search.stalled
        if not active.any():
            break
        search = search.advance(expectations(search.candidate, active), active)
    return search
