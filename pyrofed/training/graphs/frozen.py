"""Cutting a recorded graph in two, so that what frozen layers make of a row is computed once."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from pyrofed.support import internals

aten = torch.ops.aten

#: A part without one of these is too cheap to be worth storing.
_COSTLY = (aten.convolution.default, aten.mm.default, aten.addmm.default, aten.bmm.default)


@dataclass(frozen=True)
class Split:
    #: The data's arguments → the features that the rest needs, each with its rows first.
    frozen: GraphModule
    #: The leading inputs, the data's arguments and those features → the graph's outputs.
    rest: GraphModule
    #: In the features of one row.
    numbers: int


def split_frozen(graph: GraphModule, leading: int, rows: int) -> Split | None:
    """``leading`` inputs change from step to step. The others are data, of ``rows`` rows.

    Shapes only suggest that a feature belongs to one row, so the result must be checked.
    """
    nodes = list(graph.graph.nodes)
    inputs = [node for node in nodes if node.op == "placeholder"]
    changing = _downstream(nodes, inputs[:leading])
    of_data = _downstream(nodes, inputs[leading:]) - changing
    costly = _downstream(nodes, [node for node in of_data if node.target in _COSTLY]) - changing
    features: list[Node] = []
    needed = set(changing)
    for node in reversed(nodes):
        if node in changing or not any(user in needed for user in node.users):
            continue
        if node in costly and _holds_rows(node, rows):
            features.append(node)
        else:
            needed.add(node)
    if not features:
        return None
    # Writes count as needed even if nothing uses their result, unless they are done with.
    done = _upstream(nodes, features) - needed
    frozen = [node for node in nodes if node not in changing]
    rest = [node for node in nodes if node not in done]
    return Split(
        _part(graph, inputs[leading:], frozen, features),
        _part(graph, [*inputs, *features], rest, None),
        sum(feature.meta["val"].numel() for feature in features) // rows,
    )


def _downstream(nodes: Sequence[Node], sources: Iterable[Node]) -> set[Node]:
    reached = set(sources)
    for node in nodes:
        if any(source in reached for source in node.all_input_nodes):
            reached.add(node)
    return reached


def _upstream(nodes: Sequence[Node], ends: Iterable[Node]) -> set[Node]:
    reached = set(ends)
    for node in reversed(nodes):
        if node in reached:
            reached.update(node.all_input_nodes)
    return reached


def _holds_rows(node: Node, rows: int) -> bool:
    """A view costs nothing to repeat, and may be a transpose."""
    value = node.meta.get("val")
    if not isinstance(value, Tensor) or internals.returns_view(node.target):
        return False
    return value.dim() > 0 and len(value) % rows == 0


def _part(
    whole: GraphModule, inputs: Sequence[Node], nodes: Collection[Node], outputs: list[Node] | None
) -> GraphModule:
    """Those of ``nodes`` that can be computed from ``inputs``. None keeps the whole's outputs."""
    graph = Graph()
    copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(inputs)}
    for node, copy in copies.items():
        copy.meta = dict(node.meta)
    for node in nodes:
        if node not in copies and all(source in copies for source in node.all_input_nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
    if outputs is not None:
        graph.output([copies[node] for node in outputs])
    part = GraphModule(whole, graph)
    part.graph.eliminate_dead_code()
    return GraphModule(part, part.graph)  # without the constants that are no longer used
