"""What passes between the server and the clients: requests that describe themselves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from pyrofed.gaussians.families import Gaussian
from pyrofed.io.records import map_tensors, record, tensors_in
from pyrofed.model.inputs.data import Bound
from pyrofed.model.priors.prior import Prior

#: As `Progress.undo`, it makes clients start afresh. No fit has so many exchanges.
EVERY_EXCHANGE = 10**9


@dataclass(frozen=True)
class Server:
    """All that the server knows after the set-up exchange."""

    #: The `Method` of the fit.
    method: Any
    prior: Prior
    clients: int
    rows: int
    #: Whether any client's likelihood is a numerical integral.
    integrates: bool
    seed: int

    @property
    def dim(self) -> int:
        return self.prior.shared.dim


@dataclass(eq=False)
class Party:
    """Some clients in one process, and all else that is needed to answer for them.

    A site of a study fills every field. In one process, a call fills those that it asks about.
    """

    clients: Mapping[str, Bound] = field(default_factory=dict)
    #: The `Method` that the clients agreed to. A request cannot change it.
    method: Any = None
    #: From the set-up on: a `Likelihood`, or `Minibatches` if the method has a ``batching``.
    likelihood: Any = None
    #: For a question about a result.
    prior: Prior | None = None
    #: Client → the columns that it lets be described.
    columns: Mapping[str, Any] = field(default_factory=dict)
    #: The terms to leave out, because the server counts them in its prior.
    factors: tuple[str, ...] = ()
    #: The rule of a study's site, for a question that applies it to the site's own rows.
    min_cell: int = 0
    #: At a study's site: its parties for the results that a question is about, the total of that
    #: question's tally, and a text that nobody else knows, from which to draw noise.
    peers: Sequence[Party] = ()
    pooled_counts: Tensor | None = None
    secret: str = field(default="", repr=False)

    def __len__(self) -> int:
        return len(self.clients or self.columns)


class Request(ABC):
    """Something that the server asks. It knows how it is answered, and what that costs a client.

    A reply is a list of messages: one for each client, or one that is the sum for all of them.
    The server sees only the total of what the messages stand for.
    """

    #: For a question beside the fit, its name in a study's rules. It leaves clients' state alone.
    question: ClassVar[str | None] = None

    @abstractmethod
    def answer(self, party: Party, state: Any) -> tuple[Any, list[Any]]:
        """The clients' new state and their reply.

        State has a leading axis over clients, and starts as None. Under partial participation, a
        client that has not taken part yet has a state of zeros.
        """

    def expand(self, method: Any, message: Any) -> Any:
        """The tensors that a message stands for. It raises `ValueError` if there are none."""
        return message

    @abstractmethod
    def reply_form(self, server: Server) -> Any:
        """A tree with the shapes of an expanded message. None if only `expand` can tell."""

    @abstractmethod
    def evaluations(self, server: Server) -> int:
        """The points at which it has a client's likelihood evaluated, which a study limits.

        Raises:
            ValueError: The server's method would not send a request of this shape.
        """

    def title(self, number: int) -> str:
        """What a person would call its exchange."""
        return f"exchange {number}" if self.question is None else f"`{self.question}`"


class BatchRequest(Request):
    """A request that a party's clients answer together, as one batch."""

    @abstractmethod
    def client_step(self, party: Party, state: Any) -> tuple[Any, Any]:
        """The new state and the reply, both with a leading axis over clients."""

    def answer(self, party: Party, state: Any) -> tuple[Any, list[Any]]:
        state, replies = self.client_step(party, state)
        return state, [over_clients(replies)]


def over_clients(replies: Any) -> Any:
    """The sum along a leading axis of clients, which stays as an axis of one."""
    return map_tensors(lambda t: t if len(t) == 1 else t.sum(0, keepdim=True), replies)


def require_due(holds: bool) -> None:
    if not holds:
        raise ValueError("This request or reply is not due.")


def require_one_iterate(request: Any, dim: int) -> None:
    """Several Gaussians in one request would reveal more than a study's limit counts."""
    shapes = ((1,), (1, 1), (1, dim), (1, dim, dim))
    require_due(all(t.shape in shapes for t in tensors_in(request) if t.is_floating_point()))


@record("Probe")
class JointAtDraws:
    """The log joint density at some draws from a fitted Gaussian."""

    draws: Tensor
    log_joint: Tensor
    #: Of the Gaussian nearest to the prior, which bounds where else mass can be.
    prior_precision: Tensor


@record(
    "Outcome",
    renamed={"joint": "probe"},
    dropped=["temperature"],
    added=["other_modes", "doubt", "notes"],
)
class Outcome:
    """Where a method stands."""

    #: For a point estimate, only the mean counts.
    gaussian: Gaussian
    converged: bool = False
    #: Why the method cannot go on, if it cannot.
    failure: str | None = None
    joint: JointAtDraws | None = None
    #: A Gaussian at each lesser mode that may hold real mass, with a leading axis of one.
    other_modes: tuple[Gaussian, ...] = ()
    #: Why a better mode may have been missed, if there is reason to think so.
    doubt: str | None = None
    #: What else a reader of the result must know.
    notes: tuple[str, ...] = ()


@record("Progress")
class Progress:
    """The server's side of a stage, between two exchanges."""

    #: The `Request` to send next. None once the stage is over.
    request: Any
    #: What the stage has found so far.
    outcome: Any
    #: What else it must remember.
    memory: Any
    #: Figures about the last exchange, for the history.
    figures: dict[str, float]
    #: The positions of the clients that are to get the request. None is all of them.
    participants: tuple[int, ...] | None = None
    #: How many of the last exchanges clients are to forget: one, a run of such, or all.
    undo: int = 0
