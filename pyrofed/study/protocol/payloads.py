"""Trees of tensors as the payloads of messages, and the checks of one that has come from afar."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pyrofed.errors import MessageError
from pyrofed.io.records import decode, encode, flatten, map_tensors, same_form, tensors_in
from pyrofed.methods.protocol import Request

#: What the marks of an overflow stand for. Zero is a value that is as it stands.
OVERFLOWS = (0.0, math.inf, -math.inf, math.nan)
#: The whole of a request for a site's public key, in a study that 0.1.0 began.
KEY_REQUEST = b"key"


def pack(tree: Any) -> bytes:
    """Every number sent is finite.

    At a poor trial point a log likelihood can overflow, and the method must hear of that to step
    back. So such entries are sent as zeros, and declared in a second tree of marks.
    """
    if all(tensor.isfinite().all() for tensor in tensors_in(tree)):
        return encode((tree, None))
    finite = map_tensors(lambda tensor: tensor.nan_to_num(0.0, 0.0, 0.0), tree)
    return encode((finite, map_tensors(_marks, tree)))


def _marks(tensor: Tensor) -> Tensor:
    return (tensor.isposinf() + 2 * tensor.isneginf() + 3 * tensor.isnan()).to(torch.uint8)


def unpack(payload: bytes, overflows: bool = True) -> Any:
    """The inverse of `pack`. Without ``overflows``, even a declared one is refused."""
    with refused_as_misshapen():
        tree, marks = decode(payload)
        outline, tensors = flatten(tree)
        json.loads(outline, parse_constant=_refuse_non_finite)
        is_finite = all(tensor.isfinite().all() for tensor in tensors.values())
        if not is_finite or (marks is not None and not overflows):
            _refuse_non_finite()
        return tree if marks is None else map_tensors(_restored, tree, marks)


def _restored(tensor: Tensor, marks: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    values = torch.tensor(OVERFLOWS).to(tensor)[marks.long().view(tensor.shape)]
    return torch.where(marks > 0, values, tensor)


def _refuse_non_finite(*_: object) -> None:
    raise MessageError("non-finite", "it holds an infinity or a NaN")


@contextmanager
def refused_as_misshapen() -> Iterator[None]:
    """Code that takes an unknown tree apart can fail in any way, and each means the same."""
    try:
        yield
    except MessageError:
        raise
    except Exception as error:
        raise MessageError("wrongly shaped", "its content cannot be read") from error


def require_shape(holds: bool) -> None:
    if not holds:
        raise MessageError("wrongly shaped", "its content is not of the form that is due")


def checked_reply(request: Request, method: Any, form: Any, message: Any) -> Any:
    """What a message stands for, if that has the ``form`` that the request gave."""
    with refused_as_misshapen():
        reply = request.expand(method, message)
        require_shape(form is None or same_form(reply, form))
    return reply
