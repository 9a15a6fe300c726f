"""Quadrature rules for integrands that are near a standard normal, from cheap to thorough."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from pyrofed.gaussians.noise import balanced_normals

MAX_PRODUCT_NODES = 1100


@dataclass(frozen=True, eq=False)
class Rule:
    """∫ f(ε) dε / (2π)^(width/2) ≈ Σ exp(log_weights) f(nodes).

    Either tensor may have leading axes for cells and draws.
    """

    #: (..., count, width)
    nodes: Tensor
    #: (..., count)
    log_weights: Tensor
    #: Whether the nodes reach so far out that a poor centre or too small a width does no harm.
    far_reaching: bool = False

    def __len__(self) -> int:
        return self.nodes.shape[-2]


@lru_cache(maxsize=32)
def rules_by_size(width: int, device: torch.device) -> list[Rule]:
    """Rules of growing size. All are exact for a Gaussian, or nearly so."""
    lines = [*map(_hermite, (3, 5, 9)), *map(_stretched, (20, 40, 80, 160))]
    products = [_product(line, width) for line in lines if len(line) ** width <= MAX_PRODUCT_NODES]
    rules = [_random(2 * width, width), *products]
    while width > 2 and len(rules[-1]) < 2048:
        rules.append(
            _random(4 * len(rules[-1]) if products else 4 * max(len(rules[-1]), 16), width)
        )
    return rules


def _hermite(count: int) -> Rule:
    nodes, weights = map(torch.as_tensor, np.polynomial.hermite_e.hermegauss(count))
    return Rule(nodes[:, None], (weights / weights.sum()).log() + nodes**2 / 2)


def _stretched(count: int) -> Rule:
    """The trapezoid rule after a sinh, which also reaches heavy tails, kinks and second modes.

    An even count keeps nodes off the mode, where a kink would have no gradient.
    """
    reach = math.asinh(count**1.5 / 12)
    t = torch.linspace(-reach, reach, count)
    nodes = 1.5 * t.sinh()
    log_weights = t.cosh().log()
    return Rule(nodes[:, None], log_weights - (log_weights - nodes**2 / 2).logsumexp(0), True)


def _product(line: Rule, width: int) -> Rule:
    index = torch.cartesian_prod(*[torch.arange(len(line))] * width).view(-1, width)
    return Rule(line.nodes[index, 0], line.log_weights[index].sum(-1), line.far_reaching)


def _random(count: int, width: int) -> Rule:
    nodes = balanced_normals(count, width, seed=0)
    return Rule(nodes, nodes.square().sum(-1) / 2 - math.log(count))
