"""A column that SPSS or Stata stores as codes with labels, read both ways."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from pyrofed.tables.formats.cells import MISSING
from pyrofed.tables.messages import quote
from pyrofed.tables.values.columns import Column, Conventions, interpret


def interpret_labelled(
    raw: pd.Series, labels: Mapping[Any, str], conventions: Conventions, as_text: bool
) -> Column:
    """The column of codes. ``as_text`` gives the labels instead, unless two codes share one."""
    marks = {*conventions.options.missing, *(() if as_text else MISSING - set(conventions.words))}
    raw = raw.mask(raw.isin([value for value, label in labels.items() if label in marks]))
    codes = interpret(raw, conventions, as_text)
    present = raw[codes.values.notna()]
    spelled = {value: str(value).removesuffix(".0") for value in sorted(present.unique())}
    key = {labels[value]: code for value, code in spelled.items() if value in labels}
    if not key:
        return codes
    texts = present.map({value: labels.get(value, code) for value, code in spelled.items()})
    labelled = interpret(texts.reindex(raw.index), conventions, as_text)
    if as_text:
        return labelled if texts.nunique() == len(spelled) else codes
    doubt = codes.doubt
    row = _code_among_measurements(present, labels)
    if row is not None:
        doubt = (
            f"has {spelled[present[row]]} for {quote(texts[row])} in row {row}, which is far from "
            "its other values. Use --missing if it marks a missing value, or else remove the label."
        )
    is_text = labelled.values.dtype.kind == "O"
    return replace(codes, doubt=doubt, codes=key, labelled=labelled if is_text else None)


def _code_among_measurements(values: pd.Series, labels: Mapping[Any, str]) -> int | None:
    """The row of a value such as an age of 999. The labelled ends of a scale are not far off."""
    measured = values[~values.isin(list(labels))]
    if values.dtype.kind not in "iuf" or measured.nunique() < 3:
        return None
    low = measured.min()
    high = measured.max()
    far = ~values.between(2 * low - high, 2 * high - low) | ((values < 0) & (low >= 0))
    return far.idxmax() if far.any() else None
