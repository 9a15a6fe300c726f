"""The local trainer: epochs of minibatch steps, for any optimiser and any method."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from threading import Event
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pyrofed.gaussians.noise import derive_seed, normals
from pyrofed.training import threads
from pyrofed.training.epochs import BatchPlan, Schedule, batches_in_epoch, watched
from pyrofed.training.graphs import cuda_graphs as replay
from pyrofed.training.lockstep import Lockstep
from pyrofed.training.minibatch.gradients import MinibatchGradients
from pyrofed.training.minibatch.minibatches import Holding
from pyrofed.training.optimisers import Optimiser

O = TypeVar("O", bound=Optimiser)  # noqa: E741
T = TypeVar("T")

#: A step's noise is a window, at a random offset, on one pool of normals that is drawn for the
#: fit. Drawing it afresh would cost more than the rest of the step. This many offsets exist.
OFFSETS = 2**18
#: On a CPU, batching over clients pays only while Python's overhead outweighs the arithmetic.
CPU_LOCKSTEP_DIM = 2048
CPU_LOCKSTEP_CLIENTS = 4
#: Only one thread runs Python at a time. A step makes room for one more with this many numbers.
THREAD_NUMBERS = 2**16
#: The most numbers in one buffer of a group.
GROUP_NUMBERS = 2**25
#: The most numbers that a group's step computes, of which about a third are held at once.
STEP_NUMBERS = 2**31


@dataclass(frozen=True, eq=False)
class Session:
    """One round of local training. A seed gives each client the same steps in any company."""

    schedule: Schedule
    seed: int
    #: Shared values, (1, dim), in the type and on the device to train with.
    like: Tensor
    workspaces: dict[Any, Any]
    #: Set by an error or by Ctrl-C, so that other threads do not train on.
    abandoned: Event = field(default_factory=Event)

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """Something that is made once in a fit."""
        if key not in self.workspaces:
            self.workspaces.setdefault(key, make())  # another thread may have been faster
        return self.workspaces[key]

    @property
    def pool(self) -> Tensor:
        count = self.like.shape[1] + OFFSETS
        return self.kept("pool", lambda: normals((count,), derive_seed("pool")).to(self.like))

    def groups(self, holdings: Sequence[Holding]) -> Iterator[Group]:
        """The clients that train together, longest first."""
        alike = defaultdict(list)
        for position in sorted(range(len(holdings)), key=lambda i: -holdings[i].rows):
            alike[holdings[position].gradients].append(position)
        for gradients, positions in alike.items():
            together = self._batching_pays(len(positions)) and gradients.batches_clients
            size = self._most_lanes(gradients) if together else 1
            for first in range(0, len(positions), size):
                some = positions[first : first + size]
                yield Group(self, some, [holdings[position] for position in some], together)

    @contextmanager
    def running(
        self, groups: Sequence[Group], simulating: bool = False
    ) -> Iterator[Callable[..., Iterator[Any]]]:
        """A `map` over these groups, which runs them in threads where that is safe and pays."""
        # Pyro's handlers are global, and groups in lockstep share their buffers.
        apart = all(group.gradients.is_recorded and not group.in_lockstep for group in groups)
        if simulating:  # recorded here, as no other thread may run meanwhile
            apart = apart and all(group.gradients.simulates_by_graph for group in groups)
        numbers = self.like.shape[1] + groups[0].gradients.numbers if apart else 0
        most = numbers // THREAD_NUMBERS if self.like.is_cpu else 1
        with threads.spread(len(groups), most) as mapper:
            try:
                yield mapper
            except BaseException:
                self.abandoned.set()
                raise

    def _batching_pays(self, clients: int) -> bool:
        is_small = self.like.shape[1] <= CPU_LOCKSTEP_DIM and clients >= CPU_LOCKSTEP_CLIENTS
        return is_small or replay.captures(self.like)

    def _most_lanes(self, gradients: MinibatchGradients) -> int:
        return max(1, min(GROUP_NUMBERS // self.like.shape[1], STEP_NUMBERS // gradients.numbers))


@dataclass(frozen=True, eq=False)
class Group:
    """Clients that train together. Its columns are (clients, 1)."""

    session: Session
    positions: list[int]
    holdings: list[Holding]
    in_lockstep: bool

    def __len__(self) -> int:
        return len(self.holdings)

    @cached_property
    def rows(self) -> Tensor:
        return self._column([holding.rows for holding in self.holdings])

    @cached_property
    def batches(self) -> Tensor:
        """In one epoch."""
        return self._column([batches_in_epoch(holding) for holding in self.holdings])

    @property
    def gradients(self) -> MinibatchGradients:
        return self.holdings[0].gradients

    @property
    def batch_rows(self) -> Tensor:
        return self.rows / self.batches

    @cached_property
    def steps(self) -> Tensor:
        return self._column([self.session.schedule.steps(holding) for holding in self.holdings])

    def each(self, shared: Tensor) -> Tensor:
        """A view of (1, dim) for every client."""
        return shared.expand(len(self), -1)

    def setting(self, given: float | None, default: Tensor) -> Tensor:
        """A column of the user's value, if there is one."""
        return default if given is None else torch.full_like(self.rows, given)

    def losses(self, theta: Tensor) -> Tensor:
        """Each client's mean loss on its watched rows, as a column."""
        *tables, counts = self._watched
        batches = zip(*tables, strict=True)
        values = torch.stack([self._evaluate("values", theta, *batch) for batch in batches], 1)
        counted = torch.arange(values.shape[1]) < counts
        return values.where(counted, 0).sum(1, keepdim=True) / counts

    def gradient(self, theta: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """Of each client's mean loss on one minibatch."""
        return self._evaluate("gradients", theta, index, weights)

    def _evaluate(self, what: str, *inputs: Tensor) -> Tensor:
        function, like = getattr(self.gradients, what), self.session.like
        if not (self.in_lockstep and replay.captures(like)):
            return function(*inputs)
        replays = self.session.kept("replays", lambda: replay.Replays(like.device))
        return replays.call((function, len(self)), function, *inputs)

    @cached_property
    def _watched(self) -> tuple[Tensor, Tensor, Tensor]:
        kept = self.session.kept
        plans = [kept((h.gradients, h.name), partial(watched, h)) for h in self.holdings]
        return *self.tables(plans), self._column([len(plan) for plan in plans])

    def train(self, optimiser: O, independent: bool = False) -> O:
        """The optimiser after each client's steps. For ``independent``, see `Epochs.plan`."""
        session, plans, offsets = self.session, [], []
        for holding in self.holdings:
            rng = self.generator(holding, "steps")
            plans.append(session.schedule.plan(holding, rng, independent))
            offsets.append(rng.integers(OFFSETS, size=len(plans[-1])))
        step = torch.arange(len(plans[0]), dtype=torch.float64)[:, None, None]
        rates = torch.cat([r.expand(len(step), len(self), 1) for r in optimiser.rates(step)], -1)
        tables = (*self.tables(plans), stacked(offsets), rates.to(session.like))
        if not self.in_lockstep:
            # Autograd's bookkeeping is a fair share of a small step.
            with torch.inference_mode(self.gradients.is_recorded):
                return self._train_alone(optimiser, *tables)
        with torch.no_grad():
            lengths = [len(plan) for plan in plans]
            return self._lockstep(optimiser).run(optimiser, tables, lengths)  # type: ignore[return-value]

    def _train_alone(self, optimiser: O, *tables: Tensor) -> O:
        index, weights, offsets, rates = tables
        gradients, pool, dim = self.gradients.gradients, self.session.pool, optimiser.mean.shape[1]
        steps = zip(index, weights, offsets[:, 0].tolist(), rates[:, 0].tolist(), strict=True)
        for number, (rows, weight, offset, rate) in enumerate(steps):
            if self.session.abandoned.is_set():
                raise CancelledError
            noise = pool[offset : offset + dim]
            gradient = gradients(optimiser.point(noise), rows, weight)
            optimiser.step(gradient, noise, rate, number % optimiser.period == 0)
        return optimiser

    def _lockstep(self, optimiser: Optimiser) -> Lockstep:
        kept, key = self.session.workspaces, (self.gradients, type(optimiser))
        if key not in kept or not kept[key].suits(optimiser):
            kept[key] = Lockstep(self.gradients, optimiser, self.session.pool)
        return kept[key]

    def generator(self, holding: Holding, purpose: str) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.session.seed, purpose, holding.name))

    def _column(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values).to(self.session.like)[:, None]

    def tables(self, plans: Sequence[BatchPlan]) -> tuple[Tensor, Tensor]:
        """The rows and their weights, as (steps, clients, width)."""
        weights = stacked([plan.weights for plan in plans]).to(self.session.like)
        return stacked([plan.index for plan in plans]), weights


def stacked(arrays: Sequence[np.ndarray]) -> Tensor:
    """(steps, clients, ...). Shorter arrays start over, so that every entry is a valid one."""
    table = np.empty((max(map(len, arrays)), len(arrays), *arrays[0].shape[1:]), arrays[0].dtype)
    for lane, array in enumerate(arrays):
        is_whole = len(array) == len(table)
        table[:, lane] = array if is_whole else array[np.arange(len(table)) % len(array)]
    return torch.as_tensor(table)
