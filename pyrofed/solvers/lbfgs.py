"""L-BFGS memory, over a leading axis of problems."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pyrofed.io.records import record

MAX_PAIRS = 200
#: Numbers kept for each problem, which bounds the pairs in high dimension.
MAX_NUMBERS = 2_000_000


@record("Secants")
class LBFGS:
    """Steps and the changes in gradient over them, as (..., pairs, dim). Unused pairs are zero."""

    steps: Tensor
    changes: Tensor

    @classmethod
    def empty(cls, like: Tensor) -> LBFGS:
        nothing = like[..., None, :][..., :0, :]
        return cls(nothing, nothing)

    def extended(self, step: Tensor, change: Tensor, known: Tensor) -> LBFGS:
        useful = (known & ((step * change).sum(-1) > 0))[..., None]
        if not useful.any():
            return self
        keep = min(MAX_PAIRS, max(8, MAX_NUMBERS // step.shape[-1]), 8 + 6 * step.shape[-1])

        def add(pairs: Tensor, new: Tensor) -> Tensor:
            return torch.cat([pairs, torch.where(useful, new, 0.0)[..., None, :]], -2)[
                ..., -keep:, :
            ]

        return LBFGS(add(self.steps, step), add(self.changes, change))

    def solve(self, gradient: Tensor, initial: Callable[[Tensor], Tensor]) -> Tensor:
        """The quasi-Newton step. Each of L-BFGS's two loops is one triangular solve."""
        products = self.steps @ self.changes.mT
        diagonal = products.diagonal(dim1=-2, dim2=-1)
        upper = products.triu() + torch.diag_embed((diagonal == 0).to(products.dtype))
        first = torch.linalg.solve_triangular(upper, self.steps @ gradient[..., None], upper=True)
        move = initial(gradient - (self.changes.mT @ first)[..., 0])[..., None]
        rest = diagonal[..., None] * first - self.changes @ move
        second = torch.linalg.solve_triangular(upper.mT, rest, upper=False)
        return (move + self.steps.mT @ second)[..., 0]
