"""A natural-gradient line search for the Gaussian that minimises E[ℓ] − entropy.

The search names a candidate, and is told the expectations of ℓ under it. It accepts or rejects the
candidate, and names the next. A client steps it in a loop, over a leading axis of problems. The
server steps it once a round.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian, Gaussian
from pyrofed.io.records import T, choose, record
from pyrofed.solvers.expectation import Expectation
from pyrofed.solvers.lbfgs import LBFGS

#: The most that one step may divide or multiply a precision by. This is the trust region.
WIDEN = 100.0
NARROW = 1e8
#: Along slightly negative curvature, a step multiplies the precision by at most this.
GENTLE_WIDENING = 0.5
#: Until an objective is finite, each candidate has this many times the last one's precision.
SHRINK = 1e4
#: A candidate that is worse by fewer nats is still accepted if it is nearer to stationary,
#: since numerical integrals make values and gradients disagree slightly.
SLACK = 0.1
#: Relative to the objective, a change that is only rounding.
ROUNDING = 1e-13
#: A search has stalled when its step is this small a part of a full one.
MIN_FRACTION = 1e-7
#: After a rejection, the step is multiplied by a factor within these bounds.
BACKTRACKING = (0.1, 0.5)
#: After an acceptance, a shortened step is multiplied by this, up to a full one.
RECOVERY = 3
#: Down the wall of an exponential, a full Newton step leaves 1/e of the slope, however far there
#: is to go. Steps are doubled while they leave over this share of a slope of this many nats.
WALL_SHARE = 0.3
WALL_SLOPE = 10


@record("Search", renamed={"objective": "slope", "accepted": "taken", "lbfgs": "secants"})
class Search:
    candidate: Gaussian
    best: Gaussian
    #: Under ``best``: the objective's value, which is infinite until a candidate is accepted, and
    #: the expected gradient and curvature of ℓ.
    objective: Expectation
    #: The length of the step that remains from ``best``, in its own standard deviations.
    remaining: Tensor
    #: The part of that step that leads to ``candidate``.
    fraction: Tensor
    #: Whether the last candidate became ``best``.
    accepted: Tensor
    #: What is known of the curvature that a diagonal or isotropic precision leaves out.
    lbfgs: LBFGS | None
    #: Whether to minimise ℓ at the mean. The precision is then only Newton's matrix.
    point: bool = False

    @classmethod
    def start(cls, q: Gaussian, point: bool = False) -> Search:
        infinite = torch.full(q.loc.shape[:-1], math.inf)
        return cls(
            candidate=q,
            best=q,
            objective=Expectation(infinite, torch.zeros_like(q.loc), q.precision),
            remaining=infinite,
            fraction=torch.ones_like(infinite),
            accepted=torch.zeros_like(infinite, dtype=torch.bool),
            lbfgs=None if isinstance(q, FullGaussian) else LBFGS.empty(q.loc),
            point=point,
        )

    @classmethod
    def against(cls, q: Gaussian, of_loss: Expectation) -> Search:
        """A search whose candidate is yet to be named, and must do better than ``q``."""
        if not of_loss.finite:
            return cls.start(q)
        objective = replace(of_loss, value=of_loss.value - q.entropy)
        return replace(cls.start(q), objective=objective, accepted=of_loss.finite)

    @property
    def stalled(self) -> Tensor:
        # A full step can be so long that even this fraction of it overflows, as for huge counts.
        return self.fraction * self.remaining.clamp(min=1) < MIN_FRACTION

    def advance(self, of_loss: Expectation, active: Tensor | None = None) -> Search:
        """Accept or reject the candidate, given ℓ's expectations under it, and name the next."""
        q = self.candidate
        value = of_loss.value if self.point else of_loss.value - q.entropy
        trial = Expectation(value, of_loss.gradient, of_loss.curvature)
        accepted = self._is_improvement(trial) & (True if active is None else active)
        lbfgs = self.lbfgs
        if lbfgs is not None:
            is_known = accepted & self.objective.value.isfinite()
            change = trial.gradient - self.objective.gradient
            lbfgs = lbfgs.extended(q.loc - self.best.loc, change, is_known)
        best, objective = _choose(accepted, (q, trial), (self.best, self.objective))
        fraction = self._next_fraction(accepted, trial)
        if active is not None:
            fraction = torch.where(active, fraction, self.fraction)
        candidate, length = _step(best, objective, fraction, lbfgs)
        remaining = torch.maximum(_gradient_length(best, objective, self.point), length)
        # Until something is finite there is no gradient to follow, so try a narrower Gaussian.
        has_begun = objective.value.isfinite()
        if not has_begun.all():
            candidate = choose(has_begun, candidate, type(q)(q.loc, q.precision * SHRINK))
        remaining = torch.where(has_begun, remaining, math.inf)
        return Search(candidate, best, objective, remaining, fraction, accepted, lbfgs, self.point)

    def _is_improvement(self, trial: Expectation) -> Tensor:
        rise = trial.value - self.objective.value
        slack = (0 if self.point else SLACK) + ROUNDING * trial.value.abs()
        is_better = rise < 0
        if (is_close := ~is_better & (rise < slack)).any():
            length = _gradient_length(self.candidate, trial, self.point)
            is_nearer = length < _gradient_length(self.best, self.objective, self.point)
            is_better |= is_close & is_nearer
        return trial.finite & self.candidate.valid & is_better

    def _next_fraction(self, accepted: Tensor, trial: Expectation) -> Tensor:
        move = self.candidate.loc - self.best.loc
        slope_before = (self.objective.gradient * move).sum(-1)
        slope_after = (trial.gradient * move).sum(-1)
        on_wall = (slope_before < -WALL_SLOPE) & (self.fraction >= 1) & (self.lbfgs is None)
        on_wall &= slope_after < WALL_SHARE**self.fraction * slope_before
        longer = torch.where(on_wall, 2 * self.fraction, (RECOVERY * self.fraction).clamp(max=1))
        # After a rejection, go to the minimum of the parabola through what is known.
        parabola = -slope_before / (2 * (trial.value - self.objective.value - slope_before))
        shorter = self.fraction * parabola.nan_to_num(0.0).clamp(*BACKTRACKING)
        shorter = torch.where((self.fraction > 1) | ~self.objective.value.isfinite(), 1.0, shorter)
        return torch.where(accepted, longer, shorter)


