"""Effects with a scale of their own: those of groups, and the wiggles of smooths."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrofed.dictionary.entries import Labels, Number
from pyrofed.errors import require
from pyrofed.formulas.bases import penalised_spline
from pyrofed.formulas.centring import Centring
from pyrofed.formulas.coefficients import STANDARD
from pyrofed.formulas.design import Design, require_few
from pyrofed.formulas.expressions import Values
from pyrofed.formulas.priors import WIDTH, Priors, Scale, law
from pyrofed.formulas.syntax import Name
from pyrofed.formulas.terms import Group, Smooth, columns_in
from pyrofed.formulas.variables import Variables, require_range

MAX_SLOPES = 50
Arguments = Mapping[str, Any]


class Grouping:
    """The rows' side of ``(terms | by)``. ``key`` tells its arguments from other groupings'."""

    def __init__(
        self, group: Group, key: int, variables: Variables, imputed: Collection[str]
    ) -> None:
        self.group = group
        self.design = Design.of(group.terms, variables)
        self._entries = {column: variables.columns[column] for column in group.by}
        for column, entry in self._entries.items():
            require(
                not isinstance(entry, Number) and (group.is_local or not isinstance(entry, Labels)),
                f"Column {column!r} forms the groups of {group.name}, so it must have `Levels`.",
            )
        self._levels = [variables.levels(column) for column in group.by]
        #: Zero if each client has groups of its own.
        self._size = math.prod(map(len, self._levels))
        width = len(self.design.columns)
        require(width <= MAX_SLOPES, f"The groups of {group.name} have over {MAX_SLOPES} slopes.")
        #: How many effects it has, as far as that is public.
        self.size = max(1, self._size) * width
        self._has_slopes = group.terms != ((),)
        self._is_imputed = self.design.reads(imputed)
        self._index, self._count, self._slopes = (
            f"{n}_{key}" for n in ("group", "groups", "slopes")
        )
        uses = {
            self._index: bool(group.by),
            self._count: not self._size,
            self._slopes: self._has_slopes and not self._is_imputed,
        }
        self.argument_names = [name for name, is_used in uses.items() if is_used]
        self.column_names = {self._slopes: self.design.names} if uses[self._slopes] else {}

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(map(":".join, product(*self._levels)))

    def arguments(self, values: Values, tables: list[pd.DataFrame], kept: np.ndarray) -> Arguments:
        """``values`` are those of the first table. The others' groups are counted too."""
        arguments: dict[str, Any] = {}
        if not self._size:
            names = [
                pd.concat([Labels().names(table[column]) for table in tables], ignore_index=True)
                for column in self.group.by
                if all(column in table for table in tables)
            ]
            codes = np.stack([pd.factorize(own, sort=True)[0] for own in names], -1)
            groups, index = np.unique(codes, axis=0, return_inverse=True)
            # Rows without a group have been left out.
            is_named = (groups >= 0).all(1)
            index = (is_named.cumsum() - 1)[index.ravel()[: len(kept)][kept]]
            arguments = {self._index: torch.from_numpy(index), self._count: int(is_named.sum())}
        elif self.group.by:
            levels = [values[Name(column)].long().numpy() for column in self.group.by]
            index = np.ravel_multi_index(levels, tuple(map(len, self._levels)))
            arguments = {self._index: torch.from_numpy(index)}
        if self._slopes in self.argument_names:
            arguments[self._slopes] = self.design.matrix(values)
        return arguments

    def shape(self, data: Arguments) -> tuple[int, ...]:
        """Of the groups. The client is one group, and needs no axis."""
        return (self._size or data[self._count],) if self.group.by else ()

    def applied(self, effects: Tensor, data: Arguments, values: Values) -> Tensor:
        """Each row's share of the linear predictor."""
        own = effects[data[self._index]] if self.group.by else effects
        if not self._has_slopes:
            return own
        slopes = self.design.matrix(values) if self._is_imputed else data[self._slopes]
        if len(self.design.columns) == 1:
            return own * slopes.squeeze(-1)
        return (own * slopes).sum(-1) if self.group.by else slopes @ own


