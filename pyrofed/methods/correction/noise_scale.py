"""Finding the site that scales the whole loss, as the noise's sd does in a linear model.

The loss is then exp(rate t) R + a function of t alone, where t is that site's unconstrained value
and R holds all the others. A quadratic can follow R, but not this product.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.methods.correction.model_graph import ROUNDING, TRIAL, ModelGraph, trial_step


@dataclass(frozen=True, eq=False)
class NoiseScale:
    graph: ModelGraph
    site: str

    def rate(self, value: Tensor) -> float:
        """Near this value of the site. It is −2 for the log of a normal's sd."""
        return math.log(self.growth(value, trial=0)) / TRIAL

    def growth(self, value: Tensor, trial: int) -> float:
        """The factor by which a step of the site multiplies a change that the others make."""
        here = self.graph.point
        there = {name: v + trial_step(here, name, trial) for name, v in here.items()}
        before, after = (
            self.graph.likelihood_at({**there, self.site: at})
            - self.graph.likelihood_at({**here, self.site: at})
            for at in (value - TRIAL / 2, value + TRIAL / 2)
        )
        return float(torch.nan_to_num(after / before, 1.0, 1.0, 1.0))


def find_noise_scale(graph: ModelGraph) -> NoiseScale | None:
    if graph.has_local_sites:  # integrating them out would not keep the product
        return None
    for name, value in graph.point.items():
        if value.numel() == 1:
            scale = NoiseScale(graph, name)
            first, second = (scale.growth(value, trial) for trial in range(2))
            if first > 0 and abs(first - 1) > TRIAL / 10 and abs(first - second) < ROUNDING:
                return scale
    return None
