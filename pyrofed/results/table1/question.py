"""The call `table1`, and its request."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pandas as pd

from pyrofed.dictionary.entries import Columns, checked_columns
from pyrofed.errors import require
from pyrofed.federation.questions import Question, ask
from pyrofed.io.records import record
from pyrofed.methods.protocol import Party, Request, Server
from pyrofed.model.inputs.clients import Client, named_clients
from pyrofed.model.inputs.remote import Remote
from pyrofed.results.summaries import noted
from pyrofed.results.table1.layout import Layout
from pyrofed.results.table1.sums import TableRows, TableShape, TableSums
from pyrofed.results.table1.variables import CLIENT, Tables, shape_of


def table1(
    clients: Any,
    by: str | None = None,
    variables: Iterable[str] | str | None = None,
    *,
    columns: Columns | None = None,
    smd: bool = False,
    digits: int = 1,
    numbers: bool = False,
) -> pd.DataFrame:
    """Who is in the study: counts with shares, means with sds, and missing values, as text.

    It is the table of the pooled rows, and clients send only counts and sums. The sites of a
    `Study` describe the model's columns, and withhold what rests on fewer rows than their rule
    ``min_cell`` allows, along with any figure that would give it away.

    Args:
        clients: As for `fit`.
        by: A column of categories, each of which gets a column of the table. "client" gives one
            to each client. A study's sites must then have "table1_by_site" in their ``questions``.
        variables: The columns to describe, in order. The default is those in ``columns``, or else
            all but dates and text with over 20 values.
        columns: A data dictionary, which gives levels, their order, and units. Without an entry,
            text and a `Categorical` have levels, and zeros and ones are a no and a yes. A study
            has its own.
        smd: Whether to add the standardised mean difference between two groups.
        digits: The decimals of shares, means and sds. A small scale gets more.
        numbers: Whether to give the counts, means and sds as numbers instead.
    """
    require(isinstance(by, str | None), f"`by` must be the name of a column, not {by!r}.")
    require(type(digits) is int and digits >= 0, f"`digits` must be 0 or more, not {digits!r}.")
    names = (
        None if variables is None else [variables] if isinstance(variables, str) else [*variables]
    )
    declared = {} if columns is None else checked_columns(columns)
    if isinstance(clients, Remote):
        question = _of_study(clients, names, by, declared)
    else:
        clients = named_clients(clients)
        question = _of_tables(clients, names, by, declared)
    require(not smd or question.shape.groups == 2, "`smd` needs a `by` with two groups.")
    layout = Layout(question.shape, question.columns, ask(question, clients, distributed=False))
    table = layout.numbers() if numbers else layout.text(digits, smd)
    return noted(table, [*table.attrs.get("notes", ()), *question.notes])


@record("AskTable")
class TableRequest(Request):
    shape: TableShape
    #: In a study: all the sites' answers to the table's tally, which only they can add up.
    tally: tuple[Any, ...] = ()

    @property
    def question(self) -> str:  # type: ignore[override]
        return "table1_by_site" if self.shape.clients else "table1"

    def answer(self, party: Party, state: None) -> tuple[None, list[TableSums]]:
        return None, [rows.sums() for rows in party.columns.values()]

    def reply_form(self, server: Server) -> TableSums:
        return self.shape.reply_form()

    def evaluations(self, server: Server) -> int:
        return 0


class _Table(Question):
    """Its outcome is the total of the `TableSums`."""

    def __init__(
        self, shape: TableShape, columns: Columns, rows: dict[str, TableRows], notes: list[str]
    ) -> None:
        self.shape = shape
        self.columns = columns
        self.notes = notes
        self._rows = rows

    def first_request(self) -> TableRequest:
        return TableRequest(self.shape)

    def party(self, clients: dict[str, Client]) -> Party:
        return Party(columns={name: self._rows[name] for name in clients})


def _of_tables(
    clients: dict[str, Client], names: list[str] | None, by: str | None, declared: Columns
) -> _Table:
    tables = Tables.of({name: client.data for name, client in clients.items()})
    passed_over: list[str] = []
    if names is None:
        names, passed_over = tables.usual_names(declared)
    grouping = None if by == CLIENT else by
    entries = tables.entries([*names, *filter(None, [grouping])], grouping, declared)
    shape = shape_of(names, by, entries, list(clients))
    passed_over = [name for name in passed_over if name != by]
    notes = [f"Not described: {', '.join(passed_over)}."] if passed_over else []
    return _Table(shape, entries, tables.rows(shape, entries), notes)


def _of_study(study: Remote, names: list[str] | None, by: str | None, declared: Columns) -> _Table:
    with study.reach() as sites:
        offered = sites.columns
    for name, entry in declared.items():
        require(
            name not in offered.names or offered.declared.get(name) == entry,
            f"The sites have consented to another entry for {name!r}, or to none. Leave out "
            "`columns`: a study takes them from its model.",
        )
    shape = offered.shape(offered.names if names is None else names, by, study.names)
    return _Table(shape, offered.declared, {}, [])
