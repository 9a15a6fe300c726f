"""How much memory a fit may use, and a place for what does not fit in it."""

from __future__ import annotations

import math
import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from pyrofed.errors import FileError, SettingsError
from pyrofed.io.records import decode, encode, tensors_in

VARIABLE = "PYROFED_MEMORY_GB"
#: Where a container's limit stands, under each version of cgroups.
CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
#: For a system that does not say.
ASSUMED_BYTES = 8 * 2**30


def room() -> float:
    """The bytes that clients may take: by default, half of this process's share of its device."""
    if given := os.environ.get(VARIABLE):
        with suppress(ValueError):
            if 0 < float(given) < math.inf:
                return float(given) * 2**30
        raise SettingsError(f"{VARIABLE} must be a positive number, not {given!r}.")
    device = torch.get_default_device()
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type == "cuda":
        sharing = math.ceil(processes / torch.cuda.device_count())
        return torch.cuda.get_device_properties(device).total_memory / sharing / 2
    return _host_bytes() / processes / 2


def _host_bytes() -> int:
    limits = []
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits, default=ASSUMED_BYTES)


def bytes_in(tree: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(tree))


class SpillFile:
    """Trees in one temporary file, which has no name and goes when this does."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        #: Key → where its slot starts, its capacity, and how much of that is in use.
        self._slots: dict[int, tuple[int, int, int]] = {}

    def put(self, key: int, tree: Any) -> None:
        content = encode(tree)
        start, capacity, _ = self._slots.get(key, (0, 0, 0))
        if len(content) > capacity:
            start = max((sum(slot[:2]) for slot in self._slots.values()), default=0)
            capacity = len(content) + 1024  # the outline grows with the exchanges' numbers
        try:
            self._file.seek(start)
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise FileError(
                f"Clients' state fits neither in memory nor in {tempfile.gettempdir()!r}: "
                f"{error.strerror}. Point TMPDIR at a larger disk."
            ) from error
        self._slots[key] = start, capacity, len(content)

    def get(self, key: int) -> Any:
        start, _, length = self._slots[key]
        self._file.seek(start)
        return decode(self._file.read(length))
