"""The server's round: take in the replies, let the step control decide, and send a request."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrofed.gaussians.families import DiagonalGaussian
from pyrofed.io.records import record
from pyrofed.methods.fedcef import client, curvature, wire
from pyrofed.methods.fedcef.annealing import AnnealingState
from pyrofed.methods.fedcef.flat_spots import is_saddle, second_start
from pyrofed.methods.fedcef.iteration import FedCEFIteration
from pyrofed.methods.fedcef.line_search import LineSearch, LineSearchState
from pyrofed.methods.fedcef.messages import Reply, RoundRequest, RoundTotals, StartingPoint, Task
from pyrofed.methods.fedcef.regularisers import check_penalised_sites, laplace_priors
from pyrofed.methods.fedcef.separation import LineRequest, Trajectory, diagnose, lines_to_test
from pyrofed.methods.fedcef.state import SharedState, Totals
from pyrofed.methods.fedcef.step_control import Decision, Observation, Status, StepControl
from pyrofed.methods.protocol import Outcome, Progress, Server
from pyrofed.model.runs.initial import initial_point
from pyrofed.solvers.scales import filled


@record("AcceptedRound")
class AcceptedRound:
    """The server's state after a round, and what clients must hear to reach the same one."""

    shared: SharedState
    #: The mean of the H_k.
    curvature: Tensor
    #: Δ, and a new part of the preconditioner.
    change: Tensor | None = None
    diagonal: bytes | None = None
    block: bytes | None = None


@record("ServerState", added=["is_resumed"])
class ServerState:
    #: Where the pending request takes everyone.
    sent: SharedState
    steps: LineSearchState | AnnealingState
    accepted: AcceptedRound | None = None
    #: None once an infinite estimate has been found, and for a network, which is not tested.
    trajectory: Trajectory | None = None
    #: The request that waits during that test.
    paused: RoundRequest | None = None
    #: After a second start: the objective and the point at which the fit would have ended.
    earlier_end: tuple[float, Tensor] | None = None
    #: Whether it goes on from the mode under another penalty, which was tested for a flat spot.
    is_resumed: bool = False


def failed_start(progress: Progress, total: Reply) -> Tensor | None:
    start = progress.request.start
    if start is not None and start.is_from_priors and RoundTotals.of(total).unsound_starts:
        return progress.outcome.gaussian.loc
    return None


