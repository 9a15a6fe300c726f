"""`kaplan_meier`: pooled survival curves and the log-rank test, from counts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
import torch

from pyrofed.dictionary.entries import Columns, Levels, checked_columns
from pyrofed.errors import DataError, require
from pyrofed.federation.questions import ask
from pyrofed.methods.protocol import Request
from pyrofed.model.inputs.remote import Remote
from pyrofed.results.table1.variables import ModelColumns
from pyrofed.survival.estimator import KaplanMeier
from pyrofed.survival.follow_up import CurveColumns
from pyrofed.survival.life_tables import CurveRequest, LifeTableRequest, LifeTables, ReachRequest


def kaplan_meier(
    clients: Any,
    time: str,
    event: str,
    by: str | None = None,
    *,
    entry: str | None = None,
    columns: Columns | None = None,
    times: Sequence[float] | None = None,
    prob: float = 0.95,
    distributed: bool = False,
) -> KaplanMeier:
    """Kaplan-Meier curves with bands, and the log-rank test, as if the rows had been pooled.

    Clients send only counts on a grid of round times. In one process that grid is fine enough to
    give the usual estimate. The sites of a `Study` take up to 50 intervals, and join them until
    none has fewer events in any group than their rule ``min_cell`` allows.

    Args:
        clients: As for `fit`. The sites of a `Study` offer the model's columns.
        time: The column that says when each row's follow-up ended.
        event: The column that is 1 if it ended in the event, and 0 if it was censored.
        by: A column whose values are the groups to compare.
        entry: For late entry, the column that says when each row came under observation.
        columns: A data dictionary, for a column such as ``Binary(yes="Y", no="N")`` or for the
            order of the groups. A study has its own.
        times: The ends of the intervals, in place of the grid. A study's sites take none.
        prob: The chance that the band covers, at each time alone.
        distributed: As for `describe`.
    """
    require(0 < prob < 1, f"`prob` must lie between 0 and 1, not {prob!r}.")
    for name, column in (
        ("time", time),
        ("event", event),
        ("by", by or ""),
        ("entry", entry or ""),
    ):
        require(isinstance(column, str), f"`{name}` must be the name of a column.")
    names = CurveColumns(time, event, by, entry)
    declared: Columns = {} if columns is None else checked_columns(columns)
    is_study = isinstance(clients, Remote)
    first: Request = ReachRequest()
    if is_study:
        require(times is None, "A study's sites choose the intervals, so leave out `times`.")
        first = CurveRequest(names)
        declared = _study_columns(clients, names, declared)
    elif times is not None:
        first = LifeTableRequest(torch.tensor(_checked(times)))
    require(
        not isinstance(declared.get(event), Levels),
        f"The event {event!r} has levels. Declare it as `Binary`, which says what is the event.",
    )
    ends, counts = ask(LifeTables(names, declared, first), clients, distributed)
    if not len(ends) or not counts:
        raise DataError("There are too few rows or events for any interval of a curve.")
    tables = {group: table.cpu().numpy() for group, table in counts.items()}
    return KaplanMeier.of(names, ends.cpu().numpy(), tables, prob, not is_study and times is None)


def _study_columns(study: Remote, names: CurveColumns, given: Columns) -> Columns:
    """The entries to which the sites have consented."""
    with study.reach() as sites:
        offered = ModelColumns.of(sites.server.prior)
    for name in filter(None, astuple(names)):
        require(
            name in offered.names,
            f"The study has no column {name!r}, only those of its model: {offered.names[:30]}.",
        )
        require(
            name not in given or given[name] == offered.declared.get(name),
            f"The study has another entry for {name!r}, or none. Leave out `columns`.",
        )
    return offered.declared


def _checked(times: Sequence[float]) -> np.ndarray:
    ends = np.atleast_1d(np.array(times, float))
    ends = ends[1:] if ends.size and ends.flat[0] == 0 else ends
    require(
        ends.ndim == 1 and np.isfinite(ends).all() and bool((np.diff(ends, prepend=0) > 0).all()),
        "`times` must be positive and increasing.",
    )
    require(len(ends) > 0, "`times` needs a time after zero.")
    return ends
