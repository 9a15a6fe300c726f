"""A fit is a list of stages, and a method says which. A question is a stage too."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pyrofed.io.records import record
from pyrofed.methods.memory_estimate import MemoryEstimate
from pyrofed.methods.protocol import Progress, Request, Server
from pyrofed.methods.start_search import StartProposal
from pyrofed.training.minibatch.minibatches import Batching

SET_UP = "set-up"
ROUND = "round"
CHECK = "check"
CORRECTION = "correction"

#: One row for each exchange so far.
History = Sequence[dict[str, Any]]
Figures = dict[str, Any]


class Stage(ABC):
    """A run of exchanges. It reads and replaces the server's state, and keeps none itself."""

    #: As the history gives it.
    name: ClassVar[str]
    #: The stages whose clients' state it carries on from. After any other, clients start afresh.
    builds_on: ClassVar[tuple[str, ...]] = ()

    def begin(self, server: Server, state: Any) -> Any:
        """The state to go on from. It is called again when a fit resumes."""
        return state

    @abstractmethod
    def pending(self, server: Server, state: Any, history: History) -> Progress | None:
        """What to send next, or None once the stage is over."""

    @abstractmethod
    def receive(
        self, server: Server, state: Any, sent: Progress, total: Any, history: History
    ) -> tuple[Any, Figures]:
        """The new state and the exchange's figures, given only the sum of the replies."""

    def request_types(self) -> tuple[type[Request], ...]:
        """What it sends, beyond its method's own requests. A study allows nothing else."""
        return ()

    def most_exchanges(self) -> int:
        """Beyond the method's rounds."""
        return 0

    def most_evaluations(self, dim: int) -> int:
        """Of a client's likelihood, beyond those of as many rounds."""
        return 0


@record("FitState", renamed={"rounds": "method"})
class FitState:
    """The server's side of a fit."""

    rounds: Progress
    correction: Progress | None = None


class Method(ABC):
    """A way to fit: immutable settings, the requests that it sends, and the server's step."""

    #: Whether the result is an `Estimate`.
    point: ClassVar[bool]
    #: Every kind of request that its rounds send.
    request_types: ClassVar[tuple[type[Request], ...]]

    @abstractmethod
    def start(self, server: Server) -> Progress:
        """The first request. The outcome of each `Progress` is an `Outcome`."""

    def start_from(self, server: Server, earlier: Progress) -> Progress | None:
        """The same, given how far its rounds came on other rows. None if that is of no use."""
        return None

    @abstractmethod
    def server_step(self, server: Server, progress: Progress, total: Any) -> Progress:
        """Advance, given only the sum of the clients' replies."""

    @abstractmethod
    def max_rounds(self, server: Server) -> int:
        """The rounds after which a fit without a budget gives up."""

    def stages(self, rounds: int | None) -> list[Stage]:
        """``rounds`` is the user's budget."""
        return [Rounds(rounds)]

    @property
    def batching(self) -> Batching | None:
        """None if clients work on all their rows at once."""
        return None

    @property
    def memory(self) -> MemoryEstimate:
        return MemoryEstimate()

    @property
    def takes_few_rounds(self) -> bool:
        """Whether a study can expect it to end within its default rules."""
        return False

    def evaluations_per_round(self, dim: int) -> int:
        """Of a client's likelihood, at points that the server names."""
        return 1

    def temperature_for(self, rows: int, dim: int) -> float:
        """τ, by which the result's log likelihood is divided."""
        return 1.0


def rounds_in(history: History) -> int:
    return sum(row["stage"] == ROUND for row in history)


@dataclass(frozen=True)
class Rounds(Stage):
    """The method's own iteration. Without a ``budget`` it runs until it converges."""

    budget: int | None

    name = ROUND
    builds_on = (ROUND, CHECK)

    def pending(self, server: Server, state: FitState, history: History) -> Progress | None:
        is_spent = rounds_in(history) >= (self.budget or server.method.max_rounds(server))
        # A noisy method can go on improving, so given a budget it is asked until that is spent.
        is_done = self.budget is None and state.rounds.outcome.converged
        return None if is_spent or is_done or state.rounds.request is None else state.rounds

    def receive(
        self, server: Server, state: FitState, sent: Progress, total: Any, history: History
    ) -> tuple[FitState, Figures]:
        progress = server.method.server_step(server, sent, total)
        return FitState(progress), progress.figures


@dataclass(frozen=True)
class FinalCheck(Stage):
    """One more exchange, for a method whose rounds have not tried the point that it returns."""

    #: The exchange to end on, or None if there is no need for one.
    propose: Callable[[Server, Progress], Progress | None]
    #: If so, a study's invitation reserves no exchange for it.
    is_rare: bool = False

    name = CHECK
    builds_on = (ROUND, CHECK)

    def pending(self, server: Server, state: FitState, history: History) -> Progress | None:
        has_started = not isinstance(state.rounds.request, StartProposal)
        if history[-1]["stage"] == ROUND and has_started:
            return self.propose(server, state.rounds)
        return None

    def receive(
        self, server: Server, state: FitState, sent: Progress, total: Any, history: History
    ) -> tuple[FitState, Figures]:
        progress = server.method.server_step(server, sent, total)
        # Unless the point is given up, a callback's last figures still describe the result.
        kept = {} if progress.undo else history[-1]
        return FitState(progress), kept | progress.figures

    def most_exchanges(self) -> int:
        return 0 if self.is_rare else 1
