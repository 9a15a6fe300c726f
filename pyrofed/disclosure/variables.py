"""The values that a census looks at one by one: the columns of the arguments, and the outcomes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrofed.disclosure.row_terms import RowTerms
from pyrofed.gaussians.noise import normals
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.program import with_role
from pyrofed.model.runs.sites import ModelSite, Role, with_trailing
from pyrofed.model.validation.made_up import Form

#: An argument with more columns, such as a large image, is not looked at column by column.
MOST_COLUMNS = 4096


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
            shape = [size or 0 for size in form.shape[1:]]
            for index in np.ndindex(*shape) if math.prod(shape) <= MOST_COLUMNS else ():
                name = f"{key}[{','.join(map(str, index))}]" if index else key
                columns[name] = Column(key, index, form.columns[index[0]] if form.columns else name)
    return columns


def outcomes_in(prior: Prior, forms: dict[str, Any]) -> dict[str, int]:
    """Observed site → its number of classes, or 0, on made-up arguments of these forms."""
    if forms != prior.specification.forms:
        prior = Prior(prior.model, replace(prior.specification, forms=forms))
    return {name: _classes(site) for name, site in with_role(prior.sites, Role.OBSERVED).items()}


def _classes(site: ModelSite) -> int:
    fn = site.unwrapped()[0]
    return fn.param_shape[-1] if isinstance(fn, torch.distributions.Categorical) else 0


def usual_value(values: Tensor, enough: int) -> Tensor:
    """The most common, and the least in a tie, if fewer than ``enough`` rows have another.

    Otherwise it is any of them. Such a value would fill most of the first 2 × ``enough`` rows.
    """
    distinct, counts = np.unique(values[: 2 * enough].detach().cpu().numpy(), return_counts=True)
    return values.new_tensor(distinct[counts.argmax()].item())


def values_in_fit(terms: RowTerms, column: Column, taking_part: Tensor, enough: int) -> Tensor:
    """The column in the rows that take part. Empty if no sum sets its few unusual rows apart."""
    values = column.of(terms)
    kept = taking_part & ~values.isnan()
    if not kept.any():
        return values[kept]
    usual = usual_value(values[kept], enough)
    (unusual,) = (kept & (values != usual)).nonzero().T
    if 0 < len(unusual) < enough:
        with suppress(Exception):  # a model may not run on a few of its rows
            few = terms.take(unusual)
            ordinary = column.replaced(few, usual)
            if _have_same_terms(few, ordinary) or _differ_by_offset(few, ordinary):
                return values[:0]
    return values[kept]


def _have_same_terms(one: RowTerms, other: RowTerms) -> bool:
    others = other.terms(other.theta)
    return all(term.equal(others[name]) for name, term in one.terms(one.theta).items())


def _differ_by_offset(one: RowTerms, other: RowTerms) -> bool:
    """An exposure, a weight or a known error has the same effect whatever the shared values."""
    points = one.theta, one.theta + 0.1 * normals(one.theta.shape, seed=0)
    runs = [_parts(terms, theta) for theta in points for terms in (one, other)]
    is_changed = False
    for parts in zip(*runs, strict=True):
        a, b, c, d = (tensor.double() for _, tensor in parts)
        if a.equal(b) and c.equal(d):
            continue
        is_outcome = parts[0][0]
        is_shifted = torch.allclose(a - b, c - d, rtol=1e-6, atol=0)
        is_scaled = torch.allclose(a / b - 1, c / d - 1, rtol=1e-6, atol=0)
        if is_outcome or not (is_shifted or is_scaled):
            return False
        is_changed = True
    return is_changed


def _parts(terms: RowTerms, theta: Tensor) -> Iterator[tuple[bool, Tensor]]:
    """Each tensor that makes up an observed site, and whether it says what was observed."""
    for site in with_role(terms.sites(theta), Role.OBSERVED).values():
        fn, _, mask = site.unwrapped()
        yield from ((True, site.value), (True, torch.as_tensor(mask)))
        yield False, torch.as_tensor(site.scale())
        while fn is not None:
            yield from ((False, part) for part in vars(fn).values() if isinstance(part, Tensor))
            fn = getattr(fn, "base_dist", None)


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
