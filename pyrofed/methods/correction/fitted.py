"""Choosing the surrogate to go on with, and how far from its points to trust it."""

from __future__ import annotations

import math
from dataclasses import replace

from torch import Tensor

from pyrofed.io.records import record
from pyrofed.methods.correction.batches import predicted_losses
from pyrofed.methods.correction.chart import Chart
from pyrofed.methods.correction.surrogate import WALL, Surrogate
from pyrofed.model.priors.prior import Prior

#: A draw has gone astray if its surrogate missed its loss by this many nats, and misfits more.
ASTRAY = 5.0
#: If more than this share has, the wall closes in by this factor.
MANY_ASTRAY = 0.05
NARROWING = 3.0
#: A new surrogate knows more of the tails, and is spoilt only at this many times the old misfit.
SPOILT = 1.2


@record("Fitted")
class Fitted:
    """A surrogate, with the draws from which its chains start and what it makes of those."""

    surrogate: Surrogate
    theta: Tensor
    #: The mean loss there, and the mean and sd of its excess over the surrogate's.
    loss: float
    offset: float
    misfit: float

    @classmethod
    def at(cls, prior: Prior, surrogate: Surrogate, theta: Tensor, losses: Tensor) -> Fitted:
        excess = losses - predicted_losses(prior, surrogate.bare, theta)
        misfit = float(excess.std().nan_to_num(math.inf, math.inf))
        return cls(surrogate, theta, float(losses.mean()), float(excess.mean()), misfit)

    def covering_its_draws(self, prior: Prior) -> Fitted:
        """It has been tested there, which is as good as having been fitted there."""
        old = self.surrogate
        lowest, highest = old.basis(Chart(prior, old.reference).of_draws(self.theta)).aminmax(dim=0)
        wider = replace(
            old, lowest=lowest.minimum(old.lowest), highest=highest.maximum(old.highest)
        )
        return replace(self, surrogate=wider)

    def with_wall(self, wall: float) -> Fitted:
        return replace(self, surrogate=replace(self.surrogate, wall=wall))


def choose(
    prior: Prior, new: Surrogate, old: Fitted | None, theta: Tensor, losses: Tensor
) -> Fitted:
    """The new one, unless the old one's draws, ``theta``, went astray or fit the old better."""
    is_sound = losses.isfinite()
    if old is not None:
        expected = old.offset + predicted_losses(prior, old.surrogate, theta)
        # As in any trust region, a long move may miss by a share of what it was to gain.
        is_sound &= losses - expected < ASTRAY * (1 + old.misfit) + (old.loss - expected).abs() / 2
        astray = 1 - float(is_sound.double().mean())
        old = old.with_wall(old.surrogate.wall / NARROWING) if astray > MANY_ASTRAY else old
        if astray > 1 / 2:
            return old
        old = Fitted.at(prior, old.surrogate, theta[is_sound], losses[is_sound])
    fitted = Fitted.at(prior, new, theta[is_sound], losses[is_sound])
    if old is not None and fitted.misfit > SPOILT * old.misfit:
        return old.covering_its_draws(prior)
    # Its error grows with the cube of the distance, so a close fit may be taken further.
    return fitted.with_wall(WALL / min(max(fitted.misfit, 1e-6), 1.0) ** (1 / 3))
