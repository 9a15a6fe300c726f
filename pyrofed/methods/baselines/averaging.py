"""FedAvg, FedProx and FedDyn. A client's loss f_k is its mean over rows, prior included."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from pyrofed.errors import require, require_positive
from pyrofed.gaussians.families import DiagonalGaussian
from pyrofed.io.records import encodable
from pyrofed.methods.minibatch.iterates import Consensus, RoundTotal, Trained
from pyrofed.methods.minibatch.messages import TrainingRound
from pyrofed.methods.minibatch.method import LocalTraining
from pyrofed.methods.protocol import Server
from pyrofed.training.optimisers import OPTIMISERS, Quadratic
from pyrofed.training.trainer import Group


@dataclass(frozen=True, kw_only=True)
class PointTraining(LocalTraining):
    """A method whose clients each find a point.

    Args:
        lr: The step size.
        optimiser: "adam" or "sgd". Either starts afresh in each round.
    """

    lr: float = 1e-3
    optimiser: Literal["adam", "sgd"] = "adam"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("lr", self.lr)
        require(
            self.optimiser in tuple(OPTIMISERS),
            f"`optimiser` must be one of {list(OPTIMISERS)}, not {self.optimiser!r}.",
        )

    def minimise(self, group: Group, request: TrainingRound, penalty: Quadratic | None) -> Tensor:
        """Where each client's steps on its mean loss, plus the penalty, end."""
        lr = self.lr * request.step_factor
        optimiser = OPTIMISERS[self.optimiser].at(group.each(request.point), lr, penalty)
        return group.train(optimiser).mean


@encodable("FedAvg")
@dataclass(frozen=True, kw_only=True)
class FedAvg(PointTraining):
    """FedAvg (McMahan et al., 2017): the mean of the clients' models, weighted by their rows.

    Its settings are ``epochs``, ``batch_size``, ``participation``, ``tolerance``, ``lr`` and
    ``optimiser``.
    """

    prior_on_clients: ClassVar[bool] = True

    def penalty(self, group: Group, request: TrainingRound) -> Quadratic | None:
        return None

    def first_iterate(self, server: Server, start: Tensor) -> Consensus:
        return Consensus.first(DiagonalGaussian(start, torch.ones_like(start)))

    def train(self, group: Group, state: Any, request: TrainingRound) -> Trained:
        local = self.minimise(group, request, self.penalty(group, request))
        return Trained(local, None, group.rows * (local - request.loc))

    def combine(self, server: Server, old: Consensus, replies: RoundTotal) -> Consensus:
        return _moved(old, replies.contribution / replies.rows)


@encodable("FedProx")
@dataclass(frozen=True, kw_only=True)
class FedProx(FedAvg):
    """FedProx (Li et al., 2020): FedAvg on f_k(θ) + ½ μ ‖θ − θ_g‖²."""

    mu: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("mu", self.mu)

    def penalty(self, group: Group, request: TrainingRound) -> Quadratic:
        curvature = torch.full_like(group.rows, self.mu)
        return Quadratic(-curvature * request.loc, curvature)


@encodable("FedDyn")
@dataclass(frozen=True, kw_only=True)
class FedDyn(FedAvg):
    """FedDyn (Acar et al., 2021), with each client's loss weighted by its rows.

    client   θ_k = argmin w_k f_k(θ) + v_kᵀθ + ½ α ‖θ − θ_g‖², where w_k = K N_k / N
    dual     v_k ← v_k + α (θ_k − θ_g)
    server   θ_g = mean θ_k + Σ v_k / (α K), with the mean over those who took part
    """

    alpha: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("alpha", self.alpha)

    def initial_state(self, zeros: Tensor) -> Tensor:
        return zeros

    def train(self, group: Group, state: Any, request: TrainingRound) -> Trained:
        weight = request.clients * group.rows / request.rows
        penalty = Quadratic((state - self.alpha * request.loc) / weight, self.alpha / weight)
        local = self.minimise(group, request, penalty)
        change = self.alpha * (local - request.loc)
        return Trained(local, state + change, change)

    def combine(self, server: Server, old: Consensus, replies: RoundTotal) -> Consensus:
        duals = replace(old.total, shift=old.total.shift + replies.contribution)
        step = (replies.contribution / replies.clients + duals.shift / server.clients) / self.alpha
        return replace(_moved(old, step), total=duals)


def _moved(old: Consensus, step: Tensor) -> Consensus:
    return replace(old, shared=replace(old.shared, loc=old.shared.loc + step))
