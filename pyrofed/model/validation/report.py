"""What a client tells the server in the set-up."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from pyrofed.io.records import record
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program


@record("Report")
class Report:
    """A client's reply in the set-up exchange. Its tensors come from made-up arguments."""

    rows: int
    #: Argument → its type and shape, as `made_up.forms` gives them.
    forms: dict[str, Any]
    #: "float32" or "float64", as the data came; None if it has no floats.
    dtype: str | None
    program: Program
    shared: Layout
    #: Shared site → its fingerprint.
    prior: dict[str, Tensor]
    #: Observed site → its fingerprint if it is really a prior, and None if it is not.
    factors: dict[str, Tensor | None]
    #: Whether the client has a model of its own.
    own_model: bool
    #: The entries of ``local`` that name a site of this client's model.
    matched: tuple[str, ...]
    #: Whether the likelihood involves a numerical integral.
    integrates: bool
    #: How the client's likelihood is computed, and why if a faster way was given up.
    evaluator: str


def kinds_of(reports: Iterable[Report]) -> tuple[list[Report], list[int]]:
    """The reports that differ in more than their rows, and the place of each report among them."""
    place_of: dict[tuple[Any, ...], int] = {}
    distinct: list[Report] = []
    places = []
    for report in reports:
        parts = (value for name, value in vars(report).items() if name != "rows")
        key = tuple(v if isinstance(v, str | tuple | None) else id(v) for v in parts)
        if key not in place_of:
            place_of[key] = len(distinct)
            distinct.append(replace(report, rows=0))
        places.append(place_of[key])
    return distinct, places
