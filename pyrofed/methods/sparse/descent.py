"""What the server remembers of steps on all rows, and how it judges each one."""

from __future__ import annotations

import math
from dataclasses import replace

from torch import Tensor

from pyrofed.methods.sparse import wire
from pyrofed.methods.sparse.position import Move, Position
from pyrofed.methods.sparse.proposals import Proposal
from pyrofed.methods.sparse.replies import Figures
from pyrofed.methods.sparse.separation import Trajectory
from pyrofed.methods.sparse.survey_budget import Account
from pyrofed.records import record
from pyrofed.solvers.regulariser import Regulariser

#: The most that the step b grows by in a round, unless it is short, and the longest that it gets.
GROWTH, SHORT_STEP, LONGEST_STEP = 1.5, 0.01, 1e3
#: A fall in the objective that counts as progress, in nats.
LEAST_FALL = 1e-3


@record
class Ground:
    """The last accepted round, on which the next request builds."""

    #: As the clients hold it, and as the server knows it since their replies.
    told: Position
    known: Position
    #: The news of the metric that takes the one to the other.
    metric: tuple[int, bytes] | None
    #: Σ H_k.
    curvature: Tensor
    objective: float


@record
class Descent:
    #: Where the pending request takes the clients.
    sent: Position
    number: int
    ground: Ground | None = None
    account: Account | None = None
    step: float = 1.0
    #: The objective and the residual when either last made progress, and the moves since.
    marks: tuple[float, float] = (1e300, 1e300)
    idle: int = 0
    #: z moves while a full step is this many times the error that compression leaves in it.
    clarity: float = 1.0
    #: Whether that error is large enough that the pending move may point uphill.
    is_doubtful: bool = False
    #: While z waits: the last proposal, and the error at which to work it out afresh.
    wait: tuple[Proposal, float] | None = None
    #: After a second start: the objective and the point at which the fit would have ended.
    earlier: tuple[float, Tensor] | None = None
    trajectory: Trajectory | None = None
    #: The request that waits while the test for an infinite estimate is made.
    paused: Move | None = None

    @property
    def geometry(self) -> tuple[Regulariser, Tensor]:
        """The regulariser, and the diagonal of the preconditioner."""
        known = self.sent if self.ground is None else self.ground.known
        return known.regulariser, known.metric.scales

    def judged(self, request: Move, sums: Figures, objective: float) -> tuple[Descent, bool]:
        """With the next step, and whether this round is accepted."""
        ground, metric, account = self.ground, self.sent.metric, self.account
        assert ground is not None and account is not None
        if sums.overflows or not math.isfinite(objective):
            step = wire.rounded(self.step / (100 if request.step else 2))
            return replace(self, step=step, account=replace(account, miss=0.0)), False
        move = self.sent.point - ground.told.point
        length = metric.length(move) or 1e-150
        # The step as a multiple of the best one along its line. It stays exact where the
        # objective's own changes are lost in rounding.
        reach = max(sums.gauge * request.step / length**2, 1e-9)
        rise, size = objective - ground.objective, magnitude(self.sent, ground.objective)
        noise = 1e-6 * size + 0.1 * self.sent.totals.integrates if reach < 2 else 1e-12 * size
        if rise > noise and self.is_doubtful:
            # No shorter step would mend a wrong direction, but waiting will.
            return replace(self, step=wire.rounded(self.step / 2), clarity=2 * self.clarity), False
        if rise > noise:
            factor = min(max(1 / reach, 0.1 if rise < size else 0.03), 0.5)
            return replace(self, step=wire.rounded(request.step * factor)), False
        growth = GROWTH if request.step > SHORT_STEP else GROWTH**4
        step = wire.rounded(min(request.step * min(max(1 / reach, 0.3), growth), LONGEST_STEP))
        clarity = max(1.0, self.clarity * (2 if reach > 2 and self.is_doubtful else 0.8))
        inside = move[:, metric.index]
        assumed = (inside @ metric.root[0]).square().sum()
        is_damped = (inside @ ground.curvature * inside).sum().abs() < assumed / 2
        miss = max(math.sqrt(sums.surprise) / length, float(is_damped))
        account = replace(account, miss=miss, waited=0.0, moves=account.moves + 1)
        return replace(self, step=step, account=account, clarity=clarity), True

    def tracked(self, objective: float, residual: float, has_moved: bool) -> Descent:
        lowest, least = self.marks
        if objective < lowest - LEAST_FALL or residual < least / 2:
            return replace(self, marks=(objective, residual), idle=0)
        return replace(self, idle=self.idle + has_moved)


def magnitude(position: Position, objective: float) -> float:
    """About as far as the objective could still fall."""
    return abs(objective) + position.totals.rows
