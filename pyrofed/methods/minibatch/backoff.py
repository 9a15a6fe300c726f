"""The one rule by which a round of local training is undone, and the step halved and restored.

IVON-ADMM and its baselines use it, and so does FedCEF when it has no line search.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TypeVar

from torch import Tensor

from pyrofed.io.records import record


@record("Backoff")
class Backoff:
    """What a fit remembers of its bad rounds."""

    undone: int = 0
    undone_in_a_row: int = 0
    #: How many times the step is halved at present. It need not be whole.
    halvings: float = 0.0

    @property
    def step_factor(self) -> float:
        return 0.5**self.halvings


B = TypeVar("B", bound=Backoff)


@dataclass(frozen=True)
class UndoRule:
    #: Noise can double a small loss, so a round is bad only if it also adds this many nats a row.
    least_rise: float = 1.0
    #: Whether the n-th bad round in a row halves the step n times, and not just once.
    escalates: bool = False
    #: The halvings that one recovery takes back. Recovering slowly keeps bad rounds rare.
    recovery: float = 0.125
    #: If a step 4,096 times shorter fails too, its length is not what is wrong.
    most_in_a_row: float = 12
    #: A limit on the halvings that are in force at one time.
    most_halvings: float = math.inf

    def limit(self, loss: Tensor) -> Tensor:
        """The highest mean loss that a good round can reach from ``loss``."""
        return loss + loss.abs().clamp(min=self.least_rise)

    def after_bad(self, backoff: B, halve: bool = True) -> B:
        in_a_row = backoff.undone_in_a_row + 1
        halvings = backoff.halvings
        if halve:
            halvings += in_a_row if self.escalates else 1
        return replace(
            backoff, undone=backoff.undone + 1, undone_in_a_row=in_a_row, halvings=halvings
        )

    def after_good(self, backoff: B) -> B:
        return replace(backoff, undone_in_a_row=0)

    def recovered(self, backoff: B) -> B:
        return replace(backoff, halvings=max(0.0, backoff.halvings - self.recovery))

    def gives_up(self, backoff: Backoff) -> bool:
        too_many = backoff.undone_in_a_row >= self.most_in_a_row
        return too_many or backoff.halvings > self.most_halvings
