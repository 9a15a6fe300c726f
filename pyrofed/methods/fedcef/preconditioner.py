"""The preconditioner M: a diagonal, and a full block on a working set of entries."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from pyrofed.io.records import record
from pyrofed.methods.fedcef import wire
from pyrofed.solvers.regulariser import Regulariser

#: The share of its diagonal that is added to a matrix, so that rounding leaves it positive.
RIDGE = 1e-14


@record("Preconditioner")
class Preconditioner:
    """Its tensors have a leading axis of one. The vectors that it takes are (count, dim)."""

    #: (1, 1) until it has been measured.
    diagonal: Tensor
    #: The ascending positions of the block, and its lower Cholesky factor.
    block: Tensor
    root: Tensor

    @classmethod
    def identity(cls, like: Tensor) -> Preconditioner:
        return cls.of(like.new_ones(1, 1))

    @classmethod
    def of(cls, diagonal: Tensor) -> Preconditioner:
        """Without a block."""
        return cls(diagonal, torch.zeros(1, 0, dtype=torch.long), torch.zeros(1, 0, 0))

    @property
    def index(self) -> Tensor:
        return self.block[0]

    def whiten(self, gradients: Tensor) -> Tensor:
        """M^-½ g."""
        whitened = gradients / self.diagonal.sqrt()
        if len(index := self.index):
            whitened[:, index] = torch.linalg.solve_triangular(
                self.root[0].T, gradients[:, index], upper=True, left=False
            )
        return whitened

    def add_whitened(self, gradients: Tensor, whitened: Tensor) -> Tensor:
        """g + M^½ Δ."""
        total = gradients.addcmul(whitened, self.diagonal.sqrt())
        if len(index := self.index):
            total[:, index] = gradients[:, index] + whitened[:, index] @ self.root[0].T
        return total

    def length(self, move: Tensor) -> float:
        parts = move * self.diagonal.sqrt()
        if len(index := self.index):
            parts[:, index] = move[:, index] @ self.root[0]
        return float(parts.norm())

    def root_on(self, index: Tensor) -> Tensor:
        """The Cholesky factor of M's rows and columns at some ascending positions."""
        matrix = torch.diag(self.diagonal[0, index])
        kept = torch.isin(index, self.index)
        rows = self.root[0, torch.isin(self.index, index)]
        matrix[kept[:, None] & kept] = (rows @ rows.T).flatten()
        return cholesky(matrix)

    def with_diagonal(self, message: bytes, regulariser: Regulariser, dim: int) -> Preconditioner:
        diagonal = wire.unpack_magnitudes(message, dim)[None].to(self.diagonal)
        return replace(self, diagonal=regulariser.levelled(diagonal))

    def with_block(self, message: bytes, regulariser: Regulariser) -> Preconditioner:
        """From the positions, and the new factor in the units of the old M.

        The diagonal follows the block, for the sake of entries that leave it later.
        """
        index, rest = wire.split_positions(message, self.diagonal.shape[1])
        root = self.root_on(index) @ wire.unpack_triangle(rest, len(index)).to(self.root)
        diagonal = self.diagonal.index_copy(1, index, root.square().sum(1)[None])
        return Preconditioner(regulariser.levelled(diagonal), index[None], root[None])


def cholesky(matrix: Tensor) -> Tensor:
    root, failed = torch.linalg.cholesky_ex(matrix + RIDGE * torch.diag(matrix.diagonal()))
    return torch.diag(matrix.diagonal().sqrt()) if failed else root
