"""What IVON-ADMM asks of its penalty, the term that holds a client near the server."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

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


class Penalty(Protocol):
    def minimise(self, group: Group, state: Any, request: TrainingRound) -> LocalFit:
        """Train each client on its loss, plus its dual and the penalty."""

    def part(self, local: LocalFit, dual: Any, clients: int) -> Natural:
        """p_k, what a client adds to the server's natural parameter."""

    def reply(self, change: Natural, local: LocalFit) -> Any:
        """The message that carries a change in p_k."""

    def change(self, reply: Any) -> Natural:
        """The change that a message, or a sum of messages, carries."""

    def alpha(self, clients: int) -> float:
        """α, the weight of the prior and the duals in the server step."""

    def next_gaussian(
        self, natural: Natural, prior: Natural, server: Server, old: Consensus, replies: RoundTotal
    ) -> tuple[DiagonalGaussian, DiagonalGaussian | None]:
        """q_g from the server step's natural parameter, and the average of iterates, if any."""

    # The rest are as in `LocalTraining`.

    def first_iterate(self, server: Server, start: Tensor) -> Consensus: ...

    def restart_iterate(self, server: Server, trusted: DiagonalGaussian) -> Consensus: ...

    def initial_state(self, zeros: Tensor) -> Any: ...

    def reply_form(self, zeros: Tensor) -> Any: ...

    def result(
        self, server: Server, new: Consensus, request: TrainingRound
    ) -> DiagonalGaussian: ...

    def shrinkage(self, replies: RoundTotal) -> float: ...

    @property
    def simulates(self) -> bool: ...
