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
from pyrofed.model.runs.program import with_role
from pyrofed.model.runs.sites import Role
from pyrofed.results.averages.safeguards import LocalReach, few_rows
from pyrofed.results.averages.settings import formula_of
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
        local = with_role(prior.sites, Role.LOCAL, Role.SUMMED, Role.DERIVED)
        if prior.formula is not None:
            known = list(prior.formula.report_local({n: s.value[None] for n, s in local.items()}))
        else:
            known = [*filter(prior.program.is_local, local), *prior.deterministics.local]
        name = self._local_name(prior)
        require(
            name in known or prior.program.is_local(name),
            f"There is no local site {name!r}, only {known}.",
        )

    def _local_name(self, prior: Prior) -> str:
        return f"{self.site}|client" if is_coefficient(self.site, prior) else self.site

    def _draws(self, context: Context, client: str, bound: Bound) -> Tensor:
        local = own_local_draws(context, client, bound, self.seed)
        draws = context.reported_local(bound, local)
        name = self._local_name(context.prior)
        require(
            name in draws, f"There is no local site {name!r} on {bound.owner}, only {list(draws)}."
        )
        if name != self.site:
            return context.reported()[self.site] + draws[name]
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
        values = {name: site.value for name, site in reach.sites.items()}
        if context.prior.formula is not None:
            values = context.prior.formula.report_local({n: v[None] for n, v in values.items()})
        elements = values.get(self._local_name(context.prior))
        if elements is not None and elements.requires_grad:
            value = elements.flatten()[self.index or 0]
            counts = torch.cat(
                [
                    reach.bundles[name][gradient(value, free, keep=True) != 0]
                    for name, free in reach.point.items()
                ]
            )
            # A client's one effect may reach its rows only through those of its wards.
            is_top = elements.numel() == 1 and not counts.any()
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


def is_coefficient(name: str, prior: Prior) -> bool:
    formula = formula_of(prior.model)
    return formula is not None and name in formula.coefficients


def effects_table(request: SiteEffectsRequest, total: Any) -> pd.DataFrame:
    quantiles = [f"{100 * level:.4g}%" for level in request.levels.tolist()]
    index = pd.Index(request.clients, name="client")
    return pd.DataFrame(total.cpu().numpy(), index, ["mean", "sd", *quantiles])
