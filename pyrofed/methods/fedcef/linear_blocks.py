"""The curvature on a working set, from the columns of the model's linear predictor.

Differences of gradients read all the rows' columns twice for each entry of the set. But with X the
set's own columns, and W each row's curvature in its predictor, the block is XᵀWX. X never changes,
so each column is found once. Direct values, such as a scale, still take a difference each.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from pyrofed.model.marginal.linear_losses import LinearLosses
from pyrofed.model.runs.predictor import Predictor
from pyrofed.model.validation.packing import Packed
from pyrofed.solvers.scales import STEP_NUMBERS

#: The gradients that a block takes, its check included, beside one for each direct value.
EVALUATIONS = 3
#: A batch → an entry → its column of X, as (members, rows).
_COLUMNS: WeakKeyDictionary[Packed, dict[int, Tensor]] = WeakKeyDictionary()


def has_room(part: Packed, entries: int) -> bool:
    """Whether so many columns are no larger than the rows, unlike those of many indexed effects."""
    return entries * part.rows <= sum(t.numel() for t in part.batch.members[0].tensors.values())


def linear_blocks(linear: LinearLosses, point: Tensor, index: Tensor, steps: Tensor) -> Tensor:
    """(clients, steps, steps): the losses' second derivatives along ``steps`` on ``index``."""
    blocks = torch.zeros(linear.count, len(steps), len(steps))
    for part in linear.parts:
        blocks.index_add_(0, part.clients, _of_batch(part, linear.predictor, point, index, steps))
    return blocks


def _of_batch(
    part: Packed, predictor: Predictor, point: Tensor, index: Tensor, steps: Tensor
) -> Tensor:
    is_direct = predictor.direct[index]
    direct = index[is_direct]
    # What each step does to the rows' predictors through X, and to the direct values.
    shifts = steps[:, ~is_direct] @ _columns(part, predictor, index[~is_direct].tolist())
    moves = steps[:, is_direct]
    # The differences are over the usual length of those.
    shift, move = _usual(shifts, 1), _usual(moves, 0)[0]
    theta = point + pad(one_hot(direct, point.shape[1]) * move[:, None], (0, 0, 2, 0))
    theta = theta.repeat(len(shift), 1, 1).requires_grad_()
    added = pad(shift, (0, 0, 1, len(direct))).requires_grad_()
    with torch.enable_grad():
        loss = -predictor.shifted(part.batch, theta, added).sum()
        pulls, slopes = torch.autograd.grad(loss, (theta, added))
    weights = (slopes[:, 1:2] - slopes[:, :1]) / shift
    block = (shifts * weights) @ shifts.mT
    if not len(direct):
        return block
    across = moves / move @ ((slopes[:, 2:] - slopes[:, :1]) @ shifts.mT)
    among = moves / move @ (pulls[:, 2:] - pulls[:, :1])[..., direct] @ moves.T
    return block + across + across.mT + among


def _usual(changes: Tensor, dim: int) -> Tensor:
    sizes = changes.square().mean(dim, keepdim=True).sqrt()
    return sizes.masked_fill(sizes == 0, 1.0)


def _columns(part: Packed, predictor: Predictor, entries: list[int]) -> Tensor:
    """(members, entries, rows)."""
    known = _COLUMNS.setdefault(part, {})
    if not has_room(part, len(known.keys() | entries)):
        known.clear()
    # From zero, a column of small numbers loses no digits to the others.
    origin = part.theta * predictor.direct
    new = [entry for entry in entries if entry not in known]
    at_once = max(1, STEP_NUMBERS // max(len(origin), len(part.batch) * part.rows))
    for some in (new[first : first + at_once] for first in range(0, len(new), at_once)):
        theta = origin + pad(one_hot(torch.tensor(some), len(origin)), (0, 0, 1, 0))
        values = predictor.values(part.batch, part.rows, theta[None])
        known.update(zip(some, (values[:, 1:] - values[:, :1]).unbind(1), strict=True))
    return torch.stack([known[entry] for entry in entries], 1)
