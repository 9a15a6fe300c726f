"""The rounds of every method whose clients train on minibatches.

A method supplies `train` and `combine`. This module chooses who takes part, and undoes bad rounds.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyrofed.errors import require_count, require_positive
from pyrofed.gaussians.families import DiagonalGaussian
from pyrofed.gaussians.noise import derive_seed, permutation
from pyrofed.io.records import map_tensors, record
from pyrofed.methods.minibatch.backoff import UndoRule
from pyrofed.methods.minibatch.constant import WORSE, Errors, compared_outcomes
from pyrofed.methods.minibatch.iterates import Consensus, RoundTotal, Trained
from pyrofed.methods.minibatch.loss_monitor import LossMonitor, LossReport
from pyrofed.methods.minibatch.messages import Check, TrainingRound, in_dtype
from pyrofed.methods.minibatch.standardising import NOTE, standard_units
from pyrofed.methods.minibatch.survey import Survey
from pyrofed.methods.protocol import EVERY_EXCHANGE, Outcome, Progress, Server
from pyrofed.methods.stages import FinalCheck, Method, Rounds, Stage
from pyrofed.methods.start_search import NO_START, StartProposal, StartSearch
from pyrofed.model.runs.initial import initial_point
from pyrofed.training.minibatch.minibatches import Batching
from pyrofed.training.minibatch.units import Units
from pyrofed.training.trainer import Group

#: For each client, in a fit without a budget.
MAX_ROUNDS = 500


class Action(Enum):
    """What the server does about a round."""

    ACCEPT = auto()
    #: The clients' training went wrong. They repeat the round with half the step.
    REPEAT = auto()
    #: The server's own point was bad. All go back to the one before, without duals.
    RESTART = auto()


@record(
    "Course",
    renamed={"monitor": "watch", "rounds": "number"},
    dropped=("checks",),
    added=("units", "standard", "link"),
)
class TrainingState:
    """What the server remembers."""

    consensus: Consensus
    #: The last Gaussian at which the clients' loss was within its limit.
    trusted: DiagonalGaussian
    monitor: LossMonitor
    #: Those that were accepted.
    rounds: int
    #: Those of all the Gaussians here, if they are not the model's own.
    units: Units | None = None
    #: The result, in those units.
    standard: DiagonalGaussian | None = None
    #: If messages are compressed: what the two sides have heard of each other.
    link: Any = None


@dataclass(frozen=True, kw_only=True)
class LocalTraining(Method):
    """A method in which each round is some epochs of minibatch steps on each client.

    Args:
        epochs: Passes over a client's rows in each round.
        batch_size: The most rows in a minibatch.
        participation: The fraction of clients, drawn afresh, that take part in a round.
        tolerance: A fit has converged once ten rounds lower the loss by less, in nats a row.
    """

    epochs: int = 10
    batch_size: int = 32
    participation: float = 1.0
    tolerance: float = 0.005

    point: ClassVar[bool] = True
    request_types: ClassVar = (TrainingRound, Check, StartProposal)
    undo_rule: ClassVar[UndoRule] = UndoRule()
    #: Whether clients count the prior in their losses. Otherwise the server does.
    prior_on_clients: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size"):
            require_count(name, getattr(self, name))
        require_positive("participation", self.participation, most=1)
        require_positive("tolerance", self.tolerance)

    # What a method supplies.

    @abstractmethod
    def train(self, group: Group, state: Any, request: TrainingRound) -> Trained:
        """The clients' step."""

    @abstractmethod
    def combine(self, server: Server, old: Consensus, replies: RoundTotal) -> Consensus:
        """The server's step."""

    @abstractmethod
    def first_iterate(self, server: Server, start: Tensor) -> Consensus: ...

    def restart_iterate(self, server: Server, trusted: DiagonalGaussian) -> Consensus:
        """The iterate from which to go on, once clients have dropped their states."""
        return self.first_iterate(server, trusted.loc)

    def initial_state(self, zeros: Tensor) -> Any:
        """The state of clients that have not trained yet, from zeros of shape (clients, dim)."""
        return None

    def contribution_form(self, zeros: Tensor) -> Any:
        """The shapes of `Trained.contribution` for one client, from zeros of shape (1, dim)."""
        return zeros

    def result(self, server: Server, new: Consensus, request: TrainingRound) -> DiagonalGaussian:
        """The Gaussian that the user gets."""
        return new.shared

    @property
    def standardises(self) -> bool:
        """Whether a network trains in standard units if its data needs that."""
        return False

    def notes(self, server: Server) -> tuple[str, ...]:
        """What a reader of the result must know."""
        return ()

    def step_schedule(self, rounds: int) -> float:
        """What step sizes are multiplied by after this many rounds."""
        return 1.0

    @property
    def simulates(self) -> bool:
        """Whether `train` draws outcomes from the model."""
        return False

    # The server's side, which all methods share.

    def stages(self, rounds: int | None) -> list[Stage]:
        return [Rounds(rounds), FinalCheck(self._final_check)]

    @property
    def batching(self) -> Batching:
        return Batching(self.batch_size, self.prior_on_clients)

    def max_rounds(self, server: Server) -> int:
        return round(MAX_ROUNDS / self.participation)

    def start(self, server: Server) -> Progress:
        start = initial_point(server.prior.sites, server.prior.shared, server.seed)[None]
        consensus = self.first_iterate(server, start)
        trusted = DiagonalGaussian(start, consensus.shared.precision)
        state = TrainingState(consensus, trusted, LossMonitor(), 0)
        first = self._next_round(server, state, trusted)
        survey = Survey.of(server.prior) if self.standardises else None
        return replace(first, request=replace(first.request, survey=survey))

    def server_step(self, server: Server, progress: Progress, total: Any) -> Progress:
        if survey := getattr(progress.request, "survey", None):
            state = progress.memory
            found = standard_units(server.prior, survey, total[2], state.trusted.loc)
            if found is not None:
                units, start = found
                trusted = replace(state.trusted, loc=start)
                return self._restart(server, replace(state, units=units), trusted, halve=False)
        return StartSearch(self._step, self._failed_start, self._start_at)(server, progress, total)

    def _failed_start(self, progress: Progress, total: Any) -> Tensor | None:
        if progress.memory.rounds or total[0].excess_before <= 0:
            return None
        return progress.outcome.gaussian.loc

    def _start_at(self, server: Server, first: Progress, point: Tensor) -> Progress:
        state = first.memory
        if torch.equal(point, first.outcome.gaussian.loc):
            # The search is in float64, and can find no fault with a start that fails in float32.
            outcome = replace(first.outcome, failure=NO_START)
            return replace(first, request=None, outcome=outcome)
        moved = replace(state.trusted, loc=point)
        return self._restart(server, replace(state, units=None), moved, halve=False)

    def _step(self, server: Server, progress: Progress, total: Any) -> Progress:
        state = progress.memory
        current = state.standard or progress.outcome.gaussian
        rule = self.undo_rule
        if isinstance(progress.request, Check):
            excess, errors = total if progress.request.outcomes else (total, {})
            if excess <= 0:
                return _unless_worse(self._next_round(server, state, current), errors)
            return self._restart(server, state, state.trusted)
        losses, contribution = map_tensors(Tensor.double, total[:2])
        clients = self._participant_count(server)
        replies = RoundTotal(progress.request, contribution, clients, float(losses.rows))
        action, new = self._judge(server, state, losses, replies)
        match action:
            case Action.ACCEPT:
                monitor = rule.recovered(rule.after_good(state.monitor))
                monitor = monitor.updated(losses, self.tolerance)
                state = TrainingState(new, current, monitor, state.rounds + 1, state.units)
                return self._next_round(server, state, self.result(server, new, progress.request))
            case Action.REPEAT:
                state = replace(state, monitor=rule.after_bad(state.monitor))
                return replace(self._next_round(server, state, current), undo=progress.undo + 1)
            case Action.RESTART:
                return self._restart(server, state, state.trusted)

    def _judge(
        self, server: Server, state: TrainingState, losses: LossReport, replies: RoundTotal
    ) -> tuple[Action, Consensus]:
        """What to do, and the iterate that stands. A NaN fails each test of the losses."""
        old = state.consensus
        if not losses.excess_before <= 0:
            return Action.RESTART, old
        new = self.combine(server, old, replies)
        if losses.excess_after <= 0 and new.shared.valid:
            return Action.ACCEPT, new
        return Action.REPEAT, old

    def _restart(
        self, server: Server, state: TrainingState, trusted: DiagonalGaussian, halve: bool = True
    ) -> Progress:
        """Clients forget every exchange so far, and with it their duals and their last losses."""
        monitor = replace(self.undo_rule.after_bad(state.monitor, halve), total=0.0, rows=0.0)
        consensus = self.restart_iterate(server, trusted)
        state = replace(state, consensus=consensus, trusted=trusted, monitor=monitor)
        return replace(self._next_round(server, state, trusted), undo=EVERY_EXCHANGE)

    def _next_round(
        self, server: Server, state: TrainingState, result: DiagonalGaussian
    ) -> Progress:
        monitor = state.monitor
        consensus = state.consensus
        figures = {"loss": monitor.loss, "undone": monitor.undone}
        # Only a point that the final check will try can count as converged.
        converged = monitor.converged and not monitor.undone_in_a_row
        outcome = Outcome(result, converged, notes=self.notes(server))
        state = replace(state, standard=None if state.units is None else result)
        if state.units is not None:
            result = state.units.gaussian(server.prior.shared, result)
            outcome = replace(outcome, gaussian=result, notes=(*outcome.notes, NOTE))
        if self.undo_rule.gives_up(monitor):
            failure = (
                f"the loss blew up in {monitor.undone_in_a_row} rounds in a row, although the "
                "step was halved each time. Standardise the data, and check the settings"
            )
            return Progress(None, replace(outcome, failure=failure), state, figures)
        request = TrainingRound(
            loc=consensus.shared.loc,
            precision=None if self.prior_on_clients else consensus.shared.precision,
            start=consensus.start,
            turns=state.rounds * self.participation,
            seed=derive_seed(server.seed, state.rounds, monitor.undone),
            clients=server.clients,
            rows=server.rows,
            temperature=self.temperature_for(server.rows, server.dim),
            step_factor=self.step_schedule(state.rounds) * monitor.step_factor,
            stalls=monitor.stalls * self.participation,
        )
        participants = self._participants(server, request.seed)
        request = replace(in_dtype(request, _dtype(server)), units=state.units)
        return Progress(request, outcome, state, figures, participants)

    def _final_check(self, server: Server, progress: Progress) -> Progress | None:
        """An exchange to end on, unless ``progress`` holds a point that clients have tried."""
        state = progress.memory
        if progress.request is None or state.monitor.undone_in_a_row or not state.rounds:
            return None
        trusted = state.trusted.loc
        if state.units is not None:
            trusted = state.units.point(server.prior.shared, trusted[0])[None]
        outcomes = compared_outcomes(server.prior) if progress.outcome.converged else None
        request = Check(progress.outcome.gaussian.loc, trusted, server.rows, outcomes or None)
        return replace(progress, request=in_dtype(request, _dtype(server)))

    def _participant_count(self, server: Server) -> int:
        return max(1, round(self.participation * server.clients))

    def _participants(self, server: Server, seed: int) -> tuple[int, ...] | None:
        count = self._participant_count(server)
        if count == server.clients:
            return None
        order = permutation(server.clients, derive_seed(seed, "participants"))
        return tuple(sorted(order[:count].tolist()))


def _unless_worse(progress: Progress, errors: dict[str, Errors]) -> Progress:
    """A loss that has stopped falling may only be stuck."""
    for name, sums in errors.items():
        if sums.is_worse_than_constant:
            outcome = replace(progress.outcome, converged=False, failure=WORSE.format(name))
            return replace(progress, request=None, outcome=outcome)
    return progress


def _dtype(server: Server) -> torch.dtype:
    """The type in which clients train."""
    return getattr(torch, server.prior.specification.dtype)
