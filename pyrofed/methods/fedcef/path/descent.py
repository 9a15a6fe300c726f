"""The server's side of a path: the null fit, and then all the folds' fits on the way down."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pyrofed.errors import ConvergenceError, require
from pyrofed.methods.fedcef.path.jobs import (
    ABREAST,
    Exchange,
    Job,
    Jobs,
    LossRequest,
    SizeRequest,
)
from pyrofed.methods.fedcef.path.noise import HeldNoise
from pyrofed.methods.fedcef.state import SharedState
from pyrofed.methods.protocol import Progress, Server

#: A strength under which nothing that is penalised moves.
ENDLESS = 1e30
#: A fit that takes more rounds for one strength ends the path.
MOST_ROUNDS = 200
#: The path starts this far above the least strength that holds the null fit, which is inexact.
CLEARANCE = 1.01
#: A path of our own choosing ends this many strengths after the best, once the loss has risen by
#: the best one's standard error.
PAST_BEST = 4


@dataclass
class Lane:
    """One fit, which is taken from each strength to a weaker one."""

    #: With the rows and clients that it has.
    server: Server
    job: Job
    progress: Progress
    #: That of its present strength in the path, and the rounds that it has spent there.
    place: int = 0
    rounds: int = 0

    @classmethod
    def start(cls, server: Server, job: Job, point: Tensor | None = None, place: int = 0) -> Lane:
        server = replace(server, method=job.method(server.method))
        own = server.method.rounds_on(server)
        return cls(server, job, own.start() if point is None else own.start_at(point), place)

    @property
    def next_job(self) -> Job:
        return replace(self.job, request=self.progress.request, undo=self.progress.undo > 0)

    @property
    def point(self) -> Tensor:
        return self.progress.outcome.gaussian.loc

    @property
    def failure(self) -> str | None:
        if self.rounds >= MOST_ROUNDS and not self.progress.outcome.converged:
            return f"{MOST_ROUNDS:,} rounds were not enough"
        return self.progress.outcome.failure

    def receive(self, total: Any) -> None:
        self.progress = self.server.method.server_step(self.server, self.progress, total)
        self.rounds += 1

    def go_on(self, place: int, strength: float) -> None:
        ratio = strength / self.job.strength
        self.job = replace(self.job, strength=strength)
        self.server = replace(self.server, method=self.job.method(self.server.method))
        self.progress = self.server.method.rounds_on(self.server).resume(self.progress, ratio)
        self.place = place
        self.rounds = 0


def fit_null(exchange: Exchange, server: Server) -> tuple[Lane, list[Server]]:
    """The fit in which nothing penalised moves, and the server's view of each fold's training."""
    # It is not compressed, since the path starts from the gradient of the entries that stay still.
    lane = Lane.start(server, Job(None, strength=ENDLESS))
    sizes = {str(fold): Job(SizeRequest(), fold) for fold in range(server.method.folds.count)}
    totals = exchange({"null": lane.next_job, **sizes})
    counts = [totals[fold][0].tolist() if fold in totals else (0, 0) for fold in sizes]
    require(
        all(0 < rows < server.rows for rows, _ in counts),
        f"One of the {len(counts)} folds has no rows, or all of them. Ask for fewer `folds`.",
    )
    lane.receive(totals["null"])
    while lane.progress.request is not None and not lane.failure:
        lane.receive(exchange({"null": lane.next_job})["null"])
    if not lane.failure and (test := lane.server.method.check(lane.server, lane.progress)):
        lane.progress = test
        lane.receive(exchange({"null": lane.next_job})["null"])
    if lane.failure:
        raise ConvergenceError(
            f"The fit without the penalised entries did not converge: {lane.failure}."
        )
    return lane, [replace(server, rows=rows, clients=clients) for rows, clients in counts]


def first_strength(null: SharedState) -> float:
    """Just above the least at which the null fit is the mode. A ridge has no part in that."""
    endless = replace(null, regulariser=replace(null.regulariser, ridge=None))
    still = endless.proximal_step(null.control)
    low, high = ENDLESS**-2, 1.0
    for _ in range(60):
        middle = math.sqrt(low * high)
        is_still = endless.strengthened(middle).proximal_step(null.control).equal(still)
        low, high = (low, middle) if is_still else (middle, high)
    require(
        high * ENDLESS**2 > 2,
        "No strength of these penalties is the first to let an entry move, as with a ridge alone "
        "or with sites that multiply each other. Give the `strengths` to try.",
    )
    return high * ENDLESS * CLEARANCE


@dataclass
class Descent:
    """Fits of each strength on all rows and without each fold, which share their exchanges.

    A fold's loss is that of all rows less that of its training rows. That is minus the log density
    of the held-out rows given the others, even if local sites or risk sets join them.
    """

    server: Server
    trainings: Sequence[Server]
    #: As they are applied to all rows. A fold's is in proportion to its training rows.
    strengths: Sequence[float]
    noise: HeldNoise | None
    ends_early: bool
    #: By place in the path: the estimate from all rows, and the held-out loss of each fold.
    points: dict[int, Tensor] = field(default_factory=dict)
    losses: dict[tuple[int, int], float] = field(default_factory=dict)
    #: The places from this one on are given up, and the reason if a fit failed there.
    end: int = 0
    failure: str | None = None

    def run(self, exchange: Exchange, start: Tensor) -> None:
        self.end = len(self.strengths)
        lanes = {
            f"{fold}.{place}": self._lane(fold, place, start)
            for fold in (None, *range(len(self.trainings)))
            for place in range(min(ABREAST, self.end))
        }
        to_score: dict[tuple[int, int], Tensor] = {}
        while lanes or to_score:
            jobs = {name: lane.next_job for name, lane in lanes.items()}
            totals = exchange(jobs | _scoring(to_score))
            for key in to_score:
                self.losses[key] = float(totals[f"{key} all"] - totals[f"{key} training"])
            to_score = {}
            for name, lane in lanes.items():
                lane.receive(totals[name])
                self._follow(lane, to_score)
            self._end_past_best()
            lanes = {name: lane for name, lane in lanes.items() if lane.place < self.end}
            to_score = {key: point for key, point in to_score.items() if key[0] < self.end}

    def scores(self) -> tuple[Tensor, Tensor]:
        """The held-out loss per row at each place that is done, and its standard error."""
        folds = range(len(self.trainings))
        rows = torch.tensor([self.server.rows - own.rows for own in self.trainings]).double()
        table: list[list[float]] = []
        while len(table) < self.end and all((len(table), fold) in self.losses for fold in folds):
            table.append([self.losses[len(table), fold] for fold in folds])
        means = torch.tensor(table).view(-1, len(rows)) / rows
        weights = rows / rows.sum()
        mean = means @ weights
        error = ((means - mean[:, None]).square() @ weights / (len(rows) - 1)).sqrt()
        return mean.nan_to_num(math.inf, math.inf), error

    def _strength(self, fold: int | None, place: int) -> float:
        share = 1 if fold is None else self.trainings[fold].rows / self.server.rows
        return self.strengths[place] * share

    def _lane(self, fold: int | None, place: int, start: Tensor) -> Lane:
        held = None if self.noise is None else (self.noise.entry, self.noise.value)
        job = Job(None, fold, self._strength(fold, place), held, is_compressed=True)
        return Lane.start(self.server if fold is None else self.trainings[fold], job, start, place)

    def _follow(self, lane: Lane, to_score: dict[tuple[int, int], Tensor]) -> None:
        """After a lane's round: keep what it has found, and move it on."""
        fold = lane.job.fold
        if lane.failure and lane.place < self.end:
            self.end, self.failure = lane.place, lane.failure
        if not lane.progress.outcome.converged:
            return
        if fold is None:
            self.points[lane.place] = lane.point
        else:
            to_score[lane.place, fold] = lane.point
        lane.place += ABREAST
        if lane.place < self.end:
            lane.go_on(lane.place, self._strength(fold, lane.place))

    def _end_past_best(self) -> None:
        mean, error = self.scores()
        if self.ends_early and len(mean):
            best = int(mean.argmin())
            if len(mean) > best + PAST_BEST and mean[-1] > mean[best] + error[best]:
                self.end, self.failure = len(mean), None


def _scoring(points: dict[tuple[int, int], Tensor]) -> Jobs:
    return {
        f"{key} {rows}": Job(LossRequest(point), fold)
        for key, point in points.items()
        for rows, fold in (("all", None), ("training", key[1]))
    }
