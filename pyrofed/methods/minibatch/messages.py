"""What the server and the clients of a minibatch method hold, and what they exchange."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyrofed.gaussians.families import DiagonalGaussian, Natural
from pyrofed.io.records import map_tensors, record
from pyrofed.methods.minibatch import loss_monitor as watch
from pyrofed.methods.protocol import Party, Request, Server, require_one_iterate


@record("Consensus")
class Consensus:
    """The server's iterate. Vectors are (1, dim)."""

    shared: DiagonalGaussian
    #: The sum of all the changes that clients have sent, for a method that keeps it.
    total: Natural
    #: Where clients start, in a round before which they have no state.
    start: Tensor | None = None
    #: For a method that averages its iterates. Its mean is the one to report.
    average: DiagonalGaussian | None = None

    @classmethod
    def opening(cls, shared: DiagonalGaussian, start: Tensor | None = None) -> Consensus:
        return cls(shared, map_tensors(torch.zeros_like, shared.natural), start)

    @property
    def reported(self) -> DiagonalGaussian:
        return self.shared if self.average is None else replace(self.shared, loc=self.average.loc)


class _MinibatchRequest(Request):
    def answer(self, party: Party, state: Any) -> tuple[Any, list[Any]]:
        state, reply = party.method.client_step(party.likelihood, state, self)
        return state, [reply]

    def reply_form(self, server: Server) -> Any:
        return server.method.reply_form(server, self)

    def evaluations(self, server: Server) -> int:
        require_one_iterate(self, server.dim)
        return 1


@record("TrainingRound")
class TrainingRound(_MinibatchRequest):
    """The server's request."""

    loc: Tensor
    #: None for a method that finds a point.
    precision: Tensor | None
    start: Tensor | None
    #: The rounds that a client has taken part in so far, on average.
    turns: float
    seed: int
    clients: int
    rows: int
    temperature: float
    #: What step sizes are multiplied by. It halves with a bad round, and recovers slowly.
    pace: float
    #: The turns that did not lower the loss.
    stalls: float

    @property
    def point(self) -> Tensor:
        return self.loc if self.start is None else self.start

    @property
    def shared(self) -> DiagonalGaussian:
        assert self.precision is not None
        return DiagonalGaussian(self.loc, self.precision)


@record("Check")
class Check(_MinibatchRequest):
    """The request that ends a fit. No round has yet tried the point that it would return."""

    loc: Tensor
    #: The point before it.
    trusted: Tensor
    rows: int


@record("Trained")
class Trained:
    """What one round did to a group of clients."""

    mean: Tensor
    state: Any
    contribution: Any


@dataclass(frozen=True)
class RoundTotal:
    """A round as the server sees it: its request, and the sums over those who replied."""

    request: TrainingRound
    total: Any
    clients: int
    rows: float


@record("Course")
class TrainingState:
    """What the server remembers."""

    consensus: Consensus
    #: The last Gaussian at which clients found a tolerable loss.
    trusted: DiagonalGaussian
    watch: watch.LossMonitor
    number: int
    #: The checks that a result has passed. A fit with a larger budget resumes after one.
    checks: int = 0
