"""Draws of local sites, given a client's data and draws of the shared sites."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrofed.model.inputs.data import Bound
from pyrofed.model.marginal.forest import find_forest
from pyrofed.model.marginal.marginal import Marginal
from pyrofed.model.marginal.modes import Blocks, Conditional, of_draws
from pyrofed.model.marginal.quadrature import integrate, place_nodes
from pyrofed.model.marginal.quadrature_rules import Rule
from pyrofed.model.runs.batch import Batch, gradient
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import with_role
from pyrofed.model.runs.sites import ModelSite, Role
from pyrofed.model.validation.packing import Packed

#: The error allowed in a client's integral, in nats.
TOLERANCE = 0.02
#: Each draw is picked by weight from at least this many Student-t candidates.
CANDIDATES = 10
CANDIDATE_DF = 4.0


@dataclass(frozen=True, eq=False)
class Picked:
    """One value of every cell for each of some draws."""

    theta: Tensor
    gaussian: list[Conditional]
    #: Each level's pick, as a rule with one node.
    rules: list[Rule]

    def nodes(self, marginal: Marginal) -> Blocks:
        return place_nodes(marginal.forest, self.gaussian, self.rules)


def pick_continuous(marginal: Marginal, theta: Tensor) -> Iterator[Picked]:
    """Importance resampling from the top level down, with the levels below integrated out."""
    for part, gaussian in marginal.gaussians(theta):
        marginal.evaluate(part, gaussian, marginal.rules, False)  # which recentres the Gaussians
        widest = 2 * CANDIDATES * math.prod(map(len, marginal.rules[1:]))
        for draws in torch.arange(part.shape[1]).split(marginal.batch.draws_per_call(widest)):
            picked = Picked(*of_draws((part, gaussian), draws), [])
            for level, rule in zip(marginal.forest.levels, marginal.rules, strict=True):
                count = CANDIDATES + min(2 * len(rule), 200)
                picked = _pick_level(
                    marginal, picked, _candidates(len(level), len(draws), count, level.width)
                )
            yield picked


def _candidates(cells: int, draws: int, count: int, width: int) -> Rule:
    df = max(CANDIDATE_DF, width)
    spread = torch.distributions.Chi2(df).sample((cells, draws, count, 1))
    nodes = torch.randn(cells, draws, count, width) * (df / spread).sqrt()
    return Rule(nodes, (df + width) / 2 * (nodes.square().sum(-1) / df).log1p())


def _pick_level(marginal: Marginal, picked: Picked, candidates: Rule) -> Picked:
    depth = len(picked.rules)
    rules = [*picked.rules, candidates, *marginal.rules[depth + 1 :]]
    with torch.no_grad():
        shares = integrate(marginal.joint, picked.theta, picked.gaussian, rules).shares[depth]
    choice = _gumbel_pick(shares[:, :, 0], -1)[..., None, None]
    node = candidates.nodes.take_along_dim(choice, 2)
    return replace(picked, rules=[*picked.rules, Rule(node, torch.zeros(1))])


def _gumbel_pick(log_weights: Tensor, dim: int) -> Tensor:
    return (log_weights - torch.empty_like(log_weights).exponential_().log()).argmax(dim)


def draw_local_sites(part: Packed, bound: Bound, theta: Tensor) -> dict[str, Tensor]:
    """Local site → (draws, *shape), constrained, for the one client that ``part`` comes from."""
    batch = replace(part.batch, members=[bound], real=None)
    z = part.start[:1].expand(len(theta), -1)
    if z.numel():
        marginal = Marginal(
            batch, find_forest(batch, part.theta, part.start), part.start, TOLERANCE
        )
        picks = pick_continuous(marginal, theta[None])
        z = torch.cat([marginal.joint.vector(pick.nodes(marginal))[0, :, 0] for pick in picks])
    sites = batch.run(theta[0], z[0], {})
    discrete = _pick_discrete(batch, list(with_role(sites, Role.SUMMED).values()), theta, z)
    return _constrain(batch, theta, z, discrete) | discrete


def _pick_discrete(
    batch: Batch, sites: list[ModelSite], theta: Tensor, z: Tensor
) -> dict[str, Tensor]:
    """Draw one summed site at a time from its marginal, given those drawn before it."""
    nesting = batch.program.nesting or 0
    plate_shapes = {site.name: _plate_shape(site, nesting) for site in sites}
    tilts = Layout({site.name: (len(site.value), *plate_shapes[site.name]) for site in sites})
    tilted = replace(batch, local=Layout(batch.local.shapes | tilts.shapes))
    values = {}
    weights = tilts.unpack(torch.zeros(len(theta), tilts.dim))
    for site in sorted(sites, key=lambda site: len(site.plates)):
        flat = torch.cat([z, *(w.flatten(1) for w in weights.values())], 1)
        step = batch.draws_per_call(len(site.value))
        slopes = torch.cat(
            [
                _local_gradient(tilted, *pair)
                for pair in zip(theta.split(step), flat.split(step), strict=True)
            ]
        )
        index = _gumbel_pick(tilted.local.unpack(slopes)[site.name].log(), 1)
        weights[site.name] = torch.full_like(weights[site.name], -1e30).scatter(
            1, index[:, None], 0.0
        )
        support = site.value.reshape(len(site.value), *site.message["fn"].event_shape)
        own_dims = -min(site.plates.values(), default=0)
        values[site.name] = support[
            index.reshape(len(theta), *index.shape[index.dim() - own_dims :])
        ]
    return values


def _plate_shape(site: ModelSite, nesting: int) -> tuple[int, ...]:
    sizes = {f.dim: f.size for f in site.message["cond_indep_stack"] if f.vectorized}
    return tuple(sizes.get(dim, 1) for dim in range(-nesting, 0))


def _local_gradient(batch: Batch, theta: Tensor, z: Tensor) -> Tensor:
    z = z.detach().requires_grad_()
    return gradient(batch(theta[None], z[None, :, None]), z)


def _constrain(
    batch: Batch, theta: Tensor, z: Tensor, discrete: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The continuous local sites, and any that a reparametriser derives from them."""
    if not z.numel():
        return {}

    def read(theta: Tensor, z: Tensor, fixed: dict[str, Tensor]) -> dict[str, Tensor]:
        sites = replace(batch, program=batch.program.unsummed, fixed=fixed).run(theta, z, {})
        named = with_role(sites, Role.LOCAL, Role.DERIVED)
        return {
            name: site.value
            for name, site in named.items()
            if site.role is Role.LOCAL or batch.program.is_local(name)
        }

    return batch.over_draws(read, theta, z, discrete)
