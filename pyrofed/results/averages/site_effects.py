"""`Posterior.site_effects`: each client's own value of a local site."""

from __future__ import annotations

from typing import Any, ClassVar

import pandas as pd
import torch
from torch import Tensor

from pyrofed.errors import require
from pyrofed.io.records import record
from pyrofed.methods.protocol import Party, Server, require_due
from pyrofed.model.inputs.data import Bound
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.batch import gradient
from pyrofed.results.averages.safeguards import LocalReach, few_rows
from pyrofed.results.context import Context
from pyrofed.results.posterior_questions import DrawsRequest, own_local_draws

#: A request asks for no more quantiles.
MOST_LEVELS = 5


@record("AskSiteEffects")
class SiteEffectsRequest(DrawsRequest):
    """A reply has a row for each of ``clients``, and each fills only its own."""

    theta: Tensor
    seed: int
    clients: tuple[str, ...]
    site: str
    #: The element, if the site has several.
    index: int | None
    exp: bool
    #: Those of the quantiles, which follow the mean and the sd.
    levels: Tensor

    question: ClassVar[str] = "site_effects"

    def answer(self, party: Party, state: None) -> tuple[None, list[Tensor]]:
        context = self.context(party)
        table = self._empty()
        for name, bound in party.clients.items():
            values = self._draws(context, name, bound)
            if party.min_cell > 1:
                self._require_enough_rows(context, bound, party.min_cell)
            values = values.exp() if self.exp else values
            moments = torch.stack([values.mean(), values.std()])
            table[self.clients.index(name)] = torch.cat([moments, values.quantile(self.levels)])
        return None, [table]

    def require_known(self, prior: Prior) -> None:
        """As far as the model shows without data."""
        known = [name for name in prior.sites if prior.program.is_local(name)]
        known += prior.deterministics.local
        require(
            self.site in known or prior.program.is_local(self.site),
            f"There is no local site {self.site!r}, only {known}.",
        )

    def _draws(self, context: Context, name: str, bound: Bound) -> Tensor:
        local = own_local_draws(context, name, bound, self.seed)
        draws = context.reported_local(bound, local)
        require(
            self.site in draws,
            f"There is no local site {self.site!r} on {bound.owner}, only {list(draws)}.",
        )
        values = draws[self.site].double().reshape(context.draws, -1)
        count = values.shape[1]
        require(
            count == 1 if self.index is None else -count <= self.index < count,
            f"Site {self.site!r} has {count} values on {bound.owner}. Pick one with `index`.",
        )
        return values[:, self.index or 0]

    def _require_enough_rows(self, context: Context, bound: Bound, min_cell: int) -> None:
        """A patient's effect is a local site too."""
        reach = LocalReach(context.program, bound)
        site = reach.sites.get(self.site)
        if site is not None and site.value.requires_grad:
            value = site.value.flatten()[self.index or 0]
            counts = torch.cat(
                [
                    reach.bundles[name][gradient(value, free, keep=True) != 0]
                    for name, free in reach.point.items()
                ]
            )
            # A client's one effect may reach its rows only through those of its wards.
            is_top = site.value.numel() == 1 and not counts.any()
            if is_top or (len(counts) and counts.min() >= min_cell):
                return
        raise few_rows(f"This value of {self.site!r} may rest on fewer than {min_cell} rows.")

    def _empty(self) -> Tensor:
        return torch.zeros(len(self.clients), 2 + len(self.levels), dtype=torch.float64)

    def reply_form(self, server: Server) -> Tensor:
        return self._empty()

    def evaluations(self, server: Server) -> int:
        require_due(self.levels.dim() == 1 and len(self.levels) <= MOST_LEVELS)
        return super().evaluations(server)


def effects_table(request: SiteEffectsRequest, total: Any) -> pd.DataFrame:
    quantiles = [f"{100 * level:.4g}%" for level in request.levels.tolist()]
    index = pd.Index(request.clients, name="client")
    return pd.DataFrame(total.cpu().numpy(), index, ["mean", "sd", *quantiles])
