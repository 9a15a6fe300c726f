"""Writing a file so that a crash leaves its old content or its new."""

from __future__ import annotations

import errno
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any, TypeVar

from pyrofed.errors import FileError
from pyrofed.io.private import PRIVATE_FILE, open_with

FilePath = str | os.PathLike[str]
Result = TypeVar("Result")

#: How Windows and its shares report a file that another program has open.
LOCKED = (errno.EACCES, errno.EBUSY, errno.ETXTBSY)
#: The seconds to wait for such a file, which a virus scanner or a reader holds only briefly.
LOCK_PATIENCE = 10.0
#: What a sync reports when data was not stored. All else says that the mount has no such call.
NOT_STORED = (errno.EIO, errno.ENOSPC, errno.EDQUOT)


def write_atomically(path: FilePath, content: bytes, kind: str, mode: int = PRIVATE_FILE) -> None:
    """``kind`` is what users call such a file. ``mode`` is its permissions, before the umask."""
    with writing(path, kind):
        replace_content(Path(path).expanduser(), content, mode)


def append_line(path: Path, line: str, kind: str) -> None:
    """To a private file. A line that does not fit on the disk leaves no part of itself."""
    opening = partial(FileIO, mode="a", opener=partial(open_with, PRIVATE_FILE))
    with writing(path, kind), despite_locks(opening, path) as file:
        end = file.tell()
        try:
            rest = f"{line}\n".encode()
            while rest:
                rest = rest[file.write(rest) :]
            _sync(file.fileno())
        except OSError:
            file.truncate(end)
            raise


@contextmanager
def writing(path: FilePath, kind: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"Cannot write the {kind} {str(path)!r}: {error.strerror}.") from error


def replace_content(target: Path, content: bytes, mode: int) -> None:
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")
    try:
        with open(draft, "xb", opener=partial(open_with, mode)) as file:
            file.write(content)
            file.flush()
            _sync(file.fileno())
        despite_locks(os.replace, draft, target)
    except BaseException as error:
        discard(draft)
        if isinstance(error, OSError):  # the draft's name would mean nothing to the user
            raise OSError(error.errno, error.strerror, str(target)) from error
        raise
    _sync_folder(target.parent)


def despite_locks(operation: Callable[..., Result], *arguments: Any) -> Result:
    started = time.monotonic()
    while True:
        try:
            return operation(*arguments)
        except OSError as error:
            waited = time.monotonic() - started
            if error.errno not in LOCKED or waited >= LOCK_PATIENCE:
                raise
        time.sleep(0.005 + waited / 10)


def discard(path: Path) -> None:
    """Remove a file that nothing needs. One that is held, or a NAS's own subfolder, may stay."""
    with suppress(OSError):
        path.unlink()


def sweep_drafts(folder: Path, name: str = "*") -> None:
    """Remove those that a writer left, as when it was killed. No writer may be at work."""
    for draft in folder.glob(f".{name}.{'[0-9a-f]' * 8}.part"):
        discard(draft)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno in NOT_STORED:
            raise


def _sync_folder(folder: Path) -> None:
    """Without this, a power cut could undo a rename that another party has already heard of."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # as on Windows, or for a folder that may not be listed
        return
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)
