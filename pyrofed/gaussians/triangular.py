"""Products with a triangular matrix, which torch would multiply as if it were dense."""

from __future__ import annotations

import torch
from torch import Tensor

#: Rows are multiplied this many at a time, and the zeros to their right are left out.
BLOCK = 256


def sandwich(lower: Tensor, symmetric: Tensor) -> Tensor:
    """L A Lᵀ, exactly symmetric. A large one takes a third of the work of two dense products."""
    dim = lower.shape[-1]
    if dim <= BLOCK:
        product = lower @ symmetric @ lower.mT
        return (product + product.mT) / 2
    product = lower.new_zeros(torch.broadcast_shapes(lower.shape, symmetric.shape))
    for start in range(0, dim, BLOCK):
        end = start + BLOCK
        rows = lower[..., start:end, :end] @ symmetric[..., :end, :end]
        product[..., start:end, :end] = rows @ lower[..., :end, :end].mT
    return product.tril_().add_(product.tril(-1).mT)
