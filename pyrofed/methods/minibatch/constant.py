"""Whether a network predicts its own training rows worse than a constant does.

Both are scored by squared error, which for classes is the Brier score.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical

from pyrofed.io.records import record, sum_trees
from pyrofed.methods.minibatch.survey import made_up_layers
from pyrofed.model.forward.observations import is_factor, seen
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.program import at, at_centre, with_role
from pyrofed.model.runs.sites import ModelSite, Role, with_trailing
from pyrofed.training.minibatch.minibatches import Holding

#: The best constant is fitted to the very rows that it is scored on. So on pure noise it beats a
#: sound fit by a share of χ² / rows, and this is a χ² that chance hardly reaches.
CHANCE = 12.0

WORSE = (
    "it predicts {!r} worse than a constant does. Check that the priors allow weights and a noise "
    "scale as large as the data needs, or standardise the data"
)


@record("Errors")
class Errors:
    """Sums over the values of an outcome. The first three are by column, as (1, columns)."""

    weights: Tensor
    first: Tensor
    second: Tensor
    squared: Tensor
    rows: Tensor

    @classmethod
    def zeros(cls, columns: int) -> Errors:
        return cls(*[torch.zeros(1, columns)] * 3, *[torch.zeros(1)] * 2)

    @property
    def is_worse_than_constant(self) -> bool:
        spread = (self.second - self.first**2 / self.weights).nansum()
        varies = spread > 1e-12 * self.second.sum()
        return bool(varies and self.squared > (1 + CHANCE / self.rows) * spread)


def compared_outcomes(prior: Prior) -> dict[str, int]:
    """Outcome → its columns. A mean says little beside a factor or a site that is summed out."""
    sites, layers = made_up_layers(prior)
    observed = with_role(sites, Role.OBSERVED)
    outcomes = [site for name, site in observed.items() if name not in prior.not_outcomes]
    if not layers or with_role(sites, Role.SUMMED) or any(map(is_factor, outcomes)):
        return {}
    return {site.name: _columns(site) for site in outcomes}


@torch.no_grad()
def errors_at(point: Tensor, holdings: list[Holding], outcomes: Mapping[str, int]) -> Any:
    """Outcome → its `Errors`, summed over some clients' monitored rows."""

    def of_batch(holding: Holding, batch: Any) -> dict[str, Errors]:
        loss = holding.gradients.loss
        sites = loss.program.unsummed.run(batch, at(loss.shared.unpack(point.double()), at_centre))
        share = holding.rows / len(holding.monitored)
        return {name: _errors(sites.get(name), count, share) for name, count in outcomes.items()}

    return sum_trees(of_batch(h, batch) for h in holdings for batch in h.monitored_batches())


def _columns(site: ModelSite) -> int:
    fn = site.unwrapped()[0]
    if isinstance(fn, Categorical):
        return fn.param_shape[-1]
    return site.value.shape[1] if site.value.dim() == 2 else 1


def _errors(site: ModelSite | None, columns: int, share: float) -> Errors:
    if site is None or _columns(site) != columns:
        return Errors.zeros(columns)
    fn = site.unwrapped()[0]
    outcome = site.scored_value()
    weights = seen(site) * with_trailing(site.scale(), len(fn.event_shape)) * share
    if isinstance(fn, Categorical):
        outcome = torch.nn.functional.one_hot(outcome.long(), columns).double()
        predicted, weights = fn.probs, weights[..., None]
    else:
        try:
            predicted = fn.mean
        except NotImplementedError:
            return Errors.zeros(columns)
    parts = torch.broadcast_tensors(outcome, predicted, weights)
    outcome, predicted, weights = (part.reshape(-1, columns) for part in parts)
    total, first, second = ((weights * outcome**power).sum(0, True) for power in range(3))
    squared = (weights * (outcome - predicted) ** 2).sum()
    return Errors(total, first, second, squared[None], (weights > 0).any(1).sum()[None].double())
