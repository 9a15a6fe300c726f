"""Posterior predictive checks on sums."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from pyrofed.errors import require
from pyrofed.model.forward.observations import seen
from pyrofed.model.forward.replicates import weighted_sums
from pyrofed.model.forward.simulation import Simulation
from pyrofed.model.forward.weights import element_weights, is_weighted
from pyrofed.results.checks.scoring import choose_outcome, observed_sites, require_comparable
from pyrofed.results.context import Context
from pyrofed.survival.baseline import FollowUp
from pyrofed.survival.cox import PartialLikelihood

Statistics = Mapping[str, Callable[[Tensor], Tensor]]
#: How many sums `replicate_sums` gives beside the user's own, and the place of that of the zeros.
SUMS, ZEROS = 4, 3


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
        p_value = p_value.where(~real.isnan(), real)  # a study's sites may withhold a figure
        row = real, replicated.mean(), *replicated.quantile(torch.tensor([0.05, 0.95])), p_value
        rows[name] = list(map(float, row))
    columns = ["observed", "replicated", "5%", "95%", "p_value"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns)
