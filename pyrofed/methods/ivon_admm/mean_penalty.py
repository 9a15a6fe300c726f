"""The default penalty: on the mean alone, with a strength that follows from each client's steps.

The paper's one ρ must be large to hold the clients' means together, and small to let the
precision move. Here the penalty is ½ (m − m_g)ᵀ R_k (m − m_g), where R_k = ρ_k S_k is a multiple of
the client's own precision. The dual v_k then belongs to the mean alone, α is 1, and a round is

    client   m_k ≈ argmin E[ℓ_k] / τ + v_kᵀm + ½ (m − m_g)ᵀ R_k (m − m_g)
    dual     v_k ← v_k + γ R_k (m_k − m_g)
    server   m_g ← the mean of λ_0 + Σ p_k,   where p_k = (R_k m_k + v_k, R_k)
             S_g ← an average over rounds of E[∇²ℓ_0] + Σ E[∇²ℓ_k] / τ
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from pyrofed.gaussians.families import DiagonalGaussian, Natural
from pyrofed.io.records import record
from pyrofed.methods.ivon_admm.curvature_estimates import CurvatureEstimator, RoundCurvature
from pyrofed.methods.ivon_admm.defaults import START_PRECISION, StepSizes
from pyrofed.methods.ivon_admm.diagonal import at_prior
from pyrofed.methods.ivon_admm.draw_width import DrawWidth
from pyrofed.methods.ivon_admm.penalty import LocalFit, Penalty
from pyrofed.methods.minibatch.iterates import Consensus, RoundTotal
from pyrofed.methods.minibatch.messages import TrainingRound
from pyrofed.methods.protocol import Server
from pyrofed.training.ivon import AnchoredIVON
from pyrofed.training.trainer import Group


@record("AnchoredState", renamed={"steps_left": "credit"})
class MeanPenaltyState:
    dual: Tensor
    part: Natural
    #: (clients, 1): the last `HessianEstimate.overstatement`, and the steps that it still serves.
    overstatement: Tensor
    steps_left: Tensor


@record("AnchoredReply", dropped=("shrunken",))
class MeanPenaltyReply:
    change: Natural
    #: Of the client's summed loss.
    curvature: Tensor


@dataclass(frozen=True)
class MeanPenalty(Penalty):
    #: The rate at which a client's mean is drawn to the server's, summed over a round. It sets ρ_k.
    pull: float = 0.5
    #: By default the curvature's average spans half a round, but no more than 100 steps.
    most_beta2: float = 0.99
    #: Squared gradients say nothing about unused weights, whose draws get no wider than 1.
    least_tempered_precision: float = 1.0
    #: Fine-tuning has few rows, and its rounds would end before a longer momentum had built up.
    most_tuning_beta1: float = 0.7

    step_sizes: ClassVar = StepSizes()
    curvature: ClassVar = CurvatureEstimator()
    draw_width: ClassVar = DrawWidth()

    def minimise(self, group: Group, state: MeanPenaltyState, request: TrainingRound) -> LocalFit:
        dual = state.dual * (request.temperature / group.rows)  # in the units of a mean loss
        before = self.curvature.before(group, request, dual, state.overstatement, state.steps_left)
        ivon = group.train(self._optimiser(group, request, dual, before), request.is_tempered)
        # Momentum shortens a round of few steps. Without allowing for that, the duals oscillate.
        pull = ivon.pull / _momentum_share(ivon.beta1, group.steps)
        strength = (pull * group.rows / request.temperature) / ivon.gain
        curvature = self.curvature.after(group, request, before, ivon)
        state = replace(state, overstatement=before.overstatement, steps_left=before.steps_left)
        gap = ivon.mean - request.loc
        return LocalFit(ivon.mean, gap, strength, state, extra=curvature)

    def _optimiser(
        self, group: Group, request: TrainingRound, dual: Tensor, before: RoundCurvature
    ) -> AnchoredIVON:
        anchor = group.each(request.loc)
        layout = group.gradients.loss.shared
        weight = request.rows / request.temperature
        widest = self.draw_width.limit(layout, request.loc, request)
        fine_tunes = _fine_tunes(group, request)
        return AnchoredIVON(
            mean=anchor.clone(),
            precision=before.precision,
            scale=before.precision.rsqrt().minimum(widest),
            widest=group.each(widest),
            momentum=torch.zeros_like(dual),
            dual=dual,
            anchor=anchor,
            floor=before.precision / 2,
            step_size=weight * self._step_sizes(group, request, before.precision),
            gain=torch.empty_like(dual),
            beta1=min(self.beta1, self.most_tuning_beta1) if fine_tunes else self.beta1,
            pull=self.pull / group.steps,
            beta2=group.setting(self.beta2, (-2 / group.steps).exp().clamp(max=self.most_beta2)),
            per_square=weight * group.batch_rows / before.overstatement,
            steps=group.steps,
            by_root=fine_tunes,
        )

    def _step_sizes(self, group: Group, request: TrainingRound, precision: Tensor) -> Tensor:
        """Each weight's lr. To fine-tune, it is divided by the mean √S of the weight's site.

        A trained network has many features that few rows use, and Newton steps would fit those to
        noise. With √S times that mean in place of S, steps within a site are like Adam's, and
        together change the loss as much as Newton's.
        """
        layout = group.gradients.loss.shared
        fine_tunes = _fine_tunes(group, request)
        head = group.trainer.likelihood.head if fine_tunes else None
        dims = self.step_sizes.dims(layout, head or ()).to(precision)
        lr = self.step_sizes.lr(group, request, self.lr, dims)
        sites = precision.split(layout.sizes, 1)
        if fine_tunes:
            lr = lr / torch.stack([site.sqrt().mean(1) for site in sites], 1)
        rates = lr.expand(len(group), len(sites)).split(1, 1)
        return torch.cat([rate.expand_as(site) for rate, site in zip(rates, sites, strict=True)], 1)

    def part(self, local: LocalFit, dual: Tensor, clients: int) -> Natural:
        return Natural(dual.addcmul(local.rho, local.mean), local.rho)

    def reply(self, change: Natural, local: LocalFit) -> MeanPenaltyReply:
        return MeanPenaltyReply(change, local.extra)

    def change(self, reply: MeanPenaltyReply) -> Natural:
        return reply.change

    def next_gaussian(
        self, natural: Natural, prior: Natural, server: Server, old: Consensus, replies: RoundTotal
    ) -> tuple[DiagonalGaussian, DiagonalGaussian]:
        request = replies.request
        loc = DiagonalGaussian.from_natural(natural).loc
        # The clients that took part stand for all.
        weight = server.rows / (replies.rows * request.temperature)
        curvature = prior.precision + replies.contribution.curvature * weight
        average = average_of_iterates(old, DiagonalGaussian(loc, curvature), request)
        # An estimate of curvature can be negative, so a round at most halves a precision.
        precision = average.precision.maximum(old.shared.precision / 2)
        if request.is_tempered:
            precision = precision.clamp(min=self.least_tempered_precision)
        return DiagonalGaussian(loc, precision), average

    def first_iterate(self, server: Server, start: Tensor) -> Consensus:
        precision = at_prior(server).precision.clamp(min=START_PRECISION)
        return Consensus.first(DiagonalGaussian(start, precision), start)

    def restart_iterate(self, server: Server, trusted: DiagonalGaussian) -> Consensus:
        """The precision is no sum of duals, so it can stay when they are dropped."""
        return Consensus.first(trusted, trusted.loc)

    def initial_state(self, zeros: Tensor) -> MeanPenaltyState:
        return MeanPenaltyState(zeros, Natural(zeros, zeros), zeros[:, :1], zeros[:, :1])

    def contribution_form(self, zeros: Tensor) -> MeanPenaltyReply:
        return MeanPenaltyReply(Natural(zeros, zeros), zeros)

    def result(self, server: Server, new: Consensus, request: TrainingRound) -> DiagonalGaussian:
        """The average of the means, with draws no wider than those of training."""
        loc = (new.average or new.shared).loc
        widest = self.draw_width.limit(server.prior.shared, loc, request)
        return DiagonalGaussian(loc, new.shared.precision.maximum(widest**-2))


def average_of_iterates(
    old: Consensus, new: DiagonalGaussian, request: TrainingRound
) -> DiagonalGaussian:
    """The means circle the answer and the curvatures are noisy, so both are averaged over rounds.

    The average spans more rounds as the loss stalls, so that the noise dies out.
    """
    # Squared gradients at a network's start are tiny, and alone would make the next draws too wide.
    first_precision = old.shared.precision if request.is_tempered else new.precision
    average = old.average or DiagonalGaussian(new.loc, first_precision)
    return DiagonalGaussian(
        average.loc.lerp(new.loc, 2 / (3 + request.stalls)),
        average.precision.lerp(new.precision, 1 / (2 + request.stalls)),
    )


def _fine_tunes(group: Group, request: TrainingRound) -> bool:
    return request.is_tempered and group.trainer.likelihood.head is not None


def _momentum_share(beta: float, steps: Tensor) -> Tensor:
    """The share of a steady gradient that a momentum which starts at zero passes on in a round."""
    return 1 - beta * (1 - beta**steps) / ((1 - beta) * steps)
