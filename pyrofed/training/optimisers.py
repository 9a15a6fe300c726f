"""What the trainer asks of a local optimiser, and the two that find a point.

An optimiser is a record of tensors that lead with an axis of clients, and is updated in place:
on a CPU a step's cost is the number of passes over these buffers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from pyrofed.io.records import record

#: A number for a lone client, and a column for several.
Rate = float | Tensor
#: As in torch.
ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8


class Optimiser(Protocol):
    #: Every this many steps, `step` is asked to refresh what changes slowly.
    period: ClassVar[int]

    @property
    def mean(self) -> Tensor: ...

    def rates(self, step: Tensor) -> list[Tensor]:
        """The numbers that each step needs, as (steps, clients, 1), from (steps, 1, 1) counts."""

    def point(self, noise: Tensor) -> Tensor:
        """Where to take the next gradient."""

    def step(self, gradient: Tensor, noise: Tensor, rates: Sequence[Rate], refresh: bool) -> None:
        """Advance. It may overwrite ``gradient``."""


def accumulate(operation: Callable[..., Tensor], a: Tensor, b: Tensor, rate: Rate) -> Tensor:
    """`addcmul` or `addcdiv` at a rate. Their own ``value`` argument cannot be a tensor."""
    return operation(a * rate, b) if isinstance(rate, Tensor) else operation(a, b, value=rate)


def add_scaled(target: Tensor, other: Tensor, rate: Rate) -> Tensor:
    if isinstance(rate, Tensor):
        return target.addcmul_(other, rate)
    return target.add_(other, alpha=rate)


def debiased(beta: float, step: Tensor) -> Tensor:
    """The weight of the newest value in an exponential average that is free of its zero start."""
    return (1 - beta) / (1 - beta ** (step + 1))


@record("Quadratic")
class Quadratic:
    """The term slope·θ + ½ curvature·θ² that a method adds to a client's mean loss."""

    slope: Tensor
    curvature: Tensor

    def add_gradient(self, gradient: Tensor, theta: Tensor) -> Tensor:
        return gradient.add_(self.slope).addcmul_(self.curvature, theta)


@record("SGD")
class SGD:
    mean: Tensor
    lr: Tensor
    penalty: Quadratic | None

    period: ClassVar[int] = 1

    @classmethod
    def at(cls, mean: Tensor, lr: float, penalty: Quadratic | None) -> SGD:
        return cls(mean.clone(), torch.full((len(mean), 1), lr), penalty)

    def rates(self, step: Tensor) -> list[Tensor]:
        return [-self.lr]

    def point(self, noise: Tensor) -> Tensor:
        return self.mean

    def step(self, gradient: Tensor, noise: Tensor, rates: Sequence[Rate], refresh: bool) -> None:
        add_scaled(self.mean, self._penalised(gradient), rates[0])

    def _penalised(self, gradient: Tensor) -> Tensor:
        return gradient if self.penalty is None else self.penalty.add_gradient(gradient, self.mean)


@record("Adam")
class Adam(SGD):
    """Adam (Kingma and Ba, 2015), started afresh in each round."""

    momentum: Tensor
    square: Tensor

    @classmethod
    def at(cls, mean: Tensor, lr: float, penalty: Quadratic | None) -> Adam:
        plain = SGD.at(mean, lr, penalty)
        return cls(plain.mean, plain.lr, penalty, torch.zeros_like(mean), torch.zeros_like(mean))

    def rates(self, step: Tensor) -> list[Tensor]:
        first, second = (debiased(beta, step) for beta in ADAM_BETAS)
        return [-self.lr, first, second, 1 - second]

    def step(self, gradient: Tensor, noise: Tensor, rates: Sequence[Rate], refresh: bool) -> None:
        lr, first, second, kept = rates
        gradient = self._penalised(gradient)
        self.momentum.lerp_(gradient, first)
        accumulate(self.square.mul_(kept).addcmul_, gradient, gradient, second)
        root = torch.sqrt(self.square, out=gradient).add_(ADAM_EPSILON)
        accumulate(self.mean.addcdiv_, self.momentum, root, lr)


OPTIMISERS: dict[str, type[SGD]] = {"adam": Adam, "sgd": SGD}
