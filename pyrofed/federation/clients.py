"""Ways to reach clients."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from pyrofed.density.data import Bound
from pyrofed.density.likelihood import Likelihood
from pyrofed.density.program import Program
from pyrofed.density.survey import Report, survey
from pyrofed.files import digest
from pyrofed.methods.base import Stage
from pyrofed.records import map_tensors, record


@record
class Invitation:
    """The request of the set-up exchange."""

    program: Program
    coupled_rows: bool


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


class Clients(Protocol):
    def __len__(self) -> int: ...

    def set_up(self, invitation: Invitation) -> dict[str, Report]: ...

    def exchange(self, stage: Stage, request: Request) -> Any:
        """The sum of the replies, with a leading axis of one."""


class InProcess:
    """Clients whose data is in this process. They take each step together, as one batch."""

    def __init__(self, clients: Mapping[str, Bound]) -> None:
        self.clients = clients
        #: By exchange: the last accepted state and the candidate.
        self.states: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self.clients)

    def set_up(self, invitation: Invitation) -> dict[str, Report]:
        found = survey(list(self.clients.values()), invitation.program, invitation.coupled_rows)
        self.likelihood = Likelihood(found)
        return dict(zip(self.clients, found.reports, strict=True))

    def exchange(self, stage: Stage, request: Request) -> Any:
        self.likelihood.skip(request.factors)
        base = str(request.builds_on)
        accepted = None if request.builds_on is None else self.states[base]
        state, replies = stage.client_step(self.likelihood, accepted, request.body)
        self.states = {base: accepted, str(request.number): state}
        return map_tensors(lambda reply: reply.sum(0, keepdim=True), replies)

    def identity(self) -> dict[str, str]:
        """The clients' names, and a hash of each one's tensors."""
        hashes = {
            f"the data of {bound.owner}": digest(
                "", {key: t.cpu() for key, t in bound.tensors.items()}
            )
            for bound in self.clients.values()
        }
        return {"the list of clients": repr(list(self.clients)), **hashes}

    def probe(self) -> Tensor:
        """Each client's loss at one point, which shows changes that no hash of tensors would."""
        return self.likelihood.losses().values(self.likelihood.parts[0].theta[None, None])
