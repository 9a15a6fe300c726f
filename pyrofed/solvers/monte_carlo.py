"""The Monte Carlo error of weighted draws from independent chains."""

from __future__ import annotations

import torch
from torch import Tensor

#: Mixing is judged by the shares of draws below these quantiles, which heavy tails do not upset.
LEVELS = (0.05, 0.5, 0.95)
#: The quantiles are those of this many draws, picked by their weights.
PICKS = 1023
#: Coordinates are taken this many numbers at a time, since each needs several copies of its draws.
BLOCK_NUMBERS = 2**19


def standard_errors(values: Tensor, weights: Tensor, chain: Tensor) -> Tensor:
    """Of the weighted mean of each column, from how much the chains' own sums differ.

    That takes in both unequal weights and autocorrelation. Independent draws are chains of one.
    """
    deviations = weights[:, None] * (values - weights @ values)
    _, chain = chain.unique(return_inverse=True)
    count = int(chain.max()) + 1
    sums = values.new_zeros(count, values.shape[1]).index_add_(0, chain, deviations)
    return (sums.square().sum(0) * count / max(count - 1, 1)).sqrt()


def least_effective_size(draws: Tensor, weights: Tensor, chain: Tensor) -> float:
    """The effective draws of the coordinate that has the fewest, in its bulk or in a tail."""
    blocks = draws.split(max(1, BLOCK_NUMBERS // len(draws)), 1)
    return min(_least_size(block, weights, chain) for block in blocks)


def _least_size(draws: Tensor, weights: Tensor, chain: Tensor) -> float:
    picks = torch.searchsorted(weights.cumsum(0), (torch.arange(PICKS) + 0.5) / PICKS)
    some = draws[picks.clamp(max=len(draws) - 1)].sort(0).values
    sizes = []
    for level in LEVELS:
        is_below = (draws < some[int(level * len(some))]).to(draws.dtype)
        share = weights @ is_below
        sizes.append(share * (1 - share) / standard_errors(is_below, weights, chain).square())
    return float(torch.stack(sizes).nan_to_num(0.0, 0.0).clamp(min=0).min())
