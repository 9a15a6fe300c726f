"""A column whose kind a data dictionary states, so that its cells need not show it."""

from __future__ import annotations

from dataclasses import replace

from pyrofed.dictionary.entries import Entry, Labels, Number, spelling
from pyrofed.dictionary.spelling import label_key
from pyrofed.tables.formats.cells import MISSING
from pyrofed.tables.values.coded_columns import interpret_labelled
from pyrofed.tables.values.columns import Column, Conventions, interpret


def holds_text(entry: Entry) -> bool:
    return isinstance(entry, Labels) or any(isinstance(level, str) for level in _levels(entry))


def interpret_declared(conventions: Conventions, position: int, entry: Entry) -> Column:
    """Its cells as numbers or as text. Whether the entry allows them is checked later."""
    raw = conventions.cells.body[position]
    labels = conventions.cells.value_labels.get(position)
    levels = {label_key(spelling(level)) for level in _levels(entry)}
    # A level such as "NA" for North America is no gap.
    usual = {
        mark for mark in (*MISSING, *conventions.options.missing) if label_key(mark) not in levels
    }
    options = replace(conventions.options, missing=(*usual, *map(spelling, entry.missing)))
    as_text = holds_text(entry)
    conventions = Conventions(conventions.cells, options, holds_numbers=not as_text)
    if not labels or (as_text and levels and levels.isdisjoint(map(label_key, labels.values()))):
        return interpret(raw, conventions, as_text)
    column = interpret_labelled(raw, labels, conventions, as_text)
    # Among levels, no code is too far from the others.
    return replace(column, doubt=None) if levels else column


def _levels(entry: Entry) -> tuple:
    return () if isinstance(entry, Number | Labels) else entry.levels
