"""The points from which new candidates are picked.

Clients that each see a part of the range disagree, and the product of their quadratics can then be
far from any mode. But their optima still show where each value may lie. Points are drawn from there
in *groups*, and the one in each group with the least pooled loss becomes a candidate. A group is
either drawn afresh, or varies one of the best candidates so far.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian
from pyrofed.gaussians.noise import derive_seed, normals, uniforms
from pyrofed.io.records import record
from pyrofed.methods.bayes_admm.modes.candidates import NEAR_MODE, Candidates
from pyrofed.methods.bayes_admm.modes.exploring import Explored, Region
from pyrofed.model.runs.layout import Layout

#: One group in so many is drawn afresh, and the others vary candidates.
FRESH_EVERY = 3
#: The chances that a fresh point has a site at its mean, and that any draw is from the prior.
AT_MEAN = 0.3
FROM_PRIOR = 0.3
#: In standard deviations. A point that is nearer to a known mode would only return to it.
FAR = 10.0


@record("Groups")
class Groups:
    #: (groups, points, dim).
    points: Tensor
    #: That of the candidate which each group varies, or a new one.
    origin: Tensor


@record("Scatter")
class Scatter:
    """How the clients' optima are spread."""

    region: Region
    #: Each is (dim,).
    mean: Tensor
    spread: Tensor
    #: The diagonal precision of a usual mode.
    precision: Tensor

    @classmethod
    def of(cls, region: Region, explored: Explored) -> Scatter:
        weight, first, second = explored.moments[0]
        mean = (first / weight).nan_to_num(0.0, 0.0, 0.0)
        spread = (second / weight - mean.square()).sqrt().nan_to_num(0.0, 0.0, 0.0)
        precisions = explored.quadratics.precision[0] + region.prior.precision
        usual = precisions.diagonal(dim1=-2, dim2=-1).median(0).values
        return cls(region, region.centre[0] + mean, spread + usual.rsqrt(), usual)

    def groups(
        self, layout: Layout, known: Candidates, count: int, size: int, seed: int, may_swap: bool
    ) -> Groups:
        parents = _parents(known, count - math.ceil(count / FRESH_EVERY))
        fresh = count - len(parents)
        points = [self._fresh(layout, size, derive_seed(seed, group)) for group in range(fresh)]
        for group, parent in enumerate(parents, fresh):
            loc = known.gaussian.loc[parent]
            points.append(self._varied(layout, loc, size, derive_seed(seed, group)))
        if may_swap:
            leader = known.leader
            swaps = self._swapped(layout, known.gaussian.loc[leader], len(parents), size, seed)
            for group, swap in enumerate(swaps, fresh):
                points[group], parents[group - fresh] = swap, leader
        new = len(known.origin) and int(known.origin.max()) + 1
        origin = torch.cat([new + torch.arange(fresh), known.origin[parents]])
        return Groups(torch.stack(points), origin)

    def _swapped(self, layout: Layout, loc: Tensor, count: int, size: int, seed: int) -> Tensor:
        """Groups that each swap two sites' values, as the prior likes best, and then vary.

        Two rates can often trade places if a third value makes up for it. No single change, and no
        client with only early or late rows, leads from one such mode to the other.
        """
        site = torch.arange(len(layout.sizes)).repeat_interleave(torch.tensor(layout.sizes))
        pairs = (site[:, None] < site).nonzero()
        swaps = loc.repeat(len(pairs), 1).scatter(1, pairs, loc[pairs.flip(1)])
        is_far = ((swaps - loc).square() * self.precision).sum(-1) > FAR**2
        swaps = swaps[is_far][self.region.loss(swaps[is_far])[0].argsort()[:count]]
        lots, sources = uniforms((2, size, len(loc)), derive_seed(seed, "swapped"))
        is_redrawn = (lots == lots.amin(-1, keepdim=True)) & (swaps == loc)[:, None]
        # The third value has far to go, so twice as many of its draws are from the prior.
        return torch.where(is_redrawn, self._draws(sources / 2, seed), swaps[:, None])

    def picked(self, groups: Groups, losses: Tensor, known: Candidates) -> Candidates:
        """Given the pooled loss at all the points in their order."""
        losses = losses.view(groups.points.shape[:2]).nan_to_num(math.inf, math.inf, math.inf)
        modes = known.gaussian.loc[known.remaining < NEAR_MODE]
        root = self.precision.sqrt()
        is_known = (torch.cdist(groups.points * root, modes * root) < FAR).any(-1)
        least, best = losses.masked_fill(is_known, math.inf).min(1)
        loc = groups.points[torch.arange(len(best)), best][least.isfinite()]
        q = FullGaussian.independent(loc, self.precision.rsqrt().expand_as(loc))
        return Candidates.start(q, groups.origin[least.isfinite()])

    def _draws(self, lots: Tensor, seed: int) -> Tensor:
        """Like the optima or from the prior, as the uniform ``lots`` decide."""
        noise = normals(lots.shape, derive_seed(seed, "spread"))
        from_prior, _ = self.region.draws(len(lots), seed)
        return torch.where(lots < FROM_PRIOR, from_prior, self.mean + self.spread * noise)

    def _fresh(self, layout: Layout, size: int, seed: int) -> Tensor:
        """The values of one site are all chosen in the same way."""
        lots = uniforms((2, size, len(layout.sizes)), derive_seed(seed, "sites"))
        resting, sources = lots.repeat_interleave(torch.tensor(layout.sizes), -1)
        return torch.where(resting < AT_MEAN, self.mean, self._draws(sources, seed))

    def _varied(self, layout: Layout, loc: Tensor, size: int, seed: int) -> Tensor:
        """With one value drawn afresh, and now and then more."""
        lots, sources = uniforms((2, size, len(loc)), derive_seed(seed, "values"))
        is_redrawn = lots <= lots.amin(-1, keepdim=True).clamp(min=1 / len(loc))
        points = torch.where(is_redrawn, self._draws(sources, seed), loc)
        is_far = ((points - loc).square() * self.precision).sum(-1, keepdim=True) > FAR**2
        return torch.where(is_far, points, self._fresh(layout, size, seed))


def _parents(known: Candidates, count: int) -> list[int]:
    """The best candidate of each of the best origins."""
    best: dict[int, int] = {}
    for place in known.value.argsort()[: int(known.value.isfinite().sum())].tolist():
        best.setdefault(int(known.origin[place]), place)
    places = list(best.values())
    return (places * count)[:count]
