"""Weights from `poutine.scale`. A term of weight w stands for w copies of itself."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyrofed.errors import ModelError
from pyrofed.model.forward.observations import is_factor
from pyrofed.model.runs.program import Sites
from pyrofed.model.runs.sites import ModelSite, with_trailing

#: A run's sites, and its terms under their names.
Run = tuple[Sites, Mapping[str, Tensor]]


class Unweighted(Messenger):
    """Scores one copy of each term. A weight of zero stays, since it acts as a mask."""

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        scale = msg["scale"]
        msg["scale"] = (scale != 0).double() if isinstance(scale, Tensor) else float(scale != 0)


def is_weighted(site: ModelSite) -> bool:
    scale = site.message["scale"]
    return isinstance(scale, Tensor) or scale != 1


def _scale(site: ModelSite, freed: int) -> Tensor:
    scale = torch.as_tensor(site.message["scale"], dtype=torch.float64)
    if scale.requires_grad:
        raise ModelError(
            f"The `poutine.scale` of site {site.name!r} depends on a latent site, so it is no "
            "count of rows, and the site's terms are no densities to check or score."
        )
    return with_trailing(scale, freed)


def element_weights(site: ModelSite) -> Tensor:
    """The weight of each element of an outcome."""
    fn = site.message["fn"]
    return _scale(site, len(fn.event_shape)).expand(fn.shape())


def weigh_observations(
    runs: Sequence[Run], numbers: Mapping[str, Tensor], enumerated: bool = False
) -> tuple[Mapping[str, Tensor], Tensor]:
    """The terms' numbers, and each run's weight for each observation.

    Outcomes of one row that differ in weight, as the cells of a table do, are renumbered as
    separate observations.
    """
    bounds = [_weight_bounds(run, numbers, enumerated) for run in runs]
    if any((lowest < highest).any() for lowest, highest in bounds):
        numbers = _separate(runs[0], numbers)
        bounds = [_weight_bounds(run, numbers, enumerated) for run in runs]
    return numbers, torch.stack([highest for _, highest in bounds])


def _weight_bounds(
    run: Run, numbers: Mapping[str, Tensor], enumerated: bool
) -> tuple[Tensor, Tensor]:
    """The least and greatest weight of each observation's outcomes, or else of its factors."""
    sites, terms = run
    count = 1 + max(int(number.max()) for number in numbers.values() if number.numel())
    lowest = torch.full((count,), math.inf)
    outcomes, factors, hidden = torch.zeros(3, count)
    for name, number in numbers.items():
        site = sites[name]
        scale = _scale(site, 0 if enumerated else site.unwrapped()[1]).expand(number.shape)
        active = terms[name] != 0
        hidden.scatter_reduce_(0, number.flatten(), scale.flatten().nan_to_num(), "amax")
        highest = factors if is_factor(site) else outcomes
        highest.scatter_reduce_(0, number[active], scale[active], "amax")
        if not is_factor(site):
            lowest.scatter_reduce_(0, number[active], scale[active], "amin")
    return lowest, torch.where(outcomes > 0, outcomes, torch.where(factors > 0, factors, hidden))


def _separate(run: Run, numbers: Mapping[str, Tensor]) -> dict[str, Tensor]:
    sites, terms = run
    separate = {}
    following = 0
    for name, number in numbers.items():
        if is_factor(sites[name]) and terms[name].any():
            raise ModelError(
                f"The outcomes of one row have different weights, so the factor {name!r} cannot "
                "be counted with them. Give each outcome and its factors a plate of their own."
            )
        separate[name] = following + torch.arange(number.numel()).view(number.shape)
        following += number.numel()
    return separate


def per_copy(totals: Tensor, weights: Tensor) -> Tensor:
    """Weighted log densities as those of one copy."""
    return totals / torch.where(weights > 0, weights, 1.0)


def as_count(weight: float) -> float:
    """A sum of weights, as an integer if it is one."""
    return round(weight) if math.isclose(weight, round(weight)) else weight
