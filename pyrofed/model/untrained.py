"""Whether a module's weights are still the random numbers that it was made with.

Only such weights may be rescaled. In doubt the answer is no, which loses nothing.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
#: No usual scheme draws a weight beyond this many times 1 / √inputs.
LARGEST_DRAW = 10.0
#: The directions of at most this many of a layer's units are compared.
COMPARED_UNITS = 128
#: The chance that a random layer is taken for a trained one.
FALSE_ALARM = 1e-6


@torch.no_grad()
def is_untrained(module: nn.Module) -> bool:
    layers = (layer for layer in module.modules() if isinstance(layer, LAYERS))
    return all(_is_random(layer.weight.flatten(1), layer.bias) for layer in layers)


def _is_random(weight: Tensor, bias: Tensor | None) -> bool:
    bound = weight.shape[1] ** -0.5
    # Torch draws biases within the bound, and other schemes make them all equal.
    has_moved = bias is not None and bias.abs().max() > 1.001 * bound and _is_set(bias)
    return not (has_moved or weight.abs().max() > LARGEST_DRAW * bound or _is_aligned(weight))


def _is_set(bias: Tensor) -> bool:
    return len(bias) == 1 or bool(bias.min() < bias.max())


def _is_aligned(weight: Tensor) -> bool:
    """Training turns units the same ways. Random ones have cosines with a variance of 1 / size."""
    vectors = weight if len(weight) <= weight.shape[1] else weight.T
    vectors = nn.functional.normalize(vectors[:COMPARED_UNITS].double())
    count, size = vectors.shape
    chi_squared = size * (vectors @ vectors.T).triu(1).square().sum()
    pairs = chi_squared.new_tensor(count * (count - 1) / 2)
    return bool(torch.special.gammaincc(pairs / 2, chi_squared / 2) < FALSE_ALARM)
