"""Telling an estimate that runs off to infinity from one that settles slowly.

Under separation a coefficient grows with the log of the rounds: it moves equally far each time
that they double. Such a drift proves nothing, so clients then take the loss far along it.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pyrofed.io.records import record
from pyrofed.model.priors.prior import Prior

#: A drift is steady if one doubling's move is between these multiples of the one before.
STEADY = (0.7, 1.3)
#: In multiples of the move over the last half of the rounds. Each halves a separated row's odds.
LOOK_AHEAD = 30
#: A site is named if it has this share of the largest move.
NOTABLE = 0.05


@record("Drift")
class Drift:
    rounds: int = 0
    #: The estimates after the last three rounds whose numbers were powers of two.
    marks: tuple[Tensor, ...] = ()

    @property
    def is_marked(self) -> bool:
        """Whether the last round's number was a power of two."""
        return self.rounds.bit_count() == 1

    def after(self, estimate: Tensor) -> Drift:
        later = Drift(self.rounds + 1, self.marks)
        return Drift(later.rounds, (*self.marks, estimate)[-3:]) if later.is_marked else later

    def ahead(self, prior: Prior, estimate: Tensor) -> Tensor | None:
        """Where a steady drift leads, if there is one that no prior resists."""
        if len(self.marks) < 3:
            return None
        earlier, later = torch.stack(self.marks).diff(dim=0)
        ratio = later / earlier
        is_steady = (STEADY[0] < ratio) & (ratio < STEADY[1]) & flat_values(prior)
        point = estimate + LOOK_AHEAD * later * is_steady
        if point.allclose(estimate, atol=0):
            return None
        return point if prior.values(point[None]) <= prior.values(estimate[None]) else None


def flat_values(prior: Prior) -> Tensor:
    """Which shared values have a flat prior, as a `pyro.param` does."""
    flat = torch.tensor([prior.sites[name].is_flat for name in prior.shared.shapes])
    return flat.repeat_interleave(torch.tensor(prior.shared.sizes))


def runaway(prior: Prior, direction: Tensor) -> str:
    """The failure to report for an estimate that runs off in this direction."""
    moves = prior.shared.unpack(direction[0].abs() > NOTABLE * direction.abs().max())
    sites = ", ".join(repr(name) for name, move in moves.items() if move.any())
    return (
        f"site {sites} runs off to infinity, as when a covariate separates the "
        "outcomes. Give it a proper prior"
    )
