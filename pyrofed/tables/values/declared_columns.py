"""A column whose kind a data dictionary states, so that its cells need not show it."""

from __future__ import annotations

from dataclasses import replace

from pyrofed.dictionary.entries import Entry, Labels, Number, spelling
from pyrofed.dictionary.spelling import label_key
from pyrofed.tables.formats.cells import MISSING
from pyrofed.tables.messages import quote
from pyrofed.tables.values.coded_columns import interpret_labelled
from pyrofed.tables.values.columns import Column, Conventions, interpret


def holds_text(entry: Entry) -> bool:
    return isinstance(entry, Labels) or any(isinstance(level, str) for level in _levels(entry))


def interpret_declared(
    conventions: Conventions, position: int, entry: Entry, as_spelled: bool
) -> Column:
    """Its cells as numbers or as text. Whether the entry allows them is checked later."""
    raw = conventions.cells.body[position]
    labels = conventions.cells.value_labels.get(position, {})
    levels = set(map(spelling, _levels(entry)))
    # A level such as "NA" for North America is no gap.
    marks = {*MISSING, *conventions.options.missing, *map(spelling, entry.missing)} - levels
    options = replace(conventions.options, missing=tuple(marks))
    as_text = holds_text(entry)
    conventions = Conventions(conventions.cells, options, levels, holds_numbers=not as_text)
    names_labels = not set(map(label_key, levels)).isdisjoint(map(label_key, labels.values()))
    if not labels or (as_text and levels and not names_labels):
        column = interpret(raw, conventions, as_text)
    else:
        column = interpret_labelled(raw, labels, conventions, as_text)
        if levels:  # among levels, no code is too far from the others
            column = replace(column, doubt=None)
    return _spelled_alike(column) if isinstance(entry, Labels) and not as_spelled else column


def _levels(entry: Entry) -> tuple:
    return () if isinstance(entry, Number | Labels) else entry.levels


def _spelled_alike(column: Column) -> Column:
    """No list of levels says whether "ward a" and "Ward A" are one group."""
    labels = column.values.dropna().drop_duplicates()
    keys = labels.map(label_key)
    if keys.is_unique:
        return column
    alike = labels[keys == keys[keys.duplicated()].iloc[0]].head(2)
    cells = " and ".join(f"{quote(label)} in row {row}" for row, label in alike.items())
    return replace(column, doubt=f"has {cells}. Spell them alike, or use --text if they differ.")
