"""The loss of a minibatch of rows, as plain Pyro computes it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrofed.model.forward.observations import is_factor
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.batch import LIKELIHOOD
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program, Sites, at, total, with_role
from pyrofed.model.runs.rows import Rows
from pyrofed.model.runs.sites import Role
from pyrofed.model.runs.terms import Padding, log_terms
from pyrofed.training.minibatch.units import Units


@dataclass(frozen=True, eq=False)
class RowTable:
    """The tensor arguments of clients that share a model, joined so that one graph serves all."""

    #: The rows of one client after another's or, for an argument without rows, a stack.
    columns: dict[str, Tensor]
    #: The client of each row.
    owners: Tensor
    rows: Rows

    @classmethod
    def join(cls, clients: Sequence[Bound], rows: Rows, dtype: torch.dtype) -> RowTable:
        def column(key: str) -> Tensor:
            parts = [bound.arguments[key] for bound in clients]
            parts = [part.to(dtype) if part.is_floating_point() else part for part in parts]
            return torch.cat(parts) if key in rows.arguments else torch.stack(parts)

        counts = torch.tensor([rows.count(bound) for bound in clients])
        owners = torch.arange(len(clients)).repeat_interleave(counts)
        return cls({key: column(key) for key in clients[0].tensors}, owners, rows)

    def take(self, index: Tensor) -> list[Tensor]:
        """Each argument for some rows of one client."""
        return [
            column.index_select(0, index)
            if key in self.rows.arguments
            else column.index_select(0, self.owners[index[:1]])[0]
            for key, column in self.columns.items()
        ]


@dataclass(frozen=True, eq=False)
class RowLoss:
    """Minus the weighted log likelihood of some rows, plus a share of minus the log prior.

    ``weights`` has one entry for each row: one positive value, and then zeros for padding.
    """

    program: Program
    #: Any one of the clients. Its tensors are replaced by the minibatch's.
    bound: Bound
    shared: Layout
    rows: Rows
    #: The observed sites that are really priors.
    factors: Collection[str] = ()
    prior_share: float = 0.0
    #: Whether Laplace priors are part of that share.
    with_kinks: bool = True
    #: Those of ``theta``, if they are not the model's own.
    units: Units | None = None

    def __call__(
        self, theta: Tensor, weights: Tensor, *batch: Tensor, simulate: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The rows' own part of the loss, and the gradient of all of it, in float64.

        With ``simulate``, outcomes are drawn from the model.
        """
        with torch.enable_grad():
            # One leaf for each site spares autograd a copy of the whole vector for each.
            values = self.shared.unpack(theta.detach().double())
            leaves = [value.requires_grad_() for value in values.values()]
            values = values if self.units is None else self.units.values(values)
            sites = self.program.run(self.bind(batch, len(weights)), at(values))
            loss = self._of_rows(_simulated(sites) if simulate else sites, weights.double())
            whole = loss + self.prior_share * self._of_prior(sites) if self.prior_share else loss
            slopes = torch.autograd.grad(whole, leaves, materialize_grads=True)
        return loss.detach(), torch.cat([slope.reshape(-1) for slope in slopes])

    def bind(self, batch: Sequence[Tensor], count: int) -> Bound:
        """The model with a minibatch of ``count`` rows as its arguments."""
        wide = [tensor.double() if tensor.is_floating_point() else tensor for tensor in batch]
        tensors = dict(zip(self.bound.tensors, wide, strict=True))
        return self.bound.given({**tensors, **dict.fromkeys(self.rows.counts, count)})

    def _of_rows(self, sites: Sites, weights: Tensor) -> Tensor:
        of_rows = {n: s for n, s in with_role(sites, *LIKELIHOOD).items() if n not in self.factors}
        padding = Padding(weights > 0, self.rows.axes or {})
        return -weights[0] * total(log_terms(of_rows, self.program, padding).values())

    def _of_prior(self, sites: Sites) -> Tensor:
        shared = with_role(sites, Role.SHARED)
        prior = {n: site for n, site in shared.items() if self.with_kinks or not site.is_laplace}
        prior |= {n: sites[n] for n in self.factors if n in sites}
        return -total(log_terms(prior, self.program.unsummed).values())


def _simulated(sites: Sites) -> Sites:
    drawn = {
        name: replace(site, message={**site.message, "value": site.message["fn"].sample()})
        for name, site in with_role(sites, Role.OBSERVED).items()
        if not is_factor(site)
    }
    return sites | drawn
