"""A cap on the spread of a tempered fit's draws.

Until its later layers have grown, a network's loss barely depends on its earlier ones, so their
precision is low. Draws that wide would hide the signal, and the later layers would never grow.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.methods.minibatch.messages import TrainingRound
from pyrofed.model.runs.layout import Layout


@dataclass(frozen=True)
class DrawWidth:
    #: The largest standard deviation, as a share of the root mean square of the site's values.
    share: float = 0.5
    #: The cap starts at half of that, and reaches it after this many rounds.
    rounds_to_widen: int = 16
    #: For a site that starts at zero.
    least: float = 0.01

    def limit(self, shared: Layout, loc: Tensor, request: TrainingRound) -> Tensor:
        """The largest standard deviation for each weight."""
        if not request.is_tempered:
            return torch.full_like(loc, math.inf)
        sites = loc.split(shared.sizes, 1)
        sizes = [(site.norm() / math.sqrt(site.numel())).expand_as(site) for site in sites]
        share = self.share * (1 + min(1, request.turns / self.rounds_to_widen)) / 2
        return (share * torch.cat(sizes, 1)).clamp(min=self.least)
