"""What the server asks of the part that chooses the steps, and the states that a fit can be in."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

from torch import Tensor

from pyrofed.methods.fedcef.messages import RoundRequest, RoundTotals, Task
from pyrofed.methods.fedcef.state import SharedState


class Status(Enum):
    #: The next request starts everyone from a point, with no control variates or preconditioner.
    STARTING = auto()
    RUNNING = auto()
    #: The next request builds on the last accepted round, and clients forget the rounds since.
    UNDOING = auto()
    #: Minibatch noise allows no more progress. A fit with a budget of rounds goes on all the same.
    AT_NOISE_FLOOR = auto()
    CONVERGED = auto()
    FAILED = auto()


@dataclass(frozen=True)
class Decision:
    status: Status
    #: What the step control remembers.
    memory: Any
    #: The estimate so far.
    point: Tensor
    #: With its task, seed and steps. The server adds the rest.
    request: RoundRequest | None = None
    #: The point to start from, or where the step ends on the block of the preconditioner.
    target: Tensor | None = None
    failure: str | None = None
    figures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Observation:
    """A round that has just been answered."""

    request: RoundRequest
    totals: RoundTotals
    #: z, and how far it is from that of the last accepted round.
    point: Tensor
    move: Tensor
    #: The loss plus the regulariser at z, per row. It is not finite after an overflow.
    objective: float


class StepControl(Protocol):
    """A line search needs exact gradients and losses. Any other fit anneals its steps."""

    @property
    def tasks(self) -> tuple[Task, ...]:
        """Those that it can ask for."""

    def start(self, point: Tensor, rounds: int) -> Decision:
        """From a point, after this many rounds."""

    def reject(
        self, memory: Any, seen: Observation, accepted: SharedState | None
    ) -> Decision | None:
        """What to do instead, if the round cannot stand and the fit must go back."""

    def decide(self, memory: Any, seen: Observation, shared: SharedState) -> Decision:
        """What follows an accepted round."""
