"""The sampler's density as a graph, which skips the overhead of Pyro, of vmap and of autograd."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch.fx import GraphModule

from pyrofed.model.runs.fastest import equal_to_rounding, fastest_agreeing
from pyrofed.support.slowdowns import note_slowdown
from pyrofed.training.graphs.tracing import narrowed, only_output, record_graph, with_direct_calls

#: The most numbers that a gradient may compute and still be recorded.
MAX_RECORDED = 2**26
#: The most that float32 may change a gradient, in nats for a step of the chains.
ROUNDING = 0.01

#: The positions and further tensors → the log densities and their gradients.
Density = Callable[..., tuple[Tensor, Tensor]]


class RecordedDensity:
    def __init__(self, plain: Density, inputs: list[Tensor]) -> None:
        other = [inputs[0].roll(1, 0), *inputs[1:]]
        expected = plain(*other)
        self._graph, reason = fastest_agreeing(
            [lambda: with_direct_calls(record_graph(plain, inputs, MAX_RECORDED))],
            lambda graph: all(map(equal_to_rounding, graph(*other), expected)),
        )
        if self._graph is None:
            note_slowdown("the server samples without a recorded graph", reason)
        self.exact: Density = self._graph.forward if self._graph else plain
        self.gradient: Callable[..., Tensor] = lambda *inputs: self.exact(*inputs)[1]

    def narrow(self, inputs: list[Tensor], root: Tensor) -> None:
        """Take `gradient` in float32 from now on, if that is close in the metric of ``root``."""
        if (graph := self._graph) is not None:
            expected = self.gradient(*inputs)
            rough, _ = fastest_agreeing(
                [lambda: _in_float32(graph)],
                lambda rough: ((rough(*inputs) - expected) @ root.T).norm(dim=1).max() < ROUNDING,
            )
            self.gradient = rough or self.gradient


def _in_float32(graph: GraphModule) -> Callable[..., Tensor]:
    forward = narrowed(only_output(graph, 1)).forward
    return lambda *inputs: forward(*(tensor.float() for tensor in inputs)).double()
