"""Giving a lesser mode the labels of the best one.

Each search ends in a labelling of its own. Draws from several modes in different labellings would
mix up components that all those modes agree on.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Transform

from pyrofed.gaussians.families import FullGaussian
from pyrofed.gaussians.noise import balanced_normals, normals
from pyrofed.model.priors.prior import Prior
from pyrofed.model.priors.stand_in import StandIn

#: All orders of up to so many components are tried, and all choices among up to so many sites.
MOST_COMPONENTS = 7
MOST_SITES = 6
#: In nats: a prior that likes the new labels this much less tells the components apart.
PREFERENCE = 1.0


@dataclass(frozen=True)
class Labels:
    """Sites whose first axis runs over components that the likelihood treats alike."""

    prior: Prior
    sites: tuple[str, ...]
    count: int

    @classmethod
    def of(cls, stand_in: StandIn) -> Labels | None:
        prior = stand_in.prior
        lengths = {name: prior.sites[name].value.shape[:1] for name in prior.shared.shapes}
        choices = []
        for count in range(2, MOST_COMPONENTS + 1):
            names = [name for name, length in lengths.items() if length == (count,)][:MOST_SITES]
            for size in range(len(names), 0, -1):
                choices += [
                    cls(prior, sites, count) for sites in itertools.combinations(names, size)
                ]
        theta = prior.centre + normals((1, prior.shared.dim), seed=0) / 2
        turned = [labels.reordered(theta, torch.arange(labels.count).roll(1)) for labels in choices]
        losses = stand_in.losses(torch.cat([theta, *turned]).nan_to_num(0.0, 0.0, 0.0))
        if losses is None or not losses[0].isfinite().any():
            return None
        is_same = torch.isclose(losses[1:], losses[0], equal_nan=True).all(1).tolist()
        return next(itertools.compress(choices, is_same), None)

    def reordered(self, theta: Tensor, order: Tensor) -> Tensor:
        """Draws with their components in this order. NaN if a site's support forbids that."""
        parts = self.prior.shared.unpack(theta)
        for name, values in self._values(theta).items():
            parts[name] = self._transform(name).inv(values[:, order])
        return torch.cat([part.reshape(len(theta), -1) for part in parts.values()], 1)

    def aligned(self, q: FullGaussian, best: FullGaussian) -> FullGaussian:
        """``q`` in the labelling that is nearest to ``best``, if the prior likes that as well."""
        noise = balanced_normals(8 * q.dim, q.dim, seed=0)
        draws = q.draws(noise)[0]
        own, target = (self._by_component(theta) for theta in (draws, best.draws(noise)[0]))
        gaps = (own.mean(0)[:, None] - target.mean(0)) / target.std(0).mean(0)
        costs = gaps.square().sum(-1)
        orders = torch.tensor(list(itertools.permutations(range(self.count))))
        nearest = int(costs[orders, torch.arange(self.count)].sum(1).argmin())
        if nearest == 0:
            return q
        turned = self.reordered(draws, orders[nearest])
        loc = turned.mean(0, keepdim=True)
        covariance = (turned - loc).mT @ (turned - loc) / len(turned)
        aligned = FullGaussian(loc, torch.linalg.inv_ex(covariance).inverse[None])
        if not aligned.valid:
            return q
        before, after = self._own_prior_loss(draws), self._own_prior_loss(turned)
        return aligned if after < before + PREFERENCE else q

    def _transform(self, name: str) -> Transform:
        transform = self.prior.sites[name].transform
        assert transform is not None
        return transform

    def _values(self, theta: Tensor) -> dict[str, Tensor]:
        free = self.prior.shared.unpack(theta)
        return {name: self._transform(name)(free[name]) for name in self.sites}

    def _by_component(self, theta: Tensor) -> Tensor:
        """(draws, components, values)."""
        parts = self._values(theta).values()
        return torch.cat([part.reshape(len(theta), self.count, -1) for part in parts], -1)

    def _own_prior_loss(self, theta: Tensor) -> Tensor:
        """On average, in the sites' own values, which a new order only permutes."""
        jacobians = self.prior.change_variables(theta)[1].values()
        return (self.prior.values(theta[None])[0] + sum(jacobians)).mean()
