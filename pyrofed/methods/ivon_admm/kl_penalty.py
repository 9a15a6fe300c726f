"""The paper's penalty: ρ KL(q ‖ q_g), on mean and precision, with one fixed ρ."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrofed.gaussians.families import DiagonalGaussian, Natural
from pyrofed.io.records import record
from pyrofed.methods.bayes_admm.bayes_admm import dual_weight
from pyrofed.methods.ivon_admm.curvature_estimates import default_beta2
from pyrofed.methods.ivon_admm.defaults import START_PRECISION, StepSizes
from pyrofed.methods.ivon_admm.diagonal import at_prior, cavity, towards
from pyrofed.methods.ivon_admm.penalty import LocalFit, Penalty
from pyrofed.methods.minibatch.iterates import Consensus, RoundTotal
from pyrofed.methods.minibatch.messages import TrainingRound
from pyrofed.methods.protocol import Server
from pyrofed.training.curvature import gauss_newton
from pyrofed.training.ivon import IVON
from pyrofed.training.trainer import Group


@record("PaperState", renamed={"steps": "age"})
class KLPenaltyState:
    dual: Natural
    part: Natural
    #: IVON's momentum carries over between rounds, and is debiased by the steps so far.
    momentum: Tensor
    steps: Tensor


@dataclass(frozen=True)
class KLPenalty(Penalty):
    rho: float
    server_weight: float | None
    initial_hessian: float | None

    def minimise(self, group: Group, state: KLPenaltyState, request: TrainingRound) -> LocalFit:
        shared = request.shared
        start = group.each(request.point)
        weight = group.rows / (request.temperature * self.rho)
        precision = group.each(shared.precision).clone()
        if request.start is not None:
            precision += self._first_precision(group, start, weight)
        if self.beta2 is None:
            beta2 = default_beta2(group, start, precision, weight)
        else:
            beta2 = torch.full_like(weight, self.beta2)
        ivon = IVON(
            mean=start.clone(),
            precision=precision,
            momentum=state.momentum.clone(),
            earlier_steps=state.steps,
            penalty=cavity(shared, state.dual, self.rho, 1.0),
            weight=weight,
            lr=StepSizes().lr(group, request, self.lr, shared.dim),
            beta1=self.beta1,
            beta2=beta2,
            work=torch.empty_like(precision),
        )
        ivon = group.train(ivon)
        natural = DiagonalGaussian(ivon.mean, ivon.precision).natural
        state = replace(state, momentum=ivon.momentum, steps=state.steps + group.steps)
        return LocalFit(ivon.mean, natural - shared.natural, self.rho, state, extra=natural)

    def _first_precision(self, group: Group, start: Tensor, weight: Tensor) -> Tensor:
        if self.initial_hessian is not None:
            return weight * self.initial_hessian
        return START_PRECISION + weight * gauss_newton(group, start)

    def part(self, local: LocalFit, dual: Natural, clients: int) -> Natural:
        natural = local.extra
        alpha = self.alpha(clients)
        return natural * ((1 - alpha) / clients) + dual * alpha

    def alpha(self, clients: int) -> float:
        return dual_weight(self.server_weight, self.rho, clients)

    def next_gaussian(
        self, natural: Natural, prior: Natural, server: Server, old: Consensus, replies: RoundTotal
    ) -> tuple[DiagonalGaussian, None]:
        return towards(old.shared, natural), None

    def first_iterate(self, server: Server, start: Tensor) -> Consensus:
        return Consensus.first(at_prior(server), start)

    def initial_state(self, zeros: Tensor) -> KLPenaltyState:
        return KLPenaltyState(Natural(zeros, zeros), Natural(zeros, zeros), zeros, zeros[:, :1])

    @property
    def simulates(self) -> bool:
        return self.initial_hessian is None
