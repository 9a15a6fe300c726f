"""A formula as data, and what must be learnt from the clients where that leaves something open."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd
import torch

from pyrofed.dictionary.coding import Coded, code_columns, require_missing_choice
from pyrofed.dictionary.documents import columns_as_data, columns_from_data
from pyrofed.dictionary.entries import Binary, Entry, Labels, Levels, Number
from pyrofed.dictionary.inference import complete_columns
from pyrofed.errors import DataError, SettingsError, require
from pyrofed.formulas.catalogue import family_named
from pyrofed.formulas.design import ONES
from pyrofed.formulas.expressions import Values, evaluate, parts
from pyrofed.formulas.family import Family
from pyrofed.formulas.imputation import modelled
from pyrofed.formulas.priors import Law
from pyrofed.formulas.spreads import Spread, declared_spread, pooled_spread
from pyrofed.formulas.syntax import Name, Node
from pyrofed.formulas.terms import Terms, columns_in, read_terms
from pyrofed.formulas.variables import quantity_of


@dataclass(frozen=True)
class Specification:
    text: str
    family: str
    columns: dict[str, Entry]
    priors: dict[str, Law]
    missing: str
    #: The columns to impute. None if they are to be those that have gaps.
    impute: tuple[str, ...] | None
    #: A quantity → its figures over all clients' rows, if the dictionary does not bound it.
    pooled: dict[str, Spread] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_missing_choice(self.missing)
        terms = self.terms
        for name in terms.additions:
            require(name in self.kind.additions, f"The {self.family} family takes no {name}(...).")
        computed = [*map(quantity_of, terms.variables), *self.kind.quantities(terms)]
        for node in [*computed, *terms.offsets, *terms.additions.values()]:
            list(parts(node))
        for node in computed:
            require(bool(columns_in([node])), f"{node} names no column.")
        require(
            not self.impute or "weights" not in terms.additions,
            "Weights cannot be combined with imputation. Repeat the rows, or drop incomplete ones.",
        )
        for name in self.impute or ():
            require(
                name in self.imputable,
                f"{name!r} cannot be imputed: of these columns, only {self.imputable} can.",
            )

    @cached_property
    def kind(self) -> type[Family]:
        return family_named(self.family)

    @cached_property
    def terms(self) -> Terms:
        return read_terms(self.text, self.kind.specials)

    @cached_property
    def imputable(self) -> list[str]:
        """The covariates that serve as nothing else."""
        others = replace(self.terms, fixed=(), smooths=())
        groups = tuple(replace(group, terms=()) for group in others.groups)
        fixed = replace(others, groups=groups).columns
        return [name for name in self.terms.covariates if name not in fixed]

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """Of the formula's columns, as far as they are known. A client's own groups need none."""
        terms = self.terms
        others = replace(terms, groups=tuple(g for g in terms.groups if not g.is_local)).columns
        own = {name: Labels() for name in terms.columns if name not in others + terms.covariates}
        known = own | self.columns
        entries = {name: known[name] for name in terms.columns if name in known}
        for name in terms.factors & entries.keys():
            entry = entries[name]
            require(
                isinstance(entry, Levels | Binary),
                f"The formula uses {name!r} as a factor, so declare its `Levels`.",
            )
        return entries

    @cached_property
    def _measures(self) -> list[Node]:
        terms = self.terms
        nodes = [*map(quantity_of, terms.variables), *terms.offsets, *self.kind.measures(terms)]
        if self.impute:
            nodes += [node for part in modelled(terms, self.impute) for node in part]
        return [
            node
            for node in dict.fromkeys(nodes)
            if not (isinstance(node, Name) and isinstance(self.entries.get(node.text), Levels))
            or node not in (*terms.variables, terms.outcome)
        ]

    @cached_property
    def spreads(self) -> dict[Node, Spread]:
        """As far as they are known."""
        known = {
            node: self.pooled.get(str(node)) or declared_spread(node, self.entries)
            for node in self._measures
        }
        return {node: spread for node, spread in known.items() if spread is not None}

    @property
    def lacking(self) -> str | None:
        """What to declare so that the model needs no look at the clients' rows."""
        if names := [name for name in self.terms.columns if name not in self.entries]:
            return f"declare {', '.join(map(repr, names))} in `columns`"
        if self.impute is None:
            return "list the columns that may have gaps in `impute`"
        unbounded = columns_in(node for node in self._measures if node not in self.spreads)
        if unbounded:
            return f"declare both ends of the range of {', '.join(map(repr, unbounded))}"
        return None

    def coded(self, table: pd.DataFrame, owner: str) -> Coded:
        imputed = self.imputable if self.impute is None else self.impute
        complete = [name for name in self.entries if name not in imputed]
        return code_columns(table, self.entries, self.missing, owner, complete)

    def learnt(self, tables: Mapping[str, pd.DataFrame]) -> tuple[Specification, dict[str, Coded]]:
        """With nothing `lacking`, and each client's checked columns."""
        known = self._with_columns(tables)
        coded = {name: known.coded(table, f"client {name!r}") for name, table in tables.items()}
        if known.impute is None:
            gaps = {name for own in coded.values() for name in own.gaps}
            known = replace(known, impute=tuple(name for name in known.imputable if name in gaps))
        values = [values_of(own) for own in coded.values()]
        pooled = {
            str(node): pooled_spread(node, (evaluate(node, own, known.entries) for own in values))
            for node in known._measures
            if node not in known.spreads
        }
        return (replace(known, pooled=known.pooled | pooled) if pooled else known), coded

    def _with_columns(self, tables: Mapping[str, pd.DataFrame]) -> Specification:
        terms = self.terms
        factors = {*terms.factors, *(name for group in terms.groups for name in group.by)}
        outcomes = columns_in([terms.outcome])
        if self.kind.has_levels:
            factors |= {*outcomes}
        # Counts and weights have no unit to compare, and may well differ with a client's size.
        counts = columns_in([*terms.additions.values(), *[terms.outcome] * self.kind.counts])
        compared = [
            name for name in terms.columns if name not in counts or name in terms.covariates
        ]
        inferred = dict.fromkeys(counts, Number()) | complete_columns(
            tables, compared, self.entries, factors
        )
        added = {name: entry for name, entry in inferred.items() if name not in self.entries}
        for name, entry in added.items():
            # New rows may lie outside what the fitted ones span.
            is_amount = isinstance(entry, Binary) and name not in terms.covariates
            if isinstance(entry, Number) or is_amount:
                added[name] = Number()
            if self.kind.is_ordered and name in outcomes:
                _require_order(name, entry, tables)
        return replace(self, columns=self.columns | added) if added else self

    def as_data(self) -> dict[str, Any]:
        """Only what JSON can hold."""
        return {
            "formula": self.text,
            "family": self.family,
            "columns": columns_as_data(self.columns),
            "priors": {name: prior.text() for name, prior in self.priors.items()},
            "missing": self.missing,
            "impute": None if self.impute is None else list(self.impute),
            "pooled": {name: list(astuple(spread)) for name, spread in self.pooled.items()},
        }

    @classmethod
    def from_data(cls, data: Any) -> Specification:
        try:
            json.dumps(data, allow_nan=False)
            pooled = {name: Spread(*map(float, own)) for name, own in data["pooled"].items()}
            require(all(own.sd > 0 for own in pooled.values()), "A pooled sd must be positive.")
            return cls(
                data["formula"],
                data["family"],
                columns_from_data(data["columns"]),
                {name: Law.read(prior, name) for name, prior in data["priors"].items()},
                data["missing"],
                None if data["impute"] is None else tuple(data["impute"]),
                pooled,
            )
        except SettingsError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            raise SettingsError("This is not a formula as `as_data` writes one.") from None


def values_of(coded: Coded) -> Values:
    """They share memory with ``coded``, which shares none with the user's table."""
    values: dict[Node, torch.Tensor] = {
        Name(name): torch.from_numpy(own) for name, own in coded.values.items()
    }
    values[ONES] = torch.ones(int(coded.kept.sum()), dtype=torch.float64, device="cpu")
    return values


def _require_order(name: str, entry: Entry, tables: Mapping[str, pd.DataFrame]) -> None:
    levels = getattr(entry, "levels", ())
    is_listed = any(
        name in table and isinstance(table[name].dtype, pd.CategoricalDtype)
        for table in tables.values()
    )
    if len(levels) > 2 and any(isinstance(level, str) for level in levels) and not is_listed:
        raise DataError(
            f"The outcome {name!r} is text, so its order is unknown. Declare its `Levels` in "
            "`columns`, from the lowest to the highest."
        )
