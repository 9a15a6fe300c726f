"""One run of the model on made-up rows, as a graph that shows what depends on what."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from pyrofed.gaussians.noise import derive_seed, normals
from pyrofed.io.records import map_tensors, tensors_in
from pyrofed.model.inputs.data import Bound
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.fastest import Obstacle, fastest_agreeing
from pyrofed.model.runs.program import at, near_centre, total, with_role
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation import made_up
from pyrofed.support import internals
from pyrofed.training.graphs.recorder import record_run

aten = torch.ops.aten

#: Shared site → its unconstrained values.
Point = Mapping[str, Tensor]
#: Stands for a client's rows and its local sites, among the names that a node depends on.
DATA = "<data>"
#: How far from the prior's centre the model is run. At the centre itself, products often vanish.
OFF_CENTRE = 0.3
#: The size of a trial move from there, on the unconstrained scale.
TRIAL = 0.2
#: A difference below this share of the change that a trial makes is rounding.
ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class ModelGraph:
    module: GraphModule
    #: Where it was recorded.
    point: Point
    #: Node → the shared sites that it is computed from, and `DATA`.
    sources: dict[Node, frozenset[str]]
    log_likelihood: Node
    has_local_sites: bool

    @cached_property
    def likelihood_nodes(self) -> list[Node]:
        """All that the likelihood is computed from, in order."""
        return self._ancestors([self.log_likelihood])

    def likelihood_at(self, point: Point) -> Tensor:
        return self._likelihood(point)[0]

    @cached_property
    def _likelihood(self) -> Callable[[Point], list[Tensor]]:
        return self.function([self.log_likelihood])

    def values(self, point: Point) -> dict[Node, Any]:
        interpreter = Interpreter(self.module, garbage_collect_values=False)
        interpreter.run(*(point[name] for name in self.point))
        return interpreter.env

    def function(self, nodes: Sequence[Node]) -> Callable[[Point], list[Tensor]]:
        """What computes these nodes and no more. A site that is left out stays at `point`."""
        graph = Graph()
        inputs = self.module.graph.find_nodes(op="placeholder")
        copies: dict[Node, Node] = {}
        for node in dict.fromkeys([*inputs, *self._ancestors(nodes)]):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in nodes])
        part = GraphModule(self.module, graph)
        return lambda point: part.forward(*(point.get(n, v) for n, v in self.point.items()))

    def _ancestors(self, nodes: Iterable[Node]) -> list[Node]:
        needed = set(nodes)
        for node in reversed(self.module.graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        return [node for node in self.module.graph.nodes if node in needed]


def trial_step(point: Point, name: str, trial: int = 0) -> Tensor:
    return TRIAL * normals(point[name].shape, derive_seed("trial", name, trial))


def record_model(prior: Prior) -> ModelGraph | None:
    """None if no made-up rows give a finite likelihood, or the model reads its latents' values."""
    point = prior.shared.unpack(prior.centre + OFF_CENTRE * normals((prior.shared.dim,), seed=0))
    point = {name: values.clone() for name, values in point.items()}
    # The longest made-up arguments come first, since their outcomes are never all alike.
    longest = made_up.variants(prior.made_up, prior.specification.forms)[-1]
    bounds = (*made_up.varied(longest), *made_up.varied(prior.made_up))
    graph, _ = fastest_agreeing(partial(_record, prior, bound, point) for bound in bounds)
    return graph


def _record(prior: Prior, bound: Bound, point: Point) -> ModelGraph:
    sites = prior.program.run(bound, at(point, near_centre(1.0, seed=0)))
    local = {
        name: (site.value if site.free is None else site.free).clone()
        for name, site in with_role(sites, Role.LOCAL, Role.SUMMED).items()
    }
    bound = replace(bound, arguments=map_tensors(torch.clone, bound.arguments))

    def log_likelihood(*shared: Tensor) -> Tensor:
        sites = prior.program.run(bound, at(dict(zip(point, shared, strict=True)) | local))
        terms = with_role(sites, Role.OBSERVED, Role.LOCAL, Role.SUMMED)
        own = (site for name, site in terms.items() if name not in prior.specification.factors)
        return total(site.log_density() for site in own)

    module = record_run(log_likelihood, list(point.values()))
    if any(internals.writes_to_argument(node.target) for node in module.graph.nodes):
        module = _without_writes(module, list(point.values()))
    # Parts of the graph are differentiated later, and a sampler needs their true gradients.
    for node in module.graph.find_nodes(op="call_function", target=aten.detach.default):
        node.replace_all_uses_with(node.all_input_nodes[0])
    if not module.forward(*point.values()).isfinite():
        raise Obstacle("made-up rows have no finite likelihood")
    data = {internals.storage_id(tensor) for tensor in tensors_in((bound.arguments, local))}
    output: Any = module.graph.output_node().args[0]
    return ModelGraph(module, point, _sources(module, list(point), data), output, bool(local))


def _without_writes(module: GraphModule, inputs: list[Tensor]) -> GraphModule:
    """A write through a view leaves no edge in a graph, so each is recorded again as a copy."""
    module = record_run(torch.func.functionalize(module.forward), inputs)
    # `torch.vmap` takes each draw by itself in one of these, and gets the other's gradient wrong.
    batched = {aten.copy.default: _copy, aten.select_scatter.default: _select_scatter}
    for node in module.graph.nodes:
        node.target = batched.get(node.target, node.target)
    module.recompile()
    return module


def _copy(buffer: Tensor, values: Tensor) -> Tensor:
    return values.expand_as(buffer)


def _select_scatter(buffer: Tensor, values: Tensor, dim: int, index: int) -> Tensor:
    index %= buffer.shape[dim]
    return buffer.slice_scatter(values.unsqueeze(dim), dim, index, index + 1)


def _sources(module: GraphModule, names: list[str], data: set[int]) -> dict[Node, frozenset[str]]:
    inputs = module.graph.find_nodes(op="placeholder")
    sources = {node: frozenset({name}) for node, name in zip(inputs, names, strict=True)}
    for node in module.graph.nodes:
        if node.op == "get_attr":
            is_data = internals.storage_id(getattr(module, node.target)) in data
            sources[node] = frozenset({DATA} if is_data else ())
        elif node.op != "placeholder":
            sources[node] = frozenset().union(*(sources[n] for n in node.all_input_nodes))
    return sources
