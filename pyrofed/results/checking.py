"""Posterior predictive checks on sums, and each client's pull on the answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from pyrofed.density.data import Bound
from pyrofed.density.simulation import Simulation
from pyrofed.errors import ModelError
from pyrofed.gaussians.families import Gaussian
from pyrofed.methods.rounds import INTEGRAL_TOLERANCE
from pyrofed.records import map_tensors
from pyrofed.results.context import Context
from pyrofed.results.scoring import is_censored, observed_sites, seen
from pyrofed.solvers.expectation import expect
from pyrofed.solvers.variational import noise_for

Statistics = Mapping[str, Callable[[Tensor], Tensor]]


def replicate_sums(
    simulation: Simulation, factors: tuple[str, ...], site: str, statistics: Statistics
) -> Tensor:
    """Sums of 1, y, y², [y = 0] and each statistic: a row for the data, and one a replicate."""
    observed = observed_sites(simulation, factors)
    if is_censored(site, observed):
        raise ModelError(
            f"Site {site!r} on {simulation.bound.owner} is censored, and replicates are not, so "
            "the two cannot be compared. Use `loo` or `score`, which count censored rows."
        )
    outcome, kept = observed[site], seen(observed[site])

    def sums(values: Tensor) -> Tensor:
        y = values.double()[:, kept]
        parts = torch.ones_like(y), y, y**2, y == 0, *(f(y) for f in statistics.values())
        return torch.stack([part.double().sum(1) for part in parts], 1)

    replicates = replace(simulation, conditioned=False).map(lambda sites: {site: sites[site].value})
    return torch.cat(
        [sums(outcome.value.expand(kept.shape)[None]), *(sums(r[site]) for r in replicates)]
    )


def check_table(sums: Tensor, statistics: Statistics) -> pd.DataFrame:
    mean, square, zeros, *own = (sums[:, 1:] / sums[:, :1]).unbind(1)
    figures = {"mean": mean, "sd": (square - mean**2).clamp(min=0).sqrt()}
    if zeros.any():
        figures["zeros"] = zeros
    rows = {}
    for name, values in (figures | dict(zip(statistics, own, strict=True))).items():
        real, replicated = values[0], values[1:]
        p_value = ((replicated > real).double() + (replicated == real) / 2).mean()
        row = real, replicated.mean(), *replicated.quantile(torch.tensor([0.05, 0.95])), p_value
        rows[name] = list(map(float, row))
    columns = ["observed", "replicated", "5%", "95%", "p_value"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns)


def influence_table(
    context: Context, q: Gaussian, temperature: float, clients: Mapping[str, Bound]
) -> pd.DataFrame:
    """Take each client's natural gradient out of the fitted Gaussian, and see what moves."""
    likelihood = context.likelihood(list(clients.values()))
    q = map_tensors(lambda tensor: tensor[None], q)
    found = expect(likelihood.losses(INTEGRAL_TOLERANCE / len(clients)), q, noise_for(q, 0)) * (
        1 / temperature
    )
    without = type(q).from_natural(q.natural - found.natural(q))
    # If the other clients and the prior leave some direction undetermined, the shift is unbounded.
    shift, where = ((q.loc - without.loc) / q.scale).abs().nan_to_num(torch.inf).max(1)
    columns = {
        "rows": [report.rows for report in likelihood.reports],
        "information": (q.trace(q.whiten(found.curvature)) / q.dim).tolist(),
        "shift": shift.tolist(),
        "site": [
            likelihood.shared.site_at(int(i)) if s.isfinite() else None
            for s, i in zip(shift, where, strict=True)
        ],
    }
    return pd.DataFrame(columns, index=pd.Index(clients, name="client"))
