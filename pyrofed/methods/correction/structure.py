"""What the server can tell of a model's shape without any data."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from torch.distributions import constraints

from pyrofed.gaussians.noise import normals
from pyrofed.methods.correction.conditionals import MAX_JOINT
from pyrofed.methods.correction.effects import Effect, find_effects
from pyrofed.methods.correction.model_graph import ROUNDING, ModelGraph, record_model
from pyrofed.methods.correction.multipliers import find_multipliers
from pyrofed.methods.correction.noise_scale import NoiseScale, find_noise_scale
from pyrofed.model.priors.penalties import Penalty, find_penalties
from pyrofed.model.priors.prior import Prior
from pyrofed.model.priors.scales import scales_at
from pyrofed.model.runs.fastest import fastest_agreeing
from pyrofed.model.runs.supports import base_support, declared_support


@dataclass(frozen=True, eq=False)
class Structure:
    #: The sites whose prior has a location and a scale, and those of them where other sites set it.
    with_scale: tuple[str, ...]
    centred: tuple[str, ...]
    penalties: dict[str, Penalty]
    effects: tuple[Effect, ...] = ()
    noise: NoiseScale | None = None
    #: Site → the sites that it multiplies.
    multipliers: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def is_hierarchical(self) -> bool:
        return bool(self.centred or self.penalties or self.effects)

    @property
    def absorbed(self) -> frozenset[str]:
        return frozenset().union(*(effect.absorbed for effect in self.effects))


def structure_of(prior: Prior) -> Structure:
    """Without a graph of the model there are no effects, and the surrogate may fit less well."""
    if "structure" not in prior.derived:
        priors = {name: prior.sites[name].message["fn"] for name in prior.shared.shapes}
        supports = {name: base_support(declared_support(fn)) for name, fn in priors.items()}
        real = [name for name, support in supports.items() if support is constraints.real]
        bounded = [name for name, support in supports.items() if hasattr(support, "lower_bound")]
        structure = _of_prior(prior, real)
        graph = record_model(prior)
        # A model's graph can hold an operation that cannot be batched.
        fuller, _ = fastest_agreeing(
            [lambda: graph and _with_graph(structure, graph, real, bounded)]
        )
        prior.derived["structure"] = fuller or structure
    return prior.derived["structure"]


def _of_prior(prior: Prior, real: list[str]) -> Structure:
    points = prior.centre + 0.1 * normals((2, prior.shared.dim), seed=0)
    here, there = (scales_at(prior, point) for point in points)
    with_scale = [
        n for n in there if n in here and (here[n].dim() == 1 or len(here[n]) <= MAX_JOINT)
    ]
    centred = [name for name in with_scale if not here[name].allclose(there[name], atol=0)]
    # Only a factor, or a distribution that tells no scale, can hide a penalty.
    others = [
        name for name in real if name not in centred and math.prod(prior.shared.shapes[name]) > 1
    ]
    hidden = [name for name in others if prior.specification.factors or name not in with_scale]
    return Structure(tuple(with_scale), tuple(centred), find_penalties(prior, hidden))


def _with_graph(
    structure: Structure, graph: ModelGraph, real: list[str], bounded: list[str]
) -> Structure:
    effects = tuple(find_effects(graph, real))
    for effect in effects:
        effect.require_batched()
    structure = replace(structure, effects=effects, noise=find_noise_scale(graph))
    kept = [name for name in graph.point if name not in structure.absorbed]
    logs = {name: 1.0 for name in kept if name in bounded}
    logs |= {effect.raw: effect.gain for effect in effects if effect.gain > ROUNDING}
    multipliers = find_multipliers(graph, logs, [name for name in kept if name in real])
    return replace(structure, multipliers=multipliers)
