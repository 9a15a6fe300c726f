"""The default temperature and step sizes, which follow from the sizes of the model and the data."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.methods.minibatch.messages import TrainingRound
from pyrofed.model.runs.layout import Layout
from pyrofed.training.trainer import Group

#: Drawing the weights adds up to ½ nat to the loss for each. τ is chosen so that rows / τ is this
#: many times the weights, which keeps that excess below 1/20 of a nat a row.
ROWS_PER_WEIGHT = 10
#: Weights that do not count towards that, so that a small model is never tempered.
FREE_WEIGHTS = 100
#: Training starts with draws no wider than 0.1.
START_PRECISION = 100.0


def default_temperature(rows: int, dim: int) -> float:
    return rows / max(rows, ROWS_PER_WEIGHT * (dim - FREE_WEIGHTS))


@dataclass(frozen=True)
class StepSizes:
    #: The most that lr · dim / batch size may be. Noise raises a row's loss by a quarter of it.
    noise: float = 0.5
    #: That allowance falls to a half after this many rounds, and to this share in the end.
    rounds_to_halve: int = 4
    least_share: float = 1 / 8
    #: Beyond this many rows in a minibatch, curvature limits the step and noise does not.
    large_batch: int = 64
    #: Limits on lr · steps and on lr itself. Both are in Newton steps.
    longest_round: float = 2.0
    longest_step: float = 1.0
    #: A site of up to this size, such as a noise scale, would barely move at a network's lr.
    #: So it steps as if the model had no more than ``small_model`` weights.
    small_site: int = 4
    small_model: int = 256

    def lr(
        self, group: Group, request: TrainingRound, given: float | None, dim: Tensor | int
    ) -> Tensor:
        """Each client's step size. The default also shrinks as rounds stall (Kesten's rule)."""
        noise = self.noise * max(self.least_share, 1 / (1 + request.turns / self.rounds_to_halve))
        longest = (self.longest_round / group.steps).clamp(max=self.longest_step)
        default = longest.minimum(noise * group.batch_rows.clamp(max=self.large_batch) / dim)
        default = default / math.sqrt(1 + request.stalls / 2)
        return request.step_factor * group.setting(given, default)

    def dims(self, shared: Layout, head: Collection[str | None] = ()) -> Tensor:
        """For each site, the ``dim`` to give to `lr`.

        A network's ``head`` steps as if it were all that trains. It starts knowing nothing, and
        at the pace of the millions of weights before it, it would take thousands of steps.
        """
        sizes = torch.tensor(shared.sizes)
        is_head = torch.tensor([name in head for name in shared.shapes])
        least = min(shared.dim, self.small_model)
        dims = torch.where(is_head, (sizes * is_head).sum().clamp(min=least), shared.dim)
        return dims.masked_fill(sizes <= self.small_site, least)
