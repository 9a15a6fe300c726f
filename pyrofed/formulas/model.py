"""`formula`, and the model that it makes."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrofed.dictionary.coding import Coded, note_gaps
from pyrofed.dictionary.entries import Columns, Entry, checked_columns
from pyrofed.errors import SettingsError, require
from pyrofed.formulas.catalogue import family_named
from pyrofed.formulas.client_rows import as_table, coded_anew, predictors_of, row_name
from pyrofed.formulas.design import ONES
from pyrofed.formulas.family import Family, refusal
from pyrofed.formulas.priors import Law, Priors
from pyrofed.formulas.regression import Regression
from pyrofed.formulas.specification import Specification, values_of
from pyrofed.formulas.terms import columns_in
from pyrofed.formulas.variables import Variables
from pyrofed.model.inputs.clients import Client, named_clients
from pyrofed.model.inputs.remote import Remote
from pyrofed.model.inputs.roster import Roster
from pyrofed.model.inputs.tabular import Beside, TabularModel


def formula(
    text: str,
    family: str = "gaussian",
    columns: Columns | None = None,
    priors: Mapping[str, Any] | None = None,
    *,
    missing: str = "refuse",
    impute: Iterable[str] | str | None = None,
) -> Formula:
    """A regression model, such as ``"died ~ arm * age + (1 | client)"``, for clients' DataFrames.

    Args:
        text: The outcome and the terms, as in lme4 and brms. It can name only columns and a fixed
            list of functions, and is never run as code.
        family: "gaussian", "student", "bernoulli", "binomial", "poisson", "negative_binomial",
            "gamma", "beta", "ordinal", "categorical" or "cox".
        columns: The data dictionary. What it leaves open comes from all clients' rows, which a
            study cannot look at.
        priors: A parameter or a term → its prior, as a Pyro distribution or as text such as
            ``"Normal(0, 1)"`` or ``"horseshoe"``. The others get weak priors on the data's scale.
        missing: "refuse" stops at a missing value, "drop" fits the complete rows and counts the
            others, and "impute" models the covariates that have gaps jointly with the outcome.
        impute: The covariates to impute, which implies ``missing="impute"``. A study needs them
            listed. Rows with a gap in another column are left out and counted.
    """
    require(
        priors is None or isinstance(priors, Mapping),
        "`priors` must be a mapping from a parameter's name to its prior.",
    )
    listed = None if impute is None else (impute,) if isinstance(impute, str) else tuple(impute)
    if listed:
        require(missing != "drop", 'Choose either missing="drop" or `impute`.')
        missing = "impute" if missing == "refuse" else missing
    specification = Specification(
        text,
        family_named(family).name,
        checked_columns({} if columns is None else columns),
        {str(name): Law.read(prior, name) for name, prior in (priors or {}).items()},
        missing,
        listed if missing == "impute" else (),
    )
    return Formula(specification)


@dataclass(frozen=True, eq=False)
class _Checked:
    """A client's table with its coded columns, so that a fit codes them only once."""

    table: pd.DataFrame
    coded: Coded


