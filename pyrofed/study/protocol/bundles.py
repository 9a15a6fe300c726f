"""Several requests, or their replies, in one message. So a plan's analyses share each exchange."""

from __future__ import annotations

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass

from pyrofed.errors import MessageError

#: No single payload begins so: see `io/records.py`.
MARK = b"\x05"
#: What a part may add to the length of a message.
PART_BYTES = 1024


@dataclass(frozen=True)
class Part:
    payload: bytes
    #: Its place among the exchange's requests, of which a site may get only some.
    slot: int = 0
    #: The places of the models that it concerns, in the study's terms.
    models: tuple[int, ...] = (0,)


def join(parts: Sequence[Part]) -> bytes:
    """One request about the first model needs no wrapping."""
    if list(parts) == [Part(parts[0].payload)]:
        return parts[0].payload
    index = [[part.slot, part.models, len(part.payload)] for part in parts]
    return b"".join([MARK, json.dumps(index).encode(), b"\n", *(part.payload for part in parts)])


def split(payload: bytes) -> list[Part]:
    if not payload.startswith(MARK):
        return [Part(payload)]
    stream = io.BytesIO(payload)
    try:
        index = json.loads(stream.readline()[1:])
        numbers = [n for slot, models, length in index for n in (slot, models[0], *models, length)]
        if index and all(type(number) is int and number >= 0 for number in numbers):
            return [
                Part(stream.read(length), slot, tuple(models)) for slot, models, length in index
            ]
    except (LookupError, OverflowError, RecursionError, TypeError, ValueError):
        pass
    raise MessageError("wrongly shaped", "its parts cannot be told apart")
