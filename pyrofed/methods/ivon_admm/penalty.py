"""What IVON-ADMM asks of its penalty, the term that holds a client near the server."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pyrofed.gaussians.families import DiagonalGaussian, Natural
from pyrofed.methods.minibatch.iterates import Consensus, RoundTotal
from pyrofed.methods.minibatch.messages import TrainingRound
from pyrofed.methods.protocol import Server
from pyrofed.training.trainer import Group


@dataclass(frozen=True)
class LocalFit:
    """The result of the client step, with a leading axis of clients."""

    mean: Tensor
    #: How far a client is from the server, in what the penalty acts on. A dual has this form.
    gap: Any
    #: The penalty's strength, so that ``rho`` · ``gap`` is its gradient.
    rho: Any
    #: The client's new state, but for its ``dual`` and its ``part``.
    state: Any
    #: What else the penalty needs for the client's part and reply.
    extra: Any


@dataclass(frozen=True)
class Penalty(ABC):
    """Its fields are settings of `IVONADMM`. Methods without a docstring are `LocalTraining`'s."""

    lr: float | None
    beta1: float
    beta2: float | None

    @abstractmethod
    def minimise(self, group: Group, state: Any, request: TrainingRound) -> LocalFit:
        """Train each client on its loss, plus its dual and the penalty."""

    @abstractmethod
    def part(self, local: LocalFit, dual: Any, clients: int) -> Natural:
        """p_k, what a client adds to the server's natural parameter."""

    def reply(self, change: Natural, local: LocalFit) -> Any:
        """The message that carries a change in p_k."""
        return change

    def change(self, reply: Any) -> Natural:
        """The change that a message, or a sum of messages, carries."""
        return reply

    def alpha(self, clients: int) -> float:
        """α, the weight of the prior and the duals in the server step."""
        return 1.0

    @abstractmethod
    def next_gaussian(
        self, natural: Natural, prior: Natural, server: Server, old: Consensus, replies: RoundTotal
    ) -> tuple[DiagonalGaussian, DiagonalGaussian | None]:
        """q_g from the server step's natural parameter, and the average of iterates, if any."""

    @abstractmethod
    def first_iterate(self, server: Server, start: Tensor) -> Consensus: ...

    def restart_iterate(self, server: Server, trusted: DiagonalGaussian) -> Consensus:
        return self.first_iterate(server, trusted.loc)

    @abstractmethod
    def initial_state(self, zeros: Tensor) -> Any: ...

    def contribution_form(self, zeros: Tensor) -> Any:
        return Natural(zeros, zeros)

    def result(self, server: Server, new: Consensus, request: TrainingRound) -> DiagonalGaussian:
        return new.shared

    @property
    def simulates(self) -> bool:
        return False
