"""BFGS on many small problems at once, from starts that may be very poor.

Each step takes one evaluation of every problem. One that is rejected is shortened for the next.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

#: Points (..., dim) → values (...) and gradients.
Objective = Callable[[Tensor], tuple[Tensor, Tensor]]

#: By default a problem is solved once a full step would gain less than this.
TOLERANCE = 0.01
#: A step is at most this many times as long as the last, and one that is rejected is cut by it.
GROWTH = 4.0


@dataclass(frozen=True)
class Descent:
    point: Tensor
    #: Infinite if no finite value was met.
    value: Tensor
    #: An estimate of the inverse curvature, (..., dim, dim).
    inverse: Tensor


def descend(
    objective: Objective,
    point: Tensor,
    unit: Tensor,
    max_steps: int,
    first_step: float = 1.0,
    tolerance: Tensor | float = TOLERANCE,
) -> Descent:
    """``unit`` has the shape of ``point``, and is about the minimum's width in each value.

    The first step is at most ``first_step`` units long.
    """
    value, slope = _finite(*objective(point))
    inverse = torch.diag_embed(unit.square())
    reach = torch.full_like(value, first_step)
    for _ in range(max_steps):
        step = -(inverse @ slope[..., None])[..., 0]
        is_open = -(step * slope).sum(-1) > tolerance
        if not is_open.any():
            break
        length = (step / unit).norm(dim=-1)
        taken = torch.minimum(length, reach)
        step = (step * (taken / length)[..., None]).nan_to_num(0.0, 0.0, 0.0)
        new_value, new_slope = _finite(*objective(point + step))
        is_better = is_open & (new_value < value)
        inverse = _updated(inverse, step, new_slope - slope, is_better)
        point = torch.where(is_better[..., None], point + step, point)
        slope = torch.where(is_better[..., None], new_slope, slope)
        value = torch.where(is_better, new_value, value)
        reach = torch.where(is_better, torch.maximum(reach, GROWTH * taken), taken / GROWTH)
    return Descent(point, value, inverse)


def _finite(value: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    is_finite = (value + slope.square().sum(-1)).isfinite()
    return value.where(is_finite, math.inf), slope.where(is_finite[..., None], 0.0)


def _updated(inverse: Tensor, step: Tensor, change: Tensor, is_taken: Tensor) -> Tensor:
    """The BFGS update, after scaling up an estimate that the step has shown to be too small.

    Without that scaling, a start on the wall of an exponential would creep ever after.
    """
    bend = (step * change).sum(-1)
    image = (inverse @ change[..., None])[..., 0]
    expected = (image * change).sum(-1)
    is_convex = is_taken & (bend > 0) & (expected > 0)
    growth = torch.where(is_convex, (bend / expected).clamp(1, GROWTH), 1 + is_taken)
    weight = (1 + growth * expected / bend) / 2
    other = (weight[..., None] * step - growth[..., None] * image) / bend[..., None]
    half = step[..., :, None] * other.where(is_convex[..., None], 0.0)[..., None, :]
    return growth[..., None, None] * inverse + half + half.mT
