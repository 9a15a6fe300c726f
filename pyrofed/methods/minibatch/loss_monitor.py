"""Judging rounds of minibatch training by the clients' losses: bad, stalled or converged."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyrofed.io.records import record

#: A fit has converged after this many rounds without a gain of its tolerance.
PATIENCE = 10
#: It fails after this many bad rounds in a row, each with half the step of the last.
MAX_BAD_ROUNDS = 12
#: Each good round takes back this much of one halving.
RECOVERY = 0.125


@record("LastLoss")
class LastLoss:
    """A client's mean loss at the server's last point, and 1 if it has had one."""

    loss: Tensor
    known: Tensor


@record("LossReport")
class LossReport:
    """A client's part in the judgement. Every loss is multiplied by its number of rows."""

    rows: Tensor
    #: How far the loss at the server's point, and after training, lies above what is tolerable.
    excess_before: Tensor
    excess_after: Tensor
    #: The changes in what the client adds to the total loss, and to the rows behind that total.
    change: Tensor
    new_rows: Tensor


def report(
    last: LastLoss, rows: Tensor, before: Tensor, after: Tensor
) -> tuple[LastLoss, LossReport]:
    """Each loss is compared with the same client's, so any clients may take part."""
    earlier = torch.where(last.known > 0, last.loss, before)
    losses = LossReport(
        rows,
        rows * (before - tolerable(earlier)),
        rows * (after - tolerable(before)),
        rows * (before - last.loss),
        rows * (1 - last.known),
    )
    return LastLoss(before, torch.ones_like(before)), losses


def tolerable(loss: Tensor) -> Tensor:
    """A sound round can raise a loss, but not by both its own size and a whole nat."""
    return loss + loss.abs().clamp(min=1)


@record("Watch")
class LossMonitor:
    """The server's side. Losses are means over the rows of all clients that have taken part."""

    total: float = 0.0
    rows: float = 0.0
    best: float = math.inf
    #: The rounds that set no new best.
    stalls: int = 0
    #: The loss when it last gained a tolerance, and the rounds since.
    mark: float = math.inf
    since_mark: int = 0
    undone: int = 0
    undone_in_a_row: int = 0
    #: How many times the step is halved.
    caution: float = 0.0

    @property
    def loss(self) -> float:
        return self.total / self.rows if self.rows else math.nan

    @property
    def converged(self) -> bool:
        return self.since_mark >= PATIENCE

    @property
    def hopeless(self) -> bool:
        return self.undone_in_a_row >= MAX_BAD_ROUNDS

    def after_good(self, losses: LossReport, tolerance: float) -> LossMonitor:
        total, rows = self.total + float(losses.change), self.rows + float(losses.new_rows)
        caution = max(0.0, self.caution - RECOVERY)
        watch = replace(self, total=total, rows=rows, undone_in_a_row=0, caution=caution)
        if watch.loss < self.mark - tolerance or losses.new_rows > 0:
            watch = replace(watch, mark=watch.loss, since_mark=0)
        else:
            watch = replace(watch, since_mark=self.since_mark + 1)
        # Losses over different clients cannot be compared.
        if watch.loss < self.best or losses.new_rows > 0:
            return replace(watch, best=watch.loss)
        return replace(watch, stalls=self.stalls + 1)

    def after_bad(self, slower: bool = True) -> LossMonitor:
        return replace(
            self,
            undone=self.undone + 1,
            undone_in_a_row=self.undone_in_a_row + 1,
            caution=self.caution + slower,
        )

    def without_totals(self) -> LossMonitor:
        return replace(self, total=0.0, rows=0.0)