def _choose(condition: Tensor, chosen: T, otherwise: T) -> T:
    """`choose`, but if all problems agree it copies nothing, so Gaussians keep their factors."""
    if condition.all():
        return chosen
    return choose(condition, chosen, otherwise) if condition.any() else otherwise


def _gradient_length(q: Gaussian, objective: Expectation, point: bool) -> Tensor:
    """The length of the natural gradient in the Fisher metric."""
    squared = q.whiten_gradient(objective.gradient).square().sum(-1)
    if not point:
        of_precision = q.entries(q.whiten(objective.curvature - q.precision))
        squared = squared + of_precision.square().sum(-1) / 2
    return squared.sqrt()


def _step(
    q: Gaussian, objective: Expectation, fraction: Tensor, lbfgs: LBFGS | None
) -> tuple[Gaussian, Tensor]:
    """Newton's step, made safe where curvature is negative or slight, and its full length."""
    if lbfgs is None and (fraction >= 1).all() and _is_within_trust(q, objective.curvature):
        newtons = type(q)(q.loc, objective.curvature)
        move = newtons.colour(newtons.whiten_gradient(objective.gradient))
        return newtons.moved_to(q.loc - fraction[..., None] * move), _length(q, move)
    eigenvalues, rebuild = q.spectrum(q.whiten(objective.curvature))
    # Along negative curvature, step downhill as far as its size suggests.
    stiffness = eigenvalues.abs().clamp(min=1 / WIDEN)
    is_clear = (eigenvalues > 0) | (eigenvalues < -1)
    factors = torch.where(
        is_clear, stiffness.clamp(max=NARROW), stiffness.clamp(max=GENTLE_WIDENING)
    )
    inverse = rebuild(1 / stiffness)

    def solve(gradient: Tensor) -> Tensor:
        return q.colour(q.times(inverse, q.whiten_gradient(gradient)))

    move = solve(objective.gradient) if lbfgs is None else lbfgs.solve(objective.gradient, solve)
    precision = q.unwhiten(rebuild(factors ** fraction.clamp(max=1)[..., None]))
    return type(q)(q.loc - fraction[..., None] * move, precision), _length(q, move)


def _is_within_trust(q: Gaussian, curvature: Tensor) -> bool:
    """Whether a full Gaussian's step needs no safeguard. This costs far less than eigenvalues."""
    if torch.linalg.cholesky_ex(curvature.add(q.precision, alpha=-1 / WIDEN)).info.any():
        return False
    return not torch.linalg.cholesky_ex(q.precision.add(curvature, alpha=-1 / NARROW)).info.any()


def _length(q: Gaussian, move: Tensor) -> Tensor:
    return (move * q.times(q.precision, move)).sum(-1).abs().sqrt()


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
