"""Which rows a client visits at each step of a round."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pyrofed.training.minibatch.minibatches import Holding

#: With fewer minibatches in an epoch, drawing without replacement hides much of their spread.
FEW_BATCHES = 4


@dataclass(frozen=True)
class BatchPlan:
    """Minibatches as (steps, width) arrays. A weight of zero marks padding."""

    index: np.ndarray
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.index)


def batches_in_epoch(holding: Holding) -> int:
    return math.ceil(holding.rows / holding.gradients.width)


@dataclass(frozen=True)
class Epochs:
    """Passes over a client's rows, whose minibatches each estimate its mean loss without bias."""

    count: int

    def steps(self, holding: Holding) -> int:
        return self.count * batches_in_epoch(holding)

    def plan(
        self, holding: Holding, rng: np.random.Generator, independent: bool = False
    ) -> BatchPlan:
        """With ``independent``, a small client draws with replacement, so that its gradients vary
        as much as its rows do.
        """
        if independent and batches_in_epoch(holding) < FEW_BATCHES:
            order = rng.integers(holding.rows, size=(self.count, holding.rows))
        else:
            order = rng.permuted(np.tile(np.arange(holding.rows), (self.count, 1)), axis=1)
        return _in_batches(holding, order)


@dataclass(frozen=True)
class FixedSteps:
    """The same number of minibatches for every client, however many rows it has."""

    count: int

    def steps(self, holding: Holding) -> int:
        return self.count

    def plan(
        self, holding: Holding, rng: np.random.Generator, independent: bool = False
    ) -> BatchPlan:
        wanted = self.count * holding.gradients.width
        if wanted <= holding.rows:
            return _in_batches(holding, rng.choice(holding.rows, wanted, replace=False)[None])
        return first_batches(holding, self.count, rng, independent)


def first_batches(
    holding: Holding, count: int, rng: np.random.Generator, independent: bool = False
) -> BatchPlan:
    """The first ``count`` minibatches of as many epochs as that takes."""
    plan = Epochs(math.ceil(count / batches_in_epoch(holding))).plan(holding, rng, independent)
    return BatchPlan(plan.index[:count], plan.weights[:count])


def monitored_batches(holding: Holding) -> BatchPlan:
    return _in_batches(holding, holding.monitored[None])


def _in_batches(holding: Holding, order: np.ndarray) -> BatchPlan:
    """Deal each epoch's rows out in turn, so that no minibatch is left with just a few."""
    epochs, count = order.shape
    width = holding.gradients.width
    batches = math.ceil(count / width)
    slots = np.arange(width * batches).reshape(width, batches).T
    index = holding.first + order[:, slots % count].reshape(-1, width)
    return BatchPlan(index, np.tile((slots < count) * batches / count, (epochs, 1)))
