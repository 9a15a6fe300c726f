"""Expectations of a loss whose rows each depend on one linear predictor and a few direct values.

Under a Gaussian, and given the direct values, a row's predictor is a normal of its own. So three
nodes along it serve for all the other values, however many there are, and their curvature is one
weighted matrix product, as in Newton's method for a generalised linear model.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian

#: Gauss-Hermite's three nodes, which are exact up to the fifth degree: the outer ones, and their
#: weight. They are laid along each axis in turn, which is Smolyak's rule.
NODE = math.sqrt(3)
WEIGHT = 1 / 6
#: Rows of a product that is taken by blocks.
BLOCK = 64


def node_count(direct: int) -> int:
    return 3 + 2 * direct


@dataclass(frozen=True, eq=False)
class PredictorRule:
    """Its nodes are a pair along each row's predictor, one for each direct value, and the mean."""

    q: FullGaussian
    #: (problems, dim, direct): orthonormal, and spanning the whitened moves of the direct values.
    basis: Tensor
    #: (problems, 1 + dim, dim): the mean, and that plus each column of a root of the covariance
    #: which is left once the direct values are given.
    corners: Tensor
    #: (problems, nodes, dim): each node's shared values.
    theta: Tensor
    #: By node: its coordinates in ``basis``, its place along each row's predictor, and its weight.
    noise: Tensor
    along: Tensor
    weights: Tensor

    @classmethod
    def of(cls, q: FullGaussian, direct: Tensor) -> PredictorRule:
        axes = 1 + int(direct.sum())
        pairs = torch.kron(torch.eye(axes), torch.tensor([[NODE], [-NODE]]))
        nodes = torch.cat([pairs, torch.zeros(1, axes)])
        weights = torch.tensor([WEIGHT] * len(pairs) + [1 - WEIGHT * len(pairs)])
        basis = torch.linalg.qr(q.root[:, direct].mT).Q
        moves = q.root @ basis
        rest = (q.root - moves @ basis.mT).mT.masked_fill(direct, 0.0)
        mean = q.loc[:, None]
        return cls(
            q,
            basis,
            corners=torch.cat([mean, mean + rest], 1),
            theta=mean + nodes[:, 1:] @ moves.mT,
            noise=nodes[:, 1:],
            along=nodes[:, 0],
            weights=weights,
        )

    def of_rows(self, design: Tensor, sds: Tensor, slopes: Tensor) -> Tensor:
        """(members, dim, dim): the whitened curvature at fixed direct values.

        Args:
            design: (members, dim, rows): the predictors' changes from the mean to each corner.
            sds: (members, rows): the predictors' sds, which are the norms of those.
            slopes: (members, nodes, rows): of the loss in each predictor.
        """
        by_row = ((self.weights * self.along) @ slopes / sds).masked_fill_(sds == 0, 0.0)
        return _symmetric_product(design * by_row[:, None].to(design.dtype), design).double()

    def curvature(self, of_rows: Tensor, gradients: Tensor) -> Tensor:
        """E[∇²ℓ]. Stein's identity gives the rest from the ``gradients`` at the nodes."""
        along = self.q.whiten_gradients((self.noise.T * self.weights) @ gradients).mT
        half = (along - self.basis @ (self.basis.mT @ along) / 2) @ self.basis.mT
        return self.q.unwhiten(of_rows + half + half.mT)


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right.mT``, where that is symmetric. Only its lower blocks are computed."""
    size = left.shape[-2]
    lower = left.new_zeros(*left.shape[:-1], size)
    for first in range(0, size, BLOCK):
        rows, last = slice(first, first + BLOCK), first + BLOCK
        lower[:, rows, :last] = left[:, rows] @ right[:, :last].mT
    return lower.tril() + lower.tril(-1).mT
