"""One client's data, from the forms that users hold to a model's arguments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrofed.errors import DataError, SettingsError, require
from pyrofed.io.records import map_tensors
from pyrofed.model.inputs.arrays import ARRAYS, SMALL_INTEGERS, as_tensors, stacked, widened
from pyrofed.model.inputs.columns import (
    ColumnNames,
    column_names,
    in_order,
    require_same_row_order,
)
from pyrofed.model.inputs.precision import WideIntegers
from pyrofed.model.inputs.signature import NESTED, Model, Signature, root
from pyrofed.model.inputs.sources import RowSource
from pyrofed.model.inputs.tabular import tabular

#: Argument name → value. Positional arguments are named "0", "1" and so on, and the entries
#: of a dict argument "data/x", "data/y", so that their rows are found like any others.
Arguments = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Bound:
    """A model together with the arguments to call it on."""

    #: How errors refer to the data's owner, such as "client 'oslo'".
    owner: str
    model: Model
    arguments: Arguments
    constants: Arguments
    #: The types that the user's arrays came in.
    dtypes: frozenset[torch.dtype] = frozenset()
    columns: ColumnNames = field(default_factory=dict)
    #: The server's model and constants, if this client has a model of its own.
    common: Bound | None = None
    #: All of a fit's client's rows, if they are loaded on demand. ``arguments`` may be a sample.
    source: RowSource | None = None

    def call(self) -> None:
        named = _nested(self.arguments)
        positional = [named.pop(key) for key in list(named) if key.isdigit()]
        with nullcontext() if self.dtypes.isdisjoint(SMALL_INTEGERS) else WideIntegers():
            self.model(*positional, **named, **self.constants)

    @property
    def dtype(self) -> torch.dtype | None:
        """The widest floating-point type that the user's arrays came in, if any holds floats."""
        return next((d for d in (torch.float64, torch.float32) if d in self.dtypes), None)

    def loaded(self, index: np.ndarray) -> Bound:
        """With these rows of its ``source``."""
        assert self.source is not None
        return self._holding(self.source.take(index))

    def loaded_chunks(self, length: int) -> Iterator[Bound]:
        assert self.source is not None
        rows = np.arange(len(self.source))
        return (self.loaded(rows[first : first + length]) for first in rows[::length])

    def whole(self) -> Bound:
        """With all its rows."""
        return self if self.source is None else self._holding(self.source.for_fit())

    def _holding(self, data: Any) -> Bound:
        order = Order(list(self.arguments), self.columns)
        other = bind(self.owner, self.model, data, self.constants, order)
        return replace(self, arguments=other.arguments)

    def given(self, arguments: Arguments) -> Bound:
        return replace(self, arguments={**self.arguments, **arguments}) if arguments else self

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {key: value for key, value in self.arguments.items() if isinstance(value, Tensor)}


@dataclass(frozen=True)
class Order:
    """The order of another client's arguments and columns, in which to put those of new data."""

    arguments: Sequence[str] = ()
    columns: ColumnNames = field(default_factory=dict)

    def applied(self, arguments: Arguments) -> Arguments:
        """The order of the arguments matters to a model that stacks a dict's values."""
        places = {key: place for place, key in enumerate(self.arguments)}
        keys = sorted(arguments, key=lambda key: places.get(key, len(places)))
        return {key: in_order(key, arguments[key], self.columns) for key in keys}


def accepts(model: Model, name: str) -> bool:
    return Signature.of(model).accepts(name)


def required(model: Model) -> list[str]:
    """The names of the parameters that have no default."""
    return list(Signature.of(model).required)


def without_data(model: Model, constants: Arguments) -> Bound:
    """The server's model."""
    return Bound("the server", model, {}, Signature.of(model).select(constants))


