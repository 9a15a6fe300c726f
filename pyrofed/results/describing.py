"""Pooled descriptive figures, from sums."""

from __future__ import annotations

from typing import Any, ClassVar

import pandas as pd
import torch
from torch import Tensor

from pyrofed.federation.questions import Question, ask
from pyrofed.io.records import record, same_form
from pyrofed.methods.protocol import Party, Progress, Request, Server, require_due
from pyrofed.model.inputs.data import Client
from pyrofed.results.columns import FIGURES, Columns, ColumnSums


def describe(clients: Any, distributed: bool = False) -> pd.DataFrame:
    """The count, missing values, mean and sd of each column, as if the rows had been pooled.

    Use them to standardise every client's data alike. Clients send sums, and then sums of
    squares about the pooled mean, which keeps the sd exact for large values such as dates.
    A matrix has a row for each of its columns. Text has no mean or sd, and a column that a
    client lacks counts as missing in all of its rows.

    Args:
        clients: As for `fit`. The sites of a `Study` describe the model's arguments, and no
            other column of their files.
        distributed: Whether, under ``torchrun``, the ranks share the clients. Every rank must
            then make this call.
    """
    names, figures = ask(Describe(), clients, distributed)
    table = pd.DataFrame(figures.cpu().numpy(), list(names), ["count", "missing", "mean", "sd"])
    return table.astype({"count": int, "missing": int})


@record("AskSums")
class SumsRequest(Request):
    question: ClassVar[str] = "describe"

    def answer(self, party: Party, state: None) -> tuple[None, list[ColumnSums]]:
        return None, [columns.sums() for columns in party.columns.values()]

    def expand(self, method: Any, message: ColumnSums) -> dict[Any, tuple[Tensor, Tensor]]:
        """The rows and the figures under the columns' names, so that like is added to like."""
        names = tuple(dict.fromkeys(map(str, message.names)))
        form = ColumnSums(int(message.rows), names, torch.zeros(len(names), len(FIGURES)))
        require_due(same_form(message, form))
        return {names: (torch.tensor(message.rows), message.figures)}

    def reply_form(self, server: Server) -> None:
        return None

    def evaluations(self, server: Server) -> int:
        return 0


@record("AskSquares")
class SquaresRequest(Request):
    columns: tuple[str, ...]
    means: Tensor

    question: ClassVar[str] = "describe"

    def answer(self, party: Party, state: None) -> tuple[None, list[Tensor]]:
        return None, [own.squares(self.columns, self.means) for own in party.columns.values()]

    def reply_form(self, server: Server) -> Tensor:
        return self.means

    def evaluations(self, server: Server) -> int:
        return 0


class Describe(Question):
    """Its outcome is the columns' names, and a row of figures for each."""

    def first_request(self) -> SumsRequest:
        return SumsRequest()

    def party(self, clients: dict[str, Client]) -> Party:
        return Party(columns={name: Columns(name, client.data) for name, client in clients.items()})

    def server_step(self, sent: Progress, total: Any) -> Progress:
        if sent.memory is None:
            table = _counts_and_means(total)
            known = table["mean"][table["mean"].abs() < float("inf")]
            request = SquaresRequest(tuple(known.index), torch.tensor(known.to_numpy()))
            return Progress(request, None, table, {})
        table = sent.memory
        degrees = (table["count"] - 1).where(table["count"] > 1)
        squares = pd.Series(total.tolist(), sent.request.columns, float)
        table = table.assign(sd=(squares / degrees) ** 0.5)
        return Progress(None, (tuple(table.index), torch.tensor(table.to_numpy(float))), None, {})


def _counts_and_means(total: dict[Any, tuple[Tensor, Tensor]]) -> pd.DataFrame:
    groups = [ColumnSums(int(rows), names, figures) for names, (rows, figures) in total.items()]
    by_column = pd.concat([group.frame() for group in groups]).groupby(level=0, sort=False)
    # A NaN, as for text, must stay one. pandas 2 has no `skipna` here.
    sums = by_column.sum().where(by_column.count().eq(by_column.size(), axis=0))
    for group in groups:
        sums.loc[sums.index.difference(group.names), "missing"] += group.rows
    return sums[["count", "missing"]].assign(mean=sums["sum"] / sums["count"])
