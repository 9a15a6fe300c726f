"""Numbers written with either decimal mark, and with or without thousands separators."""

from __future__ import annotations

import re
from collections.abc import Iterable

import pandas as pd

MARKS = (".", ",")
_OTHER = {".": ",", ",": "."}
_GAPS = " '\u2019\u00a0\u202f\u2009"
_MINUS = "\u2212"


def _pattern(mark: str) -> str:
    # Groups of two are the Indian style, as in 1,23,456.
    pairs = "(?:,[0-9]{2})*" if mark == "." else ""
    grouped = f"[1-9][0-9]{{0,2}}{pairs}(?:[{_OTHER[mark]}{_GAPS}][0-9]{{3}})+"
    digits = f"(?:(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
    return f"(?:[-+{_MINUS}]?{digits}(?:[eE][-+]?[0-9]+)?)"


_PATTERNS = {mark: re.compile(_pattern(mark)) for mark in MARKS}
#: A number under either mark.
NUMBER = f"(?:{_pattern('.')}|{_pattern(',')})"
_NUMBER = re.compile(NUMBER)


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def _marks_that_read(text: str) -> list[str]:
    """The decimal marks under which this is a number."""
    return [mark for mark in MARKS if _PATTERNS[mark].fullmatch(text)]


def marks_shown(texts: Iterable[str]) -> set[str]:
    """The decimal marks that some cell proves, as 0,5 does and 1,234 does not."""
    return {marks[0] for marks in map(_marks_that_read, texts) if len(marks) == 1}


def parse_numbers(texts: pd.Series, mark: str) -> pd.Series:
    """NaN for each text that is no number under this decimal mark."""
    numbers = texts[texts.str.fullmatch(_PATTERNS[mark].pattern)]
    plain = numbers.str.replace(f"[{_OTHER[mark]}{_GAPS}]", "", regex=True)
    plain = plain.str.replace(mark, ".").str.replace(_MINUS, "-")
    return plain.astype(float).reindex(texts.index)


def narrowed(values: pd.Series) -> pd.Series:
    """Integers if all are whole. Workbooks do not tell 12 from 12.0, so no format does here."""
    array = values.to_numpy()
    whole = array.dtype.kind in "iuf" and (array == array.round()).all()
    return values.astype("int64") if whole and (abs(array) < 2**53).all() else values
