"""Pooled descriptive figures, from sums."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pandas as pd
import torch

from pyrofed.io.records import sum_trees
from pyrofed.model.inputs.data import named_clients
from pyrofed.model.inputs.remote import Remote
from pyrofed.results.columns import Columns
from pyrofed.results.questions import AskSquares, AskSums


def describe(clients: Any) -> pd.DataFrame:
    """The count, missing values, mean and sd of each column, as if the rows had been pooled.

    Use them to standardise every client's data alike. Clients send sums, and then sums of
    squares about the pooled mean, which keeps the sd exact for large values such as dates.
    A matrix has a row for each of its columns. Text has no mean or sd, and a column that a
    client lacks counts as missing in all of its rows.

    Args:
        clients: As for `fit`. The sites of a `Study` describe the model's arguments, and no
            other column of their files.
    """
    ask = clients.ask if isinstance(clients, Remote) else _asking(clients)
    reports = ask(AskSums())
    by_column = pd.concat([r.frame() for r in reports]).groupby(level=0, sort=False)
    # A NaN, as for text, must stay one. pandas 2 has no `skipna` here.
    sums = by_column.sum().where(by_column.count().eq(by_column.size(), axis=0))
    for report in reports:
        sums.loc[sums.index.difference(report.names), "missing"] += report.rows
    mean = sums["sum"] / sums["count"]
    known = mean[mean.abs() < float("inf")]
    squares = sum_trees(ask(AskSquares(tuple(known.index), torch.tensor(known.to_numpy()))))
    degrees = (sums["count"] - 1).where(sums["count"] > 1)
    sd = (pd.Series(squares.tolist(), known.index, float) / degrees) ** 0.5
    return sums[["count", "missing"]].astype(int).assign(mean=mean, sd=sd)


def _asking(clients: Any) -> Callable[[Any], list[Any]]:
    tables = [Columns(name, client.data) for name, client in named_clients(clients).items()]
    return lambda question: [question.answer(table) for table in tables]
