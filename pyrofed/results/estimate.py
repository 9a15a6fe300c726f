"""The result of a method that finds one point."""

from __future__ import annotations

import pandas as pd
from torch import Tensor

from pyrofed.results.draws import Source
from pyrofed.results.result import Result
from pyrofed.results.summaries import noted, scalars


class Estimate(Result):
    """A point estimate of the shared sites and parameters. It has no intervals."""

    @property
    def values(self) -> dict[str, Tensor]:
        """Site → its constrained value, with the deterministic sites that need no data."""
        with self._scope():
            values = self._context(1, 0).reported()
        return self._in_dtype({name: value[0] for name, value in values.items()})

    def summary(self) -> pd.DataFrame:
        """The value of each scalar."""
        names, values = scalars(
            {name: value[None] for name, value in self.values.items()}, self._labels
        )
        return noted(pd.DataFrame({"value": values[0]}, index=names), self.notes)

    def _source(self, count: int, seed: int) -> Source:
        return lambda draws: self._record.gaussian.loc.expand(len(draws), -1)
