"""Densities and gradients at one point a client, replayed from recorded graphs.

A fit asks for hundreds of these. Through Pyro, each costs more in Python than in arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx import GraphModule

from pyrofed.gaussians.noise import normals
from pyrofed.model.marginal.likelihood import ClientLosses, Direct, Likelihood
from pyrofed.model.runs.batch import Batch
from pyrofed.model.runs.fastest import Obstacle, equal_to_rounding, fastest_agreeing
from pyrofed.model.validation.packing import Packed
from pyrofed.support import internals
from pyrofed.support.slowdowns import note_slowdown
from pyrofed.training.graphs.recorder import record_run
from pyrofed.training.graphs.tracing import with_direct_calls

#: Points → values and gradients.
Evaluation = Callable[[Tensor], tuple[Tensor, Tensor]]

#: A recording holds all its intermediate results at once. Views of the data count too.
MOST_NUMBERS = 2**26


class Replayed(Direct):
    """It records a graph for points of one shape, and evaluates all others as `Direct` does."""

    def __init__(self, batch: Batch, point: Tensor) -> None:
        super().__init__(batch)
        self._shape = point.shape
        plain: Evaluation = partial(Direct(batch), differentiate=True)  # type: ignore[assignment]
        self._graph = _recorded(plain, point.contiguous()) if point.is_cpu else None

    def __call__(self, theta: Tensor, differentiate: bool) -> tuple[Tensor, Tensor | None]:
        if self._graph is None or theta.shape != self._shape:
            return super().__call__(theta, differentiate)
        return self._replay(theta)

    def _replay(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        assert self._graph is not None
        return self._graph(theta.contiguous())


#: By a likelihood's first batch, with which they go. A fit has only one set of Laplace priors.
_REPLAYED: WeakKeyDictionary[Packed, tuple[list[Replayed], Direct]] = WeakKeyDictionary()


def replayed(likelihood: Likelihood, laplace: tuple[str, ...]) -> tuple[ClientLosses, Direct]:
    """The losses of clients that have no integrals, and the prior without its Laplace sites."""
    parts = likelihood.parts
    if parts[0] not in _REPLAYED:
        prior = likelihood.prior(without=laplace)
        if prior.batch.names:
            prior = Replayed(prior.batch, parts[0].theta.expand(1, len(likelihood), -1))
        own = [
            Replayed(batch, part.theta.expand(len(batch), 1, -1))
            for batch, part in zip(likelihood.batches(), parts, strict=True)
        ]
        _REPLAYED[parts[0]] = own, prior
    evaluators, prior = _REPLAYED[parts[0]]
    return ClientLosses([part.clients for part in parts], evaluators, len(likelihood)), prior


def _recorded(plain: Evaluation, point: Tensor) -> Evaluation | None:
    """None unless a graph agrees with ``plain`` at another point."""
    other = point + 1e-3 * (point.abs() + 1e-6) * normals(point.shape, seed=0)
    expected = plain(other)  # this also gives real tensors to the model's lazy attributes

    def record() -> Evaluation:
        graph = record_run(plain, [point], MOST_NUMBERS)
        if any("linalg" in str(node.target) for node in graph.graph.nodes):
            raise Obstacle("a graph would not notice a matrix that cannot be factorised")
        return with_direct_calls(_with_row_products(graph)).forward

    def agrees(graph: Evaluation) -> bool:
        pairs = zip(graph(other), expected, strict=True)
        return all(equal_to_rounding(ours.flatten(), theirs.flatten()) for ours, theirs in pairs)

    graph, reason = fastest_agreeing([record], agrees)
    if graph is None:
        note_slowdown("each step through Pyro's handlers", reason)
    return graph


def _with_row_products(graph: GraphModule) -> GraphModule:
    """Matrices times one column each take twice as long as the same product transposed."""
    for node in graph.graph.nodes:
        if internals.operation_name(node.target) == "bmm" and node.meta["val"].shape[-1] == 1:
            node.target = _transposed_product
    return graph


def _transposed_product(matrices: Tensor, columns: Tensor) -> Tensor:
    # A column's stride along its last axis is arbitrary, and would send it down the slow path.
    rows = columns.reshape(len(columns), 1, -1)
    return torch.bmm(rows, matrices.mT).view(*matrices.shape[:2], 1)
