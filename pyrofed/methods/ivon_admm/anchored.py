"""IVON-ADMM without tuning.

The paper's one penalty must be large to hold the clients' means together, and small to let the
precision move. Here the penalty applies to the means alone, in each client's own precision S_k:

client   m_k ≈ argmin E[ℓ_k] / τ + v_kᵀm + ½ ρ_k (m − m_g)ᵀ S_k (m − m_g)
dual     v_k ← v_k + γ ρ_k S_k (m_k − m_g)
server   m_g ← argmin E[ℓ_0] − Σ v_kᵀm + ½ Σ ρ_k (m − m_k)ᵀ S_k (m − m_k)
         S_g ← an average over rounds of E[∇²ℓ_0] + Σ E[∇²ℓ_k] / τ
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrofed.gaussians.families import DiagonalGaussian, Natural
from pyrofed.io.records import record
from pyrofed.methods.ivon_admm.defaults import (
    PROBES,
    START_PRECISION,
    crowds,
    step_size,
    widest_draws,
)
from pyrofed.methods.ivon_admm.diagonal import from_prior, prior_slope
from pyrofed.methods.ivon_admm.shrink_start import HALVINGS, shrunken_losses
from pyrofed.methods.minibatch.messages import Consensus, RoundTotal, Trained, TrainingRound
from pyrofed.methods.protocol import Server
from pyrofed.training.curvature import probe
from pyrofed.training.ivon import AnchoredIVON
from pyrofed.training.trainer import Group

#: The pull towards the server, added up over a client's steps.
PULL = 0.5
#: An untempered fit takes its variances from probes, so it adds a pair for so many steps.
STEPS_PER_PROBE = 8
#: A tempered fit probes again after this many steps, so that short rounds do not pay each time.
PROBE_LIFE = 32
#: The width of a network's first probe, against the server's draws.
FIRST_PROBE = 0.01
#: Squared gradients say nothing about unused weights. Their draws get no wider than 1.
LEAST_TEMPERED_PRECISION = 1.0


@record("AnchoredState")
class AnchoredState:
    dual: Tensor
    #: What the client has added to the server's total: (ρ_k S_k m_k + v_k, ρ_k S_k).
    part: Natural
    #: Columns: what the last probe found, and the steps for which that still serves.
    overstatement: Tensor
    credit: Tensor


@record("AnchoredReply")
class AnchoredReply:
    #: In the client's part.
    change: Natural
    #: Of the client's summed loss.
    curvature: Tensor
    #: Its summed loss at the start and at halvings of it, or zeros in later rounds.
    shrunken: Tensor


@dataclass(frozen=True)
class _Look:
    """What a probe of each client's loss says before a round. See `Probed`."""

    #: To start at. It is at least the server's.
    precision: Tensor
    overstatement: Tensor
    #: Only in an untempered fit.
    diagonal: Tensor | None = None


