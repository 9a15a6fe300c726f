"""Finding a code of −1 for "missing", which as an index quietly picks the last group."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from pyrofed.density.inputs.data import Bound
from pyrofed.density.runs.program import Program, at, free_values, near_centre
from pyrofed.density.runs.replay import Chooser
from pyrofed.density.runs.sites import Role
from pyrofed.density.vetting.start import Score, score
from pyrofed.errors import DataError


def check_codes(cohort: Sequence[Bound], program: Program, point: Chooser) -> None:
    """Refuse an index under which −1 and the highest code share one effect."""
    for key in cohort[0].tensors:
        columns = [bound.arguments[key] for bound in cohort]
        holder = next((b for b, c in zip(cohort, columns, strict=True) if _has_minus_one(c)), None)
        if holder is None:
            continue
        highest = max(float(column.max()) for column in columns if column.numel())
        if highest > 0 and _wraps(holder, key, highest, program, point):
            raise DataError(
                f"The argument {key!r} of {holder.owner} is used as an index and has a negative "
                "code, which counts from the end and so joins the last group. If it stands for a "
                "missing value, drop those rows or give them a code of their own."
            )


def _has_minus_one(column: Tensor) -> bool:
    return bool(column.is_signed() and column.numel() and column.min() == -1 and (column % 1 == 0).all())


def _wraps(bound: Bound, key: str, highest: float, program: Program, point: Chooser) -> bool:
    column = bound.arguments[key]
    shared = free_values(program.unsummed.run(bound, point), Role.SHARED)
    # Groups must differ to be told apart, those of a local site too.
    unequal = at(shared, near_centre(1e-2, 0))

    def recoded(code: float) -> Score:
        return score(program, bound.given({key: column.masked_fill(column == -1, code)}), unequal)

    own = recoded(-1)
    if own != recoded(highest) or own == recoded(0):
        return False
    # Only an index fails on the next code. A covariate that is squared, say, does not.
    return math.isinf(recoded(highest + 1).faults)