class GroupEffects:
    """The parameters' side of a `Grouping`, in one linear predictor."""

    def __init__(self, rows: Grouping, prefix: str, scale: Scale, priors: Priors) -> None:
        self.rows = rows
        group = rows.group
        unit = WIDTH * scale.unit
        scales = Centring.of(rows.design.columns, unit, unit, centre=False).scales
        bare = [f"{name}|{group.name}" for name in rows.design.names]
        self.names = [prefix + name for name in bare]
        self._sds = {
            f"{prefix}sd({name})": priors.choose(
                f"{prefix}sd({name})", law("HalfNormal", own), f"sd({name})", "sd"
            )
            for name, own in zip(bare, scales, strict=True)
        }
        self._pairs = {
            f"{prefix}cor({a},{b}|{group.name})": (j, i)
            for (i, a), (j, b) in combinations(enumerate(rows.design.names), 2)
            if group.correlated
        }
        whole = f"{','.join(rows.design.names)}|{group.name}"
        self.site = f"{prefix}effects({whole})"
        self._correlation = f"{prefix}cor({whole})"
        if self._pairs:
            (self._concentration,) = priors.choose(self._correlation, law("LKJ", 2), "cor").numbers
        self._width = (len(bare),) if len(bare) > 1 else ()

    def sample_shared(self, data: Arguments) -> Tensor:
        """The effects of groups that cross clients, or else what scales the client's own."""
        sds = [pyro.sample(name, prior.distribution()) for name, prior in self._sds.items()]
        scale = torch.stack(sds) if self._width else sds[0]
        if self._pairs:
            prior = dist.LKJCholesky(len(sds), scale.new_tensor(self._concentration))
            scale = scale.unsqueeze(-1) * pyro.sample(self._correlation, prior)
        if self.rows.group.is_local:
            return scale
        shape = (*self.rows.shape(data), *self._width)
        raw = pyro.sample(self.site, STANDARD.distribution(*shape))
        return raw @ scale.T if self._pairs else scale * raw

    def contribution(self, shared: Tensor, data: Arguments, values: Values) -> Tensor:
        if not self.rows.group.is_local:
            return self.rows.applied(shared, data, values)
        if self._pairs:
            prior = dist.MultivariateNormal(shared.new_zeros(self._width), scale_tril=shared)
        else:
            prior = dist.Normal(0.0, shared).to_event(len(self._width))
        if shape := self.rows.shape(data):
            with pyro.plate(f"groups of {self.site}", shape[0]):
                effects = pyro.sample(self.site, prior)
        else:
            effects = pyro.sample(self.site, prior)
        return self.rows.applied(effects, data, values)

    def report_scales(self, shared: Mapping[str, Tensor]) -> dict[str, Tensor]:
        report = {name: shared[name] for name in self._sds}
        if self._pairs:
            correlations = shared[self._correlation] @ shared[self._correlation].mT
            report |= {name: correlations[..., j, i] for name, (j, i) in self._pairs.items()}
        return report

    def report_effects(self, draws: Mapping[str, Tensor]) -> dict[str, Tensor]:
        effects = draws[self.site] if self._width else draws[self.site].unsqueeze(-1)
        if not self.rows.group.is_local:
            if self._pairs:
                effects = effects @ draws[self._correlation].mT
            effects = effects * torch.stack([draws[name] for name in self._sds], -1).unsqueeze(-2)
        return dict(zip(self.names, effects.unbind(-1), strict=True))


class Curve:
    """The rows' side of ``s(x)``: the basis of what it adds to a line, for each level of ``by``."""

    def __init__(
        self, smooth: Smooth, key: int, variables: Variables, imputed: Collection[str]
    ) -> None:
        name = f"s({smooth.variable})"
        require(not variables.has_levels(smooth.variable), f"{name} needs a column of numbers.")
        spread = variables.spreads[smooth.variable]
        require_range(name, spread)
        self._smooth = smooth
        self._variables = variables
        self._basis = penalised_spline(spread.low, spread.high, smooth.size)
        self.width = self._basis.width
        self.names = [name]
        self._by = None
        if smooth.by is not None:
            levels = variables.levels(smooth.by)
            require(bool(levels), f"`by` in {name} must be a column with levels.")
            self.names = [f"{name}:{smooth.by}[{level}]" for level in levels]
            self._by = Name(smooth.by)
        self.size = self.width * len(self.names)
        require_few(self.size)
        read = [*columns_in([smooth.variable]), smooth.by]
        self.argument_names = [] if any(c in imputed for c in read) else [f"smooth_{key}"]
        self.column_names: dict[str, tuple[str, ...]] = {}

    def arguments(self, values: Values, tables: list[pd.DataFrame], kept: np.ndarray) -> Arguments:
        return {name: self._matrix(values) for name in self.argument_names}

    def _matrix(self, values: Values) -> Tensor:
        basis = self._basis(self._variables.values(self._smooth.variable, values))
        if self._by is None:
            return basis
        levels = torch.arange(len(self.names), device=basis.device)
        return ((values[self._by][..., None] == levels)[..., None] * basis[..., None, :]).flatten(
            -2
        )

    def applied(self, weights: Tensor, data: Arguments, values: Values) -> Tensor:
        is_ready = bool(self.argument_names)
        return (data[self.argument_names[0]] if is_ready else self._matrix(values)) @ weights


class SmoothEffects:
    """The parameters' side of a `Curve`, in one linear predictor."""

    def __init__(self, rows: Curve, prefix: str, scale: Scale, priors: Priors) -> None:
        self.rows = rows
        default = law("HalfNormal", WIDTH * scale.unit)
        self._sds = {
            f"{prefix}sd({name})": priors.choose(
                f"{prefix}sd({name})", default, f"sd({name})", "sd"
            )
            for name in rows.names
        }
        self.site = f"{prefix}weights({rows.names[0]})"

    def sample_shared(self, data: Arguments) -> Tensor:
        sds = [pyro.sample(name, prior.distribution()) for name, prior in self._sds.items()]
        prior = STANDARD.distribution(len(sds), self.rows.width)
        return (torch.stack(sds).unsqueeze(-1) * pyro.sample(self.site, prior)).flatten()

    def contribution(self, shared: Tensor, data: Arguments, values: Values) -> Tensor:
        return self.rows.applied(shared, data, values)

    def report_scales(self, shared: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: shared[name] for name in self._sds}
