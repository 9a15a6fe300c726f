"""Cox's partial likelihood, with Efron's treatment of tied times.

Each of m events at one time has the term η − log(R − (r / m)·D), for r = 0, …, m − 1. R is the sum
of exp(η) over the rows at risk, and D is that over the m events.
"""

from __future__ import annotations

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
        return _efron_terms(self.log_risk, self.time, value, self.entry, self.strata)


def _efron_terms(
    log_risk: Tensor, time: Tensor, event: Tensor, entry: Tensor | None, strata: Tensor | None
) -> Tensor:
    log_risk = log_risk - log_risk.detach().amax(-1, keepdim=True)
    risk = log_risk.exp()
    exits, entries = _ranks(time, entry, strata)
    # Latest first, and among ties the events last, so that each risk set is a leading run of rows.
    keys = (event != 0).long() - 2 * exits
    ordered, order = keys.sort(stable=True)
    place = _places(order)
    first = torch.searchsorted(ordered, ordered)[place]
    last = torch.searchsorted(ordered, ordered, right=True)[place]
    gone = (place - first).to(risk.dtype) / (last - first)
    sums = _running_sums(risk, order)
    at_risk = gone * sums[..., first] + (1 - gone) * sums[..., last]
    if entries is not None:
        ordered, order = (-entries).sort()
        awaited = torch.searchsorted(ordered, -exits, right=True)
        at_risk = at_risk - _running_sums(risk, order)[..., awaited]
        # At extreme values the difference loses its digits. No true one is below this.
        at_risk = torch.maximum(at_risk, risk * (1 - gone) / 2)
    return event * (log_risk - at_risk.clamp(min=torch.finfo(risk.dtype).tiny ** 0.25).log())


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
    return torch.nn.functional.pad(values[..., order].cumsum(-1), (1, 0))


def _terms_apart(log_risk: Tensor, event: Tensor) -> Tensor:
    """For a census: a regression of the events on the same design, in which each row stands alone.

    The partial likelihood sees only differences between rows, so slopes are taken from a middle
    row's. A rare reference level then shows, although there is no intercept.
    """
    middle = log_risk.gather(-1, log_risk.argsort()[..., log_risk.shape[-1] // 2, None])
    log_risk = log_risk - (middle - middle.detach())
    return event * log_risk - torch.nn.functional.softplus(log_risk)
