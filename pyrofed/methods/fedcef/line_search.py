"""Steps by a line search, for exact gradients: whether z moves, how far, and when to stop.

Each trial step takes a round. One that raises the objective is undone and shortened.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from pyrofed.gaussians.noise import derive_seed
from pyrofed.io.records import record
from pyrofed.methods.fedcef import wire
from pyrofed.methods.fedcef.messages import RoundRequest, RoundTotals, Task
from pyrofed.methods.fedcef.schedule import MeasurementSchedule, is_small, working_set
from pyrofed.methods.fedcef.state import SharedState
from pyrofed.methods.fedcef.step_control import Decision, Observation, Status

#: The most that the step b grows by in a round, unless it is short, and the longest that it gets.
GROWTH = 1.5
SHORT_STEP = 0.01
LONGEST_STEP = 1e3
#: z waits unless its step is this many times the error in c, or else it might lead uphill.
MARGIN = 2.0
#: A block is stale once it misses this share of the gradient's change, or of the next step.
STALE = 0.03
#: A move of the block alone is worth a round if it is at least this share of the whole step.
WORTHWHILE = 0.1

_ADVICE = "The posterior may have no mode, or the model a kink other than a Laplace prior"


@record("LineSearchState")
class LineSearchState:
    rounds: int
    schedule: MeasurementSchedule
    #: The next step b.
    step: float = 1.0
    #: Per row, at the last accepted round.
    objective: float = 0.0
    #: The share of the gradient's change on the block that the last move did not predict.
    missed: float = 0.0
    #: The objective and the residual when either last made progress, and the moves since.
    marks: tuple[float, float] = (1e300, 1e300)
    idle_moves: int = 0


@dataclass(frozen=True)
class LineSearch:
    seed: int
    tolerance: float
    #: The residual that is enough if numerical integrals or rounding allow no smaller one. A
    #: thousandth of a standard error changes no inference.
    rough_tolerance: float = 1e-3
    #: A fit gives up if this many moves neither gain `least_gain` nats nor halve the residual.
    most_idle_moves: int = 60
    least_gain: float = 1e-3
    #: A curvature beyond that of any model with a mode, and a step too short to follow one.
    most_curvature: float = 1e60
    shortest_step: float = 1e-30

    tasks: ClassVar = (Task.GRADIENT, Task.COARSE_GRADIENT, Task.DIAGONAL, Task.BLOCK)

    def start(self, point: Tensor, rounds: int) -> Decision:
        asked = self._ask(LineSearchState(rounds, MeasurementSchedule()), point, Task.DIAGONAL)
        return replace(asked, status=Status.STARTING, target=point)

    def resume(self, state: LineSearchState, shared: SharedState, objective: float) -> Decision:
        """After convergence, under a regulariser that has changed since."""
        state = replace(state, marks=LineSearchState.marks, idle_moves=0)
        # Clients have not sent what made no difference before, so only a new round can end the fit.
        length = state.schedule.message_bytes * shared.totals.clients
        totals = RoundTotals(0, length, 0, math.inf, 0, 0, 0)
        request = RoundRequest(Task.GRADIENT, 0, dim=shared.point.shape[1])
        seen = Observation(request, totals, shared.point, 0 * shared.point, objective)
        return self.decide(state, seen, shared)

    def reject(
        self, state: LineSearchState, seen: Observation, accepted: SharedState | None
    ) -> Decision | None:
        if accepted is None:
            if math.isfinite(seen.objective):
                return None
            failure = "the loss or its slope is not finite at the start"
            return Decision(Status.FAILED, state, seen.point, failure=failure)
        shorter = _shortened(state, seen, accepted)
        if shorter is None:
            return None
        if shorter.step < self.shortest_step:
            failure = f"no step, however short, lowered the objective. {_ADVICE}"
            return Decision(Status.FAILED, shorter, accepted.point, failure=failure)
        step = wire.rounded(shorter.step)
        shorter = replace(shorter, rounds=state.rounds + 1, step=step)
        target, length_of_step = accepted.full_step(step)
        retry = self._ask(shorter, accepted.point)
        if 0 < length_of_step < math.inf:
            retry = _moving(retry, target, seen.request.block_only)
        figures = {"loss": math.nan, "residual": math.nan, "step": seen.request.step}
        return replace(retry, status=Status.UNDOING, figures=figures)

    def decide(self, state: LineSearchState, seen: Observation, shared: SharedState) -> Decision:
        state = _after_accepted(state, seen, shared)
        figures = {"loss": seen.objective, "residual": math.nan, "step": seen.request.step}
        if seen.request.task == Task.DIAGONAL:
            block = working_set(shared) if is_small(seen.request.dim) else None
            task = Task.COARSE_GRADIENT if block is None else Task.BLOCK
            return replace(self._ask(state, shared.point, task, block), figures=figures)
        target, length_of_step = shared.full_step(state.step)
        figures["residual"] = residual = (
            length_of_step + math.sqrt(shared.totals.rows) * seen.totals.unsent
        )
        gain = (state.marks[0] - seen.objective) * shared.totals.rows
        if gain > self.least_gain or residual < state.marks[1] / 2:
            state = replace(state, marks=(seen.objective, residual), idle_moves=0)
        elif seen.request.step:
            state = replace(state, idle_moves=state.idle_moves + 1)
        is_stuck = state.idle_moves > self.most_idle_moves
        if residual <= self._enough(shared) or (is_stuck and residual <= self.rough_tolerance):
            return Decision(Status.CONVERGED, state, target, figures=figures)
        if is_stuck or shared.preconditioner.diagonal.max() > self.most_curvature:
            failure = (
                f"the residual stopped falling. {_ADVICE}. Try minibatches, with `batch_size=`"
            )
            return Decision(Status.FAILED, state, shared.point, failure=failure, figures=figures)
        return replace(self._go_on(state, seen, shared, target, length_of_step), figures=figures)

    def _enough(self, shared: SharedState) -> float:
        """The tolerance, or the least residual that the arithmetic can show."""
        if shared.totals.integrates:
            return max(self.tolerance, self.rough_tolerance)
        information = shared.preconditioner.diagonal * shared.totals.rows
        rounding = 1e-15 * float((shared.point * information.sqrt()).norm())
        return max(self.tolerance, min(rounding, self.rough_tolerance))

    def _go_on(
        self,
        state: LineSearchState,
        seen: Observation,
        shared: SharedState,
        target: Tensor,
        length_of_step: float,
    ) -> Decision:
        """Measure the curvature, wait for c to catch up, or move towards the ``target``."""
        last = seen.request.task
        error = math.sqrt(shared.totals.rows * seen.totals.squared_unsent)
        waits = last != Task.BLOCK and not length_of_step > MARGIN * error
        outside = _share_outside_block(shared, target)
        block = working_set(shared) if max(state.missed, outside) > STALE else None
        if last != Task.BLOCK:
            task = state.schedule.task(shared, seen.objective, block, waits)
            if waits or task != Task.GRADIENT:
                return self._ask(state, shared.point, task, block if task == Task.BLOCK else None)

        # While a new block is due, the other zeros stay at zero, so that it stays small.
        on_kink = shared.regulariser.on_kink(shared.point)
        rest_can_stay = bool(on_kink.index_fill(1, shared.preconditioner.index, True).all())
        block_only = block is not None and rest_can_stay
        inside = math.sqrt(max(0, 1 - outside**2))
        if last == Task.BLOCK and inside <= WORTHWHILE:
            block_only = False  # the new block did not take in what wants to move
        if not 0 < length_of_step < math.inf or (block_only and inside <= WORTHWHILE):
            return self._ask(state, shared.point)
        return _moving(self._ask(state, shared.point), target, block_only)

    def _ask(
        self,
        state: LineSearchState,
        point: Tensor,
        task: Task = Task.GRADIENT,
        block: Tensor | None = None,
    ) -> Decision:
        """A round in which z stays where it is."""
        positions = None if block is None else wire.pack_positions(block, point.shape[1])
        seed = derive_seed(self.seed, state.rounds) % 2**31
        request = RoundRequest(task, seed, working_set=positions)
        return Decision(Status.RUNNING, state, point, request)


def _moving(decision: Decision, target: Tensor, block_only: bool) -> Decision:
    assert decision.request is not None
    request = replace(decision.request, step=decision.memory.step, block_only=block_only)
    return replace(decision, request=request, target=target)


def _share_outside_block(shared: SharedState, target: Tensor) -> float:
    preconditioner = shared.preconditioner
    move = target - shared.point
    outside = preconditioner.length(move.index_fill(1, preconditioner.index, 0))
    return outside / (preconditioner.length(move) or math.inf)


def _overshoot(seen: Observation, shared: SharedState) -> float:
    """The step as a multiple of the best one along its line, from the change in the slope.

    It stays exact where the objective's own changes are lost in rounding.
    """
    length = shared.preconditioner.length(seen.move) or 1e-150
    return max(seen.totals.curvature * seen.request.step / length**2, 1e-9)


def _shortened(
    state: LineSearchState, seen: Observation, accepted: SharedState
) -> LineSearchState | None:
    """With a shorter step if the round overflowed or raised the objective, and otherwise None."""
    tried = seen.request.step
    if not math.isfinite(seen.objective):
        return replace(state, step=state.step / (100 if tried else 2), missed=0.0)
    if not tried:
        return None
    rise = seen.objective - state.objective
    size = abs(state.objective) + 1
    overshoot = _overshoot(seen, accepted)
    # Where the slopes say that the step was sound, a small rise is rounding or an integral's error.
    slack = 1e-6 * size + 0.1 * accepted.totals.integrates / accepted.totals.rows
    if rise <= (slack if overshoot < 2 else 1e-12 * size):
        return None
    shortest = 0.1 if rise < size else 0.03
    return replace(state, step=tried * min(max(1 / overshoot, shortest), 0.5))


def _after_accepted(
    state: LineSearchState, seen: Observation, shared: SharedState
) -> LineSearchState:
    """What an accepted round says of the next step, and of the preconditioner."""
    schedule = state.schedule.after(seen, shared.totals.clients)
    state = replace(state, rounds=state.rounds + 1, schedule=schedule, objective=seen.objective)
    if seen.request.task == Task.BLOCK:
        return replace(state, step=min(1.0, 4 * state.step), missed=0.0)
    if not (tried := seen.request.step):
        return state
    overshoot = _overshoot(seen, shared)
    growth = GROWTH if tried > SHORT_STEP else GROWTH**4
    step = min(tried * min(max(1 / overshoot, 0.3), growth), LONGEST_STEP)
    missed = math.sqrt(seen.totals.unpredicted) / (
        shared.preconditioner.length(seen.move) or 1e-150
    )
    return replace(state, step=wire.rounded(step), missed=missed)
