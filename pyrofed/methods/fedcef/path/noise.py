"""A noise scale is held still along the path, and estimated afterwards for each strength.

Left free, it would shrink as predictors enter, and so weaken the penalty further. The path would
then leap from no predictors to far too many, or to a perfect fit without any noise.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrofed.methods.correction.model_graph import TRIAL, record_model, trial_step
from pyrofed.methods.correction.noise_scale import find_noise_scale
from pyrofed.methods.fedcef.path.jobs import Exchange, Job, LossRequest
from pyrofed.model.priors.prior import Prior

#: The search tries so many values within this distance, on the unconstrained scale. Each further
#: exchange looks between the best one's neighbours, and the last is right to 1e-5.
TRIALS = 33
REACH = 16.0
EXCHANGES = 5


@dataclass(frozen=True)
class HeldNoise:
    site: str
    entry: int
    value: float
    #: What this value multiplies the loss by, against a scale of 1.
    factor: float

    @classmethod
    def find(cls, prior: Prior, point: Tensor) -> HeldNoise | None:
        """At its value in ``point``, if the model has a site that scales the whole loss."""
        if (graph := record_model(prior)) is None:
            return None
        # At the centre of a wide prior, what made-up rows say of the others is lost in rounding.
        near_unit = {name: trial_step(graph.point, name, trial=2) for name in graph.point}
        if (noise := find_noise_scale(replace(graph, point=near_unit))) is None:
            return None
        entry = int(prior.shared.unpack(torch.arange(prior.shared.dim))[noise.site])
        value = float(point[0, entry])
        # The loss goes as a power of the site, or of its exponential if it has no bounds.
        site = prior.sites[noise.site]
        logs = torch.tensor([value, -TRIAL / 2, TRIAL / 2])
        if site.transform is not None and not site.transform(logs).equal(logs):
            logs = site.transform(logs).flatten().log()
        growth = noise.growth(torch.zeros_like(near_unit[noise.site]), trial=0)
        factor = float(growth ** (logs[0] / (logs[2] - logs[1])))
        return cls(noise.site, entry, value, factor if 0 < factor < math.inf else 1.0)

    def released(self, exchange: Exchange, prior: Prior, points: Tensor) -> Tensor:
        """Each of the points, with the noise scale at its mode given the other entries."""
        best = points[:, self.entry, None]
        offsets = torch.linspace(-REACH, REACH, TRIALS)
        for _ in range(EXCHANGES):
            values = best + offsets
            request = LossRequest(points, (self.entry, values))
            losses = exchange({"noise": Job(request)})["noise"] + prior.values(request.trials[None])
            places = losses.nan_to_num(math.inf, math.inf).view_as(values).argmin(1, keepdim=True)
            best = values.gather(1, places)
            offsets = offsets * 2 / (TRIALS - 1)
        return points.index_copy(1, torch.tensor([self.entry]), best)
