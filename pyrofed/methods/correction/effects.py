"""Finding the effects of a non-centred model: the values that meet the data.

In ``tau * raw[group]`` the likelihood knows nothing of ``tau`` but through ``tau * raw``. We call
that product an *effect*, and say that it *absorbs* ``tau``. The likelihood is nearly quadratic in
effects, however far from that it is in the sites.

Candidates are read from the model's graph. One is kept only if the likelihood of made-up rows stays
the same when an absorbed site moves and the raw site makes up for it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.fx import Node

from pyrofed.methods.correction.model_graph import DATA, ROUNDING, ModelGraph, Point, trial_step
from pyrofed.model.runs.batch import gradient
from pyrofed.model.runs.fastest import Obstacle
from pyrofed.support import internals


@dataclass(frozen=True, eq=False)
class Effect:
    graph: ModelGraph
    #: The site in which the effect is linear.
    raw: str
    #: The last nodes that are linear in it and hold no data.
    nodes: tuple[Node, ...]
    #: Nodes that scale it only after it has met the data, each with its power.
    scales: tuple[tuple[Node, int], ...] = ()
    absorbed: frozenset[str] = frozenset()

    @property
    def sources(self) -> frozenset[str]:
        nodes = (*self.nodes, *(node for node, _ in self.scales))
        return frozenset().union(*(self.graph.sources[node] for node in nodes)) - {self.raw}

    @cached_property
    def _function(self) -> Callable[[Point], list[Tensor]]:
        return self.graph.function([*self.nodes, *(node for node, _ in self.scales)])

    def values(self, point: Point, reference: Point) -> Tensor:
        """As a vector. The sites that it does not absorb stay at the reference."""
        own = {name: point[name] for name in (self.raw, *self.absorbed)}
        computed = self._function({**reference, **own})
        parts = computed[: len(self.nodes)]
        for scale, (_, power) in zip(computed[len(self.nodes) :], self.scales, strict=True):
            parts = [part * scale if power > 0 else part / scale for part in parts]
        return torch.cat([part.reshape(-1) for part in parts])

    @cached_property
    def gain(self) -> float:
        """How far its values move on average, when each raw value moves by one."""
        point = self.graph.point
        moved = {**point, self.raw: point[self.raw] + 1}
        return float((self.values(moved, point) - self.values(point, point)).mean())

    def require_batched(self) -> None:
        """Raise unless its gradient, taken at several points at once, is that at one."""
        point = self.graph.point
        several = {name: torch.stack([v, v + 1]).requires_grad_() for name, v in point.items()}
        one = point[self.raw].clone().requires_grad_()
        batched = gradient(
            torch.vmap(lambda at: self.values(at, point))(several), several[self.raw]
        )
        if not batched[0].allclose(gradient(self.values({**point, self.raw: one}, point), one)):
            raise Obstacle("an effect's gradient cannot be batched")

    def jacobian(self, reference: Point) -> Tensor:
        """(values, raw values)."""
        raw = reference[self.raw]

        def moved(step: Tensor) -> Tensor:
            return self.values({**reference, self.raw: step.view(raw.shape)}, reference)

        steps = torch.cat([torch.zeros(1, raw.numel()), torch.eye(raw.numel())])
        values = torch.vmap(moved)(steps)
        return (values[1:] - values[0]).T


def find_effects(graph: ModelGraph, real: list[str]) -> list[Effect]:
    """Those that absorb a site. ``real`` has the sites whose values are not constrained."""
    effects: list[Effect] = []
    for name in sorted(real, key=lambda name: -graph.point[name].numel()):
        if not any(name in effect.absorbed for effect in effects):
            effect = _best_effect(graph, name, real, taken=[effect.raw for effect in effects])
            effects += [effect] if effect.absorbed else []
    # Each was tried by itself. A site that is in several must be absorbed by all.
    absorbed = _absorbed(effects, graph.point, {n for effect in effects for n in effect.absorbed})
    effects = [replace(effect, absorbed=effect.absorbed & absorbed) for effect in effects]
    return [effect for effect in effects if effect.absorbed]


def _best_effect(graph: ModelGraph, raw: str, real: list[str], taken: list[str]) -> Effect:
    # A scale that other effects share shows only without them, and their multiplier only with them.
    alone = {
        name: torch.zeros_like(values) if name in real and name != raw else values
        for name, values in graph.point.items()
    }

    def tried(effect: Effect) -> Effect:
        names = effect.sources - {*taken}
        absorbed = _absorbed([effect], alone, names)
        return replace(
            effect, absorbed=absorbed | _absorbed([effect], graph.point, names - absorbed)
        )

    best = tried(Effect(graph, raw, _last_linear_nodes(graph, raw)))
    for scale in _scales(best) if best.nodes else ():
        effect = tried(replace(best, scales=(*best.scales, scale)))
        best = effect if len(effect.absorbed - best.absorbed) > 0 else best
    return best


def _last_linear_nodes(graph: ModelGraph, raw: str) -> tuple[Node, ...]:
    step = trial_step(graph.point, raw)
    runs = [graph.values({**graph.point, raw: graph.point[raw] + k * step}) for k in (-1, 0, 1)]
    linear: dict[Node, None] = {}
    for node in graph.likelihood_nodes:
        if raw in graph.sources[node] and DATA not in graph.sources[node]:
            inputs = (n for n in node.all_input_nodes if raw in graph.sources[n])
            if all(n in linear for n in inputs) and _is_linear(*(run[node] for run in runs)):
                linear[node] = None
    beyond = set(graph.likelihood_nodes) - linear.keys()
    return tuple(node for node in linear if not beyond.isdisjoint(node.users))


def _is_linear(before: object, middle: object, after: object) -> bool:
    if isinstance(middle, list | tuple):
        return all(map(_is_linear, before, middle, after))  # type: ignore[call-overload]
    assert isinstance(before, Tensor) and isinstance(middle, Tensor) and isinstance(after, Tensor)
    if not middle.is_floating_point():
        return False
    return bool((before - 2 * middle + after).norm() <= ROUNDING * (after - before).norm())


def _scales(effect: Effect) -> Iterator[tuple[Node, int]]:
    """What multiplies or divides something with data in it, and could as well scale the effect."""
    graph = effect.graph
    powers = {"mul": 1, "div": -1}
    seen: set[Node] = set()
    for node in graph.likelihood_nodes:
        power = powers.get(internals.operation_name(node.target) or "", 0)
        for scale in node.all_input_nodes if power and DATA in graph.sources[node] else ():
            is_other = graph.sources[scale] and graph.sources[scale].isdisjoint({DATA, effect.raw})
            if is_other and scale not in seen and all(_fits(scale, n) for n in effect.nodes):
                seen.add(scale)
                yield scale, power


def _fits(scale: Node, node: Node) -> bool:
    """Whether one broadcasts to the shape of the other."""
    if not isinstance(node.meta["val"], Tensor):
        return False
    small, large = scale.meta["val"].shape, node.meta["val"].shape
    pairs = zip(reversed(small), reversed(large), strict=False)
    return len(small) <= len(large) and all(size in (1, other) for size, other in pairs)


def _absorbed(effects: Sequence[Effect], point: Point, names: Collection[str]) -> frozenset[str]:
    """The sites whose moves the raw sites can make up for, so that the likelihood stays."""
    if not names:
        return frozenset()
    graph = effects[0].graph
    inverses = [torch.linalg.pinv(effect.jacobian(point).nan_to_num(0, 0, 0)) for effect in effects]
    here = graph.likelihood_at(point)

    def is_absorbed(name: str) -> bool:
        moved = {**point, name: point[name] + trial_step(point, name)}
        made_up_for = dict(point)
        for effect, inverse in zip(effects, inverses, strict=True):
            there = {**point, name: moved[name]} if name in effect.sources else point
            change = effect.values(there, there) - effect.values(point, point)
            made_up_for[effect.raw] = point[effect.raw] + (inverse @ change).view_as(
                point[effect.raw]
            )
        target = graph.likelihood_at(moved)
        return bool(
            (graph.likelihood_at(made_up_for) - target).abs() < ROUNDING * (here - target).abs()
        )

    return frozenset(filter(is_absorbed, names))
