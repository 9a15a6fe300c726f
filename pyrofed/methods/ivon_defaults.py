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
from pyrofed.methods.diagonal_admm import from_prior, prior_slope
from pyrofed.methods.local_training import Consensus, Trained, TrainingRound, Turnout
from pyrofed.records import record
from pyrofed.solvers.curvature import Probed, probe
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
LONGEST_ROUND = 2.0
LONGEST_STEP = 1.0
SMALL_SITE = 4
SMALL_CROWD = 256
#: An untempered fit probes its curvature this often in a round, and again for so many steps.
PROBES = 8
STEPS_PER_PROBE = 8
#: The pull towards the server, added up over a client's steps.
PULL = 0.5
#: Training starts with draws no wider than 0.1.
START_PRECISION = 100.0
#: Squared gradients say nothing about unused weights. Their draws get no wider than 1.
LEAST_TEMPERED_PRECISION = 1.0


def default_temperature(rows: int, dim: int) -> float:
    return rows / max(rows, ROWS_PER_WEIGHT * (dim - FREE_WEIGHTS))


def step_size(group: Group, request: TrainingRound, lr: float | None, dim: Any) -> Tensor:
    """lr for coordinates that share their noise with ``dim`` others.

    The default also shrinks as rounds stall, after Kesten's rule.
    """
    noise = STEP_NOISE * max(LEAST_NOISE, 1 / (1 + request.turns / ROUNDS_TO_HALVE))
    longest = (LONGEST_ROUND / group.steps).clamp(max=LONGEST_STEP)
    default = longest.minimum(noise * group.batch_rows.clamp(max=LARGE_BATCH) / dim)
    return request.pace * group.setting(lr, default / math.sqrt(1 + request.stalls / 2))


def _crowds(group: Group) -> Tensor:
    """A network's weights share one allowance of noise. A scalar, such as a scale, has its own."""
    shared = group.gradients.loss.shared
    sizes = torch.tensor(shared.sizes)
    crowds = torch.where(sizes <= SMALL_SITE, min(shared.dim, SMALL_CROWD), shared.dim)
    return crowds.to(group.rows).repeat_interleave(sizes, output_size=shared.dim)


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
        optimiser, probed = self._optimiser(group, state.dual, request)
        found = group.train(optimiser, independent=request.temperature < 1)
        stiffness = found.precision / found.lr * (found.pull * group.rows / request.rows)
        dual = state.dual.addcmul(stiffness, found.mean - request.loc, value=self.damping)
        part = Natural(dual.addcmul(stiffness, found.mean), stiffness)
        # Price's estimate is unbiased, but among a network's many weights it is mostly noise.
        if request.temperature < 1:
            curvature = (found.precision - found.floor) * (2 * group.rows / found.weight)
        else:
            curvature = probed.diagonal * group.rows
        reply = AnchoredReply(part - state.part, curvature)
        return Trained(found.mean, AnchoredState(dual, part), reply)

    def _optimiser(
        self, group: Group, dual: Tensor, request: TrainingRound
    ) -> tuple[AnchoredIVON, Probed]:
        shared, weight = request.shared, request.rows / request.temperature
        mean, precision = (group.each(t).clone() for t in (shared.loc, shared.precision))
        dual, scale = dual * (request.temperature / group.rows), group.each(shared.scale).clone()
        if request.temperature < 1:
            probed = probe(group, mean, scale, dual, torch.ones_like(group.rows))
        else:
            probed = probe(
                group, mean, scale, dual, (group.steps // STEPS_PER_PROBE).clamp(min=PROBES)
            )
            precision = precision.maximum(weight * probed.diagonal)
        optimiser = AnchoredIVON(
            mean=mean,
            precision=precision,
            scale=scale,
            momentum=torch.zeros_like(mean),
            dual=dual,
            anchor=group.each(shared.loc),
            floor=precision / 2,
            lr=step_size(group, request, self.lr, _crowds(group)),
            gain=torch.empty_like(mean),
            weight=weight,
            beta1=self.beta1,
            pull=PULL / group.steps,
            beta2=group.setting(self.beta2, (-2 / group.steps).exp().clamp(max=0.99)),
            per_square=weight * group.batch_rows / probed.overstatement,
            steps=group.steps,
        )
        return optimiser, probed

    def combine(self, server: Server, old: Consensus, turnout: Turnout) -> Consensus:
        shared, request, total = old.shared, turnout.request, old.total + turnout.total.change
        slope, curvature = prior_slope(server, shared, request.seed)
        loc = DiagonalGaussian.from_natural(total + shared.tangent(slope, curvature)).loc
        curvature += turnout.total.curvature * (server.rows / (turnout.rows * request.temperature))
        average = _averaged(old, DiagonalGaussian(loc, curvature), request)
        least = LEAST_TEMPERED_PRECISION if request.temperature < 1 else 0.0
        precision = average.precision.maximum(shared.precision / 2).clamp(min=least)
        return Consensus(DiagonalGaussian(loc, precision), total, average=average)


def _averaged(old: Consensus, new: DiagonalGaussian, request: TrainingRound) -> DiagonalGaussian:
    """The means circle the answer and the curvatures are noisy, so both are averaged over rounds.

    The memory grows as the loss stalls, and the noise dies out.
    """
    # Squared gradients at a network's start are tiny, and alone would make the next draws too wide.
    first = new.precision if request.temperature >= 1 else old.shared.precision
    average = old.average or DiagonalGaussian(new.loc, first)
    return DiagonalGaussian(
        average.loc.lerp(new.loc, 2 / (3 + request.stalls)),
        average.precision.lerp(new.precision, 1 / (2 + request.stalls)),
    )
