"""Immutable trees of tensors, and their one encoding: safetensors with a JSON outline.

Messages, checkpoints and saved results are all such trees. Decoding builds only
classes declared with `record`, so it never runs code from a file.

That framing would outweigh a compressed message. So a message that holds `bytes` and no tensor
is a mark, an outline without the fields' names, and those bytes.
"""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, partial, reduce
from typing import Any, TypeVar, dataclass_transform

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class _Stored:
    """How a class is written. This is the file format, whatever names the code uses."""

    name: str
    #: Field → its stored name, where the two differ.
    renamed: Mapping[str, str]
    #: Fields that are left out while they have their defaults, so that old messages stay the same.
    added: Collection[str]
    #: Stored fields that the class no longer has.
    dropped: Collection[str]


#: Stored name → class. A class that is defined again takes over its name.
_CLASSES: dict[str, type] = {}
_STORED: dict[type, _Stored] = {}
#: The name of a record that only an earlier release wrote → what it is read as.
_RETIRED: dict[str, Any] = {}
_OUTLINE = "outline"
#: The marks of bytes alone, and of a tree of them. No safetensors header has an odd length.
_BARE, _SLIM = b"\x01", b"\x03"
_FLOATS = (torch.float32, torch.float64)


@dataclass_transform(frozen_default=True)
def record(name: str, **changes: Any) -> Callable[[type[T]], type[T]]:
    """Make a frozen dataclass that can be encoded. The arguments are those of `encodable`."""
    return lambda cls: encodable(name, **changes)(dataclass(frozen=True)(cls))


def encodable(
    name: str,
    *,
    renamed: Mapping[str, str] | None = None,
    added: Collection[str] = (),
    dropped: Collection[str] = (),
) -> Callable[[type[T]], type[T]]:
    """Let a dataclass, or a class whose attributes are its arguments, be encoded under ``name``.

    The other arguments say how its fields have changed since a release stored them. See `_Stored`.
    """

    def register(cls: type[T]) -> type[T]:
        is_ours = cls.__module__.startswith("pyrofed.")
        stored = name if is_ours else f"user.{name}"  # a user's own TopK must not replace ours
        if is_ours and (home := _CLASSES.get(stored, cls).__module__) != cls.__module__:
            raise TypeError(f"{home} already has a record named {name}.")
        _CLASSES[stored] = cls
        _STORED[cls] = _Stored(stored, renamed or {}, added, dropped)
        return cls

    return register


def stored_fields() -> dict[str, list[str]]:
    """The stored name of each of pyrofed's dataclasses → the stored fields that it can read."""
    return {
        name: [
            *(_STORED[cls].renamed.get(f.name, f.name) for f in fields(cls)),
            *_STORED[cls].dropped,
        ]
        for name, cls in _CLASSES.items()
        if is_dataclass(cls) and not name.startswith("user.")
    }


def as_stored(value: Any) -> tuple[str, dict[str, Any]] | None:
    """A record's stored name and its stored fields. None for anything else."""
    return (_STORED[type(value)].name, _stored_contents(value)) if _is_record(value) else None


def retire(*names: str, stand_in: Any) -> None:
    """Read the records of these names, whose classes are gone, as ``stand_in``."""
    _RETIRED.update(dict.fromkeys(names, stand_in))


def _is_record(value: Any) -> bool:
    return type(value) in _STORED


@cache
def _takes_its_fields(cls: type) -> bool:
    """False for a plain class, and for a dataclass's subclass that has arguments of its own."""
    maker = next(base for base in cls.__mro__ if "__init__" in vars(base))
    return "__dataclass_fields__" in vars(maker)


def _contents(value: Any) -> dict[str, Any]:
    if not _takes_its_fields(value.__class__):
        return vars(value)
    return {field.name: getattr(value, field.name) for field in fields(value)}


def _stored_contents(value: Any) -> dict[str, Any]:
    stored = _STORED[type(value)]
    return {
        stored.renamed.get(name, name): item
        for name, item in _contents(value).items()
        if not (name in stored.added and _is_default(value, name))
    }


def _is_default(value: Any, name: str) -> bool:
    item = getattr(value, name)
    return not tensors_in(item) and item == getattr(type(value), name)


def map_tensors(function: Callable[..., Any], tree: T, *others: T) -> T:
    """Apply a function to the matching tensors of trees that have the same form."""
    node: Any = tree
    rest: Any = others
    if isinstance(node, Tensor):
        return function(node, *rest)
    if _is_record(node):
        return type(node)(**map_tensors(function, _contents(node), *map(_contents, rest)))
    if type(node) is dict:
        node = {k: map_tensors(function, v, *(o[k] for o in rest)) for k, v in node.items()}
    elif type(node) in (list, tuple):
        node = type(node)(map_tensors(function, *parts) for parts in zip(node, *rest, strict=True))
    return node


def for_each(tree: T, count: int) -> T:
    """A view of a tree whose leading axis is one, with that axis repeated."""
    return map_tensors(lambda tensor: tensor.expand(count, *tensor.shape[1:]), tree)


def tensors_in(tree: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, tree)
    return tensors


