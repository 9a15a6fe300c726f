"""What clients can be asked beside the fit, wherever their data is."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from pyrofed.io.records import record, same_form
from pyrofed.model.inputs.data import Bound
from pyrofed.model.priors.prior import Prior
from pyrofed.results.columns import FIGURES, Columns, ColumnSums
from pyrofed.results.context import Context
from pyrofed.results.leave_one_out import ClientScores, LooTotals, leave_rows_out


@record
class AskSums:
    name: ClassVar[str] = "describe"

    def answer(self, columns: Columns) -> ColumnSums:
        return columns.sums()

    def is_answer(self, found: Any) -> bool:
        names = tuple(dict.fromkeys(map(str, found.names)))
        return same_form(
            found, ColumnSums(int(found.rows), names, _zeros(len(names), len(FIGURES)))
        )


@record
class AskSquares:
    columns: tuple[str, ...]
    means: Tensor

    name: ClassVar[str] = "describe"

    def answer(self, columns: Columns) -> Tensor:
        return columns.squares(self.columns, self.means)

    def is_answer(self, found: Any) -> bool:
        return same_form(found, self.means)


@record
class AskLoo:
    #: Draws of the unconstrained shared sites, (draws, dim).
    theta: Tensor
    temperature: float

    name: ClassVar[str] = "loo"

    def answer(self, prior: Prior, client: Bound) -> LooTotals:
        context = Context(prior, len(self.theta), self.theta.__getitem__)
        scores = leave_rows_out(context, [client], self.temperature)
        return ClientScores(client.owner, scores).totals()

    def is_answer(self, found: Any) -> bool:
        one = _zeros(1)
        counts = _zeros(), torch.tensor(0)  # a site of release 0.1.0 counts in integers
        return any(same_form(found, LooTotals(n, one, one[None], one, n[None])) for n in counts)


Question = AskSums | AskSquares | AskLoo


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64)
