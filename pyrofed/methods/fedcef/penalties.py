"""Penalties on single sites, which are added to minus the log joint density, in nats."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrofed.errors import SettingsError, require, require_positive
from pyrofed.io.records import encodable

#: A number, or an array that broadcasts to the site's shape.
Numbers = Any
#: An open end of a box. JSON has no infinity.
FAR = float(np.finfo(np.float32).max)


class Penalty(ABC):
    """The base of the penalties that `FedCEF` takes."""

    @abstractmethod
    def terms(self, shape: tuple[int, ...]) -> dict[str, Any]:
        """What it adds to a `Regulariser`, for a site of this shape."""

    def _keep_plain(self, name: str, least: float = -math.inf, finite: bool = True) -> np.ndarray:
        """Check a setting, and store it as nested tuples, which can be compared and encoded."""
        given = getattr(self, name)
        values = np.array(math.nan)
        with suppress(TypeError, ValueError):
            values = np.asarray(given.tolist() if isinstance(given, Tensor) else given, float)
        is_valid = (values >= least).all() and (not finite or np.isfinite(values).all())
        kind = "numbers" if least < 0 else "numbers that are finite and not negative"
        require(bool(is_valid), f"{type(self).__name__}'s `{name}` must be {kind}, not {given!r}.")
        object.__setattr__(self, name, _tuples(values.tolist()))
        return values


def _tuples(values: Any) -> Any:
    return tuple(map(_tuples, values)) if isinstance(values, list) else values


def _spread(values: Numbers, shape: tuple[int, ...]) -> Tensor:
    tensor = torch.tensor(values, dtype=torch.float64)
    with suppress(RuntimeError):
        return tensor.expand(shape)
    raise SettingsError(f"a setting has the shape {tuple(tensor.shape)}, but the site {shape}")


@encodable("L1")
@dataclass(frozen=True)
class L1(Penalty):
    """weight × Σ |x|, as a Laplace prior with scale 1 / weight has it.

    Args:
        weight: A number, or an array that broadcasts to the site.
    """

    weight: Numbers

    def __post_init__(self) -> None:
        self._keep_plain("weight", least=0)

    def terms(self, shape: tuple[int, ...]) -> dict[str, Any]:
        return {"slope": _spread(self.weight, shape)}


@encodable("ElasticNet")
@dataclass(frozen=True)
class ElasticNet(Penalty):
    """l1 × Σ |x| + ½ l2 × Σ x².

    Args:
        l1: A number, or an array that broadcasts to the site.
        l2: The same.
    """

    l1: Numbers
    l2: Numbers

    def __post_init__(self) -> None:
        self._keep_plain("l1", least=0)
        self._keep_plain("l2", least=0)

    def terms(self, shape: tuple[int, ...]) -> dict[str, Any]:
        return {"slope": _spread(self.l1, shape), "ridge": _spread(self.l2, shape)}


@encodable("GroupLasso")
@dataclass(frozen=True)
class GroupLasso(Penalty):
    """Σ weight × ‖group‖, which sets whole groups to zero.

    Args:
        weight: A number, or one for each group in the order of their labels.
        groups: Each entry's integer label, as an array that broadcasts to the site. A negative
            label leaves an entry out. By default, a group is a run along the site's last axis.
    """

    weight: Numbers
    groups: Numbers = None

    def __post_init__(self) -> None:
        self._keep_plain("weight", least=0)
        if self.groups is not None:
            labels = self._keep_plain("groups")
            require(bool((labels % 1 == 0).all()), "GroupLasso's `groups` must be integers.")

    def terms(self, shape: tuple[int, ...]) -> dict[str, Any]:
        runs = torch.arange(math.prod(shape)).view(shape) // max(1, math.prod(shape[-1:]))
        labels = runs if self.groups is None else _spread(self.groups, shape)
        known = labels[labels >= 0].unique()
        weights = torch.tensor(self.weight, dtype=torch.float64).flatten()
        require(
            len(weights) in (1, len(known)),
            f"it has {len(weights)} weights for {len(known)} groups",
        )
        group = torch.searchsorted(known, labels.flatten().contiguous(), right=True).view(shape)
        radii = torch.cat([torch.zeros(1), weights.expand(len(known))])
        return {"group": group, "radius": radii[group]}


@encodable("NuclearNorm")
@dataclass(frozen=True)
class NuclearNorm(Penalty):
    """weight × the sum of a matrix's singular values, which lowers its rank.

    Args:
        weight: A positive number. A site with more than two axes is flattened after the first.
    """

    weight: float

    def __post_init__(self) -> None:
        require_positive("weight", self.weight)

    def terms(self, shape: tuple[int, ...]) -> dict[str, Any]:
        require(len(shape) > 1, f"it needs a matrix, but the site has the shape {shape}")
        return {"nuclear": float(self.weight)}


@encodable("Box")
@dataclass(frozen=True)
class Box(Penalty):
    """lower ≤ x ≤ upper. Unlike a constrained site, it lets entries lie exactly on a bound.

    Args:
        lower: A number, or an array that broadcasts to the site.
        upper: The same.
    """

    lower: Numbers = -math.inf
    upper: Numbers = math.inf

    def __post_init__(self) -> None:
        for name in ("lower", "upper"):
            ends = self._keep_plain(name, finite=False).clip(-FAR, FAR)
            object.__setattr__(self, name, _tuples(ends.tolist()))

    def terms(self, shape: tuple[int, ...]) -> dict[str, Any]:
        return {"lower": _spread(self.lower, shape), "upper": _spread(self.upper, shape)}


#: Names or patterns of sites, each with a penalty or several.
Penalties = Mapping[str, Penalty | Sequence[Penalty]]


def pairs(penalties: Penalties | None) -> Iterator[tuple[str, Penalty]]:
    usage = '`penalties` must map sites to penalties, as in {"beta": GroupLasso(5.0)}'
    require(isinstance(penalties, Mapping | None), f"{usage}, not {penalties!r}.")
    for pattern, given in (penalties or {}).items():
        for penalty in given if isinstance(given, list | tuple) else [given]:
            if not (isinstance(pattern, str) and isinstance(penalty, Penalty)):
                raise SettingsError(f"{usage}, not {pattern!r} to {penalty!r}.")
            yield pattern, penalty
