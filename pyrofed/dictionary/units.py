"""Finding a column in another unit, where no declared range shows it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from pyrofed.dictionary.coding import Coded
from pyrofed.dictionary.entries import Columns, Number
from pyrofed.errors import DataError, PyrofedWarning, warn

#: The nearest common units are pounds and kilograms, a factor of 2.2.
LEAST_FACTOR = 2.0
#: Below this, a clinic for young adults can look the same, so the user is only warned.
CERTAIN_FACTOR = 5.0
#: A children's hospital has a spread, relative to its median, of over this times the others'.
SAME_SPREAD = 1.5
#: With fewer distinct values, a client shows no scale: its column may be a trait of the client.
LEAST_DISTINCT = 5


def check_scales(columns: Columns, clients: Mapping[str, Coded]) -> None:
    """Of declared columns. A lone site has only the range to compare its values with."""
    for name, entry in columns.items():
        if isinstance(entry, Number):
            values = {client: coded.values[name] for client, coded in clients.items()}
            if len(values) == 1:
                _check_share_of_range(name, entry, *values.values())
            check_units(name, values, may_refuse=False)


def _check_share_of_range(column: str, entry: Number, values: np.ndarray) -> None:
    """Years fit into a range of months that begins at zero, but fill only its first twelfth."""
    known = _without_gaps(values)
    has_scale = entry.unit and np.isfinite(entry.high) and len(np.unique(known)) >= LEAST_DISTINCT
    if has_scale and entry.low >= 0 and known.max() < entry.high / 10:
        warn(
            f"Column {column!r} never reaches a tenth of its declared limit of {entry.high:g} "
            f"{entry.unit}. Check that it is in that unit.",
            PyrofedWarning,
        )


def check_units(column: str, values: Mapping[str, np.ndarray], may_refuse: bool) -> None:
    """Refuse, or warn, if some clients' values look like the others' times a factor.

    Clients of younger or sicker patients differ in level too. A change of unit also stretches the
    spread, and leaves the two sets of values nearly apart.
    """
    if len(values) < 2:
        return
    known = {name: _without_gaps(cells) for name, cells in values.items()}
    if _are_level([cells for cells in known.values() if len(cells)]):
        return
    medians = {}
    for name, cells in known.items():
        if len(np.unique(cells[:1000])) >= LEAST_DISTINCT:
            medians[name] = float(np.median(cells))
            if medians[name] <= 0:  # no factor shows in such a column
                return
    if len(medians) < 2:
        return
    order = sorted(medians, key=medians.__getitem__)
    steps = np.diff(np.log([medians[name] for name in order]))
    # Where the others vary as much among themselves, as clinics' sizes do, one step shows nothing.
    if steps.max() < max(np.log(LEAST_FACTOR), steps.sum() / 2):
        return
    cut = int(steps.argmax()) + 1
    lower, upper = order[:cut], order[cut:]
    low, high = (np.concatenate([known[name] for name in names]) for names in (lower, upper))
    factor = np.median(high) / np.median(low)
    spreads = [np.ptp(np.quantile(cells, [0.25, 0.75])) for cells in (high, low)]
    is_apart = np.quantile(high, 0.25) > np.quantile(low, 0.95)
    if not is_apart or spreads[0] < np.sqrt(factor) * spreads[1]:
        return
    odd, size = (upper, "larger") if len(upper) <= len(lower) else (lower, "smaller")
    doubt = (
        f"Column {column!r} is about {float(f'{factor:.2g}'):g} times {size} at "
        f"{', '.join(map(repr, odd))} than at the other clients, as if it were in another unit."
    )
    is_same_shape = SAME_SPREAD * spreads[0] >= factor * spreads[1]
    if factor >= CERTAIN_FACTOR and is_same_shape and may_refuse:
        raise DataError(f"{doubt} Convert it, or declare its range in `columns` if it is right.")
    warn(doubt, PyrofedWarning)


def _without_gaps(cells: np.ndarray) -> np.ndarray:
    is_gap = np.isnan(cells)
    return cells[~is_gap] if is_gap.any() else cells


def _are_level(clients: list[np.ndarray]) -> bool:
    """True only if no median is `LEAST_FACTOR` times another. Counting is far quicker than they."""
    if not clients:
        return True
    low = np.median(clients[0][:100]) / np.sqrt(LEAST_FACTOR)
    return all(
        2 * max(np.count_nonzero(cells <= low), np.count_nonzero(cells >= low * LEAST_FACTOR))
        < len(cells)
        for cells in clients
    )
