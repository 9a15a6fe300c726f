"""The sums of a client's columns, from which pooled descriptive figures follow."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrofed.errors import DataError
from pyrofed.io.records import record

FIGURES = ["count", "missing", "sum"]


@record("ColumnSums")
class ColumnSums:
    rows: int
    names: tuple[str, ...]
    #: (columns, 3): `FIGURES`. The sum is NaN for text, and for a column that is withheld.
    figures: Tensor

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.figures.cpu().numpy(), index=list(self.names), columns=FIGURES)


class Columns:
    """One client's side. A column with fewer values than ``fewest`` gives only its count."""

    def __init__(self, client: str, data: Any, fewest: int = 0) -> None:
        if isinstance(data, Tensor | np.ndarray | pd.Series):
            data = (data,)
        if isinstance(data, tuple):
            data = dict(enumerate(data))
        if not isinstance(data, Mapping | pd.DataFrame):
            raise DataError(f"The data of client {client!r} is not a DataFrame, mapping or tuple.")
        self._all = {name: c for key, value in data.items() for name, c in _split(str(key), value)}
        present = {name: column.dropna() for name, column in self._all.items()}
        self._numbers = {
            name: column.to_numpy(float)
            for name, column in present.items()
            if column.empty
            or (len(column) >= fewest and pd.api.types.is_numeric_dtype(column.infer_objects()))
        }

    def sums(self) -> ColumnSums:
        figures = [
            (c.count(), c.isna().sum(), np.sum(self._numbers.get(name, np.nan)))
            for name, c in self._all.items()
        ]
        rows = max(map(len, self._all.values()), default=0)
        table = torch.tensor(figures, dtype=torch.float64).view(-1, len(FIGURES))
        return ColumnSums(rows, tuple(self._all), table)

    def squares(self, names: tuple[str, ...], means: Tensor) -> Tensor:
        """About these means. A column that this client lacks or withholds adds nothing."""
        pairs = zip(names, means.tolist(), strict=True)
        sums = [np.square(self._numbers.get(name, mean) - mean).sum() for name, mean in pairs]
        return torch.tensor(sums, dtype=torch.float64)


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
