"""FedLap and FedLap-Cov: Bayesian-ADMM at ρ = 1 and α = 1, with losses taken at the mean."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyrofed.errors import require_positive
from pyrofed.gaussians.families import DiagonalGaussian, Natural
from pyrofed.io.records import encodable
from pyrofed.methods.baselines.averaging import PointTraining
from pyrofed.methods.ivon_admm.defaults import default_temperature
from pyrofed.methods.ivon_admm.diagonal import advanced, cavity, from_prior, prior_slope
from pyrofed.methods.minibatch.messages import Consensus, RoundTotal, Trained, TrainingRound
from pyrofed.methods.protocol import Server
from pyrofed.training.curvature import gauss_newton
from pyrofed.training.trainer import Group


@encodable("FedLap")
@dataclass(frozen=True, kw_only=True)
class FedLap(PointTraining):
    """FedLap (Swaroop et al., 2025). Every precision is the prior's, so it finds the MAP estimate.

    Args:
        damping: γ, the step of the dual update. The default is each client's share of the rows.
    """

    damping: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.damping is not None:
            require_positive("damping", self.damping, most=1)

    def open(self, server: Server, start: Tensor) -> Consensus:
        return from_prior(server, start)

    def blank(self, zeros: Tensor) -> Natural:
        return Natural(zeros, zeros)

    def contribution_form(self, zeros: Tensor) -> Natural:
        return Natural(zeros, zeros)

    def train(self, group: Group, state: Any, request: TrainingRound) -> Trained:
        shared = request.shared
        mean = self.minimise(group, request, cavity(shared, state, 1.0, 1 / group.rows))
        local = DiagonalGaussian(mean, self.local_precision(group, mean, state, shared))
        damping = group.setting(self.damping, self.default_damping(group, request))
        gap = local.natural - shared.natural
        change = Natural(damping * gap.shift, damping * gap.precision)
        return Trained(mean, state + change, change)

    def combine(self, server: Server, old: Consensus, turnout: RoundTotal) -> Consensus:
        shared, duals = old.shared, old.total + turnout.total
        slope = server.prior.gradients(shared.loc[None])[1][0]
        prior = shared.tangent(slope, self.prior_precision(server, old, turnout))
        return advanced(shared, prior + duals, duals)

    def default_damping(self, group: Group, request: TrainingRound) -> Tensor:
        return group.rows / request.rows

    def local_precision(
        self, group: Group, mean: Tensor, dual: Natural, shared: DiagonalGaussian
    ) -> Tensor:
        return group.each(shared.precision)

    def prior_precision(self, server: Server, old: Consensus, turnout: RoundTotal) -> Tensor:
        return old.shared.precision


@encodable("FedLapCov")
@dataclass(frozen=True, kw_only=True)
class FedLapCov(FedLap):
    """FedLap-Cov (Swaroop et al., 2025): a diagonal Laplace posterior, by Gauss-Newton curvature.

    Args:
        damping: γ, the step of the dual update. The default is 1 / K.
        temperature: τ, which multiplies the variances of the result and leaves its mean alone.
            The default is that of `IVONADMM`: a network's own Laplace draws predict nothing.
    """

    temperature: float | None = None

    point: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature is not None:
            require_positive("temperature", self.temperature)

    @property
    def simulates(self) -> bool:
        return True

    def temperature_for(self, rows: int, dim: int) -> float:
        return self.temperature or default_temperature(rows, dim)

    def reported(
        self, server: Server, consensus: Consensus, request: TrainingRound
    ) -> DiagonalGaussian:
        return replace(consensus.shared, precision=consensus.shared.precision / request.temperature)

    def default_damping(self, group: Group, request: TrainingRound) -> Tensor:
        return torch.full_like(group.rows, 1 / request.clients)

    def local_precision(
        self, group: Group, mean: Tensor, dual: Natural, shared: DiagonalGaussian
    ) -> Tensor:
        return group.rows * gauss_newton(group, mean) + shared.precision - dual.precision

    def prior_precision(self, server: Server, old: Consensus, turnout: RoundTotal) -> Tensor:
        return prior_slope(server, old.shared, turnout.request.seed)[1]
