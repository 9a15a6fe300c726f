"""Whether a model gets the codes or the labels of a column that has both."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice

import numpy as np
import pandas as pd

from pyrofed.dictionary.spelling import label_key
from pyrofed.tables.messages import TableError, quote
from pyrofed.tables.prepare.runner import Arrays, Prepare, same
from pyrofed.tables.prepare.sample_rows import UNKNOWN_LABEL, sample_rows
from pyrofed.tables.table import Table

#: The most mixtures of codes and labels on which `prepare` is tried, until it runs on one.
MOST_MIXTURES = 500


def with_expected_labels(prepare: Prepare, table: Table) -> Table:
    """The table, with labels in the columns in which `prepare` looks for them."""
    spelled = set(map(label_key, prepare.words))
    labelled = {
        name: column.labelled
        for name, column in table.columns.items()
        if column.labelled and spelled & set(map(label_key, [name, *column.codes]))
    }
    if not labelled:
        return table
    # A label in doubt counts in the model file's spelling, so that its doubt is then raised.
    texts = pd.DataFrame({n: c.values if c.other is None else c.other for n, c in labelled.items()})
    sample = sample_rows(table.frame, prepare.words).index
    rows = sample.union(np.concatenate([texts[n].drop_duplicates().index for n in texts]))
    chosen = _looked_for(prepare, table.frame.loc[rows], texts.loc[rows])
    return replace(table, columns=table.columns | {name: labelled[name] for name in chosen})


def refuse_other_codings(tables: Sequence[Table], wanted: Collection[str]) -> None:
    """A code that the model takes as a number must mean the same in every file."""
    first: dict[tuple[str, str], tuple[str, str]] = {}
    for table in tables:
        for name in table.columns.keys() & set(wanted):
            for label, code in table.columns[name].codes.items():
                source, usual = first.setdefault((name, label_key(label)), (table.source, code))
                if usual != code and source != table.source:
                    raise TableError(
                        f"Column {quote(name)} has {usual} for {quote(label)} in {source}, but "
                        f"{code} in {table.source}. Recode one, or use the labels in `prepare`."
                    )


def _looked_for(prepare: Prepare, rows: pd.DataFrame, texts: pd.DataFrame) -> set[str]:
    """The columns that `prepare` needs as labels to run, or whose labels change its result."""

    def attempt(names: Collection[str], **others: pd.Series) -> Arrays | None:
        return prepare.attempt(rows.assign(**{name: texts[name] for name in names} | others))

    mixtures = islice(_mixtures(list(texts)), MOST_MIXTURES)
    chosen = next((names for names in mixtures if attempt(names) is not None), None)
    if chosen is None:
        # So that the error is about what is wrong, such as a label that `prepare` does not list.
        return {name for name in texts if texts[name].isin(prepare.words).any()}
    for name in texts:
        if name in chosen and attempt(chosen - {name}) is not None:
            chosen.remove(name)
    for name in [name for name in texts if name not in chosen]:
        on_codes = attempt(chosen)
        on_labels = attempt(chosen | {name})
        if on_codes is None or on_labels is None:
            continue
        if _count_texts(on_labels) > _count_texts(on_codes):
            continue  # The labels would reach the model as text.
        unknown = texts[name].where(texts[name].isna(), UNKNOWN_LABEL)
        if not same(on_labels, attempt(chosen, **{name: unknown})):
            chosen.add(name)
    return chosen


def _mixtures(names: list[str]) -> Iterator[set[str]]:
    """Sets of columns to give as labels: none, all, and then those nearest to either."""
    for size in range(len(names) // 2 + 1):
        for few in combinations(names, size):
            yield set(few)
            yield set(names) - set(few)


def _count_texts(arrays: Arrays) -> int:
    return sum(values.dtype.kind != "f" for values in arrays.values())
