"""The training loss from round to round, which shows a fit to be bad, stalled or converged."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from pyrofed.io.records import record
from pyrofed.methods.minibatch.backoff import Backoff, UndoRule


@record("LossReport")
class LossReport:
    """What a client says about its loss. Each mean loss is multiplied by the client's rows."""

    rows: Tensor
    #: How far the loss lies above `UndoRule.limit`, at the server's point and after training.
    excess_before: Tensor
    excess_after: Tensor
    #: The change in the loss since the client last took part.
    change: Tensor
    #: The client's rows if this is its first report, and otherwise zero.
    new_rows: Tensor


@record("LastLoss")
class LastLoss:
    """A client's mean loss at the last point that the server sent it."""

    loss: Tensor
    #: 1 once the client has taken part, and 0 before.
    known: Tensor

    def report(self, rule: UndoRule, rows: Tensor, before: Tensor, after: Tensor) -> LossReport:
        """A client compares only its own losses, so it does not matter who else takes part."""
        earlier = torch.where(self.known > 0, self.loss, before)
        return LossReport(
            rows=rows,
            excess_before=rows * (before - rule.limit(earlier)),
            excess_after=rows * (after - rule.limit(before)),
            change=rows * (before - self.loss),
            new_rows=rows * (1 - self.known),
        )


@record(
    "Watch",
    renamed={"halvings": "caution", "at_last_gain": "mark", "rounds_since_gain": "since_mark"},
)
class LossMonitor(Backoff):
    """The server's record of the mean loss, over the rows of all clients that have taken part."""

    total: float = 0.0
    rows: float = 0.0
    best: float = math.inf
    #: The rounds that set no new best.
    stalls: int = 0
    #: The loss when it last fell by the fit's tolerance, and the rounds since.
    at_last_gain: float = math.inf
    rounds_since_gain: int = 0

    #: One round's gain is noisy, so a fit has converged only after this many rounds without one.
    patience: ClassVar[int] = 10

    @property
    def loss(self) -> float:
        return self.total / self.rows if self.rows else math.nan

    @property
    def converged(self) -> bool:
        return self.rounds_since_gain >= self.patience

    def updated(self, report: LossReport, tolerance: float) -> LossMonitor:
        """After a good round, from the sum of the clients' reports."""
        total = self.total + float(report.change)
        new = replace(self, total=total, rows=self.rows + float(report.new_rows))
        # Losses over different clients cannot be compared, so a new client restarts both counts.
        has_new_clients = report.new_rows > 0
        if has_new_clients or new.loss < self.at_last_gain - tolerance:
            new = replace(new, at_last_gain=new.loss, rounds_since_gain=0)
        else:
            new = replace(new, rounds_since_gain=self.rounds_since_gain + 1)
        if has_new_clients or new.loss < self.best:
            return replace(new, best=new.loss)
        return replace(new, stalls=self.stalls + 1)