class Formula(TabularModel):
    """The Pyro model that `formula` makes. Call it on the `arguments` of a table."""

    def __init__(self, specification: Specification, notes: Iterable[str] = ()) -> None:
        self._specification = specification
        self.notes = tuple(notes)
        self.__name__ = specification.text
        #: What to declare so that it needs no look at the clients' rows. None if nothing.
        with _on_the_cpu():
            self.lacking = specification.lacking
        if self.lacking is not None:
            return
        regression = self._regression
        kind = inspect.Parameter.KEYWORD_ONLY
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(name, kind) for name in regression.argument_names]
            + [inspect.Parameter(n, kind, default=None) for n in regression.family.argument_names]
        )
        self.local = regression.local
        self.coupled_rows = regression.family.coupled_rows
        self.outcome = regression.family.outcome
        self.covariate_sites = regression.imputation.observed if regression.imputation else ()
        self.column_names = regression.column_names
        self.labels = {
            name: {0: effects.rows.labels}
            for effects in regression.groups
            for name in effects.names
            if effects.rows.group.by and effects.rows.labels
        }

    @cached_property
    def _regression(self) -> Regression:
        specification = self._specification
        if self.lacking is not None:
            raise SettingsError(
                f"This formula takes levels or scales from the clients' rows. "
                f"Either {self.lacking}, or use `model.for_clients(clients)` or a result's `model`."
            )
        variables = Variables(specification.entries, specification.spreads)
        imputed = specification.impute or ()
        priors = Priors(specification.priors)
        with _on_the_cpu():
            return Regression(specification.terms, specification.kind, variables, imputed, priors)

    def __call__(self, **arguments: Any) -> None:
        self._regression.run(arguments)

    def __repr__(self) -> str:
        return f"formula({self.text!r}, family={self.family!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula.from_data, (self.as_data(),)

    @property
    def text(self) -> str:
        return self._specification.text

    @property
    def family(self) -> str:
        return self._specification.family

    @property
    def kind(self) -> Family:
        return self._regression.family

    @property
    def link(self) -> str:
        """The name of its link function: identity, log or logit."""
        return self._specification.kind.link

    @property
    def missing(self) -> str:
        return self._specification.missing

    @property
    def columns(self) -> dict[str, Entry]:
        """The dictionary's entries for the columns that the formula reads."""
        return dict(self._specification.entries)

    @property
    def coefficients(self) -> list[str]:
        """The names of the fixed terms' coefficients."""
        return list(self._regression.coefficients.names)

    @property
    def priors(self) -> pd.Series:
        """Each parameter's prior. One that says "centred" holds at the other variables' centres."""
        return pd.Series(self._regression.priors, name="prior")

    def as_data(self) -> dict[str, Any]:
        """Texts, numbers, lists and dicts, from which `from_data` makes the same model."""
        return self._specification.as_data()

    @classmethod
    def from_data(cls, data: Any, notes: Iterable[str] = ()) -> Formula:
        """Safe for a stranger's data: it runs no code of theirs."""
        return cls(Specification.from_data(data), notes)

    def like(self, other: Formula) -> Formula:
        """This formula, with what it leaves open taken from another."""
        own, known = self._specification, other._specification
        impute = known.impute if own.impute is None else own.impute
        columns, pooled = known.columns | own.columns, known.pooled | own.pooled
        return Formula(replace(own, columns=columns, impute=impute, pooled=pooled), other.notes)

    def with_priors(self, priors: Mapping[str, Any]) -> Formula:
        """This formula, with these priors beside or in place of those that it was given."""
        laws = {str(name): Law.read(prior, name) for name, prior in priors.items()}
        known = self._specification
        return Formula(replace(known, priors={**known.priors, **laws}), self.notes)

    def difference_from(self, model: Any, priors: bool = True) -> str | None:
        """In words. What ``model`` leaves open does not count."""
        if not isinstance(model, Formula):
            return "which is a formula"
        own, other = self._specification, model._specification
        is_same = {
            "terms": own.terms == other.terms,
            "family": own.family == other.family,
            "columns": all(own.entries.get(n) == entry for n, entry in other.entries.items()),
            "priors": own.priors == other.priors or not priors,
            "missing values": own.missing == other.missing and other.impute in (None, own.impute),
        }
        return next((f"which differs in its {part}" for part in is_same if not is_same[part]), None)

    def for_clients(self, clients: Any) -> Formula:
        """This formula with the levels and scales that `fit` would take from these clients."""
        if isinstance(clients, Remote):
            require(
                self.lacking is None, f"A study cannot look at its sites' rows: {self.lacking}."
            )
            return self
        return self.meet(Roster(clients))[0]

    def meet(self, roster: Roster) -> tuple[Formula, dict[str, Client]]:
        """`for_clients`, and the clients with their columns checked. Gaps are counted here."""
        wanted = self._specification.terms.columns
        clients = {
            name: roster.loaded(name) for name in roster.clients if not _is_lazy(roster, name)
        }
        tables = {}
        for name in roster.clients:
            table = as_table((clients.get(name) or roster.loaded(name)).data, f"client {name!r}")
            tables[name] = table if name in clients else table.loc[:, table.columns.isin(wanted)]
        specification, coded = self._specification.learnt(tables)
        note_gaps(coded)
        rows = sum(len(own.kept) for own in coded.values())
        dropped = sum(own.dropped for own in coded.values())
        notes = [f"Left out {dropped:,} of {rows:,} rows as incomplete."] if dropped else []
        if specification.impute:
            notes.append(f"Missing values are imputed in {', '.join(specification.impute)}.")
        checked = {
            name: client if client.model else Client(_Checked(tables[name], coded[name]))
            for name, client in roster.clients.items()
        }
        return Formula(specification, notes), checked

    def count_gaps(self, clients: Any) -> None:
        """Warn if `arguments` leaves out any of these clients' rows."""
        if self.missing == "refuse":
            return
        coded = {
            name: self._specification.coded(
                as_table(c.data, f"client {name!r}"), f"client {name!r}"
            )
            for name, c in named_clients(clients).items()
        }
        if any(own.dropped for own in coded.values()):
            note_gaps(coded)

    def arguments(self, table: Any, owner: str = "the table", new: bool = False) -> dict[str, Any]:
        """The model's keyword arguments for some rows, such as its design matrix.

        Args:
            table: A DataFrame, or a mapping from a column's name to its values.
            owner: How errors refer to the table.
            new: Whether the rows are to be predicted. They then need no outcome and no weights,
                and none is left out.
        """
        regression = self._regression
        others = [as_table(table.other, owner)] if isinstance(table, Beside) else []
        table = table.rows if isinstance(table, Beside) else table
        if isinstance(table, _Checked):
            table, coded = table.table, table.coded
        else:
            table = as_table(table, owner)
            coded = (
                coded_anew(self._specification, table, owner)
                if new
                else self._specification.coded(table, owner)
            )
        values = dict(values_of(coded))
        terms = self._specification.terms
        weights = terms.additions.get("weights")
        if weights is not None and not {*columns_in([weights])} <= coded.values.keys():
            values[weights] = values[ONES]
        refuse = refusal(owner, lambda place: row_name(table, np.flatnonzero(coded.kept)[place]))
        with _on_the_cpu():
            arguments = regression.arguments(values, [table, *others], coded.kept, refuse)
            arguments |= regression.family.conditions(values, refuse)
            if {*columns_in([terms.outcome])} <= coded.values.keys():
                arguments |= regression.family.arguments(values, refuse)
        return arguments

    def coded(self, table: Any, owner: str) -> Coded:
        """A client's checked columns, in the rows that a fit uses."""
        return self._specification.coded(as_table(table, owner), owner)

    def arguments_at(self, table: Any, owner: str, codes: Mapping[str, float]) -> dict[str, Any]:
        """Those that predict the rows of a fit, with some `predictors` set to one code each."""
        coded = self.coded(table, owner)
        values = {name: coded.values[name] for name in self.predictors}
        values |= {name: np.full_like(values[name], code) for name, code in codes.items()}
        changed = _Checked(as_table(table, owner), replace(coded, values=values))
        return self.arguments(changed, owner)

    @property
    def predictors(self) -> list[str]:
        """The columns that a prediction needs."""
        return predictors_of(self._specification)

    def report(self, shared: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._regression.report(shared)

    def report_local(self, local: Mapping[str, Tensor]) -> dict[str, Tensor]:
        regression = self._regression
        report = {name: local[name] for name in regression.family.local if name in local}
        for effects in regression.groups:
            if effects.site in local:
                report |= effects.report_effects(local)
        return report


def _on_the_cpu() -> AbstractContextManager[Any]:
    """Tables are there. A fit moves the finished arguments to its own device."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def _is_lazy(roster: Roster, name: str) -> bool:
    return callable(roster.clients[name].data)
