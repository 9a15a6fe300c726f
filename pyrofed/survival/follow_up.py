"""One client's times and events, and their counts on a grid of times."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyrofed.dictionary.coding import code_columns
from pyrofed.dictionary.entries import Binary, Columns, Labels, Levels
from pyrofed.errors import DataError
from pyrofed.io.records import record


@record("CurveColumns")
class CurveColumns:
    time: str
    event: str
    by: str | None = None
    entry: str | None = None


@dataclass(frozen=True)
class FollowedRows:
    time: np.ndarray
    event: np.ndarray
    entry: np.ndarray
    group: pd.Series

    @classmethod
    def of(
        cls, owner: str, data: Any, names: CurveColumns, declared: Columns | None = None
    ) -> FollowedRows:
        if declared:
            data = _coded(owner, data, names, declared)
        time = times_in(owner, data, names.time)
        event = _numbers(owner, data, names.event)
        entry = np.zeros_like(time) if names.entry is None else times_in(owner, data, names.entry)
        group = pd.Series("all", range(len(time)))
        if names.by is not None:
            group = _column(owner, data, names.by)
        if not len(time) == len(event) == len(entry) == len(group):
            raise DataError(f"The columns of {owner} differ in length.")
        if not np.isin(event, (0, 1)).all():
            raise DataError(
                f"Column {names.event!r} of {owner} must hold 1 for an event, and 0 for a "
                "censored time."
            )
        if names.entry is not None and (entry >= time).any():
            raise DataError(
                f"In some row of {owner}, {names.entry!r} is not before {names.time!r}."
            )
        return cls(time, event == 1, entry, group)

    def groups(self) -> dict[Any, FollowedRows]:
        codes, labels = pd.factorize(self.group)
        return {label: self.where(codes == code) for code, label in enumerate(labels.tolist())}

    def where(self, chosen: np.ndarray) -> FollowedRows:
        return FollowedRows(
            self.time[chosen], self.event[chosen], self.entry[chosen], self.group[chosen]
        )

    def exits(self, ends: np.ndarray) -> np.ndarray:
        """(2, intervals): the rows that end in each, and the events among them.

        An interval holds its end, and one more interval follows the last end.
        """
        places = np.searchsorted(ends, self.time)
        size = len(ends) + 1
        return np.stack([np.bincount(p, minlength=size) for p in (places, places[self.event])])

    def life_table(self, ends: np.ndarray) -> np.ndarray:
        """(3, intervals): the events, the rows at risk at the start, and the rows exposed.

        A row is exposed for the share of an interval in which it was observed. One with an event
        counts to the end of its interval.
        """
        exits, events = self.exits(ends)
        entries = np.bincount(np.searchsorted(np.r_[0, ends], self.entry), minlength=len(exits))
        at_risk = entries.cumsum()[: len(exits)] - np.r_[0, exits.cumsum()[:-1]]
        until = np.where(
            self.event, np.r_[ends, np.inf][np.searchsorted(ends, self.time)], self.time
        )
        exposed = _covered(ends, until) - _covered(ends, self.entry)
        return np.stack([events, at_risk, np.r_[exposed, exits[-1]]])


def _covered(ends: np.ndarray, times: np.ndarray) -> np.ndarray:
    """For each interval, the sum over the rows of its share that lies before the row's time."""
    edges = np.r_[0, ends]
    times = times.clip(max=ends[-1])
    places = np.searchsorted(ends, times)
    shares = (times - edges[places]) / np.diff(edges)[places]
    beyond = len(times) - np.bincount(places, minlength=len(ends)).cumsum()
    return beyond + np.bincount(places, shares, len(ends))


def _coded(owner: str, data: Any, names: CurveColumns, declared: Columns) -> dict[str, Any]:
    """The columns as the dictionary reads them, with the groups in the order of its levels."""
    columns = {name: _column(owner, data, name) for name in filter(None, astuple(names))}
    entries = {name: declared[name] for name in columns if name in declared}
    if isinstance(entries.get(names.by or ""), Labels):  # their codes differ between clients
        del entries[names.by or ""]
    # Gaps are kept, so that they are refused as in any other column.
    columns |= code_columns(pd.DataFrame(columns), entries, "impute", owner).values
    if names.by and isinstance(entry := entries.get(names.by), Binary | Levels):
        codes = _numbers(owner, columns, names.by).astype(int)
        columns[names.by] = pd.Categorical.from_codes(codes, entry.levels)
    return columns


def times_in(owner: str, data: Any, name: str) -> np.ndarray:
    times = _numbers(owner, data, name)
    if not (np.isfinite(times) & (times >= 0)).all():
        raise DataError(f"Column {name!r} of {owner} has a negative or infinite time.")
    return times


def _numbers(owner: str, data: Any, name: str) -> np.ndarray:
    values = _column(owner, data, name).infer_objects()
    if not pd.api.types.is_numeric_dtype(values):
        raise DataError(f"Column {name!r} of {owner} must hold numbers.")
    return values.to_numpy(float)


def _column(owner: str, data: Any, name: str) -> pd.Series:
    if not isinstance(data, Mapping | pd.DataFrame) or name not in data:
        raise DataError(f"The data of {owner} has no column {name!r}.")
    values = data[name].cpu().numpy() if torch.is_tensor(data[name]) else data[name]
    if np.ndim(values) != 1:
        raise DataError(f"Column {name!r} of {owner} must have one value for each row.")
    column = pd.Series(values).reset_index(drop=True)
    if column.hasnans:
        raise DataError(f"Column {name!r} of {owner} has missing values. Drop those rows first.")
    return column
