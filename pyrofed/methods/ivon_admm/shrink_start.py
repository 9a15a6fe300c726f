"""Shrinking a start at which a network is saturated, as it is by inputs of 0-255.

A step that is scaled by the curvature changes a logit by about one, so it would take hundreds of
rounds to undo logits in the hundreds.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pyrofed.methods.minibatch.backoff import UndoRule
from pyrofed.training.trainer import Group

#: The start is tried as it is, and after each of this many halvings.
HALVINGS = 12
#: A halving is worth taking while it lowers a row's loss by this many nats.
LEAST_GAIN = 0.1


def summed_losses(group: Group, start: Tensor | None) -> Tensor:
    """(clients, 1 + HALVINGS). Once halving gains a client little, its last loss is repeated."""
    if start is None:
        return group.rows.new_zeros(len(group), 1 + HALVINGS)
    losses = [group.losses(group.each(start))]
    gaining = torch.ones_like(losses[0], dtype=torch.bool)
    while len(losses) <= HALVINGS and gaining.any():
        loss = group.losses(group.each(start / 2 ** len(losses)))
        gaining &= ~losses[-1].isfinite() | (loss < losses[-1] - LEAST_GAIN)
        losses.append(loss.where(gaining, losses[-1]))
    return group.rows * torch.cat(losses + losses[-1:] * (1 + HALVINGS - len(losses)), 1)


def best_factor(mean_losses: Tensor) -> float:
    """The mildest shrinkage that is about as good as any.

    It is 1 unless the start's loss exceeds the undo rule's limit for the best of these losses.
    """
    losses = mean_losses.nan_to_num(torch.inf, torch.inf)
    if losses[0] <= UndoRule().limit(losses.min()):
        return 1.0
    return 0.5 ** int(torch.nonzero(losses <= losses.min() + LEAST_GAIN)[0])
