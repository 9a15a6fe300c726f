"""Whether a stand-in is close enough to a client's rows, judged at some of a call's draws.

Each check gives what to add back at every draw, and the usual size of what is then left, in nats.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pyrofed.model.marginal.forecast import least_squares
from pyrofed.model.marginal.rule_choice import typical
from pyrofed.model.runs.fastest import Obstacle

#: Draws → what the stand-in misses, and its quadratic term, each (members, draws).
Comparison = Callable[[Tensor], tuple[Tensor, Tensor]]

ROUND_DRAWS = 8
#: The correction has the last word. It adds these for each shared value, and that one's two ends.
PLANE_DRAWS_EACH = 3
#: What a plane leaves moves no mean, and so may be this many times the tolerance.
BEYOND_PLANE = 2
#: A stand-in that misses more on average was not made where the mass is.
MOST_MISSED = 0.1
#: A draw at an end may miss this many times what is usual, and a share of how far down it lies.
AT_AN_END = 4
#: That share grows between these bounds, by one in so many nats, since far draws have no weight.
SHARES = (0.05, 0.5)
FAR_DOWN = 200.0


def draws_compared(dim: int, is_round: bool) -> int:
    return ROUND_DRAWS + (0 if is_round else (PLANE_DRAWS_EACH + 2) * dim)


def in_a_round(compare: Comparison, theta: Tensor, tolerance: float) -> tuple[Tensor, float]:
    missed, _ = compare(theta[:, :ROUND_DRAWS])
    added = missed.mean(1, keepdim=True)
    return added, _left(missed, added, tolerance)


def in_the_correction(compare: Comparison, theta: Tensor, tolerance: float) -> tuple[Tensor, float]:
    """Most of a cubic's effect is linear in the draws. A kink may show only at a value's ends."""
    (draws,) = theta
    count = ROUND_DRAWS + PLANE_DRAWS_EACH * draws.shape[1]
    chosen = torch.cat([torch.arange(count), draws.argmin(0), draws.argmax(0)])
    missed, bend = compare(theta[:, chosen])
    (added,) = least_squares(draws[:count], [missed[:, :count]])(draws)
    allowed = BEYOND_PLANE * tolerance
    left = _left(missed[:, :count], added[:, :count], allowed)
    depth = (bend.sum(0) - bend[:, :count].sum(0).median()).relu()
    most = AT_AN_END * allowed + depth * (depth / FAR_DOWN).clamp(*SHARES)
    _require(((missed - added[:, chosen]).sum(0).abs() <= most)[count:].all())
    return added, left


def _left(missed: Tensor, added: Tensor, allowed: float) -> float:
    left = typical((missed - added).sum(0))
    _require(left <= allowed and missed.mean(1).abs().max() <= MOST_MISSED)
    return left


def _require(holds: bool | Tensor) -> None:
    if not holds:
        raise Obstacle("the rows' loss is not a quadratic over these draws")
