"""The question behind `kaplan_meier`: each group's counts in the intervals of one grid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrofed.dictionary.entries import Columns, checked_columns
from pyrofed.errors import DataError, require
from pyrofed.federation.questions import Question, ask
from pyrofed.io.records import record
from pyrofed.methods.protocol import Party, Progress, Request, Server
from pyrofed.model.inputs.data import Client
from pyrofed.model.inputs.remote import Remote
from pyrofed.survival.estimator import KaplanMeier
from pyrofed.survival.follow_up import CurveColumns, FollowedRows
from pyrofed.survival.intervals import grid, reaches, step_for

#: The intervals of the grid where the rows are at hand: whole days for over 13 years.
FINE_CELLS = 5000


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
    declared = {} if columns is None else checked_columns(columns)
    is_study = isinstance(clients, Remote)
    first: Request = ReachRequest()
    if is_study:
        require(times is None, "A study's sites choose the intervals, so leave out `times`.")
        first = CurveRequest(names)
    elif times is not None:
        first = LifeTableRequest(torch.tensor(_checked(times)))
    ends, counts = ask(_LifeTables(names, declared, first), clients, distributed)
    if not len(ends) or not counts:
        raise DataError("There are too few rows or events for any interval of a curve.")
    tables = {group: table.cpu().numpy() for group, table in counts.items()}
    return KaplanMeier.of(names, ends.cpu().numpy(), tables, prob, not is_study and times is None)


def _checked(times: Sequence[float]) -> np.ndarray:
    ends = np.atleast_1d(np.array(times, float))
    ends = ends[1:] if ends.size and ends.flat[0] == 0 else ends
    require(
        ends.ndim == 1 and np.isfinite(ends).all() and bool((np.diff(ends, prepend=0) > 0).all()),
        "`times` must be positive and increasing.",
    )
    require(len(ends) > 0, "`times` needs a time after zero.")
    return ends


class _CurveQuestion(Request):
    question: ClassVar[str] = "kaplan_meier"

    def reply_form(self, server: Server) -> None:
        return None

    def evaluations(self, server: Server) -> int:
        return 0


@record("AskReach")
class ReachRequest(_CurveQuestion):
    """How long a grid must be. No study's site answers this, or the next."""

    def answer(self, party: Party, state: None) -> tuple[None, list[Tensor]]:
        times = (rows.time for rows in party.columns.values())
        return None, [torch.tensor(reaches(own, FINE_CELLS)) for own in times]


@record("AskLifeTable")
class LifeTableRequest(_CurveQuestion):
    ends: Tensor

    def answer(self, party: Party, state: None) -> tuple[None, list[dict[str, Any]]]:
        return None, [self._reply(rows) for rows in party.columns.values()]

    def _reply(self, rows: FollowedRows) -> dict[str, Any]:
        ends = self.ends.cpu().numpy()
        tables = {name: torch.tensor(own.life_table(ends)) for name, own in rows.groups().items()}
        is_ordered = isinstance(rows.group.dtype, pd.CategoricalDtype)
        order = tuple(rows.group.cat.categories.tolist()) if is_ordered else ()
        return {"groups": tables, "orders": {order: torch.ones(())}}


@record("AskCurve")
class CurveRequest(_CurveQuestion):
    """What a study's site answers. It names columns, and no time."""

    columns: CurveColumns
    #: All the sites' answers to each tally, which only they can add up.
    tallies: tuple[Any, ...] = ()

    def answer(self, party: Party, state: None) -> tuple[None, list[dict[Any, Tensor]]]:
        return None, [agreed.reply() for agreed in party.columns.values()]


@dataclass(frozen=True)
class AgreedCurve:
    """A site's rows, with the intervals and the groups that all the sites have."""

    rows: FollowedRows
    ends: tuple[float, ...]
    codes: tuple[int, ...]

    def reply(self) -> dict[Any, Tensor]:
        tables = np.zeros((len(self.codes), 3, len(self.ends) + 1))
        for place, code in enumerate(self.codes if self.ends else ()):
            own = self.rows.where(self.rows.group.to_numpy() == code)
            tables[place] = own.life_table(np.array(self.ends))
        # The exact exposure of a lone censored row would be its date.
        return {(self.ends, self.codes): torch.tensor(tables.round())}


class _LifeTables(Question):
    """Its outcome is the intervals' ends, and each group's pooled life table."""

    def __init__(self, names: CurveColumns, declared: Columns, first: Request) -> None:
        self._declared = declared
        self._names = names
        self._first = first

    def first_request(self) -> Request:
        return self._first

    def party(self, clients: dict[str, Client]) -> Party:
        rows = {
            name: FollowedRows.of(f"client {name!r}", client.data, self._names, self._declared)
            for name, client in clients.items()
        }
        return Party(columns=rows)

    def server_step(self, sent: Progress, total: Any) -> Progress:
        if isinstance(sent.request, ReachRequest):
            ends = grid(step_for(total.cpu().numpy(), least=1), FINE_CELLS)
            return Progress(LifeTableRequest(torch.tensor(ends)), None, None, {})
        if isinstance(sent.request, LifeTableRequest):
            outcome = sent.request.ends, _in_order(total["groups"], list(total["orders"]))
            return Progress(None, outcome, None, {})
        (((times, codes), tables),) = total.items()
        groups = codes if self._names.by else ("all",)
        return Progress(
            None, (torch.tensor(times), dict(zip(groups, tables, strict=True))), None, {}
        )


def _in_order(groups: dict[Any, Tensor], orders: list[tuple[Any, ...]]) -> dict[Any, Tensor]:
    """That of a categorical column, or else sorted."""
    usual = sorted(groups, key=lambda group: (isinstance(group, str), group))
    order = next((order for order in orders if groups.keys() <= set(order)), usual)
    return {group: groups[group] for group in order if group in groups}
