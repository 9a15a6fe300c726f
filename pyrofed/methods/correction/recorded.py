"""The sampler's density as a graph, which skips the overhead of Pyro, of vmap and of autograd."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from pyrofed.model.runs.fastest import equal_to_rounding, fastest_agreeing
from pyrofed.support.slowdowns import note_slowdown
from pyrofed.training.graphs.tracing import record_graph, with_direct_calls

#: The most numbers that a gradient may compute and still be recorded.
MAX_RECORDED = 2**26

#: The positions and further tensors → the log densities, their gradients and the draws.
Graph = Callable[..., tuple[Tensor, Tensor, Tensor]]


def recorded(plain: Graph, inputs: list[Tensor]) -> Graph:
    """``plain`` itself, if no graph gives the same at other positions."""
    other = [inputs[0].roll(1, 0), *inputs[1:]]
    expected = plain(*other)
    graph, reason = fastest_agreeing(
        [lambda: with_direct_calls(record_graph(plain, inputs, MAX_RECORDED))],
        lambda graph: all(map(equal_to_rounding, graph(*other), expected)),
    )
    if graph is None:
        note_slowdown("the server samples without a recorded graph", reason)
    return graph.forward if graph else plain
