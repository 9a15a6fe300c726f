"""The settings of IVON-ADMM."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from pyrofed.errors import require, require_count, require_positive
from pyrofed.gaussians.families import DiagonalGaussian
from pyrofed.io.records import encodable
from pyrofed.methods.ivon_admm import shrink_start as saturation
from pyrofed.methods.ivon_admm.anchored import AnchoredIteration
from pyrofed.methods.ivon_admm.defaults import default_temperature, widest_draws
from pyrofed.methods.ivon_admm.paper import PaperIteration
from pyrofed.methods.minibatch.messages import Consensus, RoundTotal, Trained, TrainingRound
from pyrofed.methods.minibatch.method import LocalTraining
from pyrofed.methods.protocol import Server
from pyrofed.training.trainer import Group


@encodable("IVONADMM")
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
        rho: The penalty ρ. None gives an iteration that needs no tuning. A number gives the
            paper's iteration exactly.
        lr: The step size, which multiplies gradient / curvature.
        cosine_rounds: The rounds over which ``lr`` falls along a cosine.
        damping: γ, the step of the dual update.
        server_weight: α. The default is the paper's 1 / (1 + ρK). Only with ``rho``.
        initial_hessian: h₀, the curvature of a row's loss at the start. Only with ``rho``.
        beta1: The decay of the momentum.
        beta2: The decay of the curvature's average.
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

    point: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("temperature", "rho", "lr", "server_weight", "initial_hessian"):
            if getattr(self, name) is not None:
                require_positive(
                    name, getattr(self, name), 1 if name == "server_weight" else math.inf
                )
        require_positive("damping", self.damping)
        if self.cosine_rounds is not None:
            require_count("cosine_rounds", self.cosine_rounds)
        for name, decay in (("beta1", self.beta1), ("beta2", self.beta2 or 0)):
            valid = isinstance(decay, int | float) and 0 <= decay < 1
            require(valid, f"`{name}` must be a number in [0, 1), not {decay!r}.")
        require(
            self.rho is not None or (self.server_weight is None and self.initial_hessian is None),
            "`server_weight` and `initial_hessian` belong to the paper's iteration: give `rho`.",
        )

    @property
    def iteration(self) -> AnchoredIteration | PaperIteration:
        local = self.lr, self.beta1, self.beta2
        if self.rho is None:
            return AnchoredIteration(self.damping, *local)
        return PaperIteration(
            self.rho, self.damping, self.server_weight, self.initial_hessian, *local
        )

    def temperature_for(self, rows: int, dim: int) -> float:
        return self.temperature or default_temperature(rows, dim)

    def pace(self, number: int) -> float:
        if self.cosine_rounds is None:
            return 1.0
        return (
            1 + math.cos(math.pi * min(number, self.cosine_rounds - 1) / self.cosine_rounds)
        ) / 2

    def open(self, server: Server, start: Tensor) -> Consensus:
        return self.iteration.open(server, start)

    def reopen(self, server: Server, trusted: DiagonalGaussian) -> Consensus:
        if self.rho is None:  # its precision is no sum of duals, and can stay
            return Consensus.opening(trusted, trusted.loc)
        return super().reopen(server, trusted)

    def reported(
        self, server: Server, consensus: Consensus, request: TrainingRound
    ) -> DiagonalGaussian:
        q = consensus.reported
        if self.rho is not None:
            return q
        widest = widest_draws(server.prior.shared, q.loc, request)
        return DiagonalGaussian(q.loc, q.precision.maximum(widest**-2))

    def shrinkage(self, turnout: RoundTotal) -> float:
        if self.rho is not None or turnout.request.start is None:
            return 1.0
        return saturation.shrinkage(turnout.total.shrunken / turnout.rows)

    @property
    def simulates(self) -> bool:
        return self.rho is not None and self.initial_hessian is None

    def blank(self, zeros: Tensor) -> Any:
        return self.iteration.blank(zeros)

    def contribution_form(self, zeros: Tensor) -> Any:
        return self.iteration.contribution_form(zeros)

    def train(self, group: Group, state: Any, request: TrainingRound) -> Trained:
        return self.iteration.train(group, state, request)

    def combine(self, server: Server, old: Consensus, turnout: RoundTotal) -> Consensus:
        return self.iteration.combine(server, old, turnout)