@dataclass(frozen=True)
class AnchoredIteration:
    """The settings are those of `IVONADMM`."""

    damping: float
    lr: float | None
    beta1: float
    beta2: float | None

    def open(self, server: Server, start: Tensor) -> Consensus:
        precision = from_prior(server, start).shared.precision.clamp(min=START_PRECISION)
        return Consensus.opening(DiagonalGaussian(start, precision), start)

    def blank(self, zeros: Tensor) -> AnchoredState:
        return AnchoredState(zeros, Natural(zeros, zeros), zeros[:, :1], zeros[:, :1])

    def contribution_form(self, zeros: Tensor) -> AnchoredReply:
        return AnchoredReply(Natural(zeros, zeros), zeros, zeros.new_zeros(1, 1 + HALVINGS))

    def train(self, group: Group, state: Any, request: TrainingRound) -> Trained:
        optimiser, look = self._optimiser(group, state, request)
        found = group.train(optimiser, independent=request.temperature < 1)
        # Without this, a round of a few steps would seem slacker than it is, and the duals ring.
        pull = found.pull / _warmed(self.beta1, group.steps)
        stiffness = found.precision / found.reach * (pull * group.rows / request.temperature)
        dual = state.dual.addcmul(stiffness, found.mean - request.loc, value=self.damping)
        part = Natural(dual.addcmul(stiffness, found.mean), stiffness)
        # Price's estimate is unbiased, but among a network's many weights it is mostly noise.
        if look.diagonal is None:
            share = group.rows / request.rows
            curvature = (found.precision - found.floor) * (2 * request.temperature * share)
        else:
            curvature = look.diagonal * group.rows
        shrunken = dual.new_zeros(len(group), 1 + HALVINGS)
        if request.start is not None:
            shrunken = group.rows * shrunken_losses(group, request.start)
        reply = AnchoredReply(part - state.part, curvature, shrunken)
        credit = state.credit.where(state.credit > 0, PROBE_LIFE) - group.steps
        return Trained(found.mean, AnchoredState(dual, part, look.overstatement, credit), reply)

    def _optimiser(
        self, group: Group, state: AnchoredState, request: TrainingRound
    ) -> tuple[AnchoredIVON, _Look]:
        shared, weight = request.shared, request.rows / request.temperature
        mean, dual = group.each(shared.loc).clone(), state.dual * (request.temperature / group.rows)
        look = _first_look(group, mean, dual, state, request)
        precision = look.precision
        layout = group.gradients.loss.shared
        widest = widest_draws(layout, shared.loc, request)
        crowd = group.session.kept("crowds", lambda: crowds(layout).to(mean))
        optimiser = AnchoredIVON(
            mean=mean,
            precision=precision,
            scale=precision.rsqrt().minimum(widest),
            widest=group.each(widest),
            momentum=torch.zeros_like(mean),
            dual=dual,
            anchor=group.each(shared.loc),
            floor=precision / 2,
            reach=weight * step_size(group, request, self.lr, crowd),
            gain=torch.empty_like(mean),
            beta1=self.beta1,
            pull=PULL / group.steps,
            beta2=group.setting(self.beta2, (-2 / group.steps).exp().clamp(max=0.99)),
            per_square=weight * group.batch_rows / look.overstatement,
            steps=group.steps,
        )
        return optimiser, look

    def combine(self, server: Server, old: Consensus, turnout: RoundTotal) -> Consensus:
        shared, request, total = old.shared, turnout.request, old.total + turnout.total.change
        slope, curvature = prior_slope(server, shared, request.seed)
        loc = DiagonalGaussian.from_natural(total + shared.tangent(slope, curvature)).loc
        curvature += turnout.total.curvature * (server.rows / (turnout.rows * request.temperature))
        average = _averaged(old, DiagonalGaussian(loc, curvature), request)
        least = LEAST_TEMPERED_PRECISION if request.temperature < 1 else 0.0
        precision = average.precision.maximum(shared.precision / 2).clamp(min=least)
        return Consensus(DiagonalGaussian(loc, precision), total, average=average)


def _warmed(beta: float, steps: Tensor) -> Tensor:
    """The share of a steady gradient that a momentum which starts at zero passes on in a round."""
    return 1 - beta * (1 - beta**steps) / ((1 - beta) * steps)


def _first_look(
    group: Group, mean: Tensor, dual: Tensor, state: AnchoredState, request: TrainingRound
) -> _Look:
    shared, weight = request.shared, request.rows / request.temperature
    if request.temperature >= 1:
        pairs = (group.steps // STEPS_PER_PROBE).clamp(min=PROBES)
        probed = probe(group, mean, shared.scale, dual, pairs)
        precision = shared.precision.maximum(weight * probed.diagonal)
        return _Look(precision, probed.overstatement, probed.diagonal)
    if request.start is not None:
        # The server's precision is still a guess, and draws that wide can saturate a network.
        pairs = torch.full_like(group.rows, PROBES)
        probed = probe(group, mean, FIRST_PROBE * shared.scale, dual, pairs)
        precision = shared.precision.maximum(probed.squares * (weight / probed.overstatement))
        return _Look(precision, probed.overstatement)
    overstatement, due = state.overstatement, state.credit <= 0
    if due.any():
        probed = probe(group, mean, shared.scale, dual, torch.ones_like(group.rows))
        overstatement = probed.overstatement.where(due, overstatement)
    return _Look(group.each(shared.precision).clone(), overstatement)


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
