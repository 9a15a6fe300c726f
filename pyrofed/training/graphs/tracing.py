"""Rewrites that make a recorded graph faster. Calling a graph skips all of Pyro's overhead."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from pyrofed.support import internals
from pyrofed.training.graphs.recorder import record_run
from pyrofed.training.graphs.simplify import shape_of, simplify

aten = torch.ops.aten

#: Matrix products with at least this many multiplications repay oneDNN's cost for a call.
LARGE_PRODUCT = 2**21
#: Operation → how many of its first arguments are images.
_IMAGE_ARGUMENTS: dict[Any, int] = {
    aten.convolution.default: 1,
    aten.convolution_backward.default: 2,
    aten.native_group_norm.default: 1,
    aten.native_group_norm_backward.default: 2,
}
#: Operations whose method takes the same arguments.
_METHODS = {
    *("t", "view", "reshape", "expand", "select", "squeeze", "unsqueeze", "split_with_sizes"),
    *("add", "sub", "mul", "div", "neg", "pow", "gt", "exp", "log", "sum", "logsumexp"),
    *("mm", "addmm", "sigmoid", "tanh", "relu", "gather", "scatter_add"),
    *("mv", "bmm", "addcmul", "clamp", "sqrt", "rsqrt", "reciprocal", "log1p", "ge", "eq"),
}


def record_graph(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    most_numbers: float = math.inf,
    branches_on: Container[int] | None = None,
) -> GraphModule:
    """`record_run`'s graph for inputs of these shapes, without the work that it need not repeat."""
    graph = record_run(function, inputs, most_numbers, branches_on)
    simplify(graph)
    return _rebuilt(graph)


def computed_numbers(graph: GraphModule) -> int:
    made = (node for node in graph.graph.nodes if internals.returns_view(node.target) is False)
    values = internals.leaves([node.meta.get("val") for node in made])
    return sum(value.numel() for value in values if isinstance(value, Tensor))


def _copied(graph: GraphModule) -> GraphModule:
    return GraphModule(graph, copy.deepcopy(graph.graph))


def _rebuilt(graph: GraphModule) -> GraphModule:
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def only_output(graph: GraphModule, index: int | slice) -> GraphModule:
    """A graph without the work that only its other outputs need."""
    graph = _copied(graph)
    output = graph.graph.output_node()
    outputs: Any = output.args[0]
    output.args = (outputs[index],)
    return _rebuilt(graph)


def narrowed(graph: GraphModule) -> GraphModule:
    """A float64 graph in float32."""
    graph = _copied(graph)
    # Distributions clamp to the limits of the type that they were recorded in.
    limits = dict(zip(_limits(torch.float64), _limits(torch.float32), strict=True))

    def narrow(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().float() if value.dtype == torch.float64 else value
        if isinstance(value, float):
            return limits.get(value, value)
        return torch.float32 if value is torch.float64 else value

    for node in graph.graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), narrow)
        if node.op == "get_attr":
            setattr(graph, node.target, narrow(getattr(graph, node.target)))
        elif _takes_default_dtype(node):
            node.update_kwarg("dtype", torch.float32)
    return _rebuilt(graph)


def _limits(dtype: torch.dtype) -> tuple[float, ...]:
    info = torch.finfo(dtype)
    return info.eps, 1 - info.eps, info.tiny, info.min, info.max


def _takes_default_dtype(node: Node) -> bool:
    """Whether it makes a new tensor, as `zeros` does, that is float64 only by default."""
    if not internals.has_dtype_option(node.target) or node.all_input_nodes:
        return False
    return getattr(node.meta.get("val"), "dtype", None) == torch.float64


def with_onednn(graph: GraphModule) -> GraphModule:
    """A float32 CPU graph whose large products use oneDNN, which beats MKL on thin matrices."""
    graph = _copied(graph)
    for node in graph.graph.nodes:
        if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
            *bias, left, right = node.args
            is_row = all(shape_of(b) == shape_of(right)[1:] for b in bias)
            if is_row and shape_of(left)[0] * shape_of(right).numel() >= LARGE_PRODUCT:
                node.target = internals.onednn_product
                node.args = (left, right, *bias)
    return _rebuilt(graph)


def with_channels_last(graph: GraphModule) -> GraphModule:
    """A CPU graph with channels last in memory, which saves a third of a convolution's time."""
    nodes = list(graph.graph.nodes)
    graph = _copied(graph)
    convolves = any(node.target is aten.convolution.default for node in nodes)
    # In another layout a view may have to be a copy, and a write to it would be lost.
    if not convolves or any(
        internals.writes_to_argument(node.target) and _is_view(node.args[0]) for node in nodes
    ):
        return graph
    for node in list(graph.graph.nodes):
        if node.target in (aten.view.default, internals.UNSAFE_VIEW):
            node.target = aten.reshape.default
        for position in range(_IMAGE_ARGUMENTS.get(node.target, 0)):
            if len(shape_of(node.args[position])) == 4:
                with graph.graph.inserting_before(node):
                    laid = graph.graph.call_function(_channels_last, (node.args[position],))
                node.update_arg(position, laid)
    return _rebuilt(graph)


def _is_view(node: Any) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return bool(internals.returns_view(source.target))


def _channels_last(images: Tensor) -> Tensor:
    # `contiguous` alone would leave one channel as it is, and `to` alone a slice.
    layout = torch.channels_last
    return images.to(memory_format=layout).contiguous(memory_format=layout)


def with_direct_calls(graph: GraphModule) -> GraphModule:
    """A graph that calls tensors' own methods, at half the overhead of `torch.ops`."""
    graph = _copied(graph)
    for node in graph.graph.nodes:
        name = internals.operation_name(node.target)
        if name in _METHODS and isinstance(node.args[0], Node) and not node.kwargs:
            node.op = "call_method"
            node.target = name
    return _rebuilt(graph)
