"""The best point of a fit without a line search, from which it starts again after a bad round."""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor

from pyrofed.io.records import record


@record("BestPoint")
class BestPoint:
    point: Tensor
    #: The objective per row there, and at the fit's first point. None until a round reports it.
    objective: float | None = None
    first_objective: float | None = None

    #: Under noise the best objective is partly luck. So the last point is preferred unless it
    #: gives up more than this share of the fit's gain, or more than this many nats a row.
    most_share_lost: ClassVar[float] = 0.05
    most_nats_lost: ClassVar[float] = 0.1

    def is_beaten_by(self, objective: float) -> bool:
        return self.objective is not None and objective < self.objective

    def after_round(self, point: Tensor, objective: float) -> BestPoint:
        if self.objective is None:
            return BestPoint(point, objective, objective)
        if self.is_beaten_by(objective):
            return BestPoint(point, objective, self.first_objective)
        return self

    def estimate(self, point: Tensor, objective: float) -> Tensor:
        """The last point if it keeps nearly all that the fit has gained, or else the best one."""
        assert self.first_objective is not None and self.objective is not None
        gain = self.first_objective - self.objective
        allowed = min(self.most_share_lost * gain, self.most_nats_lost)
        return point if objective - self.objective <= allowed else self.point
