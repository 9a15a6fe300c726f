"""A folder of this machine, or a share that it has mounted."""

from __future__ import annotations

import os
from pathlib import Path

from pyrofed.io.atomic import despite_locks, replace_content, sweep_drafts
from pyrofed.io.private import OPEN_FILE
from pyrofed.study.storage.base import Stored, note_new_folder


class LocalStorage:
    def __init__(self, folder: str) -> None:
        self._folder = Path(os.path.abspath(os.path.expanduser(folder)))

    def read(self, name: str, most: int) -> Stored | None:
        try:
            return despite_locks(_read, self._folder / name, most)
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        if not self._folder.is_dir():
            if not self._folder.parent.is_dir():
                raise FileNotFoundError(f"there is no folder {str(self._folder.parent)!r}")
            self._folder.mkdir(exist_ok=True)
            note_new_folder(str(self._folder))
        sweep_drafts(self._folder, name)
        replace_content(self._folder / name, content, OPEN_FILE)

    def close(self) -> None:
        """No file stays open."""


def _read(path: Path, most: int) -> Stored:
    # Opening makes a share's client ask its server, which `stat` may not. A buffer would read on.
    with open(path, "rb", buffering=0) as file:
        facts = os.fstat(file.fileno())
        wanted = min(most, facts.st_size)
        content = b""
        while len(content) < wanted and (more := file.read(wanted - len(content))):
            content += more
    return Stored(content, facts.st_size, (facts.st_ino, facts.st_mtime_ns, facts.st_ctime_ns))