def bind(
    owner: str, model: Model, data: Any, constants: Arguments, order: Order, new: bool = False
) -> Bound:
    """Check one client's data against the model's signature, and copy it to float64 tensors.

    ``new`` rows are to be predicted.
    """
    reader = tabular(model)
    if reader is not None:
        data = reader.arguments(data, owner, new)
    signature = Signature.of(model)
    dtypes = set()
    arguments = {}

    def widen(tensor: Tensor) -> Tensor:
        dtypes.add(tensor.dtype)
        return widened(tensor, kept=SMALL_INTEGERS, copy=reader is None)  # a reader has copied

    data = enclosed(model, data, constants)
    constants = signature.select(constants)
    given = order.applied(dict(_flat(_arguments(owner, signature, data, constants))))
    require_same_row_order(given, owner)
    for key, value in given.items():
        with _numbers_only(f"Argument {key!r} of {owner}", DataError):
            value = map_tensors(widen, stacked(value) if type(value) is list else as_tensors(value))
        # As a tensor, a number can differ between the clients of a batch.
        is_number = isinstance(value, float)
        arguments[key] = torch.tensor(value, dtype=torch.float64) if is_number else value
    _check_signature(owner, signature, arguments, constants, isinstance(data, pd.DataFrame))
    columns = dict(pair for key, value in given.items() for pair in column_names(key, value))
    if reader is not None:
        columns |= reader.column_names
    return Bound(owner, model, arguments, constants, frozenset(dtypes), columns)


def prepare_constants(constants: Mapping[str, Any] | None) -> Arguments:
    require(
        constants is None or isinstance(constants, Mapping),
        "`constants` must be a mapping from argument name to value.",
    )
    prepared = {}
    for key, value in (constants or {}).items():
        with _numbers_only(f"Constant {key!r}", SettingsError):
            prepared[key] = map_tensors(widened, as_tensors(value))
    return prepared


@contextmanager
def _numbers_only(what: str, error: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError):
        raise error(
            f"{what} is not an array of real numbers. Turn text, categories and dates into "
            "numbers first, with the same codes on every client."
        ) from None


def enclosed(model: Model, data: Any, constants: Arguments) -> Any:
    """Wrap a lone array as a tuple of one argument, and a list too if the model takes only one."""
    if isinstance(data, list):
        lone = len({*Signature.of(model).positional} - {*constants}) == 1
    else:
        lone = isinstance(data, (Tensor, *ARRAYS)) and not isinstance(data, pd.DataFrame)
    return (data,) if lone else data


def _arguments(owner: str, signature: Signature, data: Any, constants: Arguments) -> Arguments:
    if isinstance(data, pd.DataFrame):
        return {
            name: data[name] for name in _columns(owner, signature, data) if name not in constants
        }
    if isinstance(data, Mapping):
        return {str(key): value for key, value in data.items()}
    if isinstance(data, tuple):
        names = [name for name in signature.positional if name not in constants]
        if len(names) < len(data):
            names = [str(position) for position in range(len(data))]
        return dict(zip(names, data, strict=False))
    raise DataError(
        f"The data of {owner} is a {type(data).__name__}. Give a mapping of the model's keyword "
        "arguments, a tuple of positional ones, a DataFrame with a column for each, or a Dataset."
    )


def _columns(owner: str, signature: Signature, table: pd.DataFrame) -> list[str]:
    """The columns that the model names. One that names none and has ``**kwargs`` gets all."""
    columns = [column for column in table.columns if isinstance(column, str)]
    used = [column for column in columns if column in signature.names]
    if not used and signature.takes_any:
        used = columns
    if repeated := [column for column in used if used.count(column) > 1]:
        raise DataError(f"The table of {owner} has two columns named {repeated[0]!r}.")
    return used


def _flat(arguments: Arguments, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in arguments.items():
        if type(value) is dict and value and all(type(k) is str and NESTED not in k for k in value):
            yield from _flat(value, prefix + key + NESTED)
        else:
            yield prefix + key, value


def _nested(arguments: Arguments) -> Arguments:
    """The inverse of `_flat`."""
    tree: Arguments = {}
    for key, value in arguments.items():
        *parents, leaf = key.split(NESTED)
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return tree


def _check_signature(
    owner: str, signature: Signature, arguments: Arguments, constants: Arguments, is_table: bool
) -> None:
    if both := [root(key) for key in arguments if root(key) in constants]:
        raise DataError(f"Argument {both[0]!r} is both in `constants` and in the data of {owner}.")
    if unknown := [root(key) for key in arguments if not signature.accepts(key)]:
        raise DataError(
            f"The data of {owner} has {unknown[0]!r}, but the model's arguments are "
            f"{list(signature.names)}."
        )
    if missing := signature.missing(arguments, constants):
        hint = " A table fills the arguments that are named like its columns." if is_table else ""
        raise DataError(f"The data of {owner} lacks the model's argument {missing[0]!r}.{hint}")
