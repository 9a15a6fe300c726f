"""The loss of a minibatch of rows, as plain Pyro computes it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrofed.io.records import map_tensors
from pyrofed.model.forward.observations import is_factor
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.batch import LIKELIHOOD
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program, Sites, at, total, with_role
from pyrofed.model.runs.rows import Rows
from pyrofed.model.runs.sites import Role
from pyrofed.model.runs.terms import Padding, log_terms
from pyrofed.support.dtypes import default_dtype
from pyrofed.training.minibatch.tables import in_type
from pyrofed.training.minibatch.units import Units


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
    #: The type that the model runs in.
    dtype: torch.dtype = torch.float64

    def __call__(
        self, theta: Tensor, weights: Tensor, *batch: Tensor, simulate: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The rows' own part of the loss, and the gradient of all of it.

        With ``simulate``, outcomes are drawn from the model.
        """
        with torch.enable_grad(), default_dtype(self.dtype):
            # One leaf for each site spares autograd a copy of the whole vector for each.
            values = self.shared.unpack(theta.detach().to(self.dtype))
            leaves = [value.requires_grad_() for value in values.values()]
            sites = self._run(values, batch, len(weights))
            loss = self._of_rows(_simulated(sites) if simulate else sites, weights.to(self.dtype))
            whole = loss + self.prior_share * self._of_prior(sites) if self.prior_share else loss
            slopes = torch.autograd.grad(whole, leaves, materialize_grads=True)
        return loss.detach(), torch.cat([slope.reshape(-1) for slope in slopes])

    def value(self, theta: Tensor, weights: Tensor, *batch: Tensor) -> Tensor:
        """The first of those alone."""
        with torch.no_grad(), default_dtype(self.dtype):
            sites = self._run(self.shared.unpack(theta.to(self.dtype)), batch, len(weights))
            return self._of_rows(sites, weights.to(self.dtype))

    def in_float32(self) -> RowLoss:
        """A model need not run in it, so compare the two."""
        constants = map_tensors(lambda tensor: in_type(tensor, torch.float32), self.bound.constants)
        return replace(
            self,
            program=replace(self.program, lenient=False),
            bound=replace(self.bound, constants=constants),
            units=map_tensors(Tensor.float, self.units),
            dtype=torch.float32,
        )

    def bind(self, batch: Sequence[Tensor], count: int) -> Bound:
        """The model with a minibatch of ``count`` rows as its arguments."""
        typed = [in_type(tensor, self.dtype) for tensor in batch]
        tensors = dict(zip(self.bound.tensors, typed, strict=True))
        return self.bound.given({**tensors, **dict.fromkeys(self.rows.counts, count)})

    def _run(self, values: dict[str, Tensor], batch: Sequence[Tensor], count: int) -> Sites:
        values = values if self.units is None else self.units.values(values)
        return self.program.run(self.bind(batch, count), at(values))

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
