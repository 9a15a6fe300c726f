"""The local sites' Gaussians at further draws of the shared ones, from those at the first few.

Finding a mode costs more than the integral around it, and the integral forgives a centre and a
width that are a little off.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pyrofed.model.marginal.modes import Blocks, Conditional
from pyrofed.model.marginal.quadrature import log_det

Forecast = Callable[[Tensor], list[Conditional]]


def least_squares(theta: Tensor, blocks: Blocks) -> Callable[[Tensor], Blocks]:
    """The linear map from draws (draws, dim) to values (cells, draws, ...) at them."""
    centre = theta.mean(0)
    scale = theta.std(0) + 1e-300

    def design(draws: Tensor) -> Tensor:
        return torch.nn.functional.pad((draws - centre) / scale, (0, 1), value=1.0)

    solve = torch.linalg.pinv(design(theta), rtol=1e-9)
    slopes = [torch.einsum("ps,cs...->cp...", solve, block) for block in blocks]
    return lambda draws: [torch.einsum("sp,cp...->cs...", design(draws), s) for s in slopes]


def forecast(theta: Tensor, gaussian: list[Conditional]) -> Forecast:
    """Widths are fitted by their logs, since they follow a scale whose log is in ``theta``."""
    parts = []
    for level in gaussian:
        log_width = log_det(level.root)[..., None, None] / level.root.shape[-1]
        parts += [level.loc, log_width, level.root / log_width.exp(), level.gain]
    predict = least_squares(theta, parts)

    def at(draws: Tensor) -> list[Conditional]:
        found = predict(draws)
        levels = (found[first : first + 4] for first in range(0, len(found), 4))
        return [Conditional(loc, shape * width.exp(), gain) for loc, width, shape, gain in levels]

    return at
