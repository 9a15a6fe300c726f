"""Made-up arguments, on which a model shows the parts of it that depend on no data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyrofed.gaussians.noise import uniforms
from pyrofed.io.records import map_tensors, record
from pyrofed.model.inputs.columns import ColumnNames, parts_of
from pyrofed.model.inputs.data import Arguments, Bound
from pyrofed.model.inputs.signature import Signature
from pyrofed.model.runs.rows import Rows

#: (rows, float value, integer value). They differ widely, so that dependence on data shows.
VARIANTS = ((2, 1.0, 1), (3, 0.0, 0), (5, 1000.0, 2))
_DTYPES = {"float": torch.float64, "int": torch.int64, "bool": torch.bool}


@record("Form")
class Form:
    """All that a client reports about one argument."""

    #: "float", "int" or "bool" for a tensor; otherwise "count", "number", "text" or "other".
    kind: str
    #: A tensor's shape, with None for an axis of rows.
    shape: tuple[int | None, ...] = ()
    #: The names along the last axis, if it came as a DataFrame.
    columns: tuple[str, ...] = ()


def forms(bound: Bound, rows: Rows) -> dict[str, Any]:
    """Argument → its `Form`, or a dict or tuple of forms for a container."""
    described = {key: _form(key, value, bound.columns) for key, value in bound.arguments.items()}
    for key in rows.arguments:
        described[key] = replace(described[key], shape=(None, *described[key].shape[1:]))
    return {**described, **dict.fromkeys(rows.counts, Form("count"))}


def columns_of(described: Arguments) -> ColumnNames:
    """The inverse of what `forms` does with `Bound.columns`."""
    columns: ColumnNames = {}
    for key, form in described.items():
        if isinstance(form, Form) and form.columns:
            columns[key] = form.columns
        columns |= columns_of(dict(parts_of(key, form)))
    return columns


def rows_of(bound: Bound, described: Arguments) -> Rows:
    """The arguments that hold or count rows, according to the forms from the fit."""
    known = {key: form for key, form in described.items() if isinstance(form, Form)}
    return Rows(
        tuple(key for key in bound.tensors if key in known and known[key].shape[:1] == (None,)),
        tuple(key for key in bound.arguments if known.get(key) == Form("count")),
    )


def _form(key: str, value: Any, columns: ColumnNames) -> Any:
    if isinstance(value, Tensor):
        kind = next((name for name, dtype in _DTYPES.items() if dtype == value.dtype), "int")
        return Form(kind, tuple(value.shape), columns.get(key, ()))
    if type(value) in (dict, list, tuple):
        items = [_form(place, item, columns) for place, item in parts_of(key, value)]
        return dict(zip(value, items, strict=True)) if type(value) is dict else tuple(items)
    if isinstance(value, int | float):
        return Form("number")
    return Form("text" if isinstance(value, str) else "other")


def _make_up(form: Any, variant: int) -> Any:
    """Arguments of the given forms."""
    if isinstance(form, dict):
        return {key: _make_up(item, variant) for key, item in form.items()}
    if isinstance(form, tuple):
        return tuple(_make_up(item, variant) for item in form)
    rows, real, integer = VARIANTS[variant]
    if form.kind not in _DTYPES:
        return {"count": rows, "number": integer + 1, "text": "", "other": None}[form.kind]
    shape = tuple(rows if size is None else size for size in form.shape)
    if form.kind == "float" and real > 1:
        return real * uniforms(shape, seed=0)
    return torch.full(shape, real if form.kind == "float" else integer).to(_DTYPES[form.kind])


def variants(bound: Bound, described: Arguments) -> list[Bound]:
    """The model on each variant of made-up arguments."""
    return [replace(bound, arguments=_make_up(described, v)) for v in range(len(VARIANTS))]


def forms_for(bound: Bound, described: Arguments) -> Arguments:
    """Another model's forms, less what this one does not take, plus a column for each it lacks."""
    signature = Signature.of(bound.model)
    kept = signature.select(described)
    return kept | dict.fromkeys(signature.missing(kept, bound.constants), Form("float", (None,)))


def wave(count: int, phase: int) -> Tensor:
    """Fixed numbers in (0, 1) that look random, and so match no pattern in a model."""
    return 0.5 + 0.49 * (2.4 * torch.arange(count) + 1.7 * phase).sin()


def varied(bound: Bound) -> Iterator[Bound]:
    """Four variants whose values vary: as proportions, zeros and ones, counts, and either sign.

    Saved results depend on these exact values.
    """
    for scale, shift, whole in ((1, 0, False), (2, 0, True), (30, 1, True), (6, -3, False)):
        phases = itertools.count()

        def fill(
            tensor: Tensor, spread: Any = (scale, shift, whole), phases: Any = phases
        ) -> Tensor:
            scale, shift, whole = spread if tensor.is_floating_point() else (2, 0, True)
            values = scale * wave(tensor.numel(), next(phases)).view(tensor.shape) + shift
            return (values.floor() if whole else values).to(tensor.dtype)

        ordered = map_tensors(fill, dict(sorted(bound.arguments.items())))
        yield replace(bound, arguments={key: ordered[key] for key in bound.arguments})


def swept(bound: Bound, described: Arguments, values: int, most: int) -> Iterator[Bound]:
    """Variants in which one argument runs through whole numbers, or through many magnitudes.

    The others hold zeros and ones. Saved results depend on these exact values.
    """
    with_rows = {
        key: form
        for key, form in sorted(described.items())
        if isinstance(form, Form) and form.shape[:1] == (None,)
    }
    width = sum(math.prod(size or 1 for size in form.shape) for form in with_rows.values())
    rows = max(2, min(values, most // max(1, width)))
    usual = _make_up(described, 0) | {k: rows for k, f in described.items() if f == Form("count")}
    for phase, (key, form) in enumerate(with_rows.items()):
        shape = [size or rows for size in form.shape]
        usual[key] = wave(math.prod(shape), phase).view(shape).round().to(_DTYPES[form.kind])
    whole = torch.arange(rows)
    magnitudes = torch.logspace(-3, 5, rows)
    for key, form in with_rows.items():
        for column in {"int": [whole], "float": [whole, magnitudes]}.get(form.kind, []):
            filled = column.view(-1, *[1] * (len(form.shape) - 1)).expand_as(usual[key])
            yield replace(bound, arguments=usual | {key: filled.to(usual[key].dtype)})
