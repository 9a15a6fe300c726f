"""Cox's partial likelihood, with Efron's treatment of tied times.

Each of m events at one time has the term η − log(R − (r / m)·D), for r = 0, …, m − 1. R is the sum
of exp(η) over the rows at risk, and D is that over the m events.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from pyrofed.errors import ModelError
from pyrofed.model.runs.rows import ROWS_APART

NO_BASELINE = (
    "A partial likelihood has no baseline hazard, so it predicts no events. For risks, fit a model "
    "with a shared baseline: a formula without `strata`, perhaps with `(1 | client)`."
)


class PartialLikelihood(dist.TorchDistribution):
    """Cox's partial likelihood, with Efron's ties. Observe 1 for an event, and 0 if censored.

    Risk sets are formed from the rows given, so each client is a stratum with a baseline hazard
    of its own. That couples a client's rows: fit the model with ``coupled_rows=True``.

    Args:
        log_risk: The linear predictor, with the rows on its last axis. An intercept cancels.
        time: When each row's follow-up ended.
        entry: For late entry, when each row came under observation. It is at risk after that.
        strata: Whole numbers from 0 that divide the client's rows into further strata.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {"log_risk": constraints.real}
    support = constraints.boolean

    def __init__(
        self,
        log_risk: Tensor,
        time: Tensor,
        entry: Tensor | None = None,
        strata: Tensor | None = None,
    ) -> None:
        self.log_risk = log_risk.expand(*log_risk.shape[:-1], len(time))
        self.time, self.entry, self.strata = time, entry, strata
        self._is_apart = ROWS_APART.get()
        super().__init__(self.log_risk.shape)

    def expand(self, batch_shape: Any, _instance: Any = None) -> PartialLikelihood:
        log_risk = self.log_risk.expand(batch_shape)
        return PartialLikelihood(log_risk, self.time, self.entry, self.strata)

    @property
    def mean(self) -> Tensor:
        raise ModelError(NO_BASELINE)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        raise ModelError(NO_BASELINE)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._is_apart:
            return _terms_apart(self.log_risk, value)
        log_risk = self.log_risk - self.log_risk.detach().amax(-1, keepdim=True)
        risk_sets = RiskSets.of(self.time, value, self.entry, self.strata)
        return value * (log_risk - risk_sets.sums(log_risk.exp()).log())


@dataclass(frozen=True, eq=False)
class RiskSets:
    """Who is at risk when the follow-up of each of some rows ends."""

    #: Latest first, and among ties the events last, so that each risk set is a leading run of rows.
    order: Tensor
    #: The same by the rows' entries. None if all are at risk from the start.
    entry_order: Tensor | None
    rows: Tensor
    #: For each of ``rows``: the lengths of that run without its ties and with them, its r / m, and
    #: how many in ``entry_order`` are yet to come.
    first: Tensor
    last: Tensor
    gone: Tensor
    awaited: Tensor

    @classmethod
    def of(
        cls, time: Tensor, event: Tensor, entry: Tensor | None, strata: Tensor | None
    ) -> RiskSets:
        exits, entries = _ranks(time, entry, strata)
        ordered, order = ((event != 0).long() - 2 * exits).sort(stable=True)
        place = _places(order)
        first = torch.searchsorted(ordered, ordered)[place]
        last = torch.searchsorted(ordered, ordered, right=True)[place]
        entry_order, awaited = None, torch.zeros_like(first)
        if entries is not None:
            ordered, entry_order = (-entries).sort()
            awaited = torch.searchsorted(ordered, -exits, right=True)
        rows = torch.arange(len(time), device=time.device)
        gone = (place - first).double() / (last - first)
        return cls(order, entry_order, rows, first, last, gone, awaited)

    def only(self, rows: Tensor) -> RiskSets:
        names = "rows", "first", "last", "gone", "awaited"
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def sums(self, risk: Tensor) -> Tensor:
        """R − (r / m)·D for each of ``rows``, from every row's ``risk`` of at most one."""
        gone = self.gone.to(risk.dtype)
        sums = _running_sums(risk, self.order)
        at_risk = gone * _taken(sums, self.first) + (1 - gone) * _taken(sums, self.last)
        if self.entry_order is not None:
            at_risk = at_risk - _taken(_running_sums(risk, self.entry_order), self.awaited)
            # At extreme values the difference loses its digits. No true one is below this.
            at_risk = torch.maximum(at_risk, _taken(risk, self.rows) * (1 - gone) / 2)
        return at_risk.clamp(min=torch.finfo(risk.dtype).tiny ** 0.25)


def _ranks(
    time: Tensor, entry: Tensor | None, strata: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Exits and entries as whole numbers in the same order, with one stratum after another."""
    times, order = time.double().contiguous().sort()
    exits = torch.searchsorted(times, times, right=True)[_places(order)]
    if entry is None and strata is None:
        return exits, None
    entries = torch.zeros_like(exits)
    if entry is not None:
        entries = torch.searchsorted(times, entry.double().contiguous(), right=True)
    shift = 0 if strata is None else strata.long() * (len(time) + 1)
    return exits + shift, entries + shift


def _places(order: Tensor) -> Tensor:
    """Each row's place in this order. Searches for values that are in order are far quicker."""
    return order.scatter(0, order, torch.arange(len(order), device=order.device))


def _running_sums(values: Tensor, order: Tensor) -> Tensor:
    """Over none of the rows in this order, over the first, over the first two, and so on."""
    return torch.nn.functional.pad(_taken(values, order).cumsum(-1), (1, 0))


def _taken(values: Tensor, index: Tensor) -> Tensor:
    """``values[..., index]``, which takes several times as long."""
    return values.gather(-1, index.expand(*values.shape[:-1], -1))


def _terms_apart(log_risk: Tensor, event: Tensor) -> Tensor:
    """For a census: a regression of the events on the same design, in which each row stands alone.

    The partial likelihood sees only differences between rows, so slopes are taken from a middle
    row's. A rare reference level then shows, although there is no intercept.
    """
    middle = log_risk.gather(-1, log_risk.argsort()[..., log_risk.shape[-1] // 2, None])
    log_risk = log_risk - (middle - middle.detach())
    return event * log_risk - torch.nn.functional.softplus(log_risk)
