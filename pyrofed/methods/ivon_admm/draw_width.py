"""A cap on the spread of a tempered fit's draws.

Until its later layers have grown, a network's loss barely depends on its earlier ones, so their
precision is low. Draws that wide would hide the signal, and the later layers would never grow.
Once they have, the cap widens. It sets most of an ensemble's spread, so it widens further where
few rows leave more in doubt.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.methods.ivon_admm.default_prior import MANY_ROWS_FOR_FIRST_LAYERS
from pyrofed.methods.minibatch.messages import TrainingRound
from pyrofed.model.runs.layout import Layout


@dataclass(frozen=True)
class DrawWidth:
    #: The largest standard deviation, as a share of the root mean square of the site's values.
    first_share: float = 0.25
    #: What that grows to with many rows and with few, and the rounds that it takes.
    last_shares: tuple[float, float] = (0.5, 1.0)
    rounds_to_widen: int = 16
    #: For a site that starts at zero.
    least: float = 0.01

    def limit(self, shared: Layout, loc: Tensor, request: TrainingRound) -> Tensor:
        """The largest standard deviation for each weight."""
        if not request.is_tempered:
            return torch.full_like(loc, math.inf)
        sites = loc.split(shared.sizes, 1)
        sizes = [(site.norm() / math.sqrt(site.numel())).expand_as(site) for site in sites]
        narrow, wide = self.last_shares
        last = min(wide, narrow * max(1, MANY_ROWS_FOR_FIRST_LAYERS / request.rows))
        widened = min(1, request.turns / self.rounds_to_widen)
        share = self.first_share + (last - self.first_share) * widened
        return (share * torch.cat(sizes, 1)).clamp(min=self.least)
