"""Settings of IVON-ADMM that follow from the sizes of the model and of the data."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pyrofed.methods.minibatch.messages import TrainingRound
from pyrofed.model.runs.layout import Layout
from pyrofed.training.trainer import Group

#: A draw costs up to ½ nat of tempered loss for each weight. So with this many tempered rows for
#: each, a row's loss under the draws exceeds its loss at the mean by 1/20 of a nat at most.
ROWS_PER_WEIGHT = 10
#: Weights that do not count towards that, so that a small model is never tempered.
FREE_WEIGHTS = 100
#: lr · dim / (rows in a minibatch). The noise of the steps costs about a quarter of it, in nats.
STEP_NOISE = 0.5
#: That noise is let die down, to a half after this many rounds and to this share in the end.
ROUNDS_TO_HALVE = 4
LEAST_NOISE = 1 / 8
#: Beyond this many rows in a minibatch, curvature limits the step and noise does not.
LARGE_BATCH = 64
#: Limits on lr · steps, the round's length in Newton steps, and on lr itself.
LONGEST_ROUND = 2.0
LONGEST_STEP = 1.0
#: A site of up to this size steps as if the model had no more than so many weights.
SMALL_SITE = 4
SMALL_CROWD = 256
#: A tempered fit's draws spread no more than this, times the typical size of the site's values.
#: It starts at half that, and gets there in so many rounds.
WIDEST_DRAW = 0.5
ROUNDS_TO_WIDEN = 16
#: For a site that starts at zero.
LEAST_WIDTH = 0.01
#: Training starts with draws no wider than 0.1.
START_PRECISION = 100.0
#: The pairs of gradients in a probe of the curvature.
PROBES = 8


def default_temperature(rows: int, dim: int) -> float:
    return rows / max(rows, ROWS_PER_WEIGHT * (dim - FREE_WEIGHTS))


def step_size(group: Group, request: TrainingRound, lr: float | None, dim: Tensor | int) -> Tensor:
    """Each client's lr, for coordinates that are among ``dim`` which add their noise to the loss.

    The default also shrinks as rounds stall, after Kesten's rule.
    """
    noise = STEP_NOISE * max(LEAST_NOISE, 1 / (1 + request.turns / ROUNDS_TO_HALVE))
    longest = (LONGEST_ROUND / group.steps).clamp(max=LONGEST_STEP)
    default = longest.minimum(noise * group.batch_rows.clamp(max=LARGE_BATCH) / dim)
    return request.pace * group.setting(lr, default / math.sqrt(1 + request.stalls / 2))


def crowds(shared: Layout) -> Tensor:
    """A network's weights share one allowance of noise. A scalar, such as a scale, has its own."""
    sizes = torch.tensor(shared.sizes)
    crowds = torch.where(sizes <= SMALL_SITE, min(shared.dim, SMALL_CROWD), shared.dim)
    return crowds.repeat_interleave(sizes, output_size=shared.dim)


def widest_draws(shared: Layout, loc: Tensor, request: TrainingRound) -> Tensor:
    """The most that each weight's draws may spread.

    Until its later layers have grown, a network barely feels its earlier ones. Their draws would
    drown the signal, which keeps the later layers small.
    """
    if request.temperature >= 1:
        return torch.full_like(loc, math.inf)
    sites = loc.split(shared.sizes, 1)
    sizes = [(site.norm() / math.sqrt(site.numel())).expand_as(site) for site in sites]
    width = WIDEST_DRAW * (1 + min(1, request.turns / ROUNDS_TO_WIDEN)) / 2
    return (width * torch.cat(sizes, 1)).clamp(min=LEAST_WIDTH)
