"""Which modes to report beside the best: those that may hold mass, without copies.

A *copy* of a mode has its labels or signs switched. So it has the same values in another order,
and it predicts the same. Neither alone will do: a location may have modes at −3 and 3, and the two
solutions of an oral dose model give one curve from different values.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import constraints

from pyrofed.gaussians.families import FullGaussian
from pyrofed.gaussians.noise import balanced_normals
from pyrofed.methods.bayes_admm.modes.candidates import NEAR_MODE, NEGLIGIBLE, Candidates, rows
from pyrofed.methods.bayes_admm.modes.labels import Labels
from pyrofed.model.priors.prior import Prior
from pyrofed.model.priors.stand_in import StandIn
from pyrofed.model.runs.supports import base_support, declared_support

MOST = 8
#: Figures agree if their medians are within so many standard deviations.
ALIKE = 1.5
DRAWS = 64


@dataclass(frozen=True)
class Figures:
    """The medians and robust standard deviations of some functions of a mode's draws."""

    middle: Tensor
    spread: Tensor

    @classmethod
    def of(cls, draws: Tensor) -> Figures:
        low, middle, high = draws.nan_to_num(0.0).quantile(torch.tensor([0.16, 0.5, 0.84]), dim=0)
        return cls(middle, (high - low) / 2 + 1e-9 * middle.abs())

    def agree_in_any_order(self, other: Figures) -> bool:
        """Whether each figure of either has its like in the other, up to its sign."""
        gaps = (self.middle.abs()[:, None] - other.middle.abs()).abs()
        is_like = gaps <= ALIKE * torch.maximum(self.spread[:, None], other.spread)
        return bool(is_like.any(0).all() and is_like.any(1).all())

    def agree_in_order(self, other: Figures) -> bool:
        gaps = (self.middle - other.middle).abs()
        return bool((gaps <= ALIKE * torch.maximum(self.spread, other.spread)).all())


@dataclass(frozen=True)
class Portrait:
    values: Figures
    #: Of made-up rows. None if they cannot be computed.
    losses: Figures | None

    @classmethod
    def of(cls, prior: Prior, stand_in: StandIn | None, q: FullGaussian) -> Portrait:
        theta = q.draws(balanced_normals(max(DRAWS, 2 * q.dim), q.dim, seed=0))[0]
        own = prior.change_variables(theta)[0]
        values = []
        for name, free in prior.shared.unpack(theta).items():
            # The logits of p and 1 − p differ only in sign.
            support = base_support(declared_support(prior.sites[name].message["fn"]))
            is_share = isinstance(support, constraints.interval) and _is_unit(support)
            values.append((free if is_share else own[name]).reshape(len(theta), -1))
        losses = None if stand_in is None else stand_in.losses(theta)
        return cls(Figures.of(torch.cat(values, 1)), None if losses is None else Figures.of(losses))

    def is_copy_of(self, other: Portrait) -> bool:
        """Components may be sites of their own, so a value may turn up in any site."""
        if self.losses and other.losses and not self.losses.agree_in_order(other.losses):
            return False
        return self.values.agree_in_any_order(other.values)


def _is_unit(support: constraints.interval) -> bool:
    return bool(torch.as_tensor((support.lower_bound == 0) & (support.upper_bound == 1)).all())


def lesser_modes(prior: Prior, candidates: Candidates) -> tuple[FullGaussian, ...]:
    """From the best down, each with a leading axis of one."""
    best, *others = (rows(candidates.gaussian, [place]) for place in _distinct(candidates))
    if not others:
        return ()
    stand_in = StandIn.of(prior, local_radius=0.0)
    labels = None if stand_in is None else Labels.of(stand_in)
    portraits = [Portrait.of(prior, stand_in, best)]
    kept = []
    for q in others:
        portrait = Portrait.of(prior, stand_in, q)
        if not any(map(portrait.is_copy_of, portraits)):
            portraits.append(portrait)
            kept.append(labels.aligned(q, best) if labels else q)
    return tuple(kept[:MOST])


def _distinct(candidates: Candidates) -> list[int]:
    """The leader's place, and that of the best candidate in each other mode that matters."""
    is_open = candidates.value < candidates.value.min() + NEGLIGIBLE
    is_open &= candidates.remaining < NEAR_MODE
    places = [candidates.leader]
    while (is_open := is_open & ~candidates.lie_beside(places[-1])).any():
        places.append(int(candidates.value.where(is_open, math.inf).argmin()))
    return places
