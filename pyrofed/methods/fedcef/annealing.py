"""Steps without a line search: the user's, or ones set by the sharpness and halved at stalls."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrofed.gaussians.noise import derive_seed
from pyrofed.io.records import record
from pyrofed.methods.fedcef import wire
from pyrofed.methods.fedcef.best_point import BestPoint
from pyrofed.methods.fedcef.messages import RoundRequest, Task
from pyrofed.methods.fedcef.state import SharedState
from pyrofed.methods.fedcef.step_control import Decision, Observation, Status
from pyrofed.methods.minibatch.backoff import Backoff, UndoRule
from pyrofed.methods.start_search import NO_START

#: A self-chosen local step is this over the sharpness. A network's may be some times longer.
STEP_SHARE = 0.5
MOST_EXCESS = 6.0
#: The sharpness is measured in each of the first this many rounds, and then once in as many.
SHARPNESS_PERIOD = 10
#: The diagonal is measured again after this many rounds, and whenever their number has doubled.
FIRST_RENEWAL = 8
#: A step that the user gave can be far too long, so halvings escalate. After 60 it is nothing.
UNDO_RULE = UndoRule(escalates=True, recovery=1.0, most_in_a_row=math.inf, most_halvings=60)


@record("AnnealingState")
class AnnealingState:
    best: BestPoint
    backoff: Backoff
    #: The rounds of local steps so far, and since the last start.
    rounds: int
    since_start: int = 0
    #: The server step b.
    step: float = 0.0
    #: A running mean of the sharpness, and the lowest that it has been.
    sharpness: float | None = None
    flattest: float | None = None
    #: The present window's rounds, and its sums of objectives and of residuals.
    window: tuple[int, float, float] = (0, 0.0, 0.0)
    #: The lowest mean objective and residual of any earlier window.
    lowest: tuple[float, float] | None = None
    #: The windows that made no progress.
    stalls: int = 0


@dataclass(frozen=True)
class Annealing:
    seed: int
    #: The user's a and b, if any, and J.
    lr: float | None
    server_lr: float | None
    local_steps: int
    is_noisy: bool
    #: Whether to measure a diagonal preconditioner.
    preconditions: bool
    tolerance: float
    #: Progress is judged on windows of at least this many rounds, whose means average out noise.
    window: int = 50
    #: Under minibatches a window has stalled unless it gains this many nats a row, which is too
    #: little to show in predictions, or brings the residual down to this share of its lowest.
    least_gain: float = 0.002
    least_shrinkage: float = 0.7
    #: After this many stalls the step is 32 times shorter, and what is left is the noise floor.
    noisy_stalls: int = 5
    #: On all rows there is no such floor, so a smooth loss cannot stall this often.
    most_stalls: int = 10

    @property
    def tasks(self) -> tuple[Task, ...]:
        """The last is the one with which a fit starts."""
        sharpness = (Task.GRADIENT_AND_SHARPNESS, Task.SHARPNESS) if self.lr is None else ()
        return Task.GRADIENT, *sharpness, *((Task.DIAGONAL,) if self.preconditions else ())

    def start(self, point: Tensor, rounds: int) -> Decision:
        return self._from_best_point(AnnealingState(BestPoint(point), Backoff(), rounds))

    def _from_best_point(self, state: AnnealingState) -> Decision:
        point = state.best.point
        state, request = self._request(state, self.tasks[-1], moves=False)
        return Decision(Status.STARTING, state, point, request, target=point)

    def reject(
        self, state: AnnealingState, seen: Observation, accepted: SharedState | None
    ) -> Decision | None:
        best = math.inf if state.best.objective is None else state.best.objective
        if -math.inf < seen.objective < UNDO_RULE.limit(torch.tensor(best)):
            return None
        backoff = UNDO_RULE.after_bad(state.backoff)
        state = replace(state, backoff=backoff, since_start=0, sharpness=None, window=(0, 0.0, 0.0))
        figures = {"loss": math.nan, "restarts": backoff.undone}
        if not UNDO_RULE.gives_up(backoff):
            return replace(self._from_best_point(state), figures=figures)
        failure = "the loss blew up however short the steps were. Check the model and the data"
        if state.best.objective is None:
            failure = NO_START + (". Or lower `lr`" if self.lr else "")
        return Decision(Status.FAILED, state, state.best.point, failure=failure, figures=figures)

    def decide(self, state: AnnealingState, seen: Observation, shared: SharedState) -> Decision:
        last = seen.request.task
        if state.best.is_beaten_by(seen.objective):
            state = replace(state, backoff=UNDO_RULE.after_good(state.backoff))
        state = replace(state, best=state.best.after_round(shared.point, seen.objective))
        point = state.best.estimate(shared.point, seen.objective)
        figures = {"loss": seen.objective, "restarts": state.backoff.undone}
        if last in (Task.SHARPNESS, Task.GRADIENT_AND_SHARPNESS):
            state = _with_sharpness(state, math.sqrt(max(0, seen.totals.curvature)))
        if last in (Task.SHARPNESS, Task.DIAGONAL):
            state = replace(state, sharpness=None) if last == Task.DIAGONAL else state
            task = Task.SHARPNESS if last == Task.DIAGONAL else Task.GRADIENT
            state, request = self._request(state, task, moves=False)
            return Decision(Status.RUNNING, state, point, request, figures=figures)

        error = math.sqrt(shared.totals.rows) * seen.totals.unsent
        residual = shared.full_step(state.step)[1] + error
        figures |= {"residual": residual, "lr": seen.request.lr}
        state = self._counted(state, seen.objective, residual)
        if residual <= self.tolerance:
            return Decision(Status.CONVERGED, state, shared.point, figures=figures)
        if not self.is_noisy and state.stalls > self.most_stalls:
            failure = "the residual stopped falling, however short the steps. Is the model smooth?"
            return Decision(Status.FAILED, state, point, failure=failure, figures=figures)
        is_at_floor = self.is_noisy and state.stalls >= self.noisy_stalls
        state, request = self._request(*self._next_task(state), moves=True)
        status = Status.AT_NOISE_FLOOR if is_at_floor else Status.RUNNING
        return Decision(status, state, point, request, figures=figures)

    def _counted(self, state: AnnealingState, objective: float, residual: float) -> AnnealingState:
        """After one more round of the window, which is judged when it is full."""
        count = state.window[0] + 1
        sums = state.window[1] + objective, state.window[2] + residual
        is_full = count >= max(self.window, state.rounds // 10)
        state = replace(state, rounds=state.rounds + 1, since_start=state.since_start + 1)
        if not is_full:
            return replace(state, window=(count, *sums))
        objective, residual = (total / count for total in sums)
        lowest = state.lowest or (math.inf, math.inf)
        gain = self.least_gain if self.is_noisy else 1e-12
        shrinkage = self.least_shrinkage if self.is_noisy else 1.0
        has_progressed = objective < lowest[0] - gain or residual < shrinkage * lowest[1]
        return replace(
            state,
            window=(0, 0.0, 0.0),
            lowest=(min(objective, lowest[0]), min(residual, lowest[1])),
            stalls=state.stalls + (not has_progressed),
        )

    def _next_task(self, state: AnnealingState) -> tuple[AnnealingState, Task]:
        if self.lr is not None:
            return state, Task.GRADIENT
        count = state.since_start
        backoff = state.backoff
        is_renewal = count >= FIRST_RENEWAL and count.bit_count() == 1
        if is_renewal and count > FIRST_RENEWAL * 2**backoff.undone:
            # A blow-up long ago says little about the loss here.
            state = replace(state, backoff=UNDO_RULE.recovered(backoff))
        if is_renewal and self.preconditions:
            return state, Task.DIAGONAL
        is_due = count < SHARPNESS_PERIOD or count % SHARPNESS_PERIOD == 0
        return state, Task.GRADIENT_AND_SHARPNESS if is_due else Task.GRADIENT

    def _request(
        self, state: AnnealingState, task: Task, moves: bool
    ) -> tuple[AnnealingState, RoundRequest]:
        stalls = state.stalls
        sharpness = state.sharpness or 1.0
        if self.is_noisy:
            stalls = min(stalls, self.noisy_stalls) if self.lr is None else 0
        share = state.backoff.step_factor * 0.5**stalls
        # A network's curvature rises to meet any step, so the step falls only by the rise's root.
        excess = 1 if self.preconditions else math.sqrt(sharpness / (state.flattest or sharpness))
        natural = STEP_SHARE * min(excess, MOST_EXCESS) / sharpness
        lr = share * self.lr if self.lr else wire.rounded(share * natural)
        step = share * self.server_lr if self.server_lr else lr * self.local_steps
        seed = derive_seed(self.seed, state.rounds, state.backoff.undone, int(task)) % 2**31
        request = RoundRequest(task, seed, step if moves else 0, lr, wire.rounded(sharpness))
        return replace(state, step=step), request


def _with_sharpness(state: AnnealingState, measured: float) -> AnnealingState:
    """The running mean follows a rise faster than a fall, since a long step does more harm."""
    if not measured > 0:
        return replace(state, sharpness=state.sharpness or 1.0)
    old = state.sharpness or measured
    new = old * (measured / old) ** (0.5 if measured > old else 0.25)
    return replace(state, sharpness=new, flattest=min(new, state.flattest or new))
