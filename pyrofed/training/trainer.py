"""The local trainer: epochs of minibatch steps, for any optimiser and any method."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from threading import Event
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from pyrofed.gaussians.noise import derive_seed, normals
from pyrofed.training import threads
from pyrofed.training.epochs import (
    BatchPlan,
    Epochs,
    FixedSteps,
    batches_in_epoch,
    monitored_batches,
)
from pyrofed.training.graphs import cuda_graphs
from pyrofed.training.lockstep import Lockstep
from pyrofed.training.minibatch.gradients import MinibatchGradients
from pyrofed.training.minibatch.minibatches import Holding, Minibatches
from pyrofed.training.optimisers import Optimiser

O = TypeVar("O", bound=Optimiser)  # noqa: E741
T = TypeVar("T")
R = TypeVar("R")

#: A step's noise is a window, at a random offset, on one pool of normals that is drawn for the
#: fit. Drawing it afresh would cost more than the rest of the step. This many offsets exist.
OFFSETS = 2**18
#: On a CPU, batching over clients pays only while Python's overhead outweighs the arithmetic.
CPU_LOCKSTEP_DIM = 2048
CPU_LOCKSTEP_CLIENTS = 4
#: Only one thread runs Python at a time, so each thread needs a step of this many numbers to pay.
THREAD_NUMBERS = 2**16
#: The most numbers in one buffer of a group.
GROUP_NUMBERS = 2**25
#: The most numbers that a group's step computes, of which about a third are held at once.
STEP_NUMBERS = 2**31
#: The loss after training is taken on one minibatch for this many steps.
STEPS_PER_CHECK = 8


@dataclass(frozen=True, eq=False)
class Trainer:
    """One round of local training. A client's steps do not depend on the other clients."""

    likelihood: Minibatches
    #: Of the whole fit, with those of clients in other processes.
    rows: int
    schedule: Epochs | FixedSteps
    seed: int
    #: Shared values, (1, dim), in the type and on the device to train with.
    like: Tensor
    #: Set by an error or by Ctrl-C, so that other threads do not train on.
    abandoned: Event = field(default_factory=Event)

    def run(
        self,
        work: Callable[[Group], T],
        gather: Callable[[Iterable[T]], R],
        simulating: bool = False,
    ) -> R:
        """Do ``work`` for each group, in threads if that pays, and gather the results in order."""
        with threads.spread(len(self.groups), self._most_threads(simulating)) as mapper:
            try:
                return gather(mapper(work, self.groups))
            except BaseException:
                self.abandoned.set()
                raise

    @cached_property
    def groups(self) -> list[Group]:
        """The clients that train together, largest first."""
        holdings = self.likelihood.holdings(self.rows)
        alike = defaultdict(list)
        for position in sorted(range(len(holdings)), key=lambda i: -holdings[i].rows):
            alike[holdings[position].gradients].append(position)
        groups = []
        for gradients, positions in alike.items():
            together = self._batching_pays(len(positions)) and gradients.batches_clients
            size = self._most_clients(gradients) if together else 1
            for first in range(0, len(positions), size):
                some = positions[first : first + size]
                groups.append(Group(self, some, [holdings[i] for i in some], together))
        return groups

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Something that is made once in a fit."""
        cache = self.likelihood.cache
        if key not in cache:
            cache.setdefault(key, make())  # another thread may have been faster
        return cache[key]

    @property
    def pool(self) -> Tensor:
        count = self.like.shape[1] + OFFSETS
        return self.cached("pool", lambda: normals((count,), derive_seed("pool")).to(self.like))

    def _most_threads(self, simulating: bool) -> int:
        # Pyro's handlers are global, and groups in lockstep share their buffers.
        groups = self.groups
        is_safe = all(group.gradients.is_recorded and not group.in_lockstep for group in groups)
        if simulating:  # this records the simulation, which must happen before threads start
            is_safe = is_safe and all(group.gradients.simulates_by_graph for group in groups)
        if not (is_safe and self.like.is_cpu):
            return 1
        return (self.like.shape[1] + groups[0].gradients.numbers) // THREAD_NUMBERS

    def _batching_pays(self, clients: int) -> bool:
        is_small = self.like.shape[1] <= CPU_LOCKSTEP_DIM and clients >= CPU_LOCKSTEP_CLIENTS
        return is_small or cuda_graphs.captures(self.like)

    def _most_clients(self, gradients: MinibatchGradients) -> int:
        return max(1, min(GROUP_NUMBERS // self.like.shape[1], STEP_NUMBERS // gradients.numbers))


@dataclass(frozen=True, eq=False)
class Group:
    """Clients that train together. Its columns are (clients, 1)."""

    trainer: Trainer
    positions: list[int]
    holdings: list[Holding]
    in_lockstep: bool

    def __len__(self) -> int:
        return len(self.holdings)

    @cached_property
    def rows(self) -> Tensor:
        return self._column([holding.rows for holding in self.holdings])

    @property
    def gradients(self) -> MinibatchGradients:
        return self.holdings[0].gradients

    @cached_property
    def batch_rows(self) -> Tensor:
        """The mean number of rows in a minibatch."""
        return self.rows / self._column([batches_in_epoch(holding) for holding in self.holdings])

    @cached_property
    def steps(self) -> Tensor:
        return self._column([self.trainer.schedule.steps(holding) for holding in self.holdings])

    def each(self, shared: Tensor) -> Tensor:
        """A view of (1, dim) for every client."""
        return shared.expand(len(self), -1)

    def setting(self, given: float | None, default: Tensor) -> Tensor:
        """A column of the user's value, if there is one."""
        return default if given is None else torch.full_like(self.rows, given)

    def losses(self, theta: Tensor) -> Tensor:
        """Each client's mean loss on its monitored rows, as a column."""
        counts = self._monitored[2]
        return _mean_of_first(self._batch_losses(theta, counts), counts)

    def losses_around(self, start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
        """`losses` at both ends of a round. A short round measures the change on fewer rows."""
        counts = self._monitored[2]
        few = counts.minimum((self.steps // STEPS_PER_CHECK).clamp(min=1))
        before = self._batch_losses(start, counts)
        after = _mean_of_first(self._batch_losses(end, few), few)
        whole = _mean_of_first(before, counts)
        return whole, after + (whole - _mean_of_first(before, few))

    def _batch_losses(self, theta: Tensor, counts: Tensor) -> Tensor:
        batches = islice(zip(*self._monitored[:2], strict=True), int(counts.max()))
        return torch.stack([self._evaluate(self.gradients.values, theta, *b) for b in batches], 1)

    def gradient(self, theta: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """Of each client's mean loss on one minibatch."""
        return self._evaluate(self.gradients.gradients, theta, index, weights)

    def _evaluate(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        like = self.trainer.like
        if not (self.in_lockstep and cuda_graphs.captures(like)):
            return function(*inputs)
        replays = self.trainer.cached("replays", lambda: cuda_graphs.Replays(like.device))
        return replays.call((function, len(self)), function, *inputs)

    @cached_property
    def _monitored(self) -> tuple[Tensor, Tensor, Tensor]:
        cached = self.trainer.cached
        plans = [
            cached((h.gradients, h.name), partial(monitored_batches, h)) for h in self.holdings
        ]
        return *self.tables(plans), self._column([len(plan) for plan in plans])

    def train(self, optimiser: O, independent: bool = False) -> O:
        """The optimiser after each client's steps. For ``independent``, see `Epochs.plan`."""
        plans = []
        offsets = []
        for holding in self.holdings:
            rng = self.generator(holding, "steps")
            plans.append(self.trainer.schedule.plan(holding, rng, independent))
            offsets.append(rng.integers(OFFSETS, size=len(plans[-1])))
        step = torch.arange(len(plans[0]), dtype=torch.float64)[:, None, None]
        rates = torch.cat([r.expand(len(step), len(self), 1) for r in optimiser.rates(step)], -1)
        tables = (*self.tables(plans), stacked(offsets), rates.to(self.trainer.like))
        if not self.in_lockstep:
            # Autograd's bookkeeping is a fair share of a small step.
            with torch.inference_mode(self.gradients.is_recorded):
                return self._train_alone(optimiser, *tables)
        with torch.no_grad():
            lengths = [len(plan) for plan in plans]
            return self._lockstep(optimiser).run(optimiser, tables, lengths)  # type: ignore[return-value]

    def _train_alone(self, optimiser: O, *tables: Tensor) -> O:
        index, weights, offsets, rates = tables
        pool = self.trainer.pool
        dim = optimiser.mean.shape[1]
        steps = zip(index, weights, offsets[:, 0].tolist(), rates[:, 0].tolist(), strict=True)
        for number, (rows, weight, offset, rate) in enumerate(steps):
            if self.trainer.abandoned.is_set():
                raise CancelledError
            noise = pool[offset : offset + dim]
            gradient = self.gradients.gradients(optimiser.point(noise), rows, weight)
            optimiser.step(gradient, noise, rate, number % optimiser.period == 0)
        return optimiser

    def _lockstep(self, optimiser: Optimiser) -> Lockstep:
        cache = self.trainer.likelihood.cache
        key = self.gradients, type(optimiser)
        if key not in cache or not cache[key].suits(optimiser):
            cache[key] = Lockstep(self.gradients, optimiser, self.trainer.pool)
        return cache[key]

    def generator(self, holding: Holding, purpose: str) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.trainer.seed, purpose, holding.name))

    def _column(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values).to(self.trainer.like)[:, None]

    def tables(self, plans: Sequence[BatchPlan]) -> tuple[Tensor, Tensor]:
        """The rows and their weights, as (steps, clients, width)."""
        weights = stacked([plan.weights for plan in plans]).to(self.trainer.like)
        return stacked([plan.index for plan in plans]), weights


def _mean_of_first(values: Tensor, counts: Tensor) -> Tensor:
    counted = torch.arange(values.shape[1]) < counts
    return values.where(counted, 0).sum(1, keepdim=True) / counts


def stacked(arrays: Sequence[np.ndarray]) -> Tensor:
    """(steps, clients, ...). Shorter arrays start over, so that every entry is a valid one."""
    table = np.empty((max(map(len, arrays)), len(arrays), *arrays[0].shape[1:]), arrays[0].dtype)
    for client, array in enumerate(arrays):
        is_whole = len(array) == len(table)
        table[:, client] = array if is_whole else array[np.arange(len(table)) % len(array)]
    return torch.as_tensor(table)
