"""IVON-ADMM at a fixed penalty: the paper's iteration."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrofed.gaussians.families import DiagonalGaussian, Natural
from pyrofed.io.records import record
from pyrofed.methods.bayes_admm.bayes_admm import dual_weight
from pyrofed.methods.ivon_admm.defaults import PROBES, START_PRECISION, step_size
from pyrofed.methods.ivon_admm.diagonal import advanced, cavity, from_prior, prior_slope
from pyrofed.methods.minibatch.messages import Consensus, RoundTotal, Trained, TrainingRound
from pyrofed.methods.protocol import Server
from pyrofed.training.curvature import gauss_newton, probe
from pyrofed.training.ivon import IVON
from pyrofed.training.trainer import Group

#: By default one step changes a precision by about this share, through the noise of Ŝ alone.
PRECISION_JITTER = 0.02


@record("PaperState")
class PaperState:
    dual: Natural
    #: What the client has added to the server's total: (1 − α) λ_k / K + α η_k.
    part: Natural
    momentum: Tensor
    age: Tensor


@dataclass(frozen=True)
class PaperIteration:
    """The settings are those of `IVONADMM`."""

    rho: float
    damping: float
    server_weight: float | None
    initial_hessian: float | None
    lr: float | None
    beta1: float
    beta2: float | None

    def open(self, server: Server, start: Tensor) -> Consensus:
        return from_prior(server, start)

    def blank(self, zeros: Tensor) -> PaperState:
        return PaperState(Natural(zeros, zeros), Natural(zeros, zeros), zeros, zeros[:, :1])

    def contribution_form(self, zeros: Tensor) -> Natural:
        return Natural(zeros, zeros)

    def train(self, group: Group, state: Any, request: TrainingRound) -> Trained:
        shared, weight = request.shared, group.rows / (request.temperature * self.rho)
        precision = group.each(shared.precision).clone()
        if request.start is not None:
            precision += self._first_precision(group, request.start, weight)
        found = group.train(
            IVON(
                mean=group.each(request.point).clone(),
                precision=precision,
                momentum=state.momentum.clone(),
                age=state.age,
                penalty=cavity(shared, state.dual, self.rho, 1.0),
                weight=weight,
                lr=step_size(group, request, self.lr, shared.dim),
                beta1=self.beta1,
                beta2=self._beta2(group, group.each(request.point), precision, weight),
                work=torch.empty_like(precision),
            )
        )
        local = DiagonalGaussian(found.mean, found.precision).natural
        dual = state.dual + (local - shared.natural) * (self.damping * self.rho)
        alpha = self._alpha(request.clients)
        part = local * ((1 - alpha) / request.clients) + dual * alpha
        new_state = PaperState(dual, part, found.momentum, state.age + group.steps)
        return Trained(found.mean, new_state, part - state.part)

    def combine(self, server: Server, old: Consensus, turnout: RoundTotal) -> Consensus:
        shared, total = old.shared, old.total + turnout.total
        prior = shared.tangent(*prior_slope(server, shared, turnout.request.seed))
        return advanced(shared, total + prior * self._alpha(server.clients), total)

    def _alpha(self, clients: int) -> float:
        return dual_weight(self.server_weight, self.rho, clients)

    def _beta2(self, group: Group, mean: Tensor, precision: Tensor, weight: Tensor) -> Tensor:
        if self.beta2 is not None:
            return torch.full_like(weight, self.beta2)
        zero, pairs = torch.zeros(()).to(mean), torch.full_like(weight, PROBES)
        # The variance of Ŝ / S grows with the weight, and with the residuals far from the optimum.
        variance = (
            weight
            / group.batch_rows
            * probe(group, mean, precision.rsqrt(), zero, pairs).overstatement
        )
        return 1 - PRECISION_JITTER * variance.clamp(min=1).rsqrt()

    def _first_precision(self, group: Group, start: Tensor, weight: Tensor) -> Tensor:
        if self.initial_hessian is not None:
            return weight * self.initial_hessian
        return START_PRECISION + weight * gauss_newton(group, group.each(start))
