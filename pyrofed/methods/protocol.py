"""What the round loop asks of a method."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, runtime_checkable

from torch import Tensor

from pyrofed.gaussians.families import Gaussian
from pyrofed.io.records import record
from pyrofed.model.priors.prior import Prior


@dataclass(frozen=True)
class Server:
    """All that the server knows after the set-up exchange."""

    prior: Prior
    clients: int
    rows: int
    #: Whether any client's likelihood is a numerical integral.
    integrates: bool
    seed: int


@record
class JointAtDraws:
    """The log joint density at some draws from a fitted Gaussian."""

    draws: Tensor
    log_joint: Tensor
    #: Of the Gaussian nearest to the prior, which bounds where else mass can be.
    prior_precision: Tensor


@record
class Outcome:
    """Where a method stands."""

    #: For a point estimate, only the mean counts.
    gaussian: Gaussian
    converged: bool = False
    #: Why the method cannot go on, if it cannot.
    failure: str | None = None
    probe: JointAtDraws | None = None
    #: τ, from a method that chooses it.
    temperature: float | None = None


@record
class Progress:
    """The server's side of a stage, between two exchanges."""

    #: What to send to the clients next. None once the stage is over.
    request: Any
    #: What the stage has found so far.
    outcome: Any
    #: What else it must remember.
    memory: Any
    #: Figures about the last exchange, for the history.
    figures: dict[str, float]
    #: The positions of the clients that are to get the request. None is all of them.
    participants: tuple[int, ...] | None = None
    #: How many of the last exchanges clients are to forget: one, a run of such, or the whole stage.
    undo: int = 0


class Stage(Protocol):
    """A run of exchanges. Every state, request and reply is a tree of records and tensors."""

    def client_step(self, likelihood: Any, state: Any, request: Any) -> tuple[Any, Any]:
        """(new state, reply), both with a leading axis over clients. State starts as None.

        ``likelihood`` is a `Likelihood` or, for a method that has a ``batching``, `Minibatches`.
        Under partial participation a client that has not taken part yet has a state of zeros.
        """

    def server_step(self, server: Server, progress: Progress, total: Any) -> Progress:
        """Advance, given only the sum of the clients' replies."""

    def reply_form(self, server: Server, request: Any) -> Any:
        """A tree with the shapes of one client's reply. A reply from afar must match it."""


@runtime_checkable
class Compressing(Protocol):
    """A stage whose client step returns a list of messages, one for each client, of any lengths."""

    def expand(self, request: Any, message: Any) -> Any:
        """The reply that a message stands for. It raises `ValueError` if there is none."""


@runtime_checkable
class Method(Stage, Protocol):
    """A stage whose outcome is an `Outcome`.

    It may also have any of these, which are looked up by name.

    Attributes:
        batching: A `Batching`, to train on minibatches. Without one, clients use all their rows.
        needs: Its `MemoryEstimate` of memory. Without them, those of a minibatch method are assumed.
        temperature: τ, unless its outcome gives one. The default is 1.
        correct: Whether a converged full Gaussian goes on to the importance correction.
        check: (server, progress) → one more exchange to end the fit on, or None.
        evaluations: (server, request) → the points at which a client's likelihood is evaluated,
            for a site's rules. Without it, a site works that out from the request.
    """

    #: Whether the result is an `Estimate`.
    point: ClassVar[bool]

    def start(self, server: Server) -> Progress: ...

    def max_rounds(self, server: Server) -> int:
        """The rounds after which a fit without a budget gives up."""
