"""Dates written as text."""

from __future__ import annotations

import pandas as pd

_TIME = r"(?:[ T]+[0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?(?: ?[AaPp][Mm])?)?"
_YEAR_FIRST = r"[12][0-9]{3}[-/.](?:0?[1-9]|1[0-2])[-/.][0-9]{1,2}"
_MONTH_NAMED = r"[0-9]{1,2}[- ][A-Za-z]{3,9}[- ][12][0-9]{3}"
_YEAR_LAST = r"([0-9]{1,2})[-/.]([0-9]{1,2})[-/.]([12][0-9]{3})"
#: Dates whose order of day and month only their writer knows, with the year in full or not.
OPEN_ORDER = r"[0-9]{1,2}[-/.][0-9]{1,2}[-/.](?:[12][0-9])?[0-9]{2}" + _TIME
_CLEAR = f"(?:{_YEAR_FIRST}|{_MONTH_NAMED}){_TIME}"
_YEAR_MOVED = {"dmy": r"\3-\2-\1", "mdy": r"\3-\1-\2"}


def date_readings(texts: pd.Series, order: str | None) -> list[pd.Series]:
    """Each distinct way to read all of these texts as dates: none, one or two."""
    if not texts.head(20).str.fullmatch(f"(?:{_CLEAR}|{OPEN_ORDER})").all():
        return []
    readings: list[pd.Series] = []
    for each in [order] if order else _YEAR_MOVED:
        # Told an order, pandas still swaps the day and month of a date that does not fit it.
        ordered = texts.str.replace(f"^{_YEAR_LAST}", _YEAR_MOVED[each], regex=True)
        if not ordered.str.fullmatch(_CLEAR).all():
            continue
        dates = pd.to_datetime(ordered, format="mixed", errors="coerce")
        if dates.notna().all() and not any(dates.equals(other) for other in readings):
            readings.append(dates)
    return readings
