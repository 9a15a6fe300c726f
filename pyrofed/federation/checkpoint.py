"""The state of a fit in process, on disk after each exchange."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyrofed.errors import FileError, require
from pyrofed.io.atomic import FilePath
from pyrofed.io.files import Format
from pyrofed.io.records import record

#: It holds clients' state, so only its owner may read it.
CHECKPOINT = Format("checkpoint", version=2, mode=0o600)


@record("Snapshot")
class Snapshot:
    #: What the fit was started with, by the name under which an error mentions it.
    identity: dict[str, str | Tensor]
    server: Any
    clients: dict[str, Any]
    history: list[dict[str, Any]]


@dataclass(frozen=True)
class Checkpoint:
    path: FilePath
    identity: dict[str, str | Tensor]

    def __post_init__(self) -> None:
        require(isinstance(self.path, str | os.PathLike), "`checkpoint` must be a file's path.")

    def read(self) -> Snapshot | None:
        """The last snapshot, or None if there is no file. Any other file is refused and kept."""
        if not Path(self.path).expanduser().exists():
            return None
        snapshot: Snapshot = CHECKPOINT.read(self.path)
        if name := first_change(self.identity, snapshot.identity):
            raise FileError(
                f"The checkpoint {str(self.path)!r} belongs to another fit: {name} changed. "
                "To start afresh, delete it or name another file."
            )
        return snapshot

    def write(self, server: Any, clients: dict[str, Any], history: list[dict[str, Any]]) -> None:
        CHECKPOINT.write(self.path, Snapshot(self.identity, server, clients, history))


def first_change(now: dict[str, str | Tensor], before: dict[str, str | Tensor]) -> str | None:
    return next((name for name, value in now.items() if not _same(value, before.get(name))), None)


def _same(now: str | Tensor, before: str | Tensor | None) -> bool:
    if isinstance(now, Tensor) and isinstance(before, Tensor):
        return now.shape == before.shape and torch.allclose(
            now, before, 1e-9, 1e-12, equal_nan=True
        )
    return isinstance(now, str) and now == before
