"""The curvature of clients' losses, estimated from how their gradients change over short steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

#: Steps (clients, steps, dim) → how each one changes the gradient.
Bend = Callable[[Tensor], Tensor]

#: The curvature that is assumed at first: so high that no step overflows, on any usual scale.
FIRST_GUESS = 1e8
#: The most that one pass changes a scale by.
MOST_CHANGE = 1e4
#: The most numbers in the steps that are evaluated together.
STEP_NUMBERS = 2**22


def in_stretches(steps: Tensor, gradients: Tensor) -> Sequence[Tensor]:
    """The steps, in batches that fit in memory. ``gradients`` has one row for each client."""
    return steps.split(max(1, STEP_NUMBERS // gradients.numel()))


def passes(is_warm: bool) -> tuple[int, ...]:
    """The number of steps in each pass of `equilibrate`. An earlier answer is a warm start."""
    return (2, 2, 8) if is_warm else (2, 2, 2, 2, 2, 2, 4, 8, 16)


def equilibrate(bend: Bend, guess: Tensor, noise: Tensor, passes: Sequence[int]) -> Tensor:
    """Diagonals D, (clients, dim), under which each row of D^-½ H D^-½ has a length of one.

    This is Ruiz's iteration, with the rows' lengths estimated from random signs. It needs no
    common unit among the entries, and no positive curvature. An entry without any gets 0.

    Args:
        bend: The clients' changes in gradient.
        guess: Where to start.
        noise: Random signs (steps, dim), times the length of a step in units of D^-½.
        passes: How many of those steps each pass takes.
    """
    scales = guess
    is_curved = torch.zeros_like(guess, dtype=torch.bool)
    for signs in noise.split(list(passes)):
        root = scales.sqrt()[:, None]
        squares = torch.zeros_like(scales)
        for some in in_stretches(signs, guess):
            squares += (bend(some / root) / (root * some)).square().sum(1)
        lengths = (squares / len(signs)).sqrt().nan_to_num(MOST_CHANGE, MOST_CHANGE)
        is_flat = (lengths == 0) & (lengths > 0).any(1, keepdim=True)
        scales = scales * lengths.clamp(1 / MOST_CHANGE, MOST_CHANGE).where(~is_flat, 1)
        is_curved |= lengths > 0
    return scales * is_curved


def sharpness(bend: Bend, direction: Tensor, root: Tensor, lengths: Tensor, turns: int) -> Tensor:
    """The curvature of each client's loss in units of ``root`` ** 2, as a column.

    It is taken along ``direction``, and then by power iteration along ever steeper ones. Each
    step is ``lengths`` long.
    """
    for _ in range(turns):
        step = torch.nn.functional.normalize(direction, dim=1, eps=1e-30) * lengths
        direction = bend((step / root)[:, None])[:, 0] / root
    return direction.norm(dim=1, keepdim=True) / lengths


def filled(scales: Tensor) -> Tensor:
    """An entry in which no client's loss has any curvature gets the median of the others."""
    known = scales[scales > 0]
    return scales.where(scales > 0, known.median() if len(known) else 1.0)
