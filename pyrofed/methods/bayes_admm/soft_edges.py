"""Soft edges, for a density that drops straight to zero, as that of ``Uniform(0, top)`` does.

Every Gaussian has mass beyond such an edge, so its objective is infinite. Once a round has met an
infinite loss, clients therefore let the log density fall beyond the edge at a finite slope.
"""

from __future__ import annotations

import math

#: One row beyond an edge must push back harder than all the other rows together pull.
STEEPNESS_PER_ROW = 3.0


def steepness(rows: int | None) -> float:
    """The slope beyond an edge, given the rows of all clients. None leaves edges hard."""
    return STEEPNESS_PER_ROW * (rows or math.inf)
