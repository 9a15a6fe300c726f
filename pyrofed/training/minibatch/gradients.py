"""Minibatch losses and gradients by the fastest way that agrees with plain Pyro."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch
from torch import Tensor
from torch.backends import cudnn
from torch.fx import GraphModule

from pyrofed.model.runs.fastest import Obstacle, fastest_agreeing
from pyrofed.model.runs.scope import isolated
from pyrofed.support.slowdowns import note_slowdown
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
    """One way to compute a minibatch's loss and its gradient."""

    value: Function
    gradient: Function

    @classmethod
    def of(cls, graph: GraphModule) -> _Way:
        return cls(only_output(graph, 0).forward, only_output(graph, 1).forward)


@dataclass(frozen=True, eq=False)
class MinibatchGradients:
    """For minibatches of ``width`` rows, padding included. Arguments lead with an axis of clients.

    ``theta`` is (clients, dim). ``index`` and ``weights`` are (clients, width): rows of the table,
    and what each counts for.
    """

    loss: RowLoss
    table: RowTable
    width: int
    #: Shared values near which fast ways are checked. It has the type that training uses.
    point: Tensor

    def values(self, theta: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        return self._apply(self._way(len(theta)).value, theta, index, weights)

    def gradients(self, theta: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        return self._apply(self._way(len(theta)).gradient, theta, index, weights)

    def simulated_gradient(self, theta: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """One client's gradient for outcomes drawn from the model, with torch's global seed."""
        function = self._simulation or self._simulate
        return function(theta, weights, *self.table.take(index)).to(theta)

    @property
    def name(self) -> str:
        """How gradients are computed, and why if that is not the fastest way."""
        way, reason = self._for_one_client
        if way is None:
            return (
                "in minibatches through Pyro's handlers (the model could not be recorded as a "
                f"graph: {reason})"
            )
        name = "in minibatches by a recorded graph"
        return f"{name}; not fully tuned for this device ({reason})" if reason else name

    @property
    def is_recorded(self) -> bool:
        """Whether calls do without autograd."""
        return self._for_one_client[0] is not None

    @property
    def batches_clients(self) -> bool:
        """Whether a call may hold more than one client."""
        return self._for_many_clients is not None

    @property
    def simulates_by_graph(self) -> bool:
        return self._simulation is not None

    @cached_property
    def numbers(self) -> int:
        """How many intermediate values one client's recorded gradient computes."""
        return computed_numbers(self._graph)

    def _apply(self, function: Function, theta: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        def of_client(theta: Tensor, index: Tensor, weights: Tensor) -> Tensor:
            return function(theta, weights, *self.table.take(index))

        if len(theta) == 1:
            return of_client(theta[0], index[0], weights[0]).to(theta.dtype)[None]
        return torch.vmap(of_client)(theta, index, weights).to(theta.dtype)

    def _way(self, clients: int) -> _Way:
        recorded = self._for_one_client[0] if clients == 1 else self._for_many_clients
        return recorded or _Way(lambda *x: self.loss(*x)[0], lambda *x: self.loss(*x)[1])

    def _simulate(self, *inputs: Tensor) -> Tensor:
        return self.loss(*inputs, simulate=True)[1]

    @cached_property
    def _graph(self) -> GraphModule:
        # A first plain run gives real tensors to any lazy attributes of the model's objects.
        self.loss(*self._wide_example(0, rows=2))
        return self._in_dtype(record_graph(self.loss, self._wide_example(0)))

    @cached_property
    def _simulation(self) -> Function | None:
        if not self.is_recorded:
            return None
        function, reason = fastest_agreeing([self._record_simulation])
        if function is None:
            note_slowdown("outcomes are simulated through Pyro's handlers", reason)
        return function

    def _record_simulation(self) -> Function:
        """It is checked in float64, where a seed gives the same outcomes as in plain Pyro."""

        def seeded(function: Function) -> Tensor:
            with isolated(0, self.point.device):
                return function(*self._wide_example(1))

        graph = record_graph(self._simulate, self._wide_example(0))
        if not _is_close(seeded(graph), seeded(self._simulate)):
            raise Obstacle("a recorded graph drew other outcomes than plain Pyro")
        return with_direct_calls(self._in_dtype(graph)).forward

    def _in_dtype(self, graph: GraphModule) -> GraphModule:
        return narrowed(graph) if self.point.dtype == torch.float32 else graph

    def _wide_example(self, number: int, rows: int | None = None) -> list[Tensor]:
        """The inputs of the loss for one of `_examples`, in float64."""
        theta, index, weights = (tensor[number] for tensor in self._examples)
        inputs = [theta, weights[:rows], *self.table.take(index[:rows])]
        return [t.double() if t.is_floating_point() else t for t in inputs]

    @cached_property
    def _for_one_client(self) -> tuple[_Way | None, str]:
        """The most tuned graph that is right, if any is, and why a faster one was given up."""
        graph, reason = fastest_agreeing([lambda: self._graph])
        if graph is None:
            return None, reason
        ways = [lambda: _Way.of(with_direct_calls(graph)), lambda: _Way.of(graph)]
        if self.point.is_cpu and self.point.dtype == torch.float32:
            ways = [
                lambda: _Way.of(with_direct_calls(with_channels_last(with_onednn(graph)))),
                lambda: _Way.of(with_direct_calls(with_onednn(graph))),
                *ways,
            ]
        return fastest_agreeing(ways, partial(self._agrees, clients=1))

    @cached_property
    def _for_many_clients(self) -> _Way | None:
        if not self.is_recorded:
            return None
        ways = [lambda: _Way.of(self._graph)]
        way, reason = fastest_agreeing(ways, partial(self._agrees, clients=2))
        if way is None:
            note_slowdown("clients are trained one at a time", reason)
        return way

    def _agrees(self, way: _Way, clients: int) -> bool:
        # These examples are other rows and other values than the graph was recorded on.
        examples = [tensor[1 : 1 + clients] for tensor in self._examples]
        # TF32, a GPU's default for convolutions, is too coarse to be compared.
        with cudnn.flags(cudnn.enabled, allow_tf32=False):
            values = self._apply(way.value, *examples)
            gradients = self._apply(way.gradient, *examples)
            return all(
                all(map(_is_close, outputs, self._expected(number)))
                for number, outputs in enumerate(zip(values, gradients, strict=True), 1)
            )

    @cached_property
    def _expected(self) -> Callable[[int], tuple[Tensor, Tensor]]:
        """Plain Pyro's loss and gradient for an example."""
        return cache(lambda number: self.loss(*self._wide_example(number)))

    @cached_property
    def _examples(self) -> tuple[Tensor, Tensor, Tensor]:
        """A minibatch of the first client and two of the last, which end in padding."""
        owners = self.table.owners
        turns = torch.arange(3)[:, None]
        first, last = (torch.nonzero(owners == owners[end])[:, 0] for end in (0, -1))
        steps = torch.arange(self.width)
        index = [rows[(steps + turn) % len(rows)] for turn, rows in enumerate([first, last, last])]
        weights = (steps < (self.width - turns).clamp(min=1)) / (self.width + turns)
        theta = self.point * (1 + 0.01 * turns)
        return theta.to(self.point), torch.stack(index), weights.to(self.point)


def _is_close(computed: Tensor, expected: Tensor) -> bool:
    return bool((computed - expected).norm() <= SLACK[computed.dtype] * expected.norm())
