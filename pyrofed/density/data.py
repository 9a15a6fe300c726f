"""Clients' data, from the forms that users hold to a model's arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrofed.errors import DataError, SettingsError, require
from pyrofed.records import map_tensors

Model = Callable[..., Any]
#: Argument name → value. Positional arguments are named "0", "1" and so on.
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Client:
    """One client's data and, optionally, its own model over the same shared sites."""

    data: Any
    model: Model | None = None


@dataclass(frozen=True, eq=False)
class Bound:
    """A model together with the arguments to call it on."""

    #: How errors refer to the data's owner, such as "client 'oslo'".
    owner: str
    model: Model
    arguments: Arguments
    constants: Arguments
    #: The floating-point type that the user's data came in, if it has any floats.
    dtype: torch.dtype | None = None

    def call(self) -> None:
        positional = [value for key, value in self.arguments.items() if key.isdigit()]
        named = {key: value for key, value in self.arguments.items() if not key.isdigit()}
        self.model(*positional, **named, **self.constants)

    def given(self, arguments: Arguments) -> Bound:
        return replace(self, arguments={**self.arguments, **arguments})

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {key: value for key, value in self.arguments.items() if isinstance(value, Tensor)}


def parameters(model: Model) -> dict[str, inspect.Parameter]:
    """The model's parameters, seen through a module or through Pyro's handlers."""
    while hasattr(model, "func") and getattr(model, "args", None) and callable(model.args[-1]):  # type: ignore[attr-defined]
        model = model.args[-1]  # type: ignore[attr-defined]
    target = model.forward if isinstance(model, torch.nn.Module) else model
    return dict(inspect.signature(target).parameters)


def accepts(model: Model, name: str) -> bool:
    known = parameters(model)
    return name in known or any(p.kind is p.VAR_KEYWORD for p in known.values())


def required(model: Model) -> list[str]:
    """The names of the parameters that have no default."""
    return [
        name
        for name, p in parameters(model).items()
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def named_clients(clients: Any) -> dict[str, Client]:
    """Clients by name, from a mapping or a sequence."""
    if isinstance(clients, pd.api.typing.DataFrameGroupBy):
        clients = dict(iter(clients))
    if isinstance(clients, Sequence) and not isinstance(clients, str):
        clients = dict(enumerate(clients))
    require(
        isinstance(clients, Mapping),
        "`clients` must be a mapping from name to data, or a sequence, not a "
        f"{type(clients).__name__}. To split one table, pass `table.groupby(column)`.",
    )
    named = {str(k): v if isinstance(v, Client) else Client(v) for k, v in clients.items()}
    require(len(named) > 0, "`clients` is empty.")
    require(len(named) == len(clients), "Two clients have names that read the same as text.")
    return named


def bind_clients(model: Model, clients: Any, constants: Arguments) -> dict[str, Bound]:
    return {
        name: bind(f"client {name!r}", client.model or model, client.data, constants)
        for name, client in named_clients(clients).items()
    }


def bind(owner: str, model: Model, data: Any, constants: Arguments) -> Bound:
    """Check one client's data against the model's signature, and copy it to float64 tensors."""
    dtypes: set[torch.dtype] = set()

    def widen(tensor: Tensor) -> Tensor:
        dtypes.add(tensor.dtype)
        return widened(tensor)

    raw = _arguments(owner, model, data, constants)
    arguments = {key: map_tensors(widen, _convert(owner, key, value)) for key, value in raw.items()}
    own_constants = {key: value for key, value in constants.items() if accepts(model, key)}
    _check_signature(owner, model, arguments, own_constants)
    dtype = next((d for d in (torch.float64, torch.float32) if d in dtypes), None)
    return Bound(owner, model, arguments, own_constants, dtype)


def widened(tensor: Tensor) -> Tensor:
    """A copy in the types that fits use. Being a copy, no model can change the user's data."""
    dtype = torch.float64 if tensor.is_floating_point() else torch.int64
    kept = tensor.dtype == torch.bool
    return tensor.detach().to(torch.get_default_device(), torch.bool if kept else dtype, copy=True)


def prepare_constants(constants: Mapping[str, Any] | None) -> Arguments:
    if constants is not None and not isinstance(constants, Mapping):
        raise SettingsError("`constants` must be a mapping from argument name to value.")

    def convert(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    return {key: map_tensors(widened, convert(value)) for key, value in (constants or {}).items()}


def _arguments(owner: str, model: Model, data: Any, constants: Arguments) -> Arguments:
    if isinstance(data, pd.DataFrame):
        columns = [c for c in data.columns if isinstance(c, str) and c not in constants]
        known = parameters(model)
        if not any(column in known for column in columns):
            known = dict.fromkeys(c for c in columns if accepts(model, c))  # type: ignore[assignment]
        if repeated := [c for c in known if columns.count(c) > 1]:
            raise DataError(f"The table of {owner} has two columns named {repeated[0]!r}.")
        return {column: data[column] for column in columns if column in known}
    if isinstance(data, Mapping):
        return {str(key): value for key, value in data.items()}
    if isinstance(data, tuple):
        names = [n for n, p in parameters(model).items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        if len(names) < len(data):
            names = [str(position) for position in range(len(data))]
        return dict(zip(names, data, strict=False))
    raise DataError(
        f"The data of {owner} is a {type(data).__name__}. Give a mapping of the model's keyword "
        "arguments, a tuple of positional ones, or a DataFrame with a column for each."
    )


def _convert(owner: str, key: str, value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64)
    if type(value) is dict:
        return {name: _convert(owner, key, item) for name, item in value.items()}
    if type(value) in (list, tuple) and any(isinstance(v, Tensor | np.ndarray) for v in value):
        return type(value)(_convert(owner, key, item) for item in value)
    if not isinstance(value, np.ndarray | pd.Series | pd.DataFrame | list):
        return value
    try:
        if isinstance(value, pd.DataFrame):
            value = value.to_numpy(dtype=float, na_value=np.nan)
        return torch.from_numpy(np.array(value, order="C"))
    except (TypeError, ValueError):
        raise DataError(
            f"Argument {key!r} of {owner} is not an array of numbers. Turn text, categories and "
            "dates into numbers first, with the same codes on every client."
        ) from None


def _check_signature(owner: str, model: Model, arguments: Arguments, constants: Arguments) -> None:
    if both := sorted(arguments.keys() & constants.keys()):
        raise DataError(f"Argument {both[0]!r} is both in `constants` and in the data of {owner}.")
    if "0" in arguments:
        return
    if unknown := [key for key in arguments if not accepts(model, key)]:
        raise DataError(
            f"The data of {owner} has {unknown[0]!r}, but the model's arguments are "
            f"{list(parameters(model))}."
        )
    if missing := [n for n in required(model) if n not in arguments and n not in constants]:
        raise DataError(f"The data of {owner} lacks the model's argument {missing[0]!r}.")
