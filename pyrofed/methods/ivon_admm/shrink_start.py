"""Shrinking a start at which a network is saturated, as it is by inputs of 0-255.

A step that curvature scales changes predictions by about a nat, so it would take hundreds of
rounds to undo logits in the hundreds.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pyrofed.methods.minibatch.loss_monitor import tolerable
from pyrofed.training.trainer import Group

#: The start is tried as it is, and after each of so many halvings.
HALVINGS = 12
#: A halving is worth taking while it lowers a row's loss by this much.
LEAST_GAIN = 0.1


def shrunken_losses(group: Group, start: Tensor) -> Tensor:
    """Each client's mean loss, (clients, 1 + HALVINGS). It stays put once halving gains little."""
    losses = [group.losses(group.each(start))]
    gaining = torch.ones_like(losses[0], dtype=torch.bool)
    while len(losses) <= HALVINGS and gaining.any():
        loss = group.losses(group.each(start / 2 ** len(losses)))
        gaining &= ~losses[-1].isfinite() | (loss < losses[-1] - LEAST_GAIN)
        losses.append(loss.where(gaining, losses[-1]))
    return torch.cat(losses + losses[-1:] * (1 + HALVINGS - len(losses)), 1)


def shrinkage(losses: Tensor) -> float:
    """The mildest that is about as good as any, or 1 if the start is tolerable as it is."""
    losses = losses[0].nan_to_num(torch.inf, torch.inf)
    if losses[0] <= tolerable(losses.min()):
        return 1.0
    return 0.5 ** int(torch.nonzero(losses <= losses.min() + LEAST_GAIN)[0])
