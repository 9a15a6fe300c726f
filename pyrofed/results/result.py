"""What posteriors and point estimates have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyrofed.density.prior import Prior
from pyrofed.density.scope import isolated
from pyrofed.errors import require
from pyrofed.results.findings import Findings
from pyrofed.results.tables import paragraphs

#: The repr summarises models with at most this many shared values.
SHOWN_DIM = 200


class Result(ABC):
    def __init__(self, prior: Prior, findings: Findings) -> None:
        self._prior, self._findings = prior, findings

    @property
    def converged(self) -> bool:
        return self._findings.converged

    @property
    def history(self) -> pd.DataFrame:
        """One row for each exchange. Bytes are totals over all clients."""
        return pd.DataFrame(list(self._findings.history)).rename_axis("exchange")

    @property
    def rounds(self) -> int:
        """The method's own rounds, without the set-up and the correction."""
        return sum(row["stage"] == "round" for row in self._findings.history)

    @property
    def evaluators(self) -> dict[str, str]:
        """Client → how its log density was evaluated, and why if that is a slow way."""
        return dict(self._findings.evaluators)

    @property
    def notes(self) -> list[str]:
        """What a reader of this result's figures must know."""
        found = self._findings
        notes = [] if found.converged else [f"Not converged: {found.stopped}."]
        if found.temperature != 1:
            notes.append(f"Tempered: the log likelihood is divided by {found.temperature:g}.")
        return notes

    @abstractmethod
    def summary(self) -> pd.DataFrame: ...

    @abstractmethod
    def _theta(self, count: int, seed: int) -> Tensor:
        """(count, dim): draws of the unconstrained shared sites."""

    @contextmanager
    def _scope(self, seed: int = 0) -> Iterator[None]:
        require(isinstance(seed, int), f"`seed` must be an integer, not {seed!r}.")
        with isolated(seed, self._findings.gaussian.loc.device):
            yield

    def _in_dtype(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        dtype = getattr(torch, self._findings.specification.dtype)
        return {k: v.to(dtype) if v.is_floating_point() else v for k, v in values.items()}

    def _headline(self) -> list[str]:
        found = self._findings
        seconds = sum(row["seconds"] for row in found.history)
        status = "converged" if found.converged else "not converged"
        lines = [
            f"{type(self).__name__} from {len(found.evaluators):,} clients and {found.rows:,} rows: "
            f"{status} after {len(found.history)} exchanges in {seconds:.2f} s."
        ]
        slow = dict.fromkeys(way for way in found.evaluators.values() if "(" in way or ";" in way)
        return lines + [f"Evaluated {way}." for way in slow]

    def __repr__(self) -> str:
        if self._prior.shared.dim > SHOWN_DIM:
            return "\n".join(self._headline() + self.notes)
        return "\n".join(
            [*self._headline(), self.summary().to_string(float_format="{:.4g}".format, max_rows=60)]
        )

    def _repr_html_(self) -> str:
        if self._prior.shared.dim > SHOWN_DIM:
            return paragraphs(self._headline() + self.notes)
        return paragraphs(self._headline()) + (self.summary()._repr_html_() or "")


def require_count(name: str, value: Any) -> None:
    valid = hasattr(value, "__index__") and not isinstance(value, bool) and value > 0
    require(valid, f"`{name}` must be a positive integer, not {value!r}.")
