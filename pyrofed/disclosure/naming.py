"""The names by which a person knows a rare cell. All are in the set-up report already."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from pyrofed.disclosure.census import RareCell
from pyrofed.disclosure.row_terms import RowTerms
from pyrofed.disclosure.variables import columns_in
from pyrofed.model.runs.layout import Layout

#: The cells and the rows that are looked into.
MOST_CELLS, MOST_ROWS = 20, 512


def names_of(cells: Sequence[RareCell], terms: RowTerms) -> tuple[list[str], list[str]]:
    """The columns and outcomes behind some cells, and the shared values that rest on them."""
    columns = columns_in(terms.report.forms)
    variables = [c.variable for c in cells if c.variable is not None]
    labels = [columns[name].label if name in columns else name for name in variables]
    # Where one shared value rests on few rows, so do its relations to others, which add nothing.
    singles: list[tuple[int, ...]] = [c.places for c in cells if len(c.places) == 1]
    places = (singles or [cell.places for cell in cells if cell.places])[:MOST_CELLS]
    if places and not labels:
        with suppress(Exception):  # a model whose rows are coupled may not run on some of them
            some = terms.take(torch.arange(min(terms.count, MOST_ROWS)))
            labels += _columns_behind(places, some)
    values = [_value_name(terms.report.shared, place) for ends in places for place in ends]
    return list(dict.fromkeys(labels)), list(dict.fromkeys(values))


def _columns_behind(cells: list[tuple[int, ...]], terms: RowTerms) -> Iterator[str]:
    """Those whose change moves rows into or out of a cell. A site need not hold such a row."""
    places = sorted({place for ends in cells for place in ends})
    axes = torch.zeros(len(places), len(terms.theta))
    axes[range(len(places)), places] = 1.0
    before = terms.slopes(axes)
    for column in columns_in(terms.report.forms).values():
        values = column.of(terms)
        whole = values.long()
        for changed in (values.roll(1), values == 0, whole + 1, whole - 1, whole * 3, whole // 3):
            with suppress(Exception):  # the model may refuse the changed values
                after = column.replaced(terms, changed).slopes(axes)
                parts = ([places.index(place) for place in ends] for ends in cells)
                if any(_differ(before[:, part], after[:, part]) for part in parts):
                    yield column.label
                    break


def _differ(before: Tensor, after: Tensor) -> bool:
    """Whether any row's slopes differ by more than a factor, which a residual would explain."""
    is_sound = (before + after).isfinite().all(1)
    before, after = before[is_sound], after[is_sound]
    if before.shape[1] == 1:
        return bool(((before == 0) != (after == 0)).any())
    cross = before * after.flip(1)
    is_parallel = cross[:, 0].isclose(cross[:, 1], rtol=1e-6, atol=0)
    return bool((~is_parallel | (before.any(1) != after.any(1))).any())


def _value_name(layout: Layout, place: int) -> str:
    site = layout.site_at(place)
    first = sum(layout.sizes[: list(layout.shapes).index(site)])
    index = np.unravel_index(place - first, layout.shapes[site])
    return f"{site}[{','.join(map(str, index))}]" if index else site
