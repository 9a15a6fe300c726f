"""What the round loop asks of any way to reach clients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from pyrofed.io.records import record, sum_trees
from pyrofed.methods.protocol import Server, Stage
from pyrofed.model.runs.program import Program
from pyrofed.model.validation.client_setup import Report
from pyrofed.training.minibatch.minibatches import Batching


@record
class SetUp:
    """The request of the first exchange."""

    program: Program
    coupled_rows: bool
    #: None if the method works on all of a client's rows at once.
    batching: Batching | None = None


@record
class Request:
    """The envelope of every later request."""

    number: int
    #: The exchange whose client state this one starts from, or None for no state. Naming an
    #: earlier one repeats or undoes a round.
    builds_on: int | None
    #: Terms that clients leave out, because the server counts them in its prior.
    factors: tuple[str, ...]
    body: Any

    def passed(self, states: dict[str, Any]) -> dict[str, Any]:
        """The states, by exchange, of clients that sit this request out."""
        accepted = None if self.builds_on is None else states[str(self.builds_on)]
        return {str(self.builds_on): accepted, str(self.number): accepted}


@dataclass(frozen=True)
class Received:
    #: The sum of the replies, with a leading axis of one.
    total: Any
    #: Of all the encoded replies.
    length: int

    def __add__(self, other: Received) -> Received:
        """A total of None is that of no replies."""
        totals = [total for total in (self.total, other.total) if total is not None]
        return Received(sum_trees(totals) if totals else None, self.length + other.length)


class Clients(Protocol):
    #: What a checkpoint must keep for the clients.
    states: dict[str, Any]

    def __len__(self) -> int: ...

    def set_up(self, request: SetUp) -> dict[str, Report]: ...

    def exchange(
        self, stage: Stage, server: Server, request: Request, chosen: Sequence[int] | None
    ) -> Received:
        """Only the clients at the ``chosen`` positions take part. None is all of them."""

    def identity(self) -> dict[str, str | Tensor]:
        """What must be the same for a checkpoint to belong to these clients."""
