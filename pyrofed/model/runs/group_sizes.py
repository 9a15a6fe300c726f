"""Running a model whose numbers of groups come from its data, under `torch.vmap` over clients.

There ``int(patient.max())`` fails, and all clients must have equally many effects. So a client's
*readings*, the integers that its run takes from tensors, are given back to the model in order, and
the effects beyond its own groups are masked.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyrofed.model.inputs.signature import Model
from pyrofed.model.runs.handlers import Message
from pyrofed.model.runs.sites import with_trailing

#: The arguments that `Sized` keeps from its model. No parameter can have such a name.
READINGS = "the readings"
OWN_SIZES = "the sizes before padding"

#: A local site, and an axis of its value that runs over groups.
GroupAxis = tuple[str, int]


class Readings(TorchFunctionMode):
    """Answers the first readings with ``given``, and notes the later ones in ``taken``."""

    def __init__(self, given: Iterable[int] = ()) -> None:
        super().__init__()
        self._given = iter(given)
        self.taken: list[int] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name not in ("__int__", "__index__") and not (name == "item" and _is_integer(args[0])):
            return func(*args, **(kwargs or {}))
        number = next(self._given, None)
        if number is None:
            number = func(*args)
            self.taken.append(number)
        return number


def _is_integer(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype != torch.bool


@dataclass(frozen=True, eq=False)
class Sized:
    """A model that takes `READINGS` and, with an entry for each of ``axes``, `OWN_SIZES`."""

    model: Model
    axes: tuple[GroupAxis, ...] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        readings = kwargs.pop(READINGS, {}).values()
        sizes = dict(zip(self.axes, kwargs.pop(OWN_SIZES, ()), strict=True))
        with _HidePadding(sizes), Readings(readings) if readings else nullcontext():
            self.model(*args, **kwargs)


class _HidePadding(Messenger):
    def __init__(self, sizes: Mapping[GroupAxis, Tensor]) -> None:
        super().__init__()
        self.sizes = sizes

    def _pyro_sample(self, msg: Message) -> None:
        for (name, axis), size in self.sizes.items():
            if name == msg["name"]:
                _mask_beyond(msg, axis, size)


def _mask_beyond(msg: Message, axis: int, size: Tensor) -> None:
    # A mask reaches only batch axes, so undo any `to_event` that took this one.
    while axis >= len(msg["fn"].batch_shape) and type(msg["fn"]) is dist.Independent:
        msg["mask"] = with_trailing(msg["mask"], msg["fn"].reinterpreted_batch_ndims)
        msg["fn"] = msg["fn"].base_dist
    length, *later = msg["fn"].batch_shape[axis:]
    own = with_trailing(torch.arange(length) < size, len(later))
    msg["mask"] = own if msg["mask"] is None else own & msg["mask"]