@dataclass(frozen=True)
class FedCEFServer:
    server: Server
    iteration: FedCEFIteration
    step_control: StepControl
    is_noisy: bool
    is_network: bool
    #: Whether the downlink's vector is written in full even where it is mostly zero.
    sends_dense: bool = False
    #: A second start is followed by another if it gains this many nats. Less is the same mode.
    least_gain: float = 1e-3
    #: Slow fits on all rows are tested for an infinite estimate after this many rounds, and at
    #: each doubling. Quicker fits, and those on minibatches, are tested when they end.
    first_test: int = 128

    @property
    def dtype(self) -> torch.dtype:
        name = self.server.prior.specification.dtype if self.is_noisy else "float64"
        return getattr(torch, name)

    def start(self) -> Progress:
        is_central = self.iteration.has_line_search
        point = self.server.prior.centre[None] if is_central else self._scattered_point()
        progress = self.start_at(point)
        start = replace(progress.request.start, is_from_priors=True)
        return replace(progress, request=replace(progress.request, start=start))

    def start_at(self, point: Tensor) -> Progress:
        progress = self._send(None, self.step_control.start(point.to(self.dtype), 0))
        trajectory = None if self.is_network else Trajectory(progress.outcome.gaussian.loc)
        return replace(progress, memory=replace(progress.memory, trajectory=trajectory))

    def resume(self, progress: Progress, factor: float) -> Progress:
        """Go on from a line search that has converged, with the regulariser times ``factor``.

        Clients keep their control variates and curvatures, and are told the factor apart.
        """
        state: ServerState = progress.memory
        assert isinstance(self.step_control, LineSearch) and state.accepted is not None
        assert isinstance(state.steps, LineSearchState)
        shared = state.accepted.shared
        penalty = float(shared.regulariser.value(shared.point)) / self.server.rows
        objective = state.steps.objective + (factor - 1) * penalty
        accepted = replace(state.accepted, shared=shared.strengthened(factor))
        decision = self.step_control.resume(state.steps, accepted.shared, objective)
        return self._send(ServerState(state.sent, state.steps, accepted, is_resumed=True), decision)

    def _scattered_point(self) -> Tensor:
        prior = self.server.prior
        return initial_point(prior.sites, prior.shared, self.server.seed)[None]

    def step(self, progress: Progress, total: Reply) -> Progress:
        state: ServerState = progress.memory
        totals = RoundTotals.of(total)
        sent = state.sent
        objective = totals.loss + float(sent.regulariser.value(sent.point)) / self.server.rows
        is_finite = not totals.overflows and all(part.isfinite().all() for part in total)
        objective = objective if is_finite else math.nan
        before = None if state.accepted is None else state.accepted.shared
        move = sent.point - (before or sent).point
        seen = Observation(progress.request, totals, sent.point, move, objective)
        decision = self.step_control.reject(state.steps, seen, before)
        if decision is None:
            accepted = self._accept(state, seen, total[1:])
            decision = self.step_control.decide(state.steps, seen, accepted.shared)
            state, decision = self._leave_flat_spot(
                replace(state, accepted=accepted), seen, decision
            )
        undo = progress.undo + 1 if decision.status is Status.UNDOING else 0
        return self._tracked(replace(self._send(state, decision), undo=undo))

    def _accept(self, state: ServerState, seen: Observation, payload: Reply) -> AcceptedRound:
        sent = state.sent
        task = seen.request.task
        index = sent.preconditioner.index
        control = sent.control
        mean_curvature = torch.zeros(0, 0) if state.accepted is None else state.accepted.curvature
        means = [(part / self.server.clients).to(sent.point) for part in payload]
        if len(index):
            control = control.index_add(1, index, seen.move[:, index] @ mean_curvature)
        change = diagonal = block = None
        if task == Task.DIAGONAL:
            diagonal = wire.pack_magnitudes(filled(payload[0][0]))
        elif task == Task.BLOCK:
            positions = seen.request.positions
            control = control.index_copy(1, positions, means[0])
            mean_curvature = curvature.unwhitened(sent, positions, means[1][0])
            informed = replace(sent, control=control)
            block = curvature.new_block(informed, positions, means[1][0], seen.objective)
        elif task != Task.SHARPNESS:
            change = means[0]
            control = sent.preconditioner.add_whitened(control, change)
        shared = sent.preconditioned(diagonal, block)
        if block is not None:
            # Clients need c again on the entries that leave the block.
            change = (control - shared.control) / shared.preconditioner.diagonal.sqrt()
        if change is not None:
            shared = self.iteration.server_step(shared, change)
        index = shared.preconditioner.index
        shared = replace(shared, control=shared.control.index_copy(1, index, control[:, index]))
        return AcceptedRound(shared, mean_curvature, change, diagonal, block)

    def _leave_flat_spot(
        self, state: ServerState, seen: Observation, decision: Decision
    ) -> tuple[ServerState, Decision]:
        """A slope also vanishes at points that are no mode. From those, the fit starts again."""
        assert state.accepted is not None
        shared = state.accepted.shared
        rounds = decision.memory.rounds
        # A line search starts at the priors' centre, and its second round brings the gradient.
        has_first_gradient = self.iteration.has_line_search and rounds == 2
        if has_first_gradient and is_saddle(self.server, shared.control[0]):
            return state, self.step_control.start(self._scattered_point(), rounds)
        # A line search can also get stuck on its way out of such a spot. It gets one more start.
        is_stuck = self.iteration.has_line_search and decision.status is Status.FAILED
        has_ended = decision.status in (Status.CONVERGED, Status.AT_NOISE_FLOOR)
        if not (has_ended or (is_stuck and state.earlier_end is None)) or state.is_resumed:
            return state, decision
        if state.earlier_end is not None:
            gain = (state.earlier_end[0] - seen.objective) * self.server.rows
            if self.is_noisy or 0 <= gain < self.least_gain:
                return state, decision
            if gain < 0:
                return state, replace(decision, point=state.earlier_end[1])
        information = shared.preconditioner.diagonal * self.server.rows
        start = second_start(self.server, shared.point, information, shared.regulariser)
        if start is None:
            return state, decision
        state = replace(
            state, earlier_end=(math.inf if is_stuck else seen.objective, decision.point)
        )
        again = self.step_control.start(start, rounds)
        return state, replace(again, point=decision.point, figures=decision.figures)

    def _send(self, state: ServerState | None, decision: Decision) -> Progress:
        request = decision.request
        if request is not None:
            request = replace(request, dim=decision.point.shape[1], bits=8 * self.dtype.itemsize)
            if decision.status is Status.STARTING:
                request, sent = self._first_request(request, decision)
                state = replace(state or ServerState(sent, decision.memory), accepted=None)
            else:
                assert state is not None and state.accepted is not None
                request, sent = self._next_request(request, decision, state.accepted)
            state = replace(state, sent=sent, steps=decision.memory)
        assert state is not None
        point = state.sent.regulariser.boxed(decision.point).double()
        converged = decision.status in (Status.CONVERGED, Status.AT_NOISE_FLOOR)
        gaussian = DiagonalGaussian(point, torch.ones_like(point))
        outcome = Outcome(gaussian, converged, decision.failure)
        return Progress(request, outcome, state, decision.figures)

    def _first_request(
        self, request: RoundRequest, decision: Decision
    ) -> tuple[RoundRequest, SharedState]:
        server = self.server
        assert decision.target is not None
        check_penalised_sites(server.prior, self.iteration.penalties)
        laplace = laplace_priors(server.prior)
        totals = Totals(server.rows, server.clients, tuple(laplace), server.integrates)
        start = StartingPoint(totals, laplace, wire.pack_vector(decision.target[0]))
        request = replace(request, start=start)
        return request, client.first_state(self.iteration, request, server.prior.shared)

    def _next_request(
        self, request: RoundRequest, decision: Decision, accepted: AcceptedRound
    ) -> tuple[RoundRequest, SharedState]:
        request = replace(request, diagonal=accepted.diagonal, block=accepted.block)
        shared = accepted.shared
        change = accepted.change
        if change is None and not request.step:
            return request, shared
        index = shared.preconditioner.index
        vector = (
            torch.zeros_like(shared.point) if change is None else change.index_fill(1, index, 0)
        )
        if decision.target is not None:
            vector[:, index] = decision.target[:, index]
        pack = wire.pack_dense if self.sends_dense else wire.pack_vector
        request = replace(request, vector=pack(vector[0]))
        return request, client.moved(self.iteration, shared, request, vector)

    def _tracked(self, progress: Progress) -> Progress:
        state: ServerState = progress.memory
        if state.trajectory is None or state.accepted is None:
            return progress
        diagonal = state.accepted.shared.preconditioner.diagonal
        trajectory = state.trajectory.extended(progress.outcome.gaussian.loc, diagonal)
        progress = replace(progress, memory=replace(state, trajectory=trajectory))
        is_due = trajectory.rounds >= self.first_test and trajectory.rounds.bit_count() == 1
        if is_due and progress.request is not None and not self.is_noisy:
            return self.test_for_separation(progress) or progress
        return progress

    def test_for_separation(self, progress: Progress) -> Progress | None:
        """An exchange that tests whether the estimate is infinite, if it may be."""
        state = progress.memory
        point = progress.outcome.gaussian.loc
        if isinstance(progress.request, LineRequest):
            return progress
        if state is None or state.trajectory is None:
            return None
        lines = lines_to_test(self.server.prior, state.sent.regulariser, state.trajectory, point)
        if lines is None:
            return None
        return replace(progress, request=lines, memory=replace(state, paused=progress.request))

    def after_test(self, progress: Progress, total: Reply) -> Progress:
        state = replace(progress.memory, paused=None)
        failure = diagnose(self.server, progress.request, total[0], self.dtype)
        if failure is None:
            return replace(progress, request=progress.memory.paused, memory=state, undo=0)
        outcome = replace(progress.outcome, converged=False, failure=failure)
        return Progress(None, outcome, replace(state, trajectory=None), progress.figures)
