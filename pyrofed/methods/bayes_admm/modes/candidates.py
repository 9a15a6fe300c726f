"""The Gaussians that the server improves side by side, by one step in each exchange.

Each minimises the variational objective, which bounds the evidence of its mode from below. An
exchange is too dear to spend on a rejected step, so a candidate tries several steps at once and
takes the best. They are Newton's, with different amounts of Levenberg-Marquardt damping.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from operator import itemgetter

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian
from pyrofed.io.records import T, choose, map_tensors, record
from pyrofed.methods.bayes_admm.modes.size import TRIALS
from pyrofed.solvers.expectation import Expectation


@dataclass(frozen=True)
class Trial:
    #: In multiples of the candidate's own.
    damping: float
    #: The step is lengthened by this, as suits the wall of an exponential.
    stretch: float
    #: What the candidate's damping is multiplied by, if this step is the best.
    lesson: float


NEWTON, DAMPED, CAUTIOUS = Trial(0, 1, 0.2), Trial(1, 1.5, 0.3), Trial(8, 1, 3.0)
FIRST_DAMPING = 0.15
#: What the damping is multiplied by if no step is an improvement.
AFTER_FAILURE = 20.0
#: A candidate's damping is in proportion to its own curvature, plus this share of what is usual.
USUAL = 0.1
#: The share of the prior's curvature that every step adds, and of the damping that a width has.
FLOOR = 0.3

#: In nats: a mode whose evidence is further below the best holds no mass that matters.
NEGLIGIBLE = 8.0
#: A candidate has settled once its recent steps gain less than this.
SETTLED = 0.15
#: It stands for a mode once less than this remains to be gained.
NEAR_MODE = 0.5
#: Its pace is its last gain, or else this share of its pace before, up to so many nats.
FADING = 0.3
REMEMBERED = 3.0
#: A candidate is given up unless this many steps like its recent ones would make it matter.
HOPE = 5.0
#: A point is in a mode if the mode's quadratic puts it less than this many nats up, plus this many
#: times what it really is.
WITHIN = 2.0
SLOPE = 3.0
#: Up to this age it is too young to judge.
YOUNG = 2


@record("Candidates")
class Candidates:
    """All that there have been, along a leading axis."""

    gaussian: FullGaussian
    #: Infinite until the candidate has been weighed.
    objective: Expectation
    damping: Tensor
    #: What its recent steps gained, in nats. One poor step says little.
    pace: Tensor
    #: The exchanges in which it has been weighed.
    age: Tensor
    #: Candidates that descend from the same start have the same number here.
    origin: Tensor
    is_moving: Tensor

    @classmethod
    def start(cls, q: FullGaussian, origin: Tensor) -> Candidates:
        zeros = torch.zeros(len(origin))
        objective = Expectation(zeros + math.inf, torch.zeros_like(q.loc), q.precision)
        return cls(q, objective, zeros + FIRST_DAMPING, zeros, zeros.long(), origin, _is_sound(q))

    @classmethod
    def start_at_distinct(cls, q: FullGaussian) -> Candidates:
        """Without those that are within a standard deviation of an earlier one."""
        q = rows(q, _is_sound(q))
        gaps = q.loc[:, None] - q.loc
        is_repeat = (((gaps @ q.precision) * gaps).sum(-1) < 1).tril(-1).any(1)
        return cls.start(rows(q, ~is_repeat), torch.arange(int((~is_repeat).sum())))

    @property
    def value(self) -> Tensor:
        return self.objective.value

    @property
    def leader(self) -> int:
        return int(self.value.argmin())

    def __add__(self, other: Candidates) -> Candidates:
        return joined(self, other)

    def trials(self, prior: FullGaussian) -> FullGaussian:
        """The Gaussians to weigh: each kind of step of those that move, and then the new ones."""
        stepping, new = self._moving()
        if not len(stepping):
            return rows(self.gaussian, new)
        q, objective, damping = rows((self.gaussian, self.objective, self.damping), stepping)
        diagonals = self.objective.curvature.diagonal(dim1=-2, dim2=-1).abs()
        better_half = self.value <= self.value[self.value.isfinite()].median()
        usual = diagonals[better_half].median(0).values
        metric = diagonals[stepping] + USUAL * usual + prior.precision[0].diagonal()
        unit = FullGaussian(q.loc, torch.diag_embed(metric))
        eigenvalues, rebuild = unit.spectrum(unit.whiten(objective.curvature))
        curvature = unit.unwhiten(rebuild(eigenvalues.abs()))
        steps = []
        for trial in (NEWTON, DAMPED, CAUTIOUS):
            amount = trial.damping * damping[:, None, None]
            stiff = FullGaussian(
                q.loc, curvature + amount * unit.precision + FLOOR * prior.precision
            )
            loc = q.loc - trial.stretch * stiff.colour(stiff.whiten_gradient(objective.gradient))
            precision = curvature
            if trial is DAMPED:
                precision = curvature + FLOOR * (amount * unit.precision + prior.precision)
            if trial is CAUTIOUS:
                precision = q.precision.lerp(curvature, 1 / (2 + amount))
            step = FullGaussian(loc, precision)
            steps.append(choose(_is_sound(step), step, q))
        return joined(*steps, rows(self.gaussian, new))

    def advance(self, trials: FullGaussian, of_loss: Expectation) -> Candidates:
        """Given the pooled loss's expectations under the `trials`."""
        stepping, new = self._moving()
        count = len(stepping)
        values = (of_loss.value - trials.entropy).where(of_loss.finite, math.inf)
        kinds = values[: TRIALS * count].view(TRIALS, count).argmin(0)
        best = torch.zeros_like(self.age)
        best[stepping] = kinds * count + torch.arange(count)
        best[new] = TRIALS * count + torch.arange(len(new))
        offered = rows((trials, replace(of_loss, value=values)), best)
        is_better = self.is_moving & (values[best] < self.value)
        gaussian, objective = choose(is_better, offered, (self.gaussian, self.objective))

        lessons = torch.tensor([trial.lesson for trial in (NEWTON, DAMPED, CAUTIOUS)])
        damping, pace = self.damping.clone(), self.pace.clone()
        damping[stepping] *= lessons[kinds].where(is_better[stepping], AFTER_FAILURE)
        gains = (self.value - objective.value)[stepping]
        pace[stepping] = torch.maximum(gains, (FADING * pace[stepping]).clamp(max=REMEMBERED))
        age = self.age + self.is_moving
        moved = Candidates(gaussian, objective, damping, pace, age, self.origin, self.is_moving)
        is_moving = self.is_moving & moved._is_worth_moving()
        # The leader's further steps are not lost, since they save rounds after the search.
        is_moving[moved.leader] = moved.value.min().isfinite()
        return replace(moved, is_moving=is_moving)

    def thinned(self, most: int) -> Candidates:
        """With only the most promising so many still moving."""
        promise = (self.value - HOPE * self.pace).where(self.age > YOUNG, -math.inf)
        promise[self.leader] = -math.inf
        ranks = promise.where(self.is_moving, math.inf).argsort(stable=True).argsort()
        return replace(self, is_moving=self.is_moving & (ranks < most))

    @property
    def remaining(self) -> Tensor:
        """In nats: what a full natural-gradient step would gain, if the loss were quadratic."""
        slopes = self.gaussian.whiten_gradient(self.objective.gradient)
        misfit = self.gaussian.whiten(self.objective.curvature - self.gaussian.precision)
        gain = slopes.square().sum(-1) / 2 + misfit.square().sum((-1, -2)) / 4
        return gain.where(self.value.isfinite(), math.inf)

    def lie_beside(self, place: int) -> Tensor:
        """Whether each is in that candidate's mode, or no further off than its slope explains."""
        offsets = self.gaussian.loc - self.gaussian.loc[place]
        rise = ((offsets @ self.gaussian.precision[place]) * offsets).sum(-1) / 2
        return rise < WITHIN + SLOPE * (self.value - self.value[place])

    def _is_worth_moving(self) -> Tensor:
        could_matter = self.value - HOPE * self.pace < self.value.min() + NEGLIGIBLE
        is_going = (self.age <= YOUNG) | (could_matter & (self.pace > SETTLED))
        return self.value.isfinite() & is_going & (self.remaining > SETTLED)

    def _moving(self) -> tuple[Tensor, Tensor]:
        """The places of those that take steps, and of those that have yet to be weighed."""
        places = self.is_moving.nonzero()[:, 0]
        return places[self.age[places] > 0], places[self.age[places] == 0]


def rows(tree: T, index: Tensor | list[int] | int) -> T:
    return map_tensors(itemgetter(index), tree)


def joined(*trees: T) -> T:
    return map_tensors(lambda *tensors: torch.cat(tensors), *trees)


def _is_sound(q: FullGaussian) -> Tensor:
    """Whether it can be sent and drawn from."""
    return q.valid & q.precision.isfinite().flatten(1).all(1)
