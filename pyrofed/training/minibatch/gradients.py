"""Minibatch losses and gradients by the fastest way that agrees with plain Pyro."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cudnn
from torch.fx import GraphModule

from pyrofed.model.runs.fastest import Obstacle, fastest_agreeing
from pyrofed.model.runs.scope import isolated
from pyrofed.support.slowdowns import note_slowdown
from pyrofed.training.graphs.frozen import split_frozen
from pyrofed.training.graphs.tracing import (
    computed_numbers,
    narrowed,
    only_output,
    record_graph,
    with_channels_last,
    with_direct_calls,
    with_onednn,
)
from pyrofed.training.minibatch.loss import RowLoss
from pyrofed.training.minibatch.tables import LoadedTable, RowTable

#: (θ, weights, each tensor argument of the minibatch) → a loss or its gradient.
Function = Callable[..., Tensor]
#: Relative to the gradient's length. In float32, rounding tips a few ReLUs over their kinks.
SLACK = {torch.float32: 2e-2, torch.float64: 1e-8}
#: The most numbers that the features from a model's frozen part may take: 1 GB in float32.
FROZEN_NUMBERS = 2**28
#: Shared values times rows, from which a step's arithmetic hides Python's overhead.
LARGE_STEP = 2**20
#: Plain Pyro's gradients are kept for later checks, up to this length.
KEPT_EXPECTED = 2**20


@dataclass(frozen=True)
class _Way:
    """One way to compute a minibatch's loss and its gradient."""

    value: Function
    gradient: Function
    #: Where the arguments of both come from.
    table: RowTable
    #: A recorded graph takes its minibatches padded. Plain Pyro is spared those rows.
    is_padded: bool = True

    @classmethod
    def of(cls, graph: GraphModule, table: RowTable) -> _Way:
        return cls(only_output(graph, 0).forward, only_output(graph, 1).forward, table)

    @classmethod
    def plain(cls, loss: RowLoss, table: RowTable) -> _Way:
        return cls(loss.value, lambda *inputs: loss(*inputs)[1], table, is_padded=False)

    def apply(self, function: Function, theta: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        def of_client(theta: Tensor, index: Tensor, weights: Tensor) -> Tensor:
            return function(theta, weights, *self.table.take(index))

        if len(theta) > 1:
            return torch.vmap(of_client)(theta, index, weights).to(theta.dtype)
        rows = slice(None if self.is_padded else _unpadded(weights))
        return of_client(theta[0], index[0, rows], weights[0, rows]).to(theta.dtype)[None]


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
        way = self._way(len(theta))
        return way.apply(way.value, theta, index, weights)

    def gradients(self, theta: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        way = self._way(len(theta))
        return way.apply(way.gradient, theta, index, weights)

    def simulated_gradient(self, theta: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """One client's gradient for outcomes drawn from the model, with torch's global seed."""
        function = self._simulation or self._simulate
        return function(theta, weights, *self.table.take(index)).to(theta)

    @property
    def name(self) -> str:
        """How gradients are computed, and why if that is not the fastest way."""
        way, reason = self._for_one_client
        if way is None:
            plain = "in minibatches through Pyro's handlers"
            # Beside a large network's own work, they cost nothing.
            if self._plain[1] and self.point.numel() * self.width >= LARGE_STEP:
                return plain
            return f"{plain} (the model could not be recorded as a graph: {reason})"
        name = "in minibatches by a recorded graph"
        name += ", with its frozen part computed once" * (way.table is not self.table)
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
        return computed_numbers(self._steps[0])

    def _way(self, clients: int) -> _Way:
        recorded = self._for_one_client[0] if clients == 1 else self._for_many_clients
        return recorded or self._plain[0]

    @cached_property
    def _plain(self) -> tuple[_Way, bool]:
        """Through Pyro's handlers, and whether that is in the type that training uses."""
        wide = _Way.plain(self.loss, self.table)
        if self.point.dtype == torch.float64:
            return wide, True
        ways = [lambda: _Way.plain(self.loss.in_float32(), self.table)]
        narrow, reason = fastest_agreeing(ways, self._agrees)
        if narrow is None:
            note_slowdown("trained in float64", reason)
        return narrow or wide, narrow is not None

    def _simulate(self, *inputs: Tensor) -> Tensor:
        return self.loss(*inputs, simulate=True)[1]

    @cached_property
    def _graph(self) -> GraphModule:
        if isinstance(self.table, LoadedTable):
            raise Obstacle("its rows are loaded for each minibatch")
        # A first plain run gives real tensors to any lazy attributes of the model's objects.
        self.loss(*self._wide_example(0, rows=2))
        inputs = self._wide_example(0)
        graph = self._in_dtype(record_graph(self.loss, inputs, branches_on=range(2, len(inputs))))
        self._require_same_branches(graph)
        return only_output(graph, slice(2))

    def _require_same_branches(self, graph: GraphModule) -> None:
        """A model may branch on its data, as Hugging Face's do on whether a mask hides anything.

        A row's loss does not depend on the other rows. So if the graph is right for some minibatch
        that holds the row, it is right for that row in any other.
        """
        outputs: Any = graph.graph.output_node().args[0]
        if not outputs[-1]:
            return
        conditions = only_output(graph, -1)
        theta, _, weights = (tensor[0] for tensor in self._examples(0, 1))
        for index in self.table.minibatches(self.width):
            if not all(conditions(theta, weights, *self.table.take(index))):
                raise Obstacle("it takes other branches on some minibatches")

    @cached_property
    def _steps(self) -> tuple[GraphModule, RowTable]:
        """The part of the graph that each step must compute, and the table of its inputs."""

        def without_frozen() -> tuple[GraphModule, RowTable] | None:
            split = split_frozen(self._graph, leading=2, rows=self.width)
            if split is None or split.numbers * len(self.table.owners) > FROZEN_NUMBERS:
                return None
            return split.rest, self.table.with_features(split, self.width)

        whole = self._graph, self.table
        steps, _ = fastest_agreeing([without_frozen], lambda steps: self._agrees(_Way.of(*steps)))
        return steps or whole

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
        theta, index, weights = (tensor[0] for tensor in self._examples(number, 1))
        inputs = [theta, weights[:rows], *self.table.take(index[:rows])]
        return [t.double() if t.is_floating_point() else t for t in inputs]

    @cached_property
    def _for_one_client(self) -> tuple[_Way | None, str]:
        """The most tuned graph that is right, if any is, and why a faster one was given up."""
        steps, reason = fastest_agreeing([lambda: self._steps])
        if steps is None:
            return None, reason
        graph, table = steps
        tunings = [lambda: with_direct_calls(graph), lambda: graph]
        if self.point.is_cpu and self.point.dtype == torch.float32:
            tunings = [
                lambda: with_direct_calls(with_channels_last(with_onednn(graph))),
                lambda: with_direct_calls(with_onednn(graph)),
                *tunings,
            ]
        ways = (partial(lambda tuned: _Way.of(tuned(), table), tuned) for tuned in tunings)
        found = fastest_agreeing(ways, self._agrees)
        if found[0] is not None and self.point.numel() > KEPT_EXPECTED:
            self._expected.cache_clear()
        return found

    @cached_property
    def _for_many_clients(self) -> _Way | None:
        if not self.is_recorded:
            return None
        ways = [lambda: _Way.of(*self._steps)]
        way, reason = fastest_agreeing(ways, partial(self._agrees, clients=2))
        if way is None:
            note_slowdown("clients are trained one at a time", reason)
        return way

    def _agrees(self, way: _Way, clients: int = 1) -> bool:
        # These examples are other rows and other values than the graph was recorded on.
        examples = self._examples(1, clients)
        # TF32, a GPU's default for convolutions, is too coarse to be compared.
        with cudnn.flags(cudnn.enabled, allow_tf32=False):
            values = way.apply(way.value, *examples)
            gradients = way.apply(way.gradient, *examples)
            return all(
                all(map(_is_close, outputs, self._expected(number)))
                for number, outputs in enumerate(zip(values, gradients, strict=True), 1)
            )

    @cached_property
    def _expected(self) -> Any:
        """Plain Pyro's loss and gradient for an example."""

        def expected(number: int) -> tuple[Tensor, Tensor]:
            rows = _unpadded(self._examples(number, 1)[2])
            return self.loss(*self._wide_example(number, rows))

        return cache(expected)

    def _examples(self, number: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Some of three minibatches: one of the first client, and two padded ones of the last."""
        owners = self.table.owners
        turns = torch.arange(3)[:, None]
        first, last = (torch.nonzero(owners == owners[end])[:, 0] for end in (0, -1))
        steps = torch.arange(self.width)
        index = [rows[(steps + turn) % len(rows)] for turn, rows in enumerate([first, last, last])]
        weights = (steps < (self.width - turns).clamp(min=1)) / (self.width + turns)
        some = slice(number, number + count)
        theta = self.point * (1 + 0.01 * turns[some]).to(self.point)
        return theta, torch.stack(index)[some], weights.to(self.point)[some]


def _unpadded(weights: Tensor) -> int:
    """A model that squeezes its output may not run on one row."""
    return max(2, int(weights.count_nonzero()))


def _is_close(computed: Tensor, expected: Tensor) -> bool:
    return bool((computed - expected).norm() <= SLACK[computed.dtype] * expected.norm())
