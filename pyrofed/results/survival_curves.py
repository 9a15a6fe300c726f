"""`Posterior.survival`: the curves of a Cox formula for some kinds of patient."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrofed.errors import DataError, require
from pyrofed.formulas.client_rows import as_table
from pyrofed.formulas.cox import Cox
from pyrofed.formulas.model import Formula
from pyrofed.formulas.terms import columns_in
from pyrofed.model.forward.simulation import Values
from pyrofed.model.inputs.data import Bound
from pyrofed.model.priors.prior import Prior
from pyrofed.model.validation.made_up import rows_of
from pyrofed.results.context import Context
from pyrofed.survival.cox import RiskSets
from pyrofed.survival.curves import BAND, Curves

#: The number of times, unless they are given.
TIMES = 101


def cox_family(prior: Prior) -> Cox:
    family = prior.model.kind if isinstance(prior.model, Formula) else None
    require(
        isinstance(family, Cox),
        "`survival` needs a formula of the family 'cox'. In a model of your own, the `mean` of "
        "what `SmoothBaseline.given` returns is the risk by each time.",
    )
    assert isinstance(family, Cox)
    return family


@dataclass(frozen=True, eq=False)
class Patients:
    """The rows whose curves are asked for."""

    family: Cox
    table: pd.DataFrame

    @classmethod
    def of(cls, family: Cox, data: Any) -> Patients:
        is_bare = data is None or (isinstance(data, Mapping) and not data)
        table = pd.DataFrame(index=[0]) if is_bare else as_table(data, "the patients")
        outcome = set(columns_in([family.terms.outcome])) - set(family.terms.covariates)
        return cls(family, table.drop(columns=list(outcome), errors="ignore"))

    @property
    def with_time(self) -> pd.DataFrame:
        """With any time that the dictionary allows. The curve's own times replace it."""
        name = self.family.surv.time.text
        entry: Any = self.family.variables.columns[name]
        return self.table.assign(**{name: np.floor(entry.high) if entry.high < np.inf else 1e9})

    @property
    def labels(self) -> pd.Index:
        """The values that tell the rows apart, or else the table's own index."""
        table = self.table
        if isinstance(table.index, pd.RangeIndex):
            varying = table.loc[:, table.nunique() > 1]
            if 0 < varying.shape[1] <= 3 and not varying.duplicated().any():
                if varying.shape[1] == 1:
                    return pd.Index(varying.iloc[:, 0])
                words = varying.astype(str).agg(", ".join, axis=1)
                return pd.Index(words, name=", ".join(map(str, varying.columns)))
        is_usable = table.index.is_unique and table.index.nlevels == 1
        return table.index if is_usable else pd.RangeIndex(len(table))


def survival_curves(
    context: Context,
    patients: Patients,
    new: Bound,
    known: Bound | None,
    times: Sequence[float] | None,
    prob: float,
) -> Curves:
    """``new`` has the patients' arguments, and ``known`` those of the client given."""
    require(0 < prob < 1, f"`prob` must lie between 0 and 1, not {prob!r}.")
    family = patients.family
    local = context.local_draws(known)
    if family.baseline is not None:
        when = _checked(times, family.baseline.horizon)
        hazards = _under_shared_baseline(context, family, new, local, when)
    else:
        require(
            known is not None,
            "With `strata`, each client has a baseline of its own. Pass one client's rows as "
            "`given`, or fit the formula without `strata`, perhaps with `(1 | client)`.",
        )
        assert known is not None
        when = _checked(times, float(known.tensors["time"].max()))
        hazards = _under_own_baseline(context, family, new, known, local, when)
    survival = (-hazards).exp().flatten(1).cpu().numpy()
    band = np.quantile(survival, [0.5, (1 - prob) / 2, (1 + prob) / 2], axis=0)
    labels = patients.labels
    index = pd.MultiIndex.from_product(
        [labels, when.cpu().numpy()], names=[labels.name or "row", family.surv.time.text]
    )
    return Curves(pd.DataFrame(band.T, index, BAND), prob)


