"""The Pyro model of a formula whose levels and scales are all known."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
import pyro
import torch
from torch import Tensor

from pyrofed.errors import require
from pyrofed.formulas.coefficients import Coefficients
from pyrofed.formulas.design import ONES, Design, require_few
from pyrofed.formulas.effects import Curve, GroupEffects, Grouping, SmoothEffects
from pyrofed.formulas.expressions import Values
from pyrofed.formulas.family import ROWS, Family, Refuse
from pyrofed.formulas.imputation import Imputation
from pyrofed.formulas.priors import Priors, Scale
from pyrofed.formulas.syntax import Name
from pyrofed.formulas.terms import Terms, columns_in
from pyrofed.formulas.variables import Variables, quantity_of

#: Of all groups and smooths together.
MAX_EFFECTS = 500_000


class Regression:
    def __init__(
        self,
        terms: Terms,
        family: type[Family],
        variables: Variables,
        imputed: Collection[str],
        priors: Priors,
    ) -> None:
        self._terms = terms
        self._variables = variables
        used = [*map(quantity_of, terms.variables), *terms.offsets, *terms.additions.values()]
        self._quantities = list(dict.fromkeys(used))
        self.family = family(terms, variables)
        fixed = terms.fixed if family.has_intercept or () in terms.fixed else ((), *terms.fixed)
        design = Design.of(fixed, variables)
        scale = self._scale()
        prefixes = self.family.prefixes
        require_few(len(design.columns) * len(prefixes))
        self.coefficients = Coefficients(
            design.columns, prefixes, scale, priors, family.has_intercept
        )
        # Only the terms that hold an imputed value are worked out again in each run.
        self._ready = Design(tuple(block for block in design.blocks if not block.reads(imputed)))
        self._latent = Design(tuple(block for block in design.blocks if block.reads(imputed)))
        places = dict(zip(design.columns, count()))
        self._places = [[places[c] for c in part.columns] for part in (self._ready, self._latent)]
        groupings = [Grouping(g, key, variables, imputed) for key, g in enumerate(terms.groups)]
        curves = [Curve(s, key, variables, imputed) for key, s in enumerate(terms.smooths)]
        self._parts: list[Grouping | Curve] = [*groupings, *curves]
        require_few(sum(part.size for part in self._parts) * len(prefixes), MAX_EFFECTS)
        #: For each linear predictor, its groups and smooths.
        self._effects: list[list[GroupEffects | SmoothEffects]] = [
            [
                *(GroupEffects(grouping, prefix, scale, priors) for grouping in groupings),
                *(SmoothEffects(curve, prefix, scale, priors) for curve in curves),
            ]
            for prefix in prefixes
        ]
        self.groups = [e for own in self._effects for e in own if isinstance(e, GroupEffects)]
        self.family.choose_priors(priors, self.coefficients.level)
        require(
            not (imputed and self.family.coupled_rows),
            "Under `strata` a row's likelihood depends on the other rows, so its gaps cannot be "
            'imputed. Choose missing="drop", or leave out `strata` for a shared baseline.',
        )
        self.imputation = Imputation(terms, imputed, variables, priors) if imputed else None
        priors.require_all_used()
        # What cannot be worked out for any row is refused before a client is asked.
        zeros: Values = {Name(column): torch.zeros(1) for column in terms.columns}
        for node in self._quantities:
            variables.values(node, zeros)
        require(bool(priors.table), "The formula has nothing to estimate.")
        self.priors = priors.table

    def _scale(self) -> Scale:
        """The intercept must make up for the offsets."""
        scale = self.family.scale()
        for spread in (self._variables.spreads[node] for node in self._terms.offsets):
            level = math.hypot(scale.level, spread.doubt, spread.sd * (spread.low < spread.high))
            scale = replace(scale, location=scale.location - spread.mean, level=level)
        return scale

    @property
    def local(self) -> tuple[str, ...]:
        groups = [effects.site for effects in self.groups if effects.rows.group.is_local]
        return (*groups, *self.family.local, *(self.imputation.local if self.imputation else ()))

    @property
    def column_names(self) -> dict[str, tuple[str, ...]]:
        names = {"design": self._ready.names}
        for part in [*self._parts, *([self.imputation] if self.imputation else [])]:
            names |= part.column_names
        return names

    @property
    def argument_names(self) -> list[str]:
        """Without the family's."""
        return [
            "design",
            *(["offset"] if self._terms.offsets else []),
            *self._terms.additions,
            *(name for part in self._parts for name in part.argument_names),
            *(self.imputation.column_names if self.imputation else ()),
        ]

    def arguments(
        self, values: Values, tables: list[pd.DataFrame], kept: np.ndarray, refuse: Refuse
    ) -> dict[str, Any]:
        """All but the family's. See `Grouping.arguments` for ``tables``."""
        terms = self._terms
        values = dict(values)
        for node in self._quantities:
            if node not in values:
                own = self._variables.values(node, values).expand_as(values[ONES])
                gaps = [values[Name(name)].isnan() for name in columns_in([node])]
                is_gap = torch.stack(gaps).any(0) if gaps else False
                refuse(~(own.isfinite() | is_gap), f"{node} is not a finite number")
                values[node] = own
        arguments: dict[str, Any] = {"design": self._ready.matrix(values)}
        if terms.offsets:
            arguments["offset"] = sum(self._variables.values(n, values) for n in terms.offsets)
        for name, node in terms.additions.items():
            own = arguments[name] = self._variables.values(node, values).expand_as(values[ONES])
            refuse(own < 0, f"{name}({node}) is negative")
            if name == "trials":
                refuse(own != own.round(), f"{name}({node}) is not a whole number")
        for part in self._parts:
            arguments |= part.arguments(values, tables, kept)
        return arguments | (self.imputation.arguments(values) if self.imputation else {})

    def run(self, data: Mapping[str, Any]) -> None:
        # The shared sites come first, so the server can stop before it meets made-up rows.
        coefficients = self.coefficients.sample()
        scales = [[effects.sample_shared(data) for effects in own] for own in self._effects]
        shared = self.family.sample_shared()
        rows = pyro.plate(ROWS, len(data["design"]))
        values: Values = {}
        if self.imputation:
            values = self.imputation.filled(self.imputation.sample_shared(), data, rows)
        predictor = self._fixed(coefficients, data, values)
        added = [
            [part.contribution(own, data, values) for part, own in zip(*pair, strict=True)]
            for pair in zip(self._effects, scales, strict=True)
        ]
        offset = [data["offset"]] if "offset" in data else []
        if len(added) == 1:
            predictor = sum(added[0] + offset, predictor)
        elif added[0] or offset:
            each = [
                sum(own + offset, fixed)
                for own, fixed in zip(added, predictor.unbind(-1), strict=True)
            ]
            predictor = torch.stack(each, -1)
        self.family.observe(predictor, shared, data, rows)

    def _fixed(self, coefficients: Tensor, data: Mapping[str, Any], values: Values) -> Tensor:
        by_column = coefficients.T if coefficients.dim() > 1 else coefficients
        if not self._latent.blocks:
            return data["design"] @ by_column
        ready, latent = (by_column[places] for places in self._places)
        return data["design"] @ ready + self._latent.matrix(values) @ latent

    def report(self, shared: Mapping[str, Tensor]) -> dict[str, Tensor]:
        report, intercept = self.coefficients.report(shared)
        report |= self.family.report(shared, intercept)
        for effects in (effects for own in self._effects for effects in own):
            report |= effects.report_scales(shared)
        for effects in self.groups:
            if not effects.rows.group.is_local:
                report |= effects.report_effects(shared)
        return report
