"""What the steps of a minibatch method take and give. Vectors are (1 or clients, dim)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrofed.gaussians.families import DiagonalGaussian, Natural
from pyrofed.io.records import map_tensors, record
from pyrofed.methods.minibatch.messages import TrainingRound


@record("Consensus")
class Consensus:
    """The server's iterate."""

    shared: DiagonalGaussian
    #: The sum of all the changes that clients have sent, for a method that keeps it.
    total: Natural
    #: Where clients start, in a round before which they have no state.
    start: Tensor | None = None
    #: For a method that averages its iterates.
    average: DiagonalGaussian | None = None

    @classmethod
    def first(cls, shared: DiagonalGaussian, start: Tensor | None = None) -> Consensus:
        return cls(shared, map_tensors(torch.zeros_like, shared.natural), start)


class Trained(NamedTuple):
    """What one round did to a group of clients."""

    mean: Tensor
    state: Any
    #: What each client sends, beside its losses.
    contribution: Any


@dataclass(frozen=True)
class RoundTotal:
    """A round as the server sees it: its request, and sums over the clients that replied."""

    request: TrainingRound
    contribution: Any
    clients: int
    rows: float
