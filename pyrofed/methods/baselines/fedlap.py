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
from pyrofed.methods.ivon_admm.diagonal import at_prior, cavity, prior_derivatives, towards
from pyrofed.methods.minibatch.iterates import Consensus, RoundTotal, Trained
from pyrofed.methods.minibatch.messages import TrainingRound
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

    def first_iterate(self, server: Server, start: Tensor) -> Consensus:
        return Consensus.first(at_prior(server), start)

    def initial_state(self, zeros: Tensor) -> Natural:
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

    def combine(self, server: Server, old: Consensus, replies: RoundTotal) -> Consensus:
        shared = old.shared
        duals = old.total + replies.contribution
        slope = server.prior.gradients(shared.loc[None])[1][0]
        prior = shared.tangent(slope, self.prior_precision(server, old, replies))
        return Consensus(towards(shared, prior + duals), duals)

    def default_damping(self, group: Group, request: TrainingRound) -> Tensor:
        return group.rows / request.rows

    def local_precision(
        self, group: Group, mean: Tensor, dual: Natural, shared: DiagonalGaussian
    ) -> Tensor:
        return group.each(shared.precision)

    def prior_precision(self, server: Server, old: Consensus, replies: RoundTotal) -> Tensor:
        return old.shared.precision


@encodable("FedLapCov")
@dataclass(frozen=True, kw_only=True)
class FedLapCov(FedLap):
    """FedLap-Cov (Swaroop et al., 2025): a diagonal Laplace posterior, by Gauss-Newton curvature.

    Args:
        damping: γ, the step of the dual update. The default is 1 / K.
        temperature: τ, which multiplies the variances of the result and leaves its mean alone.
            The default is that of `IVONADMM`: untempered, a network's draws predict badly.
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

    def result(self, server: Server, new: Consensus, request: TrainingRound) -> DiagonalGaussian:
        return replace(new.shared, precision=new.shared.precision / request.temperature)

    def default_damping(self, group: Group, request: TrainingRound) -> Tensor:
        return torch.full_like(group.rows, 1 / request.clients)

    def local_precision(
        self, group: Group, mean: Tensor, dual: Natural, shared: DiagonalGaussian
    ) -> Tensor:
        return group.rows * gauss_newton(group, mean) + shared.precision - dual.precision

    def prior_precision(self, server: Server, old: Consensus, replies: RoundTotal) -> Tensor:
        return prior_derivatives(server, old.shared, replies.request.seed)[1]
