"""Quantiles of a predictive mixture, which has a distribution function but no inverse of it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyrofed.errors import SettingsError, require
from pyrofed.model.runs.supports import base_support

#: The search runs over asinh of the outcome, so it finds 1e-6 as readily as 1e30.
REACH = 80.0
HALVINGS = 48


def quantile(predictive: Distribution, level: Any) -> Tensor:
    """The outcome at which ``predictive.cdf`` reaches ``level``, for each row, by bisection."""
    level = torch.as_tensor(level, dtype=torch.float64)
    require(bool(((level > 0) & (level < 1)).all()), "A level must lie strictly between 0 and 1.")
    shape = torch.broadcast_shapes(level.shape, predictive.batch_shape + predictive.event_shape)
    least = getattr(base_support(predictive.support), "lower_bound", None)
    start = math.asinh(least) if isinstance(least, int | float) else -REACH
    low, high = (torch.full(shape, end, dtype=torch.float64) for end in (start, REACH))
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        levels = _cdf(predictive, middle.sinh())
        above = levels.to(level.device) >= level
        low = torch.where(above, low, middle)
        high = torch.where(above, middle, high)
    return high.sinh().to(levels)


def _cdf(predictive: Distribution, value: Tensor) -> Tensor:
    try:
        return predictive.cdf(value)
    except NotImplementedError:
        raise SettingsError(
            "Torch has no distribution function for this outcome's family. Take the quantiles "
            "of draws instead: `.sample((4000,)).quantile(level, dim=0)`."
        ) from None
