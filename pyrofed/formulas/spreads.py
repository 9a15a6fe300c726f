"""Where a quantity lies: from the dictionary's ranges, or else from sums over all clients.

These figures place knots and scale the default priors, so they must be the same at every client.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from pyrofed.dictionary.entries import Binary, Columns, Entry, Levels, Number
from pyrofed.errors import DataError, require
from pyrofed.formulas.bases import GRID
from pyrofed.formulas.expressions import evaluate, is_comparison
from pyrofed.formulas.syntax import Name, Node
from pyrofed.formulas.terms import columns_in

#: A declared range is taken to span this many standard deviations.
RANGE_IN_SDS = 10


@dataclass(frozen=True)
class Spread:
    mean: float
    sd: float
    low: float
    high: float
    #: How far the rows' mean may be from ``mean``. A range does not say where most rows lie.
    doubt: float = 0.0


INDICATOR = Spread(0.5, 0.5, 0.0, 1.0)


def declared_spread(node: Node, columns: Columns) -> Spread | None:
    """None unless the dictionary bounds all of the quantity's columns."""
    names = columns_in([node])
    if not set(names) <= columns.keys():
        return None
    if is_comparison(node) or (isinstance(node, Name) and isinstance(columns[node.text], Binary)):
        return INDICATOR
    ends = [_ends(columns[name]) for name in names]
    if not all(math.isfinite(high - low) for low, high in ends):
        return None
    shares = SobolEngine(max(1, len(names))).draw(GRID, dtype=torch.float64).cpu()
    shares = torch.cat([shares, shares.new_ones(1, shares.shape[1])])
    values: dict[Node, Tensor] = {}
    for name, (low, high), share in zip(names, ends, shares.T, strict=False):
        spaced = low + (high - low) * share
        values[Name(name)] = spaced if isinstance(columns[name], Number) else spaced.round()
    results = evaluate(node, values, columns).flatten()
    results = results[results.isfinite()]
    require(len(results) > 0, f"{node} is not a number anywhere in the declared range.")
    low, high = float(results.min()), float(results.max())
    span = high - low
    return Spread((low + high) / 2, span / RANGE_IN_SDS or 1.0, low, high, span / 2)


def _ends(entry: Entry) -> tuple[float, float]:
    if isinstance(entry, Binary | Levels):
        return 0.0, len(entry.levels) - 1.0
    return (entry.low, entry.high) if isinstance(entry, Number) else (-math.inf, math.inf)


def pooled_spread(node: Node, clients: Iterable[Tensor]) -> Spread:
    """From each client's values of a quantity. It is the same however the rows are split."""
    values = np.concatenate([own.flatten().cpu().numpy() for own in clients])
    if not (is_finite := np.isfinite(values)).all():
        values = values[is_finite]
    if not len(values):
        raise DataError(f"No client has a row in which {node} is a number.")
    low, high = float(values.min()), float(values.max())
    if low == high:
        return Spread(low, abs(low) or 1.0, low, high)
    # Each end is one patient's value, and a saved result holds it. So it is rounded outwards.
    step = 10.0 ** (math.floor(math.log10(high - low)) - 1)
    ends = math.floor(low / step) * step, math.ceil(high / step) * step
    mean = float(values.mean())
    values -= mean
    return Spread(mean, math.sqrt(np.square(values, out=values).mean()), *ends)
