"""What the loop asks of any way to reach clients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from pyrofed.federation.totals import Total
from pyrofed.io.records import record
from pyrofed.methods.protocol import Request
from pyrofed.model.runs.program import Program
from pyrofed.model.validation.report import Report
from pyrofed.training.minibatch.minibatches import Batching


@record("SetUp")
class SetUp:
    """The request of the first exchange. Its replies are the only ones that are not summed."""

    program: Program
    coupled_rows: bool
    #: None if the method works on all of a client's rows at once.
    batching: Batching | None = None


@record("Request")
class Envelope:
    """Every later request travels in one."""

    number: int
    #: The exchange whose client state this one starts from, or None for no state. Naming an
    #: earlier one repeats or undoes a round.
    builds_on: int | None
    #: Terms that clients leave out, because the server counts them in its prior.
    factors: tuple[str, ...]
    body: Request

    def base_state(self, states: dict[str, Any]) -> Any:
        return None if self.builds_on is None else states[str(self.builds_on)]

    def states_after(self, states: dict[str, Any], new: Any) -> dict[str, Any]:
        """By exchange: the state that this one built on, in case it is undone, and its own."""
        if self.body.question is not None:
            return states
        return {str(self.builds_on): self.base_state(states), str(self.number): new}


class Clients(Protocol):
    #: What a checkpoint must keep for the clients.
    states: dict[str, Any]

    def __len__(self) -> int: ...

    def set_up(self, request: SetUp) -> dict[str, Report]: ...

    def exchange(self, envelope: Envelope, chosen: Sequence[int] | None) -> Total:
        """Only the clients at the ``chosen`` positions take part. None is all of them."""

    def identity(self) -> dict[str, str | Tensor]:
        """What must be the same for a checkpoint to belong to these clients."""
