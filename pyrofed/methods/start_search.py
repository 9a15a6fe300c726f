"""The search for a start, if the density cannot be computed where the priors put the first round.

The server names a point. Each client whose density fails there searches for a move that mends it,
and the server takes the mean of those moves. Once no client moves, the method begins afresh from
that point. A fit whose first round is finite never gets here.

To use it, a method wraps its server step in a `StartSearch` and lists `StartProposal` among its
requests. Its first reply must show the failure, as `marked_if_unsound` does for plain tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from pyrofed.io.records import map_tensors, record
from pyrofed.methods.protocol import BatchRequest, Party, Progress, Server, require_one_iterate
from pyrofed.model.marginal.likelihood import Likelihood

T = TypeVar("T")
#: As `Method.server_step`. A part that acts on the server's side wraps one, and is one itself.
ServerStep = Callable[[Server, Progress, Any], Progress]

#: Each costs an exchange, and clients that still disagree after this many are unlikely to agree.
MAX_PROPOSALS = 12
NO_START = (
    "no values of the shared sites were found at which every client's log density is finite, and "
    "no probability rounds to 0 or 1. Standardise the data, give `logits` in place of `probs`, or "
    "centre the priors on values that could have given all the data"
)


@record("StartProposal")
class StartProposal(BatchRequest):
    """Asks whether this point will do as a start. It clears the clients' state."""

    #: (1, dim).
    point: Tensor

    def client_step(self, party: Party, state: Any) -> tuple[None, StartReply]:
        moves = party.likelihood.moves_from(self.point[0])
        return None, StartReply(moves, (moves != 0).any(-1).double())

    def reply_form(self, server: Server) -> StartReply:
        return StartReply(torch.zeros(1, server.dim), torch.zeros(1))

    def evaluations(self, server: Server) -> int:
        require_one_iterate(self, server.dim)
        return 1


@record("StartReply")
class StartReply:
    #: Towards the client's own best fit, or zero if the point will do.
    move: Tensor
    #: 1 if the client objects to the point, and so moves.
    objects: Tensor


@record("Proposing")
class Proposing:
    #: The method as it stood before its first round.
    first: Progress
    proposals: int = 1


def marked_if_unsound(reply: T, likelihood: Likelihood) -> T:
    """A reply at the prior's centre, as NaN if the set-up showed that the density fails there.

    A density that is invalid or has been rounded to zero can otherwise still look finite.
    """
    if likelihood.is_central:
        return reply
    return map_tensors(lambda tensor: torch.full_like(tensor, math.nan), reply)


@dataclass(frozen=True)
class StartSearch:
    """It never looks inside the method's own requests or replies."""

    step: ServerStep
    #: Given an exchange and its total: the point, if it was a first round that failed there.
    failed_start: Callable[[Progress, Any], Tensor | None]
    #: That first round, moved to a point of shape (1, dim).
    start_at: Callable[[Server, Progress, Tensor], Progress]

    def __call__(self, server: Server, progress: Progress, total: Any) -> Progress:
        if isinstance(progress.memory, Proposing):
            return self._propose(server, progress.request.point, progress.memory, total)
        point = self.failed_start(progress, total)
        if point is None:
            return self.step(server, progress, total)
        return Progress(StartProposal(point), progress.outcome, Proposing(progress), {})

    def _propose(
        self, server: Server, point: Tensor, memory: Proposing, total: StartReply
    ) -> Progress:
        first = memory.first
        if not total.objects:
            return self.start_at(server, first, point)
        if not total.move.isfinite().all() or memory.proposals == MAX_PROPOSALS:
            return Progress(None, replace(first.outcome, failure=NO_START), None, {})
        request = StartProposal(point + total.move / total.objects)
        return Progress(request, first.outcome, Proposing(first, memory.proposals + 1), {})
