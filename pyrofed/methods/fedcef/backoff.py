"""Undoing rounds without a line search: after a blow-up, start again from the best point."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyrofed.io.records import record
from pyrofed.methods.minibatch.loss_monitor import tolerable


@record("Backoff")
class Backoff:
    """Objectives are per row. None is one that is not known yet."""

    best_point: Tensor
    first: float | None = None
    best: float | None = None
    #: How many times the steps are halved.
    halvings: int = 0
    restarts: int = 0
    restarts_in_a_row: int = 0

    def tolerates(self, objective: float) -> bool:
        limit = math.inf if self.best is None else float(tolerable(torch.tensor(self.best)))
        return objective < limit and math.isfinite(objective)

    def after_blow_up(self) -> Backoff:
        count = self.restarts_in_a_row + 1
        halvings = self.halvings + count
        return replace(self, halvings=halvings, restarts=self.restarts + 1, restarts_in_a_row=count)

    def after_round(self, point: Tensor, objective: float) -> Backoff:
        if self.best is None:
            return replace(self, first=objective, best=objective, best_point=point)
        if objective < self.best:
            return replace(self, best=objective, best_point=point, restarts_in_a_row=0)
        return self

    def estimate(self, point: Tensor, objective: float) -> Tensor:
        """The last point if it keeps nearly all that the fit has gained, or else the best one."""
        assert self.first is not None and self.best is not None
        is_good = objective - self.best <= min(0.05 * (self.first - self.best), 0.1)
        return point if is_good else self.best_point
