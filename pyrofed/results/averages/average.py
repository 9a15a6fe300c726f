"""`Posterior.average`: an outcome's expectation over all clients' rows, from their sums."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyrofed.errors import DataError, ModelError
from pyrofed.io.records import record
from pyrofed.methods.protocol import Party, Server, require_due
from pyrofed.model.forward.simulation import Values
from pyrofed.model.priors.prior import Prior
from pyrofed.results.averages.expectations import Expectations
from pyrofed.results.averages.safeguards import GuardedSums, is_far
from pyrofed.results.averages.settings import (
    Grid,
    column_values,
    declared_columns,
    each_setting,
    grid_shape,
    require_settable,
)
from pyrofed.results.context import Context
from pyrofed.results.posterior_questions import DrawsRequest, own_local_draws

#: Outcome → its sums (draws, settings, ...), and the weight of the rows in them.
Sums = dict[str, tuple[Tensor, Tensor]]


@record("AskAverage")
class AverageRequest(DrawsRequest):
    theta: Tensor
    seed: int
    at: Grid

    question: ClassVar[str] = "average"

    def answer(self, party: Party, state: None) -> tuple[None, list[Sums]]:
        context = self.context(party)
        require_separate_rows(context.prior)
        replies = [self._sums(context, party, name) for name in party.clients]
        shapes: dict[str, torch.Size] = {}
        for name, (sums, _) in (item for reply in replies for item in reply.items()):
            if shapes.setdefault(name, sums.shape) != sums.shape:
                raise DataError(f"Apart from its rows, {name!r} differs in shape between clients.")
        return None, replies

    def _sums(self, context: Context, party: Party, client: str) -> Sums:
        bound = party.clients[client]
        own = Expectations(context, bound, own_local_draws(context, client, bound, self.seed))
        table = party.columns[client]
        forms = context.prior.specification.forms
        sums = own.exact_sums
        if party.min_cell > 1:
            columns = column_values(bound, table, forms)
            entries = declared_columns(bound.model)
            far = (is_far(v, columns[name], entries.get(name)) for name, v in self.at.items())
            sums = GuardedSums(own, party.min_cell, any(far)).sums
        settings = each_setting(bound, table, self.at, forms)
        by_setting = [sums(own.simulation(changed)) for changed in settings]
        return {
            name: (
                torch.stack([part[name] for part in by_setting], 1),
                outcome.weights_like(by_setting[0][name]).sum(0),
            )
            for name, outcome in own.outcomes.items()
        }

    def expand(self, method: Any, message: Sums) -> Sums:
        for name, (sums, weights) in message.items():
            require_due(type(name) is str and sums.shape[:2] == (len(self.theta), self._settings))
            require_due(weights.dim() == sums.dim() - 2)
        return message

    def reply_form(self, server: Server) -> None:
        return None

    def evaluations(self, server: Server) -> int:
        for name, values in self.at.items():
            require_settable(name, server.prior)
            require_due(values.dim() <= 1 and values.numel() > 0)
        return super().evaluations(server) * self._settings

    @property
    def _settings(self) -> int:
        return math.prod(grid_shape(self.at))


def require_separate_rows(prior: Prior) -> None:
    if prior.specification.coupled_rows:
        raise ModelError(
            "With coupled rows, as under a Cox model's `strata`, a row has no expectation of its "
            "own to average."
        )


def averages_of(total: Sums, grid: Grid) -> Values:
    """Outcome → (draws, an axis for each list in ``at``, the outcome's own axes)."""
    averages = {}
    for name, (sums, weights) in total.items():
        values = sums / weights
        if not values.isfinite().all():
            raise ModelError(
                f"The outcome {name!r} has no finite average. Its family may have no mean, the "
                "values in `at` may overflow, or a row may lack a value that the mean needs."
            )
        averages[name] = values.view(len(values), *grid_shape(grid), *values.shape[2:])
    return averages
