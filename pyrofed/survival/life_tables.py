"""The question behind `kaplan_meier`: each group's counts in the intervals of one grid."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrofed.dictionary.entries import Columns
from pyrofed.federation.questions import Question
from pyrofed.io.records import record
from pyrofed.methods.protocol import Party, Progress, Request, Server
from pyrofed.model.inputs.clients import Client
from pyrofed.survival.follow_up import CurveColumns, FollowedRows
from pyrofed.survival.intervals import grid, reaches, step_for

#: The intervals of the grid where the rows are at hand: whole days for over 13 years.
FINE_CELLS = 5000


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


class LifeTables(Question):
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
        levels = getattr(self._declared.get(self._names.by or ""), "levels", None)
        groups = [levels[code] for code in codes] if levels else codes
        groups = groups if self._names.by else ["all"]
        return Progress(
            None, (torch.tensor(times), dict(zip(groups, tables, strict=True))), None, {}
        )


def _in_order(groups: dict[Any, Tensor], orders: list[tuple[Any, ...]]) -> dict[Any, Tensor]:
    """That of a categorical column, or else sorted."""
    usual = sorted(groups, key=lambda group: (isinstance(group, str), group))
    order = next((order for order in orders if groups.keys() <= set(order)), usual)
    return {group: groups[group] for group in order if group in groups}
