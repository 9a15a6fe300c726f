"""Anderson mixing of natural-gradient steps, which are slow to settle on a skewed posterior."""

from __future__ import annotations

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian, Gaussian, Natural
from pyrofed.gaussians.noise import normals
from pyrofed.io.records import record
from pyrofed.support.limits import WIDE

#: The steps that are mixed. Older ones were taken too far away to describe the objective here.
DEPTH = 5
#: For a wide model each step is two large matrices. Fewer are kept, and they are compared along
#: only this many random directions.
WIDE_DEPTH = 3
WIDE_DIRECTIONS = 64
#: Steps that are collinear to within this are not told apart, which keeps the weights moderate.
COLLINEAR = 1e-4


@record("Mixing")
class Anderson:
    """Recent natural parameters, and where a full step led from each. Leading axes are of one."""

    points: tuple[Natural, ...] = ()
    targets: tuple[Natural, ...] = ()

    def extended(self, point: Natural, target: Natural) -> Anderson:
        depth = WIDE_DEPTH if point.shift.shape[-1] > WIDE else DEPTH
        return Anderson((*self.points, point)[-depth:], (*self.targets, target)[-depth:])

    def extrapolate(self, q: Gaussian) -> Gaussian | None:
        """The mix of the targets whose steps cancel best, measured in ``q``'s Fisher metric."""
        if len(self.points) < 2:
            return None
        steps = [_whitened(q, t - p) for p, t in zip(self.points, self.targets, strict=True)]
        changes = torch.stack([steps[-1] - step for step in steps[:-1]], 1)
        weights = torch.linalg.pinv(changes, rtol=COLLINEAR) @ steps[-1]
        mixed = self.targets[-1] * (1 - float(weights.sum()))
        for weight, target in zip(weights.tolist(), self.targets, strict=False):
            mixed.shift.add_(target.shift, alpha=weight)
            mixed.precision.add_(target.precision, alpha=weight)
        return type(q).from_natural(mixed)


def _whitened(q: Gaussian, step: Natural) -> Tensor:
    slope = q.whiten_gradient(step.shift - q.times(step.precision, q.loc))
    if isinstance(q, FullGaussian) and q.dim > WIDE:
        directions = q.offsets(normals((WIDE_DIRECTIONS, q.dim), seed=0)) / WIDE_DIRECTIONS**0.5
        whitened = q.whiten_gradients(directions @ step.precision)
    else:
        whitened = q.whiten(step.precision)
    return torch.cat([slope, q.entries(whitened) / 2**0.5], -1)[0]
