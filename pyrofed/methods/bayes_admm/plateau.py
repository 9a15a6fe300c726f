"""The test for a plateau, on which a flat prior leaves the posterior improper.

If a covariate separates the outcomes, the loss levels off and has no minimum. The Gaussian drifts
outwards ever more slowly, and can pass for converged. So in a model with a flat prior, rounds also
take the loss at a few *strides* from the mean, along its drift. That costs no exchange.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian, Gaussian
from pyrofed.io.records import record
from pyrofed.methods.bayes_admm.drift import NOTABLE, Drift, flat_values, runaway
from pyrofed.methods.bayes_admm.rounds import MAX_STRIDES, MULTIPLES, Round
from pyrofed.methods.protocol import Progress, Server
from pyrofed.methods.start_search import ServerStep
from pyrofed.model.priors.prior import Prior


@record("Drifting")
class Drifting:
    #: The schedule's own.
    memory: Any
    drift: Drift


@dataclass(frozen=True)
class PlateauTest:
    step: ServerStep
    #: In standard deviations. A proper posterior's loss has risen steeply at this distance.
    least_stride: float = 10.0
    #: In nats: on a plateau the loss stays within ``level`` ahead, and rises by ``wall`` behind.
    #: No parabola does both.
    level: float = 1.0
    wall: float = 100.0
    #: A plateau may have a far end, so a fit that can go on is given this many rounds to find it.
    patience: int = 100
    #: Between collinear values the plateau is a ridge, and the Gaussian widens along it until its
    #: precision there is mere rounding. A variance is then this many times that given the others.
    inflation: float = 1e14

    def __call__(self, server: Server, progress: Progress, total: Any) -> Progress:
        prior = server.prior
        if not flat_values(prior).any():
            return self.step(server, progress, total)
        memory = progress.memory
        if not isinstance(memory, Drifting):
            memory = Drifting(memory, Drift())
        after = self.step(server, replace(progress, memory=memory.memory), total)
        q = after.outcome.gaussian
        drift = memory.drift.after(q.loc)
        plateau = self._stride_on_plateau(prior, progress.request, total)
        failure = self._ridge(prior, q) if after.outcome.converged else None
        if plateau is not None and (after.request is None or drift.rounds >= self.patience):
            failure = runaway(prior, plateau / q.scale)
        if failure is not None:
            outcome = replace(after.outcome, converged=False, failure=failure)
            return replace(after, request=None, outcome=outcome)
        request = after.request
        if isinstance(request, Round) and len(drift.marks) > 1:
            strides = [] if plateau is None else [plateau]
            strides += [self.least_stride * way for way in _directions(prior, q, drift.marks[-2])]
            usable = [self._lengthened(stride, q) for stride in strides if stride.any()]
            request = replace(request, strides=tuple(usable[:MAX_STRIDES]))
        return replace(after, request=request, memory=Drifting(after.memory, drift))

    def _ridge(self, prior: Prior, q: Gaussian) -> str | None:
        if not isinstance(q, FullGaussian):
            return None
        inflation = (q.scale.square() * q.precision.diagonal(dim1=-2, dim2=-1))[0]
        inflation = inflation.nan_to_num(math.inf) * flat_values(prior)  # NaN if it is singular
        if not inflation.max() > self.inflation:
            return None
        site = prior.shared.site_at(int(inflation.argmax()))
        return (
            f"the data cannot tell a value of site {site!r} from a combination of others, so the "
            "posterior is improper. Drop a collinear covariate, or give that site a proper prior"
        )

    def _stride_on_plateau(self, prior: Prior, request: Any, total: Any) -> Tensor | None:
        if not isinstance(request, Round) or not request.strides:
            return None
        losses = (total.losses_ahead + prior.values(request.points_ahead()))[0]
        near, far, behind = (losses[1:] - losses[0]).view(-1, len(MULTIPLES)).T
        is_level = (near.abs() < self.level) & (far.abs() < self.level) & ~(behind < self.wall)
        return request.strides[int(is_level.byte().argmax())] if is_level.any() else None

    def _lengthened(self, stride: Tensor, q: Gaussian) -> Tensor:
        length = (stride * q.times(q.precision, stride)).sum().sqrt()
        return stride * (self.least_stride / length).nan_to_num(1.0, 1.0).clamp(min=1)


def _directions(prior: Prior, q: Gaussian, earlier_mean: Tensor) -> list[Tensor]:
    """Those in which a plateau is likeliest, each about as long as the fit has moved."""
    flat = flat_values(prior)
    recent = (q.loc - earlier_mean) * flat
    recent_in_sds = (recent / q.scale).abs()
    whole = (q.loc - prior.centre) * flat
    farthest = whole.abs().max()
    # If a factor's reference level separates, the intercept and the other levels cancel exactly.
    contrast = whole.sign() * farthest * (whole.abs() > farthest / 2)
    largest = whole[0].abs().topk(min(MAX_STRIDES, q.dim)).indices
    one_at_a_time = (whole * (torch.arange(q.dim) == index) for index in largest)
    is_notable = recent_in_sds > NOTABLE * recent_in_sds.max()
    return [recent * is_notable, whole, contrast, *one_at_a_time]