def same_form(tree: Any, form: Any) -> bool:
    """Whether two trees differ only in their tensors' values and floating-point precision."""

    def outline(root: Any) -> tuple[str, list[Any]]:
        kinds = [(t.shape, t.dtype in _FLOATS or t.dtype) for t in tensors_in(root)]
        return flatten(map_tensors(lambda tensor: tensor.new_empty(0), root))[0], kinds

    return outline(tree) == outline(form)


def sum_trees(trees: Iterable[T]) -> T:
    return reduce(partial(map_tensors, torch.add), trees)


def choose(condition: Tensor, chosen: T, otherwise: T) -> T:
    """`torch.where` along the leading axes of two trees."""

    def where(a: Tensor, b: Tensor) -> Tensor:
        return torch.where(condition[(..., *[None] * (a.dim() - condition.dim()))], a, b)

    return map_tensors(where, chosen, otherwise)


class _HasTensorsError(Exception):
    pass


def flatten(tree: Any, slim: list[bytes] | None = None) -> tuple[str, dict[str, Tensor]]:
    """Split a tree into a JSON outline and the tensors that the outline names.

    Those may be the tree's own, so they must not be changed. ``slim`` asks for the short outline,
    and collects the tree's bytes.
    """
    parts = _Parts(slim)
    return json.dumps(parts.outline(tree), separators=(",", ":")), parts.tensors


class _Parts:
    """A recursive closure would be a cycle, and hold the tensors until the next collection."""

    def __init__(self, slim: list[bytes] | None) -> None:
        self.slim = slim
        self.tensors: dict[str, Tensor] = {}
        self._storages: set[int] = set()

    def outline(self, node: Any) -> Any:
        outline, slim = self.outline, self.slim
        if isinstance(node, bytes):
            if slim is None:
                return {"bytes": outline(torch.from_numpy(np.frombuffer(node, np.uint8).copy()))}
            slim.append(node)
            return {"bytes": len(node)}
        if isinstance(node, Tensor):
            if slim is not None:
                raise _HasTensorsError
            key = str(len(self.tensors))
            self.tensors[key] = self._storable(node.detach().cpu())
            return {"tensor": key}
        if _is_record(node):
            body = {k: outline(v) for k, v in _stored_contents(node).items()}
            is_named = slim is None or not _takes_its_fields(node.__class__)
            return {_STORED[type(node)].name: body if is_named else list(body.values())}
        if isinstance(node, dict):
            return {"dict": [[outline(key), outline(value)] for key, value in node.items()]}
        if isinstance(node, list | tuple):
            items = [outline(item) for item in node]
            return {"list": items} if isinstance(node, list) else items
        return node

    def _storable(self, tensor: Tensor) -> Tensor:
        """Safetensors takes only contiguous tensors that share no memory."""
        if tensor.numel() > 1 and tensor.is_contiguous():
            storage = tensor.untyped_storage().data_ptr()
            if storage not in self._storages:
                self._storages.add(storage)
                return tensor
        return tensor.clone(memory_format=torch.contiguous_format)


def unflatten(text: str, tensors: dict[str, Tensor], slim: io.BytesIO | None = None) -> Any:
    """The inverse of `flatten`."""
    return _built(tensors, slim, json.loads(text))


def _built(tensors: dict[str, Tensor], slim: io.BytesIO | None, node: Any) -> Any:
    build = partial(_built, tensors, slim)
    if isinstance(node, list):
        return tuple(map(build, node))
    if not isinstance(node, dict):
        return node
    ((kind, body),) = node.items()
    if kind == "tensor":
        return tensors[body].to(torch.get_default_device())
    if kind == "bytes":
        return build(body).cpu().numpy().tobytes() if slim is None else slim.read(body)
    if kind in ("dict", "list"):
        return (dict if kind == "dict" else list)(build(body))
    if kind in _RETIRED:
        return _RETIRED[kind]
    cls = _CLASSES[kind]
    stored = _STORED[cls]
    if isinstance(body, list):
        names = [field.name for field in fields(cls)]
        return cls(**dict(zip(names[: len(body)], map(build, body), strict=True)))
    own = {old: new for new, old in stored.renamed.items()}
    return cls(**{own.get(k, k): build(v) for k, v in body.items() if k not in stored.dropped})


def encode(tree: Any) -> bytes:
    """The bytes of a message."""
    if isinstance(tree, bytes):
        return _BARE + tree
    with suppress(_HasTensorsError):
        strings: list[bytes] = []
        text, _ = flatten(tree, strings)
        if strings:
            return b"".join([_SLIM, text.encode(), b"\n", *strings])
    text, tensors = flatten(tree)
    outline = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return safetensors.torch.save({**tensors, _OUTLINE: outline})


def decode(message: bytes) -> Any:
    """The inverse of `encode`."""
    if message.startswith(_BARE):
        return message[1:]
    if message.startswith(_SLIM):
        stream = io.BytesIO(message[1:])
        return unflatten(stream.readline().decode(), {}, stream)
    tensors = safetensors.torch.load(message)
    return unflatten(tensors.pop(_OUTLINE).numpy().tobytes().decode(), tensors)
