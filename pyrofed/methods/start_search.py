"""Agreeing on a start, if the density cannot be computed at the prior's centre.

The server names a point. Each client whose density is not sound there searches for a move that
mends it, and the server takes the mean of those moves. Once no client moves, the method begins
afresh from that point. A fit whose first round is finite never gets here.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from pyrofed.io.records import map_tensors, record
from pyrofed.methods.protocol import BatchRequest, Party, Progress, Server, require_one_iterate
from pyrofed.model.marginal.likelihood import Likelihood

MAX_PROPOSALS = 12


@record("StartProposal")
class StartProposal(BatchRequest):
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
    #: 1 if the client moves.
    objects: Tensor


@record("Proposing")
class Proposing:
    #: The method as it stood before its first round.
    opening: Progress
    proposals: int = 1


class Opening(Protocol):
    """What the search must know of a method's first round."""

    def is_at_centre(self, request: Any) -> bool:
        """Whether a request is for a first round, at the prior's centre."""

    def is_finite(self, total: Any) -> bool: ...

    def moved_to(self, server: Server, opening: Progress, point: Tensor) -> Progress: ...


@dataclass(frozen=True)
class FromGoodStart:
    method: Any
    opening: Opening

    def client_step(self, likelihood: Likelihood, state: Any, request: Any) -> tuple[Any, Any]:
        state, reply = self.method.client_step(likelihood, state, request)
        if self.opening.is_at_centre(request) and not likelihood.is_central:
            # A density that is invalid or saturated can still look finite.
            reply = map_tensors(lambda tensor: torch.full_like(tensor, math.nan), reply)
        return state, reply

    def reply_form(self, server: Server, request: Any) -> Any:
        return self.method.reply_form(server, request)

    def server_step(self, server: Server, progress: Progress, total: Any) -> Progress:
        if isinstance(progress.memory, Proposing):
            return self._propose(server, progress.request.point, progress.memory, total)
        if self.opening.is_at_centre(progress.request) and not self.opening.is_finite(total):
            request = StartProposal(server.prior.centre[None])
            return Progress(request, progress.outcome, Proposing(progress), {})
        return self.method.server_step(server, progress, total)

    def _propose(
        self, server: Server, point: Tensor, memory: Proposing, total: StartReply
    ) -> Progress:
        opening = memory.opening
        if not total.objects:
            return self.opening.moved_to(server, opening, point)
        if not total.move.isfinite().all() or memory.proposals == MAX_PROPOSALS:
            failure = (
                "no values of the shared sites were found at which every client's log density is "
                "finite. Centre the priors on values that could have given all the data"
            )
            return Progress(None, replace(opening.outcome, failure=failure), None, {})
        request = StartProposal(point + total.move / total.objects)
        return Progress(request, opening.outcome, Proposing(opening, memory.proposals + 1), {})
