"""Clients that take each step together, as one batch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from pyrofed.io.records import map_tensors
from pyrofed.training.graphs import cuda_graphs
from pyrofed.training.minibatch.gradients import MinibatchGradients
from pyrofed.training.optimisers import Optimiser


class Lockstep:
    """Buffers for one optimiser, which outlive a round so that captured steps stay valid.

    Each client has a lane, a row of the buffers, and those with the most steps come first. As they
    finish, the batch shrinks by halves. Until it does, a finished client's result is copied out,
    and the further steps of its lane are ignored.
    """

    def __init__(self, gradients: MinibatchGradients, optimiser: Optimiser, pool: Tensor) -> None:
        self._gradients = gradients
        self._pool = pool
        self._live = map_tensors(_own_copy, optimiser)
        self._replays = cuda_graphs.Replays(pool.device) if cuda_graphs.captures(pool) else None

    def suits(self, optimiser: Optimiser) -> bool:
        """A captured step has the shapes, and the optimiser's plain numbers, built in."""
        has_room = len(optimiser.mean) <= len(self._live.mean)
        return has_room and _form(optimiser) == _form(self._live)

    def run(
        self, optimiser: Optimiser, tables: Sequence[Tensor], lengths: Sequence[int]
    ) -> Optimiser:
        """``tables`` are the index, weights, noise offsets and rates, as (steps, clients, ...)."""
        live = _first_lanes(self._live, len(lengths))
        map_tensors(Tensor.copy_, live, optimiser)
        finished = map_tensors(torch.empty_like, live)
        first = 0
        for length in sorted(set(lengths)):
            active = sum(steps >= length for steps in lengths)
            unfinished = sum(steps > length for steps in lengths)
            lanes = min(len(lengths), 1 << (active - 1).bit_length())
            parts = (table[first:length, :lanes] for table in tables)
            for number, inputs in enumerate(zip(*parts, strict=True), first):
                self._step(lanes, number % optimiser.period == 0, inputs)
            map_tensors(partial(_copy_lanes, slice(unfinished, active)), finished, live)
            first = length
        return finished

    def _step(self, lanes: int, refresh: bool, inputs: Sequence[Tensor]) -> None:
        step = partial(self._advance, lanes, refresh)
        if self._replays is None:
            step(*inputs)
        else:
            self._replays.call((lanes, refresh), step, *inputs)

    def _advance(self, lanes: int, refresh: bool, *inputs: Tensor) -> None:
        index, weights, offsets, rates = inputs
        live = _first_lanes(self._live, lanes)
        point: cuda_graphs.Function = _point
        update: cuda_graphs.Function = _update
        if self._replays is not None:
            point = cuda_graphs.fused(_point)
            update = cuda_graphs.fused(_update)
        gradient = self._gradients.gradients(point(live, self._pool, offsets), index, weights)
        update(live, self._pool, offsets, gradient, rates, refresh)


def _noise(live: Optimiser, pool: Tensor, offsets: Tensor) -> Tensor:
    return pool.unfold(0, live.mean.shape[1], 1)[offsets]


def _point(live: Optimiser, pool: Tensor, offsets: Tensor) -> Tensor:
    return live.point(_noise(live, pool, offsets))


def _update(
    live: Optimiser, pool: Tensor, offsets: Tensor, gradient: Tensor, rates: Tensor, refresh: bool
) -> None:
    # Compiled, the copy is never made, and what a step leaves in the gradient is never stored.
    live.step(gradient.clone(), _noise(live, pool, offsets), rates.split(1, -1), refresh)


def _form(optimiser: Optimiser) -> str:
    return repr(map_tensors(lambda tensor: tensor.shape[1:], optimiser))


def _first_lanes(optimiser: Optimiser, lanes: int) -> Optimiser:
    # Views of one buffer would tie a compiled kernel to that buffer's size.
    return map_tensors(lambda tensor: tensor[:lanes].detach(), optimiser)


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _copy_lanes(lanes: slice, target: Tensor, source: Tensor) -> None:
    target[lanes] = source[lanes]
