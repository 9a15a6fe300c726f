"""Posterior predictive checks on sums, and each client's pull on the answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from pyrofed.errors import require
from pyrofed.io.records import map_tensors
from pyrofed.methods.bayes_admm.rounds import INTEGRAL_TOLERANCE
from pyrofed.model.forward.observations import seen
from pyrofed.model.forward.replicates import weighted_sums
from pyrofed.model.forward.simulation import Simulation
from pyrofed.model.forward.weights import element_weights, is_weighted
from pyrofed.model.inputs.data import Bound
from pyrofed.results.checks.scoring import choose_outcome, observed_sites, require_comparable
from pyrofed.results.context import Context
from pyrofed.results.fit_record import FitRecord
from pyrofed.solvers.expectation import expect
from pyrofed.solvers.variational import noise_for
from pyrofed.survival.baseline import FollowUp
from pyrofed.survival.cox import PartialLikelihood

Statistics = Mapping[str, Callable[[Tensor], Tensor]]


def replicate_sums(
    context: Context, simulation: Simulation, site: str | None, statistics: Statistics
) -> Tensor:
    """Sums of 1, y, y², [y = 0] and each statistic: a row for the data, and one a replicate."""
    observed = observed_sites(simulation, context.factors)
    site = choose_outcome(simulation, context.factors, site)
    require_comparable(context, simulation, site)
    outcome = observed[site]
    require(
        not isinstance(outcome.unwrapped()[0], FollowUp | PartialLikelihood),
        "Censored times cannot be replicated, since the model does not say when follow-up would "
        "have ended. Compare its survival curves with `kaplan_meier` instead.",
    )
    kept = seen(observed[site])

    def figures(y: Tensor) -> list[Tensor]:
        parts = torch.ones_like(y), y, y**2, y == 0, *(f(y) for f in statistics.values())
        require(
            all(torch.is_tensor(part) and part.shape == y.shape for part in parts),
            "Each of `statistics` must work on each element, as `lambda y: y > 5` does: only "
            "sums leave a client.",
        )
        return [part.double() for part in parts]

    def sums(values: Tensor, weights: Tensor | None = None) -> Tensor:
        parts = figures(values.double()[:, kept])
        return torch.stack([p.sum(1) if weights is None else p @ weights for p in parts], 1)

    real = outcome.value.expand(kept.shape)[None]
    forward = replace(simulation, kept=frozenset())
    if is_weighted(outcome) and kept.any():
        weights = torch.where(kept, element_weights(outcome), 0.0)
        replicated = weighted_sums(forward, site, weights, lambda y: torch.stack(figures(y), -1))
        return torch.cat([sums(real, weights[kept]), replicated])
    replicates = forward.map(lambda sites: {site: sites[site].value})
    return torch.cat([sums(real), *(sums(part[site]) for part in replicates)])


def check_table(sums: Tensor, statistics: Statistics) -> pd.DataFrame:
    mean, square, zeros, *own = (sums[:, 1:] / sums[:, :1]).unbind(1)
    figures = {"mean": mean, "sd": (square - mean**2).clamp(min=0).sqrt()}
    if zeros.any():
        figures["zeros"] = zeros
    rows = {}
    for name, values in (figures | dict(zip(statistics, own, strict=True))).items():
        real = values[0]
        replicated = values[1:]
        tied = replicated.isclose(real, rtol=1e-13, atol=0)  # sums in another order round apart
        p_value = torch.where(tied, 0.5, (replicated > real).double()).mean()
        row = real, replicated.mean(), *replicated.quantile(torch.tensor([0.05, 0.95])), p_value
        rows[name] = list(map(float, row))
    columns = ["observed", "replicated", "5%", "95%", "p_value"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns)


def influence_table(
    context: Context, fitted: FitRecord, clients: Mapping[str, Bound]
) -> pd.DataFrame:
    """One Newton step for each client, on the pooled objective without that client's terms."""
    likelihood = context.likelihood(list(clients.values()))
    q = map_tensors(lambda tensor: tensor[None], fitted.gaussian)
    loss = likelihood.losses(INTEGRAL_TOLERANCE / len(clients))
    noise = noise_for(q, 0)
    expected = expect(loss, q, noise) * (1 / fitted.temperature)
    own = expected.natural(q)
    whole = q.natural
    if clients.keys() == fitted.evaluators.keys():
        # A total from these same draws cancels exactly where only one client has information.
        summed = map_tensors(lambda tensor: tensor.sum(0, keepdim=True), own)
        whole = summed + expect(context.prior, q, noise).natural(q)
    without = type(q).from_natural(whole - own)
    # If the other clients and the prior leave some direction undetermined, the shift is unbounded.
    moves = ((q.loc - without.loc) / q.scale).masked_fill(without.scale > 1e6 * q.scale, torch.inf)
    shift, where = moves.abs().nan_to_num(torch.inf, torch.inf).max(1)
    columns = {
        "rows": [report.rows for report in likelihood.reports],
        "information": (q.trace(q.whiten(expected.curvature)) / q.dim).tolist(),
        "shift": shift.tolist(),
        "site": [
            likelihood.shared.site_at(int(i)) if s.isfinite() else None
            for s, i in zip(shift, where, strict=True)
        ],
    }
    return pd.DataFrame(columns, index=pd.Index(clients, name="client"))
