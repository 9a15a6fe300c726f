"""The argument ``at``: columns that are set to one value in every row."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrofed.dictionary.entries import Columns, Entry, Labels, Number
from pyrofed.errors import DataError, SettingsError, require
from pyrofed.formulas.model import Formula
from pyrofed.io.model_source import loaded_source
from pyrofed.io.records import map_tensors
from pyrofed.model.forward.observations import is_factor
from pyrofed.model.inputs.arrays import widened
from pyrofed.model.inputs.data import Bound, Model
from pyrofed.model.inputs.signature import layers
from pyrofed.model.inputs.tabular import tabular
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.sites import ModelSite, Role
from pyrofed.model.validation.made_up import Form

#: Column → its value, or a vector of the values that it takes in turn.
Grid = dict[str, Tensor]
#: An argument, and for a matrix the place of the column in each of its rows.
Place = tuple[str, tuple[int, ...]]


def grid_of(at: Mapping[str, Any] | None, prior: Prior) -> Grid:
    """The user's ``at``, checked and as numbers."""
    require(
        at is None or isinstance(at, Mapping),
        "`at` must be a mapping from a column to its value, or to a list of values.",
    )
    formula = formula_of(prior.model)
    at = at or {}
    if formula is not None:
        for name in formula.kind.needed(formula.kind.terms):
            require(name in at, f"`at` must set {name!r}, the time by which the risk is taken.")
    declared = declared_columns(prior.model)
    grid = {}
    for name, given in at.items():
        require_settable(name, prior)
        grid[name] = coded_setting(name, given, declared.get(name))
    return grid


def coded_setting(name: str, given: Any, entry: Entry | None) -> Tensor:
    return _numbers(name, given if entry is None else _codes(name, given, entry))


def require_settable(name: str, prior: Prior) -> None:
    formula = formula_of(prior.model)
    outcomes = [key for key, site in prior.sites.items() if _is_outcome(site)]
    require([name] != outcomes, f"{name!r} is the outcome, which `at` cannot set.")
    known = formula.predictors if formula else list(column_places(prior.specification.forms))
    require(name in known, f"`at` names {name!r}, but the model's columns are {known[:30]}.")
    require(
        not isinstance(declared_columns(prior.model).get(name), Labels),
        f"The groups in {name!r} differ between clients, so `at` cannot set it.",
    )


def formula_of(model: Model) -> Formula | None:
    inner = tabular(model)
    return inner if isinstance(inner, Formula) else None


def _is_outcome(site: ModelSite) -> bool:
    return site.role is Role.OBSERVED and not is_factor(site)


def declared_columns(model: Model) -> Columns:
    """The entries of the columns that reach a model as the data dictionary codes them."""
    if formula := formula_of(model):
        return formula.columns
    source = loaded_source(layers(model))
    return {} if source is None else source.columns


def _codes(name: str, given: Any, entry: Entry) -> np.ndarray:
    if isinstance(entry, Number):
        # A range is that of the rows, which a question may go beyond.
        entry = Number(unit=entry.unit)
    cells = np.array(given.cpu() if torch.is_tensor(given) else given, object)
    codes = entry.codes(pd.Series(cells.ravel()).infer_objects())
    require(
        bool(np.isfinite(codes).all()), f"In `at`, {name!r} must be {entry.allowed}, not {given!r}."
    )
    return codes.reshape(cells.shape)


def _numbers(name: str, given: Any) -> Tensor:
    problem = f"`at` must give {name!r} a finite number, or a list of them, not {given!r}."
    try:
        values = torch.tensor(np.array(given.cpu() if torch.is_tensor(given) else given, float))
    except (TypeError, ValueError):
        raise SettingsError(problem) from None
    require(values.dim() <= 1 and values.numel() > 0 and bool(values.isfinite().all()), problem)
    return values


def column_places(forms: Mapping[str, Any]) -> dict[str, Place]:
    """Arguments with one number for each row or client, and the columns of matrices."""
    places: dict[str, Place] = {}
    for key, form in forms.items():
        if not isinstance(form, Form) or form.kind not in ("float", "int", "bool"):
            continue
        if form.shape in ((), (None,)):
            places[key] = key, ()
        elif len(form.shape) == 2 and form.shape[0] is None:
            names = form.columns or [f"{key}[{index}]" for index in range(form.shape[1] or 0)]
            for index, name in enumerate(names):
                places.setdefault(name, (key, (index,)))
    return places


def column_values(bound: Bound, table: Any, forms: Mapping[str, Any]) -> dict[str, Tensor]:
    """A client's columns as numbers, in the rows of the fit. ``table`` is its data as it came."""
    if formula := formula_of(bound.model):
        coded = formula.coded(table, bound.owner)
        return {name: torch.tensor(codes) for name, codes in coded.values.items()}
    return {
        name: (bound.tensors[key][:, index[0]] if index else bound.tensors[key]).double()
        for name, (key, index) in column_places(forms).items()
        if key in bound.tensors
    }


def grid_shape(grid: Grid) -> tuple[int, ...]:
    return tuple(len(values) for values in grid.values() if values.dim())


def each_setting(bound: Bound, table: Any, grid: Grid, forms: Mapping[str, Any]) -> Iterator[Bound]:
    """The client with its columns set to each combination, the last column changing fastest.

    A formula works its arguments out again from ``table``, the client's data as it came.
    """
    formula = formula_of(bound.model)
    places = column_places(forms)
    for values in itertools.product(*(values.flatten() for values in grid.values())):
        changed = bound
        if formula is not None:
            codes = dict(zip(grid, map(float, values), strict=True))
            arguments = formula.arguments_at(table, bound.owner, codes)
            changed = bound.given(map_tensors(widened, arguments))
        else:
            for name, value in zip(grid, values, strict=True):
                changed = _with_column(changed, name, places.get(name, (name, ())), value)
        yield changed


def _with_column(bound: Bound, name: str, place: Place, value: Tensor) -> Bound:
    key, index = place
    if key not in bound.tensors:
        raise DataError(f"`at` sets {name!r}, which the data of {bound.owner} lacks.")
    argument = bound.tensors[key]
    # Ages that came as whole numbers can still be set to 62.5.
    fits = bool(value.to(argument.dtype) == value)
    changed = argument.to(argument.dtype if fits else torch.float64, copy=True)
    changed[(..., index[0]) if index else ...] = value
    return bound.given({key: changed})
