"""The values that a census looks at one by one: the columns of the arguments, and the outcomes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrofed.disclosure.row_terms import RowTerms
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.program import with_role
from pyrofed.model.runs.sites import ModelSite, Role, with_trailing
from pyrofed.model.validation.made_up import Form


@dataclass(frozen=True)
class Column:
    """One column of an argument that holds rows."""

    key: str
    index: tuple[int, ...]
    #: As a person knows it: its name in a matrix, if it has one.
    label: str

    def of(self, terms: RowTerms) -> Tensor:
        return terms.bound.arguments[self.key][:, *self.index]

    def replaced(self, terms: RowTerms, values: Tensor) -> RowTerms:
        argument = terms.bound.arguments[self.key].clone()
        argument[:, *self.index] = values
        return terms.given(self.key, argument)


def columns_in(forms: Mapping[str, Any]) -> dict[str, Column]:
    """By the names that `describe` gives them."""
    columns = {}
    for key, form in forms.items():
        if isinstance(form, Form) and form.shape[:1] == (None,):
            for index in np.ndindex(*(size or 0 for size in form.shape[1:])):
                name = f"{key}[{','.join(map(str, index))}]" if index else key
                columns[name] = Column(key, index, form.columns[index[0]] if form.columns else name)
    return columns


def outcomes_in(prior: Prior) -> dict[str, int]:
    """Observed site → its number of classes, or 0. Made-up arguments give these, so all agree."""
    sites = with_role(prior.sites, Role.OBSERVED)
    return {
        name: _classes(site)
        for name, site in sites.items()
        if name not in prior.specification.factors
    }


def _classes(site: ModelSite) -> int:
    fn = site.unwrapped()[0]
    return fn.param_shape[-1] if isinstance(fn, torch.distributions.Categorical) else 0


def values_in_fit(terms: RowTerms, column: Column, taking_part: Tensor, enough: int) -> Tensor:
    """The column in the rows that take part. Empty if its few unusual values change no term."""
    values = column.of(terms)
    kept = taking_part & ~values.isnan()
    if not kept.any():
        return values[kept]
    usual = values[kept].mode().values
    (unusual,) = (kept & (values != usual)).nonzero().T
    if 0 < len(unusual) < enough:
        with suppress(Exception):  # a model may not run on a few of its rows
            few = terms.take(unusual)
            before = few.terms(terms.theta)
            after = column.replaced(few, usual).terms(terms.theta)
            if all(term.equal(after[name]) for name, term in before.items()):
                return values[:0]
    return values[kept]


def outcome_values(site: ModelSite | None, classes: int, taking_part: Tensor) -> Iterator[Tensor]:
    """Whether each row has this outcome, its values, and whether they are of each class."""
    if site is None or not (terms := site.log_prob()).dim():
        yield from [torch.zeros(0)] * (2 + classes)
        return
    fn, _, mask = site.unwrapped()
    shape = torch.broadcast_shapes(terms.shape, torch.as_tensor(mask).shape)
    shown = torch.as_tensor(mask).expand(shape)
    rows = len(taking_part)
    if rows in shape:
        yield shown.movedim(shape.index(rows), 0).reshape(rows, -1).any(1)[taking_part]
    else:  # the model has picked its rows by indexing
        yield torch.arange(max(math.prod(shape), int(taking_part.sum()))) < shown.sum()
    values, shown = torch.broadcast_tensors(site.value, with_trailing(shown, len(fn.event_shape)))
    yield values[shown]
    yield from (values[shown] == level for level in range(classes))
