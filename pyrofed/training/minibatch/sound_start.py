"""Whether training can start from a point, and where a client would move if it cannot.

Torch rounds a probability into (0, 1). A row that the model rules out then has a finite loss and
no gradient, and is called saturated. Both functions take a sample of one client's rows.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.initial import may_be_rescaled
from pyrofed.model.runs.program import at, at_centre, total, with_role
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation.common_start import StartFinder
from pyrofed.model.validation.start import count_saturated
from pyrofed.training.minibatch.loss import RowLoss

#: In nats, the loss of a saturated row.
SATURATED_LOSS = -math.log(torch.finfo(torch.float64).eps)
#: Other rows' gradients can free a few saturated ones, but not if those are most of the loss.
MOST_SATURATED_SHARE = 0.5


def is_saturated(loss: RowLoss, sample: Bound, theta: Tensor) -> bool:
    saturated, whole = _losses(loss, sample, theta)
    return saturated > 0 and saturated > MOST_SATURATED_SHARE * whole


def move_from(loss: RowLoss, sample: Bound, theta: Tensor, is_network: bool) -> Tensor:
    """Zero if ``theta`` will do, and NaN if no move was found."""
    if not is_network:
        return StartFinder(loss.program, loss.shared, ()).move_from(theta, sample)
    # A search along each weight would take too long, and smaller weights give smaller outputs.
    is_finite = math.isfinite(_losses(loss, sample, theta)[1])
    is_sound = is_finite and not is_saturated(loss, sample, theta)
    if is_sound:
        return torch.zeros_like(theta)
    sites = loss.program.unsummed.run(sample, at_centre, until=loss.shared.shapes)
    return -theta / 2 if may_be_rescaled(sites) else torch.full_like(theta, math.nan)


@torch.no_grad()
def _losses(loss: RowLoss, sample: Bound, theta: Tensor) -> tuple[float, float]:
    """The summed losses of the saturated rows, and of all."""
    sites = loss.program.unsummed.run(sample, at(loss.shared.unpack(theta), at_centre))
    observed = with_role(sites, Role.OBSERVED).values()
    whole = -float(total(site.log_density() for site in observed))
    return SATURATED_LOSS * sum(map(count_saturated, observed)), whole
