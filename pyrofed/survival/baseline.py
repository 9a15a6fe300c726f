"""Proportional hazards over one smooth baseline, which all clients share.

The log of the baseline is a sum of Chebyshev polynomials in √time, which gives the early times
more detail. Each spans all times, so no coefficient rests on a few late patients.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.utils import broadcast_all

from pyrofed.errors import require

#: The hazard is constant within each of so many pieces, so that its integral is exact.
PIECES = 200
#: The coefficient of the polynomial of degree k has a prior sd of this over k.
PRIOR_SCALE = 2.0


class FollowUp(dist.TorchDistribution):
    """Whether a row's follow-up ends in the event.

    ``log_prob`` is the likelihood of a censored time: the density at that time for an event, and
    the chance of getting so far for a censored row. ``mean`` and ``sample`` are about whether the
    event comes by that time.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {
        "log_hazard": constraints.real,
        "cumulative_hazard": constraints.nonnegative,
    }
    support = constraints.boolean

    def __init__(
        self, log_hazard: Tensor, cumulative_hazard: Tensor, validate_args: bool | None = None
    ) -> None:
        self.log_hazard, self.cumulative_hazard = broadcast_all(log_hazard, cumulative_hazard)
        super().__init__(self.log_hazard.shape, validate_args=validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> FollowUp:
        parts = (part.expand(batch_shape) for part in (self.log_hazard, self.cumulative_hazard))
        return FollowUp(next(parts), next(parts), validate_args=False)

    @property
    def mean(self) -> Tensor:
        return -(-self.cumulative_hazard).expm1()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return torch.bernoulli(self.mean.detach().expand(*sample_shape, *self.batch_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return value * self.log_hazard - self.cumulative_hazard


@dataclass(frozen=True)
class SmoothBaseline:
    """A baseline hazard that is smooth in time, for a model in which all clients share it.

    Args:
        horizon: About the longest follow-up. It is public, and must be the same at all clients.
            Beyond it the hazard stays as it is there.
        size: The number of coefficients. More allow sharper turns.
    """

    horizon: float
    size: int = 12

    def __post_init__(self) -> None:
        require(0 < self.horizon < math.inf, f"`horizon` must be a time, not {self.horizon!r}.")
        require(self.size >= 1, f"`size` must be at least 1, not {self.size!r}.")

    @property
    def prior(self) -> dist.Distribution:
        """Of the coefficients. It shrinks those of high degree more."""
        return dist.Normal(0.0, PRIOR_SCALE / torch.arange(1.0, self.size + 1)).to_event(1)

    def __call__(
        self, log_risk: Tensor, time: Tensor, entry: Tensor | None = None, name: str = "baseline"
    ) -> FollowUp:
        """Sample the coefficients as the site ``name``, and give the rows' distribution.

        Call it outside the plate of rows. ``log_risk`` needs an intercept: at 0, about one event
        is expected by the horizon. With ``entry``, each row is at risk only after that time.
        """
        return self.given(pyro.sample(name, self.prior), log_risk, time, entry)

    def given(
        self, coefficients: Tensor, log_risk: Tensor, time: Tensor, entry: Tensor | None = None
    ) -> FollowUp:
        """The same for coefficients that you have."""
        edges = torch.linspace(0, 1, PIECES + 1).to(coefficients)
        angles = (edges[1:] + edges[:-1] - 1).arccos()
        log_rates = coefficients @ torch.arange(1, self.size + 1).to(edges).outer(angles).cos()
        if log_rates.dim() > 1 and log_rates.shape[-2] == 1:  # the axis that a plate of rows takes
            log_rates = log_rates.squeeze(-2)
        rates = log_rates.exp()
        starts = edges[:-1].square()
        sums = torch.nn.functional.pad((rates * edges.square().diff()).cumsum(-1), (1, 0))

        def piece_and_integral(when: Tensor) -> tuple[Tensor, Tensor]:
            share = when.to(edges).clamp(min=0) / self.horizon
            piece = (share.sqrt() * PIECES).long().clamp(0, PIECES - 1)
            return piece, sums[..., piece] + rates[..., piece] * (share - starts[piece])

        piece, integral = piece_and_integral(time)
        if entry is not None:
            integral = (integral - piece_and_integral(entry)[1]).clamp(min=0)
        log_hazard = log_risk + log_rates[..., piece] - math.log(self.horizon)
        return FollowUp(log_hazard, log_risk.exp() * integral)
