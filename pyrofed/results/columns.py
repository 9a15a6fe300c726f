"""The sums of a client's columns, from which pooled descriptive figures follow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrofed.errors import DataError
from pyrofed.io.records import record

FIGURES = ["count", "missing", "sum"]


@record("ColumnSums", added=["divisors"])
class ColumnSums:
    rows: int
    names: tuple[str, ...]
    #: (columns, 3): `FIGURES`. The sum is NaN for text, and for a column that is withheld.
    figures: Tensor
    #: What each sum is to be divided by for the mean, if not the count.
    divisors: Tensor | None = None


@dataclass(frozen=True)
class Discretion:
    """What a study's site leaves out of one column's figures."""

    hides_values: bool = False
    hides_counts: bool = False
    #: The rows of all sites, and the values among them. If they are given, sums are scaled as if
    #: no value were missing, so that the mean and the sd need no count.
    pooled: tuple[int, int] | None = None

    def scale(self, lost_degrees: int) -> float:
        if self.pooled is None:
            return 1.0
        rows, values = (count - lost_degrees for count in self.pooled)
        return rows / values if values > 0 else np.nan


class Columns:
    """One client's side. A column with fewer values than ``fewest`` gives only its count."""

    def __init__(
        self,
        client: str,
        data: Any,
        fewest: int = 0,
        discretion: Mapping[str, Discretion] | None = None,
    ) -> None:
        self._all = split_columns(client, data)
        present = {name: column.dropna() for name, column in self._all.items()}
        self._discretion = dict.fromkeys(self._all, Discretion()) | dict(discretion or {})
        self._numbers = {
            name: column.to_numpy(float)
            if _is_summed(column, fewest) and not self._discretion[name].hides_values
            else np.array(np.nan)
            for name, column in present.items()
        }

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._all)

    def sums(self) -> ColumnSums:
        table = torch.tensor(list(map(self._figures, self._all)), dtype=torch.float64)
        table = table.view(-1, len(FIGURES) + 1)
        rows = max(map(len, self._all.values()), default=0)
        return ColumnSums(rows, self.names, table[:, :-1], table[:, -1])

    def _figures(self, name: str) -> list[float]:
        """`FIGURES`, and the divisor."""
        column = self._all[name]
        discretion = self._discretion[name]
        count = np.nan if discretion.hides_counts else column.count()
        total = self._numbers[name].sum() * discretion.scale(0)
        return [count, len(column) - count, total, len(column) if discretion.pooled else count]

    def squares(self, names: tuple[str, ...], means: Tensor) -> Tensor:
        """About these means. A column that this client lacks adds nothing."""
        sums = [
            np.square(self._numbers[name] - mean).sum() * self._discretion[name].scale(1)
            if name in self._numbers
            else 0.0
            for name, mean in zip(names, means.tolist(), strict=True)
        ]
        return torch.tensor(sums, dtype=torch.float64)


def split_columns(client: str, data: Any) -> dict[str, pd.Series]:
    """A client's data in any form, with a column for each of a matrix's."""
    if isinstance(data, Tensor | np.ndarray | pd.Series):
        data = (data,)
    if isinstance(data, tuple):
        data = dict(enumerate(data))
    if not isinstance(data, Mapping | pd.DataFrame):
        raise DataError(f"The data of client {client!r} is not a DataFrame, mapping or tuple.")
    return {name: c for key, value in data.items() for name, c in _split(str(key), value)}


def _is_summed(values: pd.Series, fewest: int) -> bool:
    is_numeric = pd.api.types.is_numeric_dtype(values.infer_objects())
    return values.empty or (len(values) >= fewest and is_numeric)


def _split(name: str, value: Any) -> list[tuple[str, pd.Series]]:
    if isinstance(value, pd.Series):
        return [(name, value)]
    if isinstance(value, Mapping | pd.DataFrame):
        return [pair for key, part in value.items() for pair in _split(f"{name}.{key}", part)]
    array = np.atleast_1d(value.detach().cpu().numpy() if torch.is_tensor(value) else value)
    return [
        (
            f"{name}[{','.join(map(str, index))}]" if index else name,
            pd.Series(array[:, *index]).infer_objects(),
        )
        for index in np.ndindex(array.shape[1:])
    ]
