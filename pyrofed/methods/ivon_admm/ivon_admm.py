"""IVON-ADMM (Möllenhoff, Swaroop, Doshi-Velez and Khan, 2026): Bayesian-ADMM on minibatches.

Every Gaussian q is diagonal, with mean m, precision S and natural parameter λ = (S m, S).
Client k has a loss ℓ_k and a dual η_k. The server has q_g, and the prior's λ_0. One round is

    client   q_k ← argmin E_q[ℓ_k / τ + ⟨η_k, T(θ)⟩] + ρ KL(q ‖ q_g)        by steps of IVON
    dual     η_k ← η_k + γ ρ (λ_k − λ_g)
    server   λ_g ← α λ_0 + Σ p_k,   where p_k = (1 − α) λ_k / K + α η_k is client k's part

A client sends the change in its part, so the server's sum is right whoever takes part. The
server lets no precision fall below a tenth of its last value.

That is the round under the paper's penalty, in `kl_penalty.py`. The default penalty, in
`mean_penalty.py`, acts on the mean alone.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

from torch import Tensor

from pyrofed.errors import require, require_count, require_positive
from pyrofed.gaussians.families import DiagonalGaussian
from pyrofed.io.records import encodable
from pyrofed.methods.fedcef.compressors import Compressor, require_compressor
from pyrofed.methods.ivon_admm.compressed import link
from pyrofed.methods.ivon_admm.compressed.messages import CompressedCheck, CompressedRound
from pyrofed.methods.ivon_admm.default_prior import prior_weights
from pyrofed.methods.ivon_admm.defaults import default_temperature
from pyrofed.methods.ivon_admm.diagonal import prior_derivatives
from pyrofed.methods.ivon_admm.kl_penalty import KLPenalty
from pyrofed.methods.ivon_admm.mean_penalty import MeanPenalty
from pyrofed.methods.ivon_admm.penalty import Penalty
from pyrofed.methods.minibatch.iterates import Consensus, RoundTotal, Trained
from pyrofed.methods.minibatch.messages import TrainingRound
from pyrofed.methods.minibatch.method import LocalTraining
from pyrofed.methods.protocol import Progress, Server
from pyrofed.training.trainer import Group


@encodable("IVONADMM", added=("compressor",))
@dataclass(frozen=True, kw_only=True)
class IVONADMM(LocalTraining):
    """Bayesian-ADMM with a diagonal guide, solved on minibatches by IVON (Möllenhoff et al., 2026).

    It is for networks and for very large data. Settings left at None follow from the sizes of
    the model and the data.

    Args:
        epochs: Passes over a client's rows in each round.
        batch_size: The most rows in a minibatch.
        participation: The fraction of clients, drawn afresh, that take part in a round.
        tolerance: A fit has converged once ten rounds lower the loss by less, in nats a row.
        temperature: τ, which divides the log likelihood. Only 1 targets the posterior. The default
            is 1 if there are ten rows for each weight, and lower otherwise.
        rho: The penalty ρ. A number gives the paper's penalty, on mean and precision. None gives
            one on the mean alone, which needs no tuning.
        lr: The step size, which multiplies gradient / curvature.
        cosine_rounds: The rounds over which ``lr`` falls along a cosine.
        damping: γ, the step of the dual update.
        server_weight: α. The default is the paper's 1 / (1 + ρK). Only with ``rho``.
        initial_hessian: h₀, the curvature of a row's loss at the start. Only with ``rho``.
        beta1: The decay of the momentum. To fine-tune a trained network it is at most 0.7.
        beta2: The decay of the curvature's average.
        compressor: One of `FedCEF`'s, for the messages in both directions. `Sign()` saves the most.
    """

    temperature: float | None = None
    rho: float | None = None
    lr: float | None = None
    cosine_rounds: int | None = None
    damping: float = 1.0
    server_weight: float | None = None
    initial_hessian: float | None = None
    beta1: float = 0.9
    beta2: float | None = None
    compressor: Compressor | None = None

    point: ClassVar[bool] = False
    request_types: ClassVar = (*LocalTraining.request_types, CompressedRound, CompressedCheck)  # type: ignore[assignment]

    def train(self, group: Group, state: Any, request: TrainingRound) -> Trained:
        penalty = self.penalty
        # The client step.
        local = penalty.minimise(group, state, request)
        # The dual step.
        dual = _plus_product(state.dual, self.damping, local.rho, local.gap)
        part = penalty.part(local, dual, request.clients)
        reply = penalty.reply(part - state.part, local)
        return Trained(local.mean, replace(local.state, dual=dual, part=part), reply)

    def combine(self, server: Server, old: Consensus, replies: RoundTotal) -> Consensus:
        # The server step. The prior enters here and nowhere else, so it counts once.
        penalty = self.penalty
        parts = old.total + penalty.change(replies.contribution)
        request = replies.request
        weights = self._prior_weights(server)
        prior = old.shared.tangent(
            *prior_derivatives(server, old.shared, request.seed, request.units, weights)
        )
        natural = parts + prior * penalty.alpha(server.clients)
        shared, average = penalty.next_gaussian(natural, prior, server, old, replies)
        return Consensus(shared, parts, average=average)

    def start(self, server: Server) -> Progress:
        first = super().start(server)
        return link.compressed(server, first, None) if self.compressor else first

    def server_step(self, server: Server, progress: Progress, total: Any) -> Progress:
        if self.compressor is None:
            return super().server_step(server, progress, total)
        return link.server_step(super().server_step, server, progress, total)

    def _final_check(self, server: Server, progress: Progress) -> Progress | None:
        check = super()._final_check(server, progress)
        return link.compressed(server, check, check.memory.link) if check else None

    def __repr__(self) -> str:
        """A checkpoint knows its method by this text, which had no compressor in 0.1.0."""
        settings = ", ".join(f"{f.name}={getattr(self, f.name)!r}" for f in fields(self))
        return f"{type(self).__name__}({settings.replace(', compressor=None', '')})"

    @property
    def penalty(self) -> Penalty:
        if self.rho is None:
            return MeanPenalty(self.lr, self.beta1, self.beta2)
        return KLPenalty(
            self.lr, self.beta1, self.beta2, self.rho, self.server_weight, self.initial_hessian
        )

    def temperature_for(self, rows: int, dim: int) -> float:
        return self.temperature or default_temperature(rows, dim)

    def _prior_weights(self, server: Server) -> dict[str, float]:
        return prior_weights(server, self.temperature is None and self.rho is None)

    def notes(self, server: Server) -> tuple[str, ...]:
        weight = max(self._prior_weights(server).values(), default=1)
        note = f"To keep up with that, the default `prior_scale` is as low as {weight**-0.5:.3g}."
        return (note,) if weight > 1 else ()

    def step_schedule(self, rounds: int) -> float:
        if self.cosine_rounds is None:
            return 1.0
        angle = math.pi * min(rounds, self.cosine_rounds - 1) / self.cosine_rounds
        return (1 + math.cos(angle)) / 2

    def first_iterate(self, server: Server, start: Tensor) -> Consensus:
        return self.penalty.first_iterate(server, start)

    def restart_iterate(self, server: Server, trusted: DiagonalGaussian) -> Consensus:
        return self.penalty.restart_iterate(server, trusted)

    def initial_state(self, zeros: Tensor) -> Any:
        return self.penalty.initial_state(zeros)

    def contribution_form(self, zeros: Tensor) -> Any:
        return self.penalty.contribution_form(zeros)

    def result(self, server: Server, new: Consensus, request: TrainingRound) -> DiagonalGaussian:
        return self.penalty.result(server, new, request)

    @property
    def standardises(self) -> bool:
        return self.rho is None

    @property
    def simulates(self) -> bool:
        return self.penalty.simulates

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("temperature", "rho", "lr", "initial_hessian"):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name))
        if self.server_weight is not None:
            require_positive("server_weight", self.server_weight, most=1)
        require_positive("damping", self.damping)
        if self.cosine_rounds is not None:
            require_count("cosine_rounds", self.cosine_rounds)
        for name, decay in (("beta1", self.beta1), ("beta2", self.beta2 or 0)):
            valid = isinstance(decay, int | float) and 0 <= decay < 1
            require(valid, f"`{name}` must be a number in [0, 1), not {decay!r}.")
        require(
            self.rho is not None or (self.server_weight is None and self.initial_hessian is None),
            "`server_weight` and `initial_hessian` belong to the paper's penalty: give `rho`.",
        )
        if self.compressor is not None:
            require_compressor(self.compressor)
            require(self.rho is None, "A `compressor` needs the default penalty: leave out `rho`.")
            require(
                self.participation == 1,
                "With a `compressor` every client must hear each round: leave out `participation`.",
            )


def _plus_product(dual: Any, damping: float, rho: float | Tensor, gap: Any) -> Any:
    """dual + damping · rho · gap, in one pass where ``rho`` has an entry for each weight."""
    if isinstance(rho, Tensor):
        return dual.addcmul(rho, gap, value=damping)
    return dual + gap * (damping * rho)
