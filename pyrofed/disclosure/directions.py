"""The directions in the shared values that few of a client's rows span.

If one row alone has a slope along some direction, the sums along it are that row's own. A rare
trait gives a direction along one column of the design. A rare reference level, complement or cell
of an interaction gives a *relation*: a combination of columns that is zero in all other rows.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

#: A column that the earlier ones give to within this share depends on them.
DEPENDENT = 1e-9
#: A row's or a column's part in a direction is rounding error below this share of the greatest.
NEGLIGIBLE = 1e-6
#: What rounding leaves of a relation that the design has by construction.
EXACT = 1e-12
#: Pivoting prefers the most ordinary row to the least by this many powers of ten.
PREFERENCE = 4


@dataclass(frozen=True)
class Directions:
    #: (directions, columns), in the design's own units.
    vectors: Tensor
    #: (directions, columns) and (directions, rows): those that have a part in each.
    columns: Tensor
    rows: Tensor

    @classmethod
    def of(cls, design: Tensor, fewer_than: int) -> Directions:
        """A basis of those that no row spans, and those found that ``fewer_than`` so many do."""
        scaled, units = _balanced(design)
        triangle = torch.linalg.qr(scaled, mode="r").R
        is_free = _independent(triangle)
        basis, root = torch.linalg.qr(scaled[:, is_free])
        identity = torch.eye(len(is_free))

        def in_columns(slopes: Tensor) -> Tensor:
            solved = torch.linalg.solve_triangular(root, basis.T @ slopes, upper=True)
            return solved.T @ identity[is_free]

        unspanned = identity[~is_free] - in_columns(scaled[:, ~is_free])
        slopes = _sparse_basis(basis)
        rows = _notable(slopes.T)
        few = rows.sum(1) < fewer_than
        vectors = torch.cat([unspanned, in_columns(slopes[:, few])])
        columns = _notable(vectors)
        no_rows = torch.zeros(len(unspanned), len(design), dtype=torch.bool)
        return cls(vectors * columns / units, columns, torch.cat([no_rows, rows[few]]))

    def spanned_by(self, design: Tensor) -> Tensor:
        """(directions, rows), for other rows."""
        return (self.vectors @ design.T).abs() > NEGLIGIBLE * (self.vectors.abs() @ design.abs().T)


def with_telling_rows(kept: Tensor, more: Tensor, enough: int) -> Tensor:
    """``kept``, and as many of ``more`` as span what fewer than ``enough`` rows do so far."""
    while len(more):
        spans = Directions.of(kept, enough).spanned_by(more)
        chosen = (spans & (spans.cumsum(1) <= enough)).any(0)
        if not chosen.any():
            break
        kept, more = torch.cat([kept, more[chosen]]), more[~chosen]
    return kept


def relation_counts(design: Tensor, enough: int) -> tuple[Tensor, Tensor]:
    """Two tables (columns, columns) from which sites can tell together that a relation is rare.

    Sites that lack different levels find different relations, so they cannot count by relation.
    But the rows that break one are, at each site, at least the fewest that break any relation
    with the same first and last columns. The first table has that number, up to ``enough``. The
    second marks the ends of each relation that holds in more rows than chance would allow.
    """
    directions = Directions.of(design, enough)
    is_used = design != 0
    fewest = torch.full((design.shape[1],) * 2, enough)
    is_relation = torch.zeros_like(fewest)
    is_absent = ~is_used.any(0)
    for columns, rows in zip(directions.columns, directions.rows, strict=True):
        breaking = int(rows.sum())
        # A level that this site lacks may belong to any relation.
        pairs = columns[:, None] & (columns | is_absent)
        fewest = torch.where(pairs | pairs.T, fewest.clamp(max=breaking), fewest)
        (places,) = columns.nonzero().T
        if len(places) > 1 and not is_relation[places[0], places[-1]]:
            holding = is_used[:, places].any(1) & ~rows
            is_relation[places[0], places[-1]] = _is_exact(design[holding][:, places])
    return fewest, is_relation


def _is_exact(holding: Tensor) -> bool:
    """Any relation can be made to hold in fewer rows than it has columns, or nearly in more."""
    count, width = holding.shape
    return count >= width and bool(torch.linalg.svdvals(_balanced(holding)[0])[-1] < EXACT)


def _balanced(design: Tensor) -> tuple[Tensor, Tensor]:
    """Rows and columns of like sizes, and the columns' units. Neither changes who spans what."""
    units = torch.ones(design.shape[1])
    for _ in range(3):
        design = design / _or_one(design.abs().amax(1, keepdim=True))
        sizes = _or_one(design.norm(dim=0))
        design, units = design / sizes, units * sizes
    return design, units


def _or_one(sizes: Tensor) -> Tensor:
    return sizes.masked_fill(sizes == 0, 1.0)


def _independent(matrix: Tensor) -> Tensor:
    """Which columns, each of unit length or zero, the earlier ones do not span."""
    basis = matrix[:, :0]
    is_free = []
    for column in matrix.T:
        for _ in range(2):  # once leaves rounding error in the basis's own span
            column = column - basis @ (basis.T @ column)
        is_free.append(bool(column.norm() > DEPENDENT))
        if is_free[-1]:
            basis = torch.cat([basis, (column / column.norm())[:, None]], 1)
    return torch.tensor(is_free)


def _sparse_basis(basis: Tensor) -> Tensor:
    """The same span, in columns that are each zero at all but one of some pivot rows.

    Rows of low leverage are preferred as pivots. A rare cell then gets just one, without which it
    could not be spanned, and that pivot's column is zero outside the cell.
    """
    count, rank = basis.shape
    if not rank:
        return basis
    leverage, order = basis.square().sum(1).sort(stable=True)
    weights = torch.logspace(0, -PREFERENCE, count) / leverage.sqrt().clamp(min=NEGLIGIBLE)
    # In a turned basis no column belongs to a rare cell, so its rows are not needed until last.
    turn = torch.linalg.eigh(basis[order].T * weights.square() @ basis[order]).eigenvectors.flip(1)
    swaps = torch.linalg.lu_factor(basis[order] * weights[:, None] @ turn).pivots
    places = order.tolist()
    for step, other in enumerate(swaps.tolist()):
        places[step], places[other - 1] = places[other - 1], places[step]
    return torch.linalg.solve(basis[places[:rank]], basis, left=False)


def _notable(parts: Tensor) -> Tensor:
    sizes = parts.abs()
    return sizes > NEGLIGIBLE * sizes.amax(1, keepdim=True) if len(parts) else sizes > 0
