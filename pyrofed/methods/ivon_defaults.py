"""IVON-ADMM without tuning: each setting follows from the sizes of the model and of the data.

The paper's one penalty must be large to hold the clients' means together, and small to let the
precision move. Here the penalty applies to the means alone, in each client's own precision S_k:

client   m_k ≈ argmin E[ℓ_k] / τ + v_kᵀm + ½ ρ_k (m − m_g)ᵀ S_k (m − m_g)
dual     v_k ← v_k + γ ρ_k S_k (m_k − m_g)
server   m_g ← argmin E[ℓ_0] − Σ v_kᵀm + ½ Σ ρ_k (m − m_k)ᵀ S_k (m − m_k)
         S_g ← an average over rounds of E[∇²ℓ_0] + Σ E[∇²ℓ_k] / τ
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrofed.gaussians.families import DiagonalGaussian, Natural
from pyrofed.methods.base import Server
from pyrofed.methods.diagonal_admm import LEAST_SHARE, from_prior, prior_slope
from pyrofed.methods.local_training import Consensus, Trained, TrainingRound, Turnout
from pyrofed.records import record
from pyrofed.solvers.ivon import AnchoredIVON
from pyrofed.solvers.training import Group

#: A draw costs up to ½ nat of tempered loss for each weight. So with this many tempered rows for
#: each, a row's loss under the draws exceeds its loss at the mean by 1/20 of a nat at most.
ROWS_PER_WEIGHT = 10
#: Weights that do not count towards that, so that a small model is never tempered.
FREE_WEIGHTS = 100
#: lr · dim / (rows in a minibatch). The noise of the steps costs about a quarter of it, in nats.
STEP_NOISE = 0.5
#: That noise is let die down, to a half after this many rounds and to this share in the end.
ROUNDS_TO_HALVE = 4
LEAST_NOISE = 1 / 8
#: Beyond this many rows in a minibatch, curvature limits the step and noise does not.
LARGE_BATCH = 64
#: Limits on lr · steps, the round's length in Newton steps, and on lr itself.
LONGEST_ROUND = 4.0
LONGEST_STEP = 0.3
#: The pull towards the server, added up over a client's steps.
PULL = 0.5
#: Training starts with draws no wider than 0.1.
START_PRECISION = 100.0
#: Squared gradients say nothing about unused weights. Their draws get no wider than 1.
LEAST_TEMPERED_PRECISION = 1.0


def default_temperature(rows: int, dim: int) -> float:
    return rows / max(rows, ROWS_PER_WEIGHT * (dim - FREE_WEIGHTS))


def step_size(group: Group, request: TrainingRound, lr: float | None) -> Tensor:
    """Each client's lr. The default also shrinks as rounds stall, after Kesten's rule."""
    noise = STEP_NOISE * max(LEAST_NOISE, 1 / (1 + request.turns / ROUNDS_TO_HALVE))
    batch = min(group.session.batch_size, LARGE_BATCH)
    limit = min(LONGEST_STEP, noise * batch / request.loc.shape[1])
    default = (LONGEST_ROUND / group.steps).clamp(max=limit) / math.sqrt(1 + request.stalls / 2)
    return request.pace * group.setting(lr, default)


@record
class AnchoredState:
    dual: Tensor
    #: What the client has added to the server's total: (ρ_k S_k m_k + v_k, ρ_k S_k).
    part: Natural


@record
class AnchoredReply:
    #: In the client's part.
    change: Natural
    #: Of the client's summed loss.
    curvature: Tensor


@dataclass(frozen=True)
class AnchoredIteration:
    """The settings are those of `IVONADMM`."""

    damping: float
    lr: float | None
    beta1: float
    beta2: float | None

    def open(self, server: Server, start: Tensor) -> Consensus:
        precision = from_prior(server, start).shared.precision.clamp(min=START_PRECISION)
        return Consensus.opening(DiagonalGaussian(start, precision))

    def blank(self, zeros: Tensor) -> AnchoredState:
        return AnchoredState(zeros, Natural(zeros, zeros))

    def train(self, group: Group, state: Any, request: TrainingRound) -> Trained:
        shared, temperature = request.shared, request.temperature
        weight = request.rows / temperature
        lr = step_size(group, request, self.lr)
        precision = group.each(shared.precision).clone()
        # Price's estimate is unbiased, but its noise grows as 1 / √τ and swamps it when tempered.
        by_price = temperature >= 1
        optimiser = AnchoredIVON(
            mean=group.each(shared.loc).clone(),
            precision=precision,
            scale=precision.rsqrt(),
            momentum=torch.zeros_like(precision),
            dual=state.dual * (temperature / group.rows),
            anchor=group.each(shared.loc),
            floor=precision / 2,
            price=torch.zeros_like(precision) if by_price else None,
            weight=weight,
            beta1=self.beta1,
            lr=lr,
            pull=PULL / group.steps,
            beta2=group.setting(self.beta2, (-2 / group.steps).exp().clamp(max=0.99)),
            batch_rows=group.rows / group.batches,
            steps=group.steps,
        )
        found = group.train(optimiser, independent=not by_price)
        stiffness = found.precision * (found.pull / lr * group.rows / request.rows)
        dual = state.dual.addcmul(stiffness, found.mean - shared.loc, value=self.damping)
        part = Natural(dual.addcmul(stiffness, found.mean), stiffness)
        if found.price is None:
            curvature = (found.precision - found.floor) * (2 * group.rows / weight)
        else:
            curvature = found.price * (group.rows / group.steps)
        reply = AnchoredReply(part - state.part, curvature)
        return Trained(found.mean, AnchoredState(dual, part), reply)

    def combine(self, server: Server, old: Consensus, turnout: Turnout) -> Consensus:
        shared, request, total = old.shared, turnout.request, old.total + turnout.total.change
        slope, curvature = prior_slope(server, shared, request.seed)
        loc = DiagonalGaussian.from_natural(total + shared.tangent(slope, curvature)).loc
        curvature += turnout.total.curvature * (server.rows / (turnout.rows * request.temperature))
        # Once the loss stalls, these weights give the plain mean over rounds, whose noise dies out.
        precision = shared.precision.lerp(curvature, 1 / (2 + request.stalls))
        least = LEAST_TEMPERED_PRECISION if request.temperature < 1 else 0.0
        precision = precision.maximum(LEAST_SHARE * shared.precision).clamp(min=least)
        # The iterates circle the answer, and their average lies much nearer to it.
        average = loc if old.average is None else old.average.lerp(loc, 2 / (3 + request.stalls))
        return Consensus(DiagonalGaussian(loc, precision), total, average=average)