def _checked(times: Sequence[float] | None, last: float) -> Tensor:
    when = np.linspace(0, last, TIMES) if times is None else np.unique(np.array(times, float))
    require(len(when) > 0 and when[0] >= 0, "`times` must be times from zero on.")
    require(
        when[-1] <= last,
        "`times` must lie within the follow-up, since nothing is known of the hazard beyond it.",
    )
    return torch.tensor(when)


def _read(
    context: Context, family: Cox, rows: Bound, local: Values, read: Callable[[Any], Tensor]
) -> Tensor:
    return torch.cat(list(_chunks(context, family, rows, local, read)))


def _chunks(
    context: Context, family: Cox, rows: Bound, local: Values, read: Callable[[Any], Tensor]
) -> Iterator[Tensor]:
    """(draws, ...): ``read`` of the outcome's distribution, a chunk of draws at a time."""
    if rows.arguments.get("outcome") is None:
        rows = rows.given({"outcome": torch.zeros_like(rows.tensors["time"])})
    simulation = context.simulation(rows, local, conditioned=True)
    parts = simulation.map(lambda sites: {"": read(sites[family.outcome].unwrapped()[0])})
    return (part[""] for part in parts)


def _under_shared_baseline(
    context: Context, family: Cox, new: Bound, local: Values, when: Tensor
) -> Tensor:
    """(draws, patients, times): the cumulative hazards."""
    rows = rows_of(new, context.prior.specification.forms)
    count = rows.count(new)
    repeated = rows.take(new, torch.arange(count).repeat_interleave(len(when)))
    times = {"time": when.repeat(count)}
    if family.surv.entry is not None:
        times["entry"] = torch.zeros(count * len(when))
    hazards = _read(context, family, repeated.given(times), local, lambda d: d.cumulative_hazard)
    return hazards.view(-1, count, len(when))


def _under_own_baseline(
    context: Context, family: Cox, new: Bound, known: Bound, local: Values, when: Tensor
) -> Tensor:
    """The same under the steps of Efron's estimate of the baseline.

    Each step is multiplied by an exponential draw, which gives the steps their usual variance.
    """
    event = known.tensors["outcome"]
    risks = _read(context, family, new, local, lambda own: own.log_risk).exp()
    strata = known.tensors.get("strata", torch.zeros_like(event))
    wanted, of_patient = new.tensors.get("strata", torch.zeros_like(risks[0])).unique(
        return_inverse=True
    )
    if not torch.isin(wanted, strata).all():
        raise DataError("The client given has no rows in the stratum of one of the patients.")
    # An event's step counts in its own stratum, from the first time that is not before it.
    places, stratum = ((event != 0)[:, None] & (strata[:, None] == wanted)).nonzero().T
    cells = stratum * (len(when) + 1) + torch.searchsorted(
        when, known.tensors["time"][places].to(when)
    )
    baselines = torch.zeros(len(risks), len(wanted), len(when) + 1)
    tensors = known.tensors
    risk_sets = RiskSets.of(tensors["time"], event, tensors.get("entry"), tensors.get("strata"))
    risk_sets = risk_sets.only(places)
    first = 0
    for log_risk in _chunks(context, family, known, local, lambda own: own.log_risk):
        highest = log_risk.amax(-1, keepdim=True)
        at_risk = risk_sets.sums((log_risk - highest).exp_()).mul_(highest.exp())
        # This is five times as fast as `exponential_`, and has digits enough for noise.
        steps = torch.rand_like(at_risk, dtype=torch.float32).neg_().log1p_().neg_() / at_risk
        baselines[first : first + len(steps)].flatten(1).index_add_(1, cells, steps)
        first += len(steps)
    return risks[..., None] * baselines[..., :-1].cumsum(-1)[:, of_patient]
