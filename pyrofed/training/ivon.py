"""IVON (Shen et al., 2024): variational learning of a diagonal Gaussian from minibatch gradients.

Precisions here are those of the Gaussian itself: S = n (h + δ) in the papers' symbols, where h is
the curvature of the mean loss, δ the weight decay, and n the weight of the mean loss.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from pyrofed.io.records import record
from pyrofed.training.optimisers import Quadratic, Rate, accumulate, add_scaled, debiased


@record("IVON")
class IVON:
    """Minimises E[weight · loss + penalty] − entropy, exactly as the paper's client does.

    θ = m + ε / √S
    Ŝ = weight · ĝ ε √S + curvature
    S ← S (1 + x + ½ x²), with x = (1 − β₂)(Ŝ − S) / S, which keeps S positive
    m ← m − lr (weight · ḡ + slope + curvature · m) / S
    """

    mean: Tensor
    precision: Tensor
    #: ḡ, and the number of steps that it has seen in earlier rounds.
    momentum: Tensor
    earlier_steps: Tensor
    penalty: Quadratic
    weight: Tensor
    lr: Tensor
    beta1: float
    beta2: Tensor
    #: ε / √S from `point`, and then scratch space for `step`.
    work: Tensor

    period: ClassVar[int] = 1

    def rates(self, step: Tensor) -> list[Tensor]:
        forgetting = 1 - self.beta2
        newest = debiased(self.beta1, step + self.earlier_steps)
        return [self.weight, forgetting, forgetting * self.weight, newest, -self.lr]

    def point(self, noise: Tensor) -> Tensor:
        return self.mean + torch.rsqrt(self.precision, out=self.work).mul_(noise)

    def step(self, gradient: Tensor, noise: Tensor, rates: Sequence[Rate], refresh: bool) -> None:
        weight, forgetting, gain, newest, lr = rates
        work = self.work
        slope = self.penalty.slope
        curvature = self.penalty.curvature
        accumulate(partial(torch.addcmul, self.beta2, out=work), work, gradient, gain)
        accumulate(work.addcdiv_, curvature, self.precision, forgetting)
        # With y = 1 + x in `work`, 1 + x + ½ x² is ½ (1 + y²).
        self.precision.mul_(torch.addcmul(work.new_full((), 0.5), work, work, value=0.5, out=work))
        self.momentum.lerp_(gradient, newest)
        add_scaled(torch.addcmul(slope, curvature, self.mean, out=work), self.momentum, weight)
        accumulate(self.mean.addcdiv_, work, self.precision, lr)


@record("AnchoredIVON")
class AnchoredIVON:
    """IVON with squared gradients for its curvature, held near an anchor.

    With g = ĝ + dual:

    θ = m + ε / √S
    S ← an exponential average of floor + ½ per_square · g²
    m ← m − step_size · ḡ / S − pull · (m − anchor),   or with √S if ``by_root``

    A large gradient raises S at once, and ḡ starts at zero and is not debiased, so no step can be
    long. S and the pull change slowly, and are applied once in ``period`` steps.
    """

    mean: Tensor
    precision: Tensor
    #: 1 / √S, or ``widest`` if that is less.
    scale: Tensor
    widest: Tensor
    momentum: Tensor
    dual: Tensor
    anchor: Tensor
    floor: Tensor
    #: For each coordinate, and that divided by S or √S.
    step_size: Tensor
    gain: Tensor
    beta1: float
    #: These four are columns, with one number for each client.
    pull: Tensor
    beta2: Tensor
    #: What turns a squared gradient into a precision.
    per_square: Tensor
    steps: Tensor
    by_root: bool = False

    period: ClassVar[int] = 4

    def rates(self, step: Tensor) -> list[Tensor]:
        covered = (self.steps - step).clamp(0, self.period)
        forgetting = 1 - self.beta2**covered
        return [
            forgetting,
            0.5 * forgetting * self.per_square,
            -torch.expm1(-self.pull * covered),
        ]

    def point(self, noise: Tensor) -> Tensor:
        return torch.addcmul(self.mean, noise, self.scale)

    def step(self, gradient: Tensor, noise: Tensor, rates: Sequence[Rate], refresh: bool) -> None:
        forgetting, per_square, pull = rates
        gradient.add_(self.dual)
        if refresh:
            self.precision.lerp_(self.floor, forgetting)
            accumulate(self.precision.addcmul_, gradient, gradient, per_square)
            torch.rsqrt(self.precision, out=self.scale)
            if self.by_root:
                torch.mul(self.step_size, self.scale, out=self.gain)
            else:
                torch.div(self.step_size, self.precision, out=self.gain)
            self.scale.clamp_(max=self.widest)
            self.mean.lerp_(self.anchor, pull)
        self.momentum.lerp_(gradient, 1 - self.beta1)
        self.mean.addcmul_(self.momentum, self.gain, value=-1)
