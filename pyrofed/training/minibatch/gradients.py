"""Minibatch losses and gradients by the fastest way that agrees with plain Pyro."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.backends import cudnn
from torch.fx import GraphModule

from pyrofed.model.runs.scope import isolated
from pyrofed.training.graphs.tracing import (
    computed_numbers,
    narrowed,
    only_output,
    record_graph,
    with_channels_last,
    with_direct_calls,
    with_onednn,
)
from pyrofed.training.minibatch.loss import RowLoss, RowTable

#: (θ, weights, each tensor argument of the minibatch) → a loss or its gradient.
Function = Callable[..., Tensor]
#: Relative to the gradient's length. In float32, rounding tips a few ReLUs over their kinks.
SLACK = {torch.float32: 2e-2, torch.float64: 1e-8}


@dataclass(frozen=True)
class _Way:
    name: str
    value: Function
    gradient: Function


@dataclass(frozen=True, eq=False)
class MinibatchGradients:
    """For minibatches of ``width`` rows, padding included. Arguments lead with an axis of clients.

    ``theta`` is (clients, dim). ``index`` and ``weights`` are (clients, width): rows of the table,
    and what each counts for.
    """

    loss: RowLoss
    table: RowTable
    width: int
    #: Where fast ways are checked. It has the type that training uses.
    probe: Tensor

    def values(self, theta: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        way = self._alone if len(theta) == 1 else self._together
        return self._apply(way.value, theta, index, weights)

    def gradients(self, theta: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        way = self._alone if len(theta) == 1 else self._together
        return self._apply(way.gradient, theta, index, weights)

    def simulated_gradient(self, theta: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """One client's gradient for outcomes drawn from the model, with torch's global seed."""
        function = self._simulation or self._simulate
        return function(theta, weights, *self.table.take(index)).to(theta)

    @property
    def name(self) -> str:
        return self._alone.name

    @property
    def is_recorded(self) -> bool:
        """Whether calls do without autograd."""
        return self._alone is not self._eager

    @property
    def batches_clients(self) -> bool:
        """Whether a call may hold more than one client."""
        return self._together is not self._eager

    @property
    def simulates_by_graph(self) -> bool:
        return self._simulation is not None

    @cached_property
    def numbers(self) -> int:
        """How many one client's recorded gradient computes on its way."""
        return computed_numbers(self._graph)

    def _apply(self, function: Function, theta: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        def of_client(theta: Tensor, index: Tensor, weights: Tensor) -> Tensor:
            return function(theta, weights, *self.table.take(index))

        if len(theta) == 1:
            return of_client(theta[0], index[0], weights[0]).to(theta.dtype)[None]
        return torch.vmap(of_client)(theta, index, weights).to(theta.dtype)

    @cached_property
    def _eager(self) -> _Way:
        return _Way(
            "in minibatches through Pyro's handlers (the model could not be recorded as a graph)",
            lambda *inputs: self.loss(*inputs)[0],
            lambda *inputs: self.loss(*inputs)[1],
        )

    def _simulate(self, *inputs: Tensor) -> Tensor:
        return self.loss(*inputs, simulate=True)[1]

    @cached_property
    def _graph(self) -> GraphModule:
        # So that lazy attributes of the model's objects hold real tensors.
        self.loss(*self._wide_example(0, rows=2))
        return self._in_dtype(record_graph(lambda *x: self.loss(*x), self._wide_example(0)))

    @cached_property
    def _simulation(self) -> Function | None:
        """It is checked in float64, where a seed gives the same outcomes as in plain Pyro."""
        if not self.is_recorded:
            return None
        with suppress(Exception):
            graph = record_graph(lambda *x: self._simulate(*x), self._wide_example(0))
            found = []
            for function in (graph, self._simulate):
                with isolated(0, self.probe.device):
                    found.append(function(*self._wide_example(1)))
            if _is_close(*found):
                return with_direct_calls(self._in_dtype(graph)).forward
        return None

    def _in_dtype(self, graph: GraphModule) -> GraphModule:
        return narrowed(graph) if self.probe.dtype == torch.float32 else graph

    def _wide_example(self, number: int, rows: int | None = None) -> list[Tensor]:
        theta, index, weights = (tensor[number] for tensor in self._examples)
        inputs = [theta, weights[:rows], *self.table.take(index[:rows])]
        return [t.double() if t.is_floating_point() else t for t in inputs]

    @cached_property
    def _alone(self) -> _Way:
        def graphs() -> Iterator[GraphModule]:
            if self.probe.is_cpu and self.probe.dtype == torch.float32:
                tuned = with_onednn(self._graph)
                yield with_direct_calls(with_channels_last(tuned))
                yield with_direct_calls(tuned)
            yield with_direct_calls(self._graph)
            yield self._graph

        return self._first_right(graphs(), clients=1)

    @cached_property
    def _together(self) -> _Way:
        graphs = [self._graph] if self.is_recorded else []
        return self._first_right(iter(graphs), clients=2)

    def _first_right(self, graphs: Iterator[GraphModule], clients: int) -> _Way:
        with suppress(Exception):  # recording fails for a model that reads its tensors' values
            for graph in graphs:
                value, gradient = (only_output(graph, i).forward for i in (0, 1))
                way = _Way("in minibatches by a recorded graph", value, gradient)
                # TF32, a GPU's default for convolutions, is too coarse to be compared.
                with suppress(Exception), cudnn.flags(cudnn.enabled, allow_tf32=False):
                    if self._agrees(way, clients):
                        return way
        return self._eager

    def _agrees(self, way: _Way, clients: int) -> bool:
        # These examples are other rows and other values than the graph was recorded on.
        examples = [tensor[1 : 1 + clients] for tensor in self._examples]
        found = (self._apply(function, *examples) for function in (way.value, way.gradient))
        return all(
            all(map(_is_close, outputs, self._expected(number)))
            for number, outputs in enumerate(zip(*found, strict=True), 1)
        )

    @cached_property
    def _expected(self) -> Callable[[int], tuple[Tensor, Tensor]]:
        """Plain Pyro's loss and gradient for an example."""
        return cache(lambda number: self.loss(*self._wide_example(number)))

    @cached_property
    def _examples(self) -> tuple[Tensor, Tensor, Tensor]:
        """A minibatch of the first client and two of the last, which end in padding."""
        owners, turns = self.table.owners, torch.arange(3)[:, None]
        first, last = (torch.nonzero(owners == owners[end])[:, 0] for end in (0, -1))
        steps = torch.arange(self.width)
        index = [rows[(steps + turn) % len(rows)] for turn, rows in enumerate([first, last, last])]
        weights = (steps < (self.width - turns).clamp(min=1)) / (self.width + turns)
        theta = self.probe * (1 + 0.01 * turns)
        return theta.to(self.probe), torch.stack(index), weights.to(self.probe)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= SLACK[found.dtype] * expected.norm())
