"""What an exchange folder needs of its storage."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

from pyrofed.support.logs import log


@dataclass(frozen=True)
class Stored:
    """A file, as far as it was read."""

    content: bytes
    size: int
    #: What else the storage tells of it that a write would change, such as its time.
    version: Hashable


class Storage(Protocol):
    """One connection to one folder.

    A `StudyError` says that waiting will not help. Any other error ends the connection.
    """

    def read(self, name: str, most: int) -> Stored | None:
        """The first ``most`` bytes of a file. None if there is no such file."""

    def write(self, name: str, content: bytes) -> None:
        """A reader finds the old content, the new, or for a moment no file, but never a part."""

    def close(self) -> None: ...


def note_new_folder(folder: str) -> None:
    """A storage makes only the last part of a path, and says so: it may be mistyped."""
    log.warning("Made the exchange folder %r, which did not exist.", folder)
