"""Writing a file so that a crash leaves its old content or its new."""

from __future__ import annotations

import os
import secrets
from pathlib import Path

from pyrofed.errors import FileError

FilePath = str | os.PathLike[str]

#: Permissions that let only the owner in.
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
#: A pattern for the names of the drafts that `write_atomically` makes.
DRAFTS = f".*.{'[0-9a-f]' * 8}.part"


def write_atomically(path: FilePath, content: bytes, kind: str, mode: int = PRIVATE_FILE) -> None:
    """``kind`` is what users call such a file. ``mode`` is its permissions, before the umask."""
    target = Path(path).expanduser()
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
        _sync(target.parent)
    except OSError as error:
        raise FileError(f"Cannot write the {kind} {str(path)!r}: {error.strerror}.") from error
    finally:
        draft.unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    """Without this, a power cut could undo a rename that another party has already heard of."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
