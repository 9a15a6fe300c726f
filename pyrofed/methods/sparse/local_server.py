"""The server's side of rounds of local steps: their sizes, and backing off."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrofed.density.runs.initial import initial_point
from pyrofed.gaussians.noise import derive_seed
from pyrofed.methods.base import Outcome, Progress, Server
from pyrofed.methods.sparse import pacing, wire
from pyrofed.methods.sparse.flat_spots import second_start
from pyrofed.methods.sparse.local_steps import (
    PROBE,
    SURVEY,
    TRAIN,
    TRAIN_AND_PROBE,
    Common,
    LocalSteps,
    Steps,
)
from pyrofed.methods.sparse.opening import Opening, on_device, outcome_at
from pyrofed.methods.sparse.pacing import Pace
from pyrofed.methods.sparse.replies import Reply, figures_of
from pyrofed.methods.sparse.separation import Trajectory
from pyrofed.records import record
from pyrofed.solvers.regulariser import Regulariser
from pyrofed.solvers.scales import filled

#: Sharpness is probed in each of the first so many rounds, and then once in as many.
PROBE_PERIOD = 10
#: The preconditioner is renewed after this many rounds, and whenever their number has doubled.
FIRST_RENEWAL = 8


@record
class Walk:
    """What the server remembers."""

    common: Common
    pace: Pace
    #: The rounds of training so far, and since the last restart.
    rounds: int = 0
    since_restart: int = 0
    trajectory: Trajectory | None = None
    #: The request that waits while the test for an infinite estimate is made.
    paused: Steps | None = None

    @property
    def geometry(self) -> tuple[Regulariser, Tensor]:
        """The regulariser, and the diagonal of the preconditioner."""
        return self.common.regulariser, self.common.scales


@dataclass(frozen=True)
class LocalServer:
    iteration: LocalSteps
    #: The user's a and b, if any.
    lr: float | None
    server_lr: float | None
    tolerance: float
    is_noisy: bool
    preconditions: bool

    def sends(self, request: object) -> bool:
        probes = (PROBE, TRAIN_AND_PROBE) if self.lr is None else ()
        tasks = TRAIN, *probes, *[SURVEY] * self.preconditions
        return isinstance(request, Steps) and request.task in tasks

    def start(self, server: Server) -> Progress:
        prior = server.prior
        dtype = getattr(torch, prior.specification.dtype) if self.is_noisy else torch.float64
        start = initial_point(prior.sites, prior.shared, server.seed).to(dtype)[None]
        return self._open(server, Pace(start), 0, {})

    def _open(self, server: Server, pace: Pace, rounds: int, figures: dict[str, float]) -> Progress:
        start = pace.best_point
        task = SURVEY if self.preconditions else PROBE if self.lr is None else TRAIN
        opening = Opening.of(server, self.iteration.penalties, start)
        request = replace(self._request(server, pace, rounds, task), opening=opening)
        common = self.iteration.opened(request, server.prior.shared)
        walk = Walk(common, replace(pace, best_point=common.point), rounds)
        return Progress(request, outcome_at(common.point), walk, figures)

    def _request(self, server: Server, pace: Pace, rounds: int, task: int) -> Steps:
        sharpness, like = pace.sharpness or 1.0, pace.best_point
        anneals = self.lr is None or not self.is_noisy
        stalls = min(pace.stalls, pacing.NOISY_STALLS) if self.is_noisy else pace.stalls
        share = 0.5 ** (pace.caution + stalls * anneals)
        lr = (
            share * self.lr
            if self.lr
            else wire.rounded(share * pace.natural_step(not self.preconditions))
        )
        step = share * self.server_lr if self.server_lr else lr * self.iteration.steps
        seed = derive_seed(server.seed, rounds, pace.restarts, task) % 2**31
        width = 8 * like.element_size()
        return Steps(task, like.shape[1], width, seed, lr, wire.rounded(sharpness), step, b"")

    def step(self, server: Server, progress: Progress, total: Reply) -> Progress:
        walk, task, sums = progress.memory, progress.request.task, figures_of(total)
        common, pace = walk.common, walk.pace
        objective = sums.loss + float(common.regulariser.value(common.point)) / server.rows
        if sums.overflows or not pace.tolerates(objective):
            return self._back_off(server, walk)
        pace = pace.seeing(common.point, objective)
        if task in (PROBE, TRAIN_AND_PROBE):
            pace = pace.sensing(math.sqrt(max(0, sums.gauge)))
        figures = {"loss": objective, "restarts": pace.restarts}
        reported = outcome_at(common.point if pace.may_report(objective) else pace.best_point)
        if task in (SURVEY, PROBE):
            return self._after_survey(server, replace(walk, pace=pace), total, reported, figures)
        change = (on_device(total[1]) / server.clients).to(common.point)
        residual = _residual(common.informed(change), progress.request.step, sums.error)
        length = max(pacing.WINDOW, walk.rounds // 10)
        pace = pace.after_round(objective, residual, length, self.is_noisy)
        walk = Walk(common, pace, walk.rounds + 1, walk.since_restart + 1)
        figures |= {"residual": residual, "lr": progress.request.lr}
        return self._go_on(server, walk, change, reported, figures)

    def _go_on(
        self,
        server: Server,
        walk: Walk,
        change: Tensor,
        reported: Outcome,
        figures: dict[str, float],
    ) -> Progress:
        common, pace, residual = walk.common, walk.pace, figures["residual"]
        at_floor = self.is_noisy and pace.stalls >= pacing.NOISY_STALLS
        if (residual <= self.tolerance or at_floor) and not pace.is_second:
            curvature = common.scales * server.rows
            start = second_start(server, common.point, curvature, common.regulariser)
            if start is not None:
                again = self._open(server, Pace(start, is_second=True), walk.rounds, figures)
                return replace(again, outcome=reported)
        if residual <= self.tolerance:
            return Progress(None, outcome_at(common.point, converged=True), walk, figures)
        if not self.is_noisy and pace.stalls > 2 * pacing.NOISY_STALLS:
            failure = "the residual stopped falling, however short the steps. Is the model smooth?"
            return Progress(None, replace(reported, failure=failure), walk, figures)
        return self._move(server, walk, change, replace(reported, converged=at_floor), figures)

    def _after_survey(
        self, server: Server, walk: Walk, total: Reply, outcome: Outcome, figures: dict[str, float]
    ) -> Progress:
        if len(total) == 1:
            request = self._request(server, walk.pace, walk.rounds, TRAIN)
        else:
            walk = replace(walk, pace=replace(walk.pace, sharpness=None))
            request = self._request(server, walk.pace, walk.rounds, PROBE)
            request = replace(request, scales=wire.pack_magnitudes(filled(total[1][0])))
        common = self.iteration.advanced(walk.common, request)
        return Progress(request, outcome, replace(walk, common=common), figures)

    def _move(
        self,
        server: Server,
        walk: Walk,
        change: Tensor,
        outcome: Outcome,
        figures: dict[str, float],
    ) -> Progress:
        count, pace = walk.since_restart, walk.pace
        probes = self.lr is None and (count < PROBE_PERIOD or count % PROBE_PERIOD == 0)
        task = TRAIN_AND_PROBE if probes else TRAIN
        if self.lr is None and count >= FIRST_RENEWAL and count.bit_count() == 1:
            task = SURVEY if self.preconditions else task
            # A blow-up long ago says little about the loss here.
            is_long_ago = count > FIRST_RENEWAL * 2**pace.restarts
            pace = replace(pace, caution=max(0, pace.caution - is_long_ago))
        request = self._request(server, pace, walk.rounds, task)
        informed = walk.common.informed(change)
        if self.iteration.sends_point:
            change = informed.descended(informed.point, request.step)
        if not change.isfinite().all():
            return self._back_off(server, walk)
        pack = wire.pack_dense if self.iteration.sends_point else wire.pack_vector
        request = replace(request, vector=pack(change[0]))
        # The clients may have c only up to rounding, from z̃. The server keeps the exact one.
        common = replace(self.iteration.advanced(walk.common, request), control=informed.control)
        return Progress(request, outcome, replace(walk, common=common, pace=pace), figures)

    def _back_off(self, server: Server, walk: Walk) -> Progress:
        """Start again from the best point, with shorter steps and no control variates."""
        pace = walk.pace.after_blow_up()
        figures = {"loss": math.nan, "restarts": pace.restarts}
        if pace.caution <= pacing.MOST_HALVINGS:
            return self._open(server, pace, walk.rounds, figures)
        failure = "the loss blew up however short the steps were. Check the model and the data"
        return Progress(None, outcome_at(pace.best_point, failure=failure), walk, figures)


def _residual(common: Common, step: float, error: float) -> float:
    """A bound on the proximal-gradient residual, in about the units of a standard error."""
    moved = common.point - common.prox(common.descended(common.point, step), step)
    return math.sqrt(common.totals.rows) * (
        float((moved * common.scales.sqrt()).norm()) / step + error
    )
