"""Pooled descriptive figures, from sums."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

import pandas as pd
import torch
from torch import Tensor

from pyrofed.federation.questions import Question, ask
from pyrofed.io.records import record, same_form
from pyrofed.methods.protocol import Party, Progress, Request, Server, require_due
from pyrofed.model.inputs.clients import Client
from pyrofed.results.columns import FIGURES, Columns, ColumnSums


def describe(clients: Any, distributed: bool = False) -> pd.DataFrame:
    """The count, missing values, mean and sd of each column, as if the rows had been pooled.

    Use them to standardise every client's data alike. Clients send sums, and then sums of
    squares about the pooled mean, which keeps the sd exact for large values such as dates.
    A matrix has a row for each of its columns. Text has no mean or sd, and a column that a
    client lacks counts as missing in all of its rows.

    Args:
        clients: As for `fit`. The sites of a `Study` describe the model's arguments, and no
            other column of their files. They leave out a figure that rests on fewer rows than
            their rule ``min_cell`` allows.
        distributed: Whether, under ``torchrun``, the ranks share the clients. Every rank must
            then make this call.
    """
    names, figures = ask(Describe(), clients, distributed)
    table = pd.DataFrame(figures.cpu().numpy(), list(names), ["count", "missing", "mean", "sd"])
    whole = "Int64" if table["count"].hasnans else int
    return table.astype({"count": whole, "missing": whole})


@record("AskSums")
class SumsRequest(Request):
    question: ClassVar[str] = "describe"

    def answer(self, party: Party, state: None) -> tuple[None, list[ColumnSums]]:
        return None, [columns.sums() for columns in party.columns.values()]

    def expand(self, method: Any, message: ColumnSums) -> dict[Any, tuple[Tensor, Tensor]]:
        """The rows and the figures under the columns' names, so that like is added to like."""
        names = tuple(dict.fromkeys(map(str, message.names)))
        divisors = message.figures[:, 0] if message.divisors is None else message.divisors
        figures = torch.zeros(len(names), len(FIGURES))
        form = ColumnSums(int(message.rows), names, figures, figures[:, 0])
        require_due(same_form(replace(message, divisors=divisors), form))
        figures = torch.column_stack([message.figures, divisors])
        return {names: (torch.tensor(message.rows), figures)}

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
        degrees = (table["divisor"] - 1).where(table["divisor"] > 1)
        squares = pd.Series(total.tolist(), sent.request.columns, float)
        table = table.drop(columns="divisor").assign(sd=(squares / degrees) ** 0.5)
        return Progress(None, (tuple(table.index), torch.tensor(table.to_numpy(float))), None, {})


def _counts_and_means(total: dict[Any, tuple[Tensor, Tensor]]) -> pd.DataFrame:
    groups = [
        pd.DataFrame(figures.cpu().numpy(), list(names), [*FIGURES, "divisor"])
        for names, (_, figures) in total.items()
    ]
    by_column = pd.concat(groups).groupby(level=0, sort=False)
    # A NaN, as for text, must stay one. pandas 2 has no `skipna` here.
    sums = by_column.sum().where(by_column.count().eq(by_column.size(), axis=0))
    for names, (rows, _) in total.items():
        sums.loc[sums.index.difference(names), "missing"] += int(rows)
    return sums.drop(columns="sum").assign(mean=sums["sum"] / sums["divisor"])
