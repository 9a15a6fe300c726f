"""The result of `penalty_path`."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrofed.errors import require
from pyrofed.results.estimate import Estimate
from pyrofed.results.summaries import noted, paragraphs


class PenaltyPath:
    """Estimates from all rows at a falling series of penalties, each with its held-out loss."""

    def __init__(
        self,
        estimates: Sequence[Estimate],
        table: pd.DataFrame,
        penalised: Sequence[str],
        notes: Sequence[str],
    ) -> None:
        self._estimates = estimates
        self._table = table
        self._penalised = penalised
        self._notes = notes

    @property
    def table(self) -> pd.DataFrame:
        """By strength: the ``nonzero`` penalised entries, the held-out ``loss`` and its ``se``.

        The loss is minus the log density of a row, averaged over all rows. Its standard error is
        from the spread of the folds.
        """
        return noted(self._table.copy(), self._notes)

    @property
    def best(self) -> float:
        """The strength with the least held-out loss."""
        return float(self._table["loss"].idxmin())

    @property
    def one_se(self) -> float:
        """The greatest strength whose loss is within one standard error of the best one's."""
        loss, error = self._table.loc[self.best, ["loss", "se"]]
        return float(self._table.index[self._table["loss"] <= loss + np.nan_to_num(error)].max())

    @property
    def estimate(self) -> Estimate:
        """The estimate from all rows at the best strength."""
        return self.at(self.best)

    def at(self, strength: float) -> Estimate:
        """The estimate from all rows at one of the table's strengths, to three digits."""
        require(isinstance(strength, Real), f"`strength` must be a number, not {strength!r}.")
        gaps = np.abs(strength / self._table.index.to_numpy() - 1)
        require(
            gaps.min() < 0.006,
            f"The path has no strength {strength:g}. Take one from its `table`, or fit a path "
            f"with `strengths=[{strength:g}]`.",
        )
        return self._estimates[int(gaps.argmin())]

    @property
    def values(self) -> dict[str, Tensor]:
        """Site → its estimates, as (strengths, *shape)."""
        each = [estimate.values for estimate in self._estimates]
        return {site: torch.stack([values[site] for values in each]) for site in each[0]}

    @property
    def penalised(self) -> list[str]:
        """The names in `values` that the strength acts on."""
        return list(self._penalised)

    @property
    def history(self) -> pd.DataFrame:
        """One row for each exchange. Bytes are totals over all clients."""
        return self._estimates[0].history

    def _headline(self) -> list[str]:
        history = self.history
        nonzero = self._table["nonzero"]
        return [
            f"Path of {len(self._table)} strengths, after {len(history)} exchanges in "
            f"{history['seconds'].sum():.2f} s.",
            f"The best is {self.best:.4g}, with {nonzero[self.best]:,} nonzero entries. Within one "
            f"standard error is {self.one_se:.4g}, with {nonzero[self.one_se]:,}.",
        ]

    def __repr__(self) -> str:
        return "\n".join([*self._headline(), self.table.to_string(float_format="{:.4g}".format)])

    def _repr_html_(self) -> str:
        return paragraphs(self._headline()) + (self.table._repr_html_() or "")
