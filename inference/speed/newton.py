"""The floor of a large regression: Newton's steps on the pooled rows, with derivatives by hand."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from inference.speed.workloads import CUTPOINTS

#: In posterior standard deviations. That of pyrofed's rounds is 0.05.
TOLERANCE = 0.01

#: (values, x, y) → the log likelihood's gradient, and minus its Hessian.
Derivatives = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def _logistic(beta: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    chance = (x @ beta).sigmoid()
    return x.T @ (y - chance), (x.T * (chance * (1 - chance))) @ x


def _poisson(beta: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    rate = (x @ beta).exp()
    return x.T @ (y - rate), (x.T * rate) @ x


def _ordinal(values: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    beta, cutpoints = values.split([x.shape[1], len(CUTPOINTS)])
    ends = pad(pad(cutpoints, (1, 0), value=-torch.inf), (0, 1), value=torch.inf)
    score = x @ beta
    upper, lower = (ends[y + 1] - score).sigmoid(), (ends[y] - score).sigmoid()
    # The first and second derivatives in the row's upper and lower cutpoint.
    up, down = upper * (1 - upper) / (upper - lower), -lower * (1 - lower) / (upper - lower)
    up_up, down_down, up_down = up * (up + 2 * upper - 1), down * (down + 2 * lower - 1), up * down
    level = one_hot(y, len(ends) - 1).to(x.dtype).T
    above, below = level[:-1], level[1:]
    across = -(above * (up_up + up_down) + below * (down_down + up_down)) @ x
    beside = (above * up_down) @ below.T
    among = (above @ up_up + below @ down_down).diag() + beside + beside.T
    own = (x.T * (up_up + 2 * up_down + down_down)) @ x
    curvature = torch.cat([torch.cat([own, across.T], 1), torch.cat([across, among], 1)])
    return torch.cat([-x.T @ (up + down), above @ up + below @ down]), curvature


DERIVATIVES: dict[str, Derivatives] = {
    "logistic": _logistic,
    "poisson": _poisson,
    "ordinal": _ordinal,
}


def laplace(family: str, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The mode and sds under standard normal priors. Any cutpoints come last."""
    mode = x.new_zeros(x.shape[1])
    if family == "ordinal":
        mode = torch.cat([mode, torch.linspace(-1, 1, len(CUTPOINTS))])
    while True:
        slope, curvature = DERIVATIVES[family](mode, x, y)
        curvature += torch.eye(len(mode))
        step = torch.linalg.solve(curvature, slope - mode)
        mode = mode + step
        if not step @ curvature @ step > TOLERANCE**2:
            return mode, curvature.inverse().diag().sqrt()
