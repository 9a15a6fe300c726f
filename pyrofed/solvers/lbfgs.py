"""L-BFGS, which learns a curvature from changes in the gradient, for many problems at once."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pyrofed.io.records import record

MIN_PAIRS = 8
MAX_PAIRS = 200
#: In few dimensions, more pairs than this for each would only keep an outdated curvature.
PAIRS_PER_DIM = 6
#: Numbers kept for each problem, which bounds the pairs in high dimension.
MAX_NUMBERS = 2_000_000


def most_pairs(dim: int) -> int:
    return min(MAX_PAIRS, max(MIN_PAIRS, MAX_NUMBERS // dim), MIN_PAIRS + PAIRS_PER_DIM * dim)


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
        """With a new pair for each problem where it is ``known`` and shows positive curvature."""
        useful = (known & ((step * change).sum(-1) > 0))[..., None]
        if not useful.any():
            return self
        keep = most_pairs(step.shape[-1])

        def add(old: Tensor, new: Tensor) -> Tensor:
            joined = torch.cat([old, torch.where(useful, new, 0.0)[..., None, :]], -2)
            return joined[..., -keep:, :]

        return LBFGS(add(self.steps, step), add(self.changes, change))

    def solve(self, gradient: Tensor, initial: Callable[[Tensor], Tensor]) -> Tensor:
        """The inverse curvature times a gradient. ``initial`` is that product without any pairs."""
        # Each of the two loops in the textbook's recursion is one triangular solve.
        products = self.steps @ self.changes.mT
        diagonal = products.diagonal(dim1=-2, dim2=-1)
        upper = products.triu() + torch.diag_embed((diagonal == 0).to(products.dtype))
        first = torch.linalg.solve_triangular(upper, self.steps @ gradient[..., None], upper=True)
        move = initial(gradient - (self.changes.mT @ first)[..., 0])[..., None]
        rest = diagonal[..., None] * first - self.changes @ move
        second = torch.linalg.solve_triangular(upper.mT, rest, upper=False)
        return (move + self.steps.mT @ second)[..., 0]
