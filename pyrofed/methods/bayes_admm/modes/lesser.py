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

from pyrofed.gaussians.families import FullGaussian
from pyrofed.gaussians.noise import balanced_normals
from pyrofed.methods.bayes_admm.modes.candidates import NEAR_MODE, NEGLIGIBLE, Candidates, rows
from pyrofed.methods.bayes_admm.modes.labels import Labels
from pyrofed.model.priors.prior import Prior
from pyrofed.model.priors.stand_in import StandIn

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

    def agree(self, other: Figures) -> Tensor:
        """Whether each of these agrees with each of the other's, up to its sign."""
        gaps = (self.middle.abs()[:, None] - other.middle.abs()).abs()
        return gaps <= ALIKE * torch.maximum(self.spread[:, None], other.spread)

    def agree_in_order(self, other: Figures) -> bool:
        gaps = (self.middle - other.middle).abs()
        return bool((gaps <= ALIKE * torch.maximum(self.spread, other.spread)).all())


@dataclass(frozen=True)
class Portrait:
    #: Site → its own values, and its unconstrained ones, in which p and 1 − p differ by a sign.
    values: list[Figures]
    free: list[Figures]
    #: Of made-up rows. None if they cannot be computed.
    losses: Figures | None

    @classmethod
    def of(cls, prior: Prior, stand_in: StandIn | None, q: FullGaussian) -> Portrait:
        theta = q.draws(balanced_normals(DRAWS, q.dim, seed=0))[0]
        own, free = prior.change_variables(theta)[0], prior.shared.unpack(theta)
        losses = stand_in and stand_in.losses(theta)
        return cls(
            [Figures.of(own[name].reshape(DRAWS, -1)) for name in free],
            [Figures.of(part.reshape(DRAWS, -1)) for part in free.values()],
            None if losses is None else Figures.of(losses),
        )

    def is_copy_of(self, other: Portrait) -> bool:
        if self.losses and other.losses and not self.losses.agree_in_order(other.losses):
            return False
        return self._has_values_of(other) and other._has_values_of(self)

    def _has_values_of(self, other: Portrait) -> bool:
        """Components may be sites of their own, so a value may turn up in any site."""

        def is_among(site: Figures, others: list[Figures]) -> bool:
            return bool(torch.cat([site.agree(each) for each in others], 1).any(1).all())

        sites = zip(self.values, self.free, strict=True)
        return all(is_among(own, other.values) or is_among(free, other.free) for own, free in sites)


def lesser_modes(prior: Prior, candidates: Candidates) -> tuple[FullGaussian, ...]:
    """From the best down, each with a leading axis of one."""
    best, *others = (rows(candidates.gaussian, [place]) for place in _distinct(candidates))
    if not others:
        return ()
    stand_in = StandIn.of(prior, local_radius=0.0)
    labels = stand_in and Labels.of(stand_in)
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
