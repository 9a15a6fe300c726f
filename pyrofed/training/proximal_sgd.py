"""Local steps that keep a model before and after the proximal map."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from pyrofed.io.records import record
from pyrofed.solvers.regulariser import Regulariser
from pyrofed.training.optimisers import Rate


@record("ProximalSGD")
class ProximalSGD:
    """x̂ ← x̂ − a (∇f(x) + correction), and x ← prox_{(lead + j) a h}(x̂) after step j.

    The threshold grows with j, as in dual averaging, so x̂ stays linear in the gradients.
    """

    #: x, where gradients are taken.
    mean: Tensor
    #: Where x̂ started, and the sum of the corrected gradients since.
    origin: Tensor
    total: Tensor
    correction: Tensor
    #: The step a, for all entries or for each.
    lr: Tensor
    #: For FedDA: the sum of earlier rounds' steps, over a. Its threshold grows with that.
    lead: Tensor
    #: What the regulariser counts for in a mean loss: one over the number of rows.
    share: Tensor
    regulariser: Regulariser

    period: ClassVar[int] = 1

    def rates(self, step: Tensor) -> list[Tensor]:
        return [(self.lead + step + 1) * self.share]

    def point(self, noise: Tensor) -> Tensor:
        return self.mean

    def step(self, gradient: Tensor, noise: Tensor, rates: Sequence[Rate], refresh: bool) -> None:
        self.total.add_(gradient).add_(self.correction)
        before = self.origin.addcmul(self.total, self.lr, value=-1)
        self.mean.copy_(self.regulariser.prox(before, self.lr * rates[0]))
