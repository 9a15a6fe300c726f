"""Taking needless steps out of a recorded graph.

Pyro, `torch.vmap` and autograd leave many: constants made anew, reshapes that undo one another,
and the same value computed twice. On small tensors each costs as much as real arithmetic.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from pyrofed.support import internals

aten = torch.ops.aten

_NO_OPS = (aten.detach.default, aten.alias.default)
#: They keep every value, in the same order.
_RESHAPES = {
    "view",
    internals.operation_name(internals.UNSAFE_VIEW),
    "reshape",
    "squeeze",
    "unsqueeze",
}
#: They give their first argument if they keep its shape.
_SELECTIONS = {"expand", "slice"}
#: Operation → the second argument with which it gives its first.
_NEUTRAL = {"mul": 1, "div": 1, "pow": 1, "add": 0, "sub": 0}
#: Matrix products and some densities write to their own results.
_WITHOUT_WRITING = {
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.masked_fill_.Scalar: aten.masked_fill.Scalar,
}


def shape_of(node: Any) -> torch.Size:
    return node.meta["val"].shape


def simplify(graph: GraphModule) -> None:
    """In place. It leaves the nodes that are no longer used, and any graph that needs a write."""
    for node in graph.graph.nodes:
        if node.target in _WITHOUT_WRITING and _is_private(node.args[0]):
            node.target = _WITHOUT_WRITING[node.target]
    if any(internals.writes_to_argument(node.target) for node in graph.graph.nodes):
        return
    _fold_constants(graph)
    seen: dict[str, Node] = {}
    for node in graph.graph.nodes:
        if _is_pure_call(node):
            if _name(node) in _RESHAPES:
                _reshape_at_once(node)
            same = _equivalent(graph, node)
            call = repr((node.target, node.args, node.kwargs))
            node.replace_all_uses_with(seen.setdefault(call, same))


def _is_private(node: Any) -> bool:
    """Whether it is a new tensor that only one node sees."""
    return internals.returns_view(node.target) is False and len(node.users) == 1


def _fold_constants(graph: GraphModule) -> None:
    """Compute once what depends on no input, such as a prior's variance."""
    known: dict[Node, Any] = {}
    for node in list(graph.graph.nodes):
        if node.op == "get_attr":
            known[node] = getattr(graph, node.target)
        elif node.target is aten.ones_like.default:  # or the gradient would need the loss itself
            like = node.meta["val"]
            known[node] = torch.ones(shape_of(node), dtype=like.dtype, device=like.device)
        elif _is_function_of(node, known):
            args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*args, **kwargs)
        if node.op == "call_function" and isinstance(known.get(node), Tensor):
            graph.register_buffer(f"folded_{node.name}", known[node].detach())
            node.op = "get_attr"
            node.target = f"folded_{node.name}"
            node.args = ()
            node.kwargs = {}


def _is_function_of(node: Node, known: Container[Node]) -> bool:
    return _is_pure_call(node) and all(source in known for source in node.all_input_nodes)


def _is_pure_call(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return node.op == "call_function" and not is_random


def _name(node: Node) -> str | None:
    return internals.operation_name(node.target)


def _reshape_at_once(node: Any) -> None:
    """Unlike `view`, `reshape` does not mind if an earlier copy has been taken out."""
    source = node.args[0]
    if node.target is not aten.view.dtype:
        source = source.args[0] if source.target is aten.reshape.default else source
        node.target = aten.reshape.default
        node.args = (source, list(shape_of(node)))


def _equivalent(graph: GraphModule, node: Node) -> Node:
    """An earlier node with the same value, or else this one."""
    first: Any = node.args[0] if node.args else None
    name = _name(node)
    if node.target in _NO_OPS:
        return first
    if node.target is aten.t.default and first.target is aten.t.default:
        return first.args[0]
    if name == "cat" and len(first) == 1:
        return first[0]
    if name in _NEUTRAL and not node.kwargs and len(node.args) == 2:
        orders = [node.args, node.args[::-1]] if name in ("mul", "add") else [node.args]
        for kept, other in orders:
            if _is_alike(kept, node) and _is_everywhere(graph, other, _NEUTRAL[name]):
                return kept  # type: ignore[return-value]
    return first if name in _RESHAPES | _SELECTIONS and _is_alike(first, node) else node


def _is_alike(source: Any, node: Node) -> bool:
    one = source.meta["val"] if isinstance(source, Node) else None
    other = node.meta["val"]
    return isinstance(one, Tensor) and (one.shape, one.dtype) == (other.shape, other.dtype)


def _is_everywhere(graph: GraphModule, argument: Any, number: int) -> bool:
    if not isinstance(argument, Node):
        return argument == number
    is_constant = argument.op == "get_attr"
    return is_constant and bool((getattr(graph, str(argument.target)) == number).all())
