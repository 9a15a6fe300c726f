"""What all methods share whose clients train on minibatches: participation, and undoing rounds."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyrofed.errors import require_count, require_positive
from pyrofed.gaussians.families import DiagonalGaussian
from pyrofed.gaussians.noise import derive_seed, permutation
from pyrofed.io.records import T, map_tensors, sum_trees
from pyrofed.methods.minibatch import loss_monitor as watch
from pyrofed.methods.minibatch.messages import (
    Check,
    Consensus,
    RoundTotal,
    Trained,
    TrainingRound,
    TrainingState,
)
from pyrofed.methods.protocol import Outcome, Progress, Server, over_clients
from pyrofed.methods.stages import FinalCheck, Method, Rounds, Stage
from pyrofed.model.runs.initial import initial_point
from pyrofed.training.epochs import Epochs
from pyrofed.training.minibatch.minibatches import Batching, Minibatches
from pyrofed.training.trainer import Group, Session

MAX_ROUNDS = 500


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
    request_types: ClassVar = (TrainingRound, Check)
    #: Whether clients count the prior in their losses. Otherwise the server does.
    prior_on_clients: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size"):
            require_count(name, getattr(self, name))
        require_positive("participation", self.participation, most=1)
        require_positive("tolerance", self.tolerance)

    @abstractmethod
    def open(self, server: Server, start: Tensor) -> Consensus:
        """The first iterate, for clients without state."""

    @abstractmethod
    def blank(self, zeros: Tensor) -> Any:
        """The state of clients that have not trained yet, from zeros of shape (clients, dim)."""

    @abstractmethod
    def train(self, group: Group, state: Any, request: TrainingRound) -> Trained: ...

    @abstractmethod
    def combine(self, server: Server, old: Consensus, turnout: RoundTotal) -> Consensus:
        """The next iterate."""

    def contribution_form(self, zeros: Tensor) -> Any:
        """The shapes of `Trained.contribution` for one client, from zeros of shape (1, dim)."""
        return zeros

    def reopen(self, server: Server, trusted: DiagonalGaussian) -> Consensus:
        """The iterate from which to go on, once clients have dropped their states."""
        return self.open(server, trusted.loc)

    def shrinkage(self, turnout: RoundTotal) -> float:
        """Below 1, the fit begins again from its start, and that start's spread, times this."""
        return 1.0

    def reported(
        self, server: Server, consensus: Consensus, request: TrainingRound
    ) -> DiagonalGaussian:
        return consensus.reported

    @property
    def simulates(self) -> bool:
        """Whether `train` draws outcomes from the model."""
        return False

    def pace(self, number: int) -> float:
        """The schedule of the step size over rounds."""
        return 1.0

    def stages(self, rounds: int | None) -> list[Stage]:
        return [Rounds(rounds), FinalCheck(self.check)]

    @property
    def batching(self) -> Batching:
        return Batching(self.batch_size, self.prior_on_clients)

    def participants(self, clients: int) -> int:
        return max(1, round(self.participation * clients))

    def max_rounds(self, server: Server) -> int:
        return round(MAX_ROUNDS / self.participation)

    def start(self, server: Server) -> Progress:
        start = initial_point(server.prior.sites, server.prior.shared, server.seed)[None]
        consensus = self.open(server, start)
        trusted = DiagonalGaussian(start, consensus.shared.precision)
        return self._progress(
            server, TrainingState(consensus, trusted, watch.LossMonitor(), 0), trusted
        )

    def client_step(
        self, likelihood: Minibatches, state: Any, request: TrainingRound | Check
    ) -> tuple[Any, Any]:
        """The replies come summed already: one for each client would be many times the model."""
        request = map_tensors(lambda tensor: tensor.to(likelihood.dtype), request)
        seed = 0 if isinstance(request, Check) else request.seed
        session = Session(Epochs(self.epochs), seed, request.loc, likelihood.workspaces)
        groups = list(session.groups(likelihood.holdings(request.rows)))
        if isinstance(request, Check):
            with session.running(groups) as mapper:
                return state, sum_trees(mapper(partial(_excess, request), groups))
        if state is None:
            zeros = request.loc.new_zeros(()).expand(len(likelihood), request.loc.shape[1])
            state = watch.LastLoss(zeros[:, :1], zeros[:, :1]), self.blank(zeros)
        new_state = map_tensors(lambda tensor: tensor.new_empty(tensor.shape), state)

        def advance(group: Group) -> Any:
            lanes = torch.tensor(group.positions)
            own, replies = self._group_step(group, map_tensors(itemgetter(lanes), state), request)
            map_tensors(lambda whole, part: whole.index_copy_(0, lanes, part), new_state, own)
            return over_clients(replies)

        with session.running(groups, self.simulates) as mapper:
            return new_state, sum_trees(mapper(advance, groups))

    def _group_step(self, group: Group, state: Any, request: TrainingRound) -> tuple[Any, Any]:
        last, own = state
        before = group.losses(group.each(request.point))
        trained = self.train(group, own, request)
        last, losses = watch.report(last, group.rows, before, group.losses(trained.mean))
        return (last, trained.state), (losses, trained.contribution)

    def reply_form(self, server: Server, request: TrainingRound | Check) -> Any:
        zeros = torch.zeros_like(request.loc)
        if isinstance(request, Check):
            return zeros[:, :1]
        return watch.LossReport(*[zeros[:, :1]] * 5), self.contribution_form(zeros)

    def check(self, server: Server, progress: Progress) -> Progress | None:
        """An exchange to end on, unless ``progress`` holds a point that clients have tried."""
        course = progress.memory
        if progress.request is None or course.watch.undone_in_a_row or not course.number:
            return None
        request = Check(progress.outcome.gaussian.loc, course.trusted.loc, server.rows)
        return replace(progress, request=_in_training_dtype(server, request))

    def server_step(self, server: Server, progress: Progress, total: Any) -> Progress:
        course, current = progress.memory, progress.outcome.gaussian
        if isinstance(progress.request, Check):
            if total <= 0:
                return self._progress(server, replace(course, checks=course.checks + 1), current)
            return self._reopen(server, course, course.watch.after_bad())
        losses, contribution = map_tensors(Tensor.double, total)
        clients = self.participants(server.clients)
        turnout = RoundTotal(progress.request, contribution, clients, float(losses.rows))
        if (factor := self.shrinkage(turnout)) < 1:
            loc, precision = course.trusted.loc * factor, course.trusted.precision / factor**2
            moved = replace(course, trusted=DiagonalGaussian(loc, precision))
            return self._reopen(server, moved, course.watch.after_bad(slower=False))
        if not losses.excess_before <= 0:
            return self._reopen(server, course, course.watch.after_bad())
        new = self.combine(server, course.consensus, turnout)
        if not (losses.excess_after <= 0 and new.shared.valid):
            repeated = replace(course, watch=course.watch.after_bad())
            return replace(self._progress(server, repeated, current), undo=progress.undo + 1)
        watched = course.watch.after_good(losses, self.tolerance)
        course = TrainingState(new, current, watched, course.number + 1, course.checks)
        return self._progress(server, course, self.reported(server, new, progress.request))

    def _reopen(
        self, server: Server, course: TrainingState, watched: watch.LossMonitor
    ) -> Progress:
        """The server's own point was bad. The duals that led to it are dropped with it."""
        consensus = self.reopen(server, course.trusted)
        reopened = replace(course, consensus=consensus, watch=watched.without_totals())
        every_exchange = course.number + watched.undone + course.checks
        return replace(self._progress(server, reopened, course.trusted), undo=every_exchange)

    def _progress(
        self, server: Server, course: TrainingState, gaussian: DiagonalGaussian
    ) -> Progress:
        watched, consensus = course.watch, course.consensus
        figures = {"loss": watched.loss, "undone": watched.undone}
        temperature = self.temperature_for(server.rows, gaussian.dim)
        outcome = Outcome(gaussian, watched.converged)
        if watched.hopeless:
            failure = (
                f"the loss blew up in {watched.undone_in_a_row} rounds in a row, although the "
                "step was halved each time. Standardise the data, and check the settings"
            )
            return Progress(None, replace(outcome, failure=failure), course, figures)
        seed = derive_seed(server.seed, course.number, watched.undone)
        request = TrainingRound(
            consensus.shared.loc,
            None if self.prior_on_clients else consensus.shared.precision,
            consensus.start,
            course.number * self.participation,
            seed,
            server.clients,
            server.rows,
            temperature,
            self.pace(course.number) * 0.5**watched.caution,
            watched.stalls * self.participation,
        )
        request = _in_training_dtype(server, request)
        return Progress(request, outcome, course, figures, self._chosen(server, seed))

    def _chosen(self, server: Server, seed: int) -> tuple[int, ...] | None:
        count = self.participants(server.clients)
        if count == server.clients:
            return None
        order = permutation(server.clients, derive_seed(seed, "participants"))
        return tuple(sorted(order[:count].tolist()))


def _excess(check: Check, group: Group) -> Tensor:
    loss, trusted = (group.losses(group.each(point)) for point in (check.loc, check.trusted))
    return over_clients(group.rows * (loss - watch.tolerable(trusted)))


def _in_training_dtype(server: Server, request: T) -> T:
    dtype = getattr(torch, server.prior.specification.dtype)
    return map_tensors(lambda tensor: tensor.to(dtype), request)
