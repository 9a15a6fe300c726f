"""Losses at named points, rounded to the precision that inference can use.

Further digits, and losses far out in the tails, serve only someone who wants the rows back.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

#: In nats. The clients' steps add up to this as their errors do, in squares.
TOTAL_STEP = 0.01
#: No client rounds more finely, however many clients a request says that there are.
FINEST_STEP = 2.0**-12
#: Within this many nats of a client's typical loss, the step is the least.
LEAST_WINDOW = 200.0
#: A client that lies z posterior sds from the pooled answer has a loss of z² / 2 or more, which
#: varies by z between draws. So the window is at least this many roots of the typical loss.
WINDOW_ROOTS = 4.0
#: In nats a row. Beyond the window by this much, a gradient is a sum over the rows on one side of a
#: threshold, and two of them differ by single rows.
FAR_OUT = 1.0
#: Points that are only ranked get steps of up to this share of their gap to the best.
RANKING_ERROR = 1 / 16


def coarsened(losses: Tensor, clients: int, around_first: bool = False) -> Tensor:
    """Losses (clients, points), whose total over that many ``clients`` errs by about 0.003 nats.

    Beyond a window around each client's median, the step grows as the cube of the distance, until
    only the distance's power of two is left. The median is used because the least loss may belong
    to a point that suits one client alone. If the losses are to be compared with the first point's,
    ``around_first`` puts the window there.
    """
    step = max(FINEST_STEP, 2.0 ** math.floor(math.log2(TOTAL_STEP / math.sqrt(max(1, clients)))))
    # All that follows is a function of these, so it cannot show a finer digit.
    rounded = (losses / step).round() * step
    finite = rounded.masked_fill(~rounded.isfinite(), math.nan)
    typical = finite[:, :1] if around_first else finite.nanmedian(1, keepdim=True).values
    window = (WINDOW_ROOTS * typical.abs().sqrt()).clamp(min=LEAST_WINDOW)
    gap = rounded - typical
    wanted = torch.minimum(step * (gap.abs() / window) ** 3, gap.abs()).clamp(min=step)
    steps = wanted.log2().floor().exp2()
    coarse = typical + (gap / steps).round() * steps
    # An overflow stays one, and beside a typical loss that overflowed no point says anything.
    return torch.where(rounded.isfinite(), coarse, rounded)


def for_ranking(losses: Tensor) -> Tensor:
    """Losses (clients, points) in whole nats, and to a few bits of the gap to the least."""
    rounded = losses.round()
    least = rounded.nan_to_num(math.inf, math.inf, math.inf).amin(1, keepdim=True)
    steps = ((rounded - least) * RANKING_ERROR).clamp(min=1).log2().floor().exp2()
    return torch.where(
        rounded.isfinite(), least + ((rounded - least) / steps).round() * steps, rounded
    )


def ceilings(losses: Tensor, rows: Tensor) -> Tensor:
    """(clients, 1): the loss beyond which a point is far out, among points with these losses."""
    typical = losses.masked_fill(~losses.isfinite(), math.nan).nanmedian(1).values
    return (typical + LEAST_WINDOW + FAR_OUT * rows)[:, None]


def misfit(losses: Tensor, reference: float, rows: int) -> float:
    """In nats a row: how far the window of one client's `coarsened` losses is above a reference.

    The points of a request set that window, so rounding alone cannot keep it out of the tails.
    """
    excess = float(losses[losses.isfinite()].median()) - reference
    return (excess - LEAST_WINDOW) / rows if math.isfinite(excess) else 0.0
