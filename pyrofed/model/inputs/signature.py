"""Which arguments a model takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pyro.poutine.messenger import Messenger

from pyrofed.support import internals

Model = Callable[..., Any]
#: Joins the keys of a dict argument to its name, as in "data/y".
NESTED = "/"


@dataclass(frozen=True)
class Signature:
    names: tuple[str, ...]
    #: The names that have no default.
    required: tuple[str, ...]
    #: The names whose default is None.
    unset: tuple[str, ...]
    #: The names that a tuple of data fills, in order.
    positional: tuple[str, ...]
    #: Whether the model has ``**kwargs``.
    takes_any: bool

    @classmethod
    def of(cls, model: Model) -> Signature:
        parameters = inspect.signature(_unwrapped(model)).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return cls(
            names=tuple(p.name for p in named),
            required=tuple(p.name for p in named if p.default is p.empty),
            unset=tuple(p.name for p in named if p.default is None),
            positional=tuple(p.name for p in named if p.kind is p.POSITIONAL_OR_KEYWORD),
            takes_any=any(p.kind is p.VAR_KEYWORD for p in parameters),
        )

    def accepts(self, key: str) -> bool:
        return self.takes_any or root(key) in self.names or root(key).isdigit()

    def select(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in arguments.items() if self.accepts(key)}

    def missing(self, *given: dict[str, Any]) -> list[str]:
        roots = {root(key) for arguments in given for key in arguments}
        return [] if "0" in roots else [name for name in self.required if name not in roots]


def root(key: str) -> str:
    return key.partition(NESTED)[0]


def layers(model: Any) -> list[Any]:
    """The model, and then each callable inside Pyro's handlers and `functools.partial`."""
    inner = internals.handled_model(model)
    if inner is not None:
        return [model, *layers(inner)]
    if isinstance(model, partial):
        return [model, *layers(model.args[1] if _is_handler(model) else model.func)]
    return [model]


def _is_handler(model: partial) -> bool:
    return bool(model.args) and isinstance(model.args[0], Messenger)


def _unwrapped(model: Any) -> Model:
    """The function inside a module or inside Pyro's handlers, which hide its signature."""
    if isinstance(model, torch.nn.Module):
        return model.forward
    inner = internals.handled_model(model)
    if inner is not None:
        return _unwrapped(inner)
    if not isinstance(model, partial):
        return model
    function, *args = model.args[1:] if _is_handler(model) else (model.func, *model.args)
    return partial(_unwrapped(function), *args, **model.keywords)
