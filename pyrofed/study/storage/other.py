"""Any other storage that fsspec knows. A side may name one, but an invitation may not."""

from __future__ import annotations

from contextlib import suppress

import fsspec

from pyrofed.study.storage.base import Stored, note_new_folder


class FsspecStorage:
    def __init__(self, address: str) -> None:
        self._files, self._folder = fsspec.url_to_fs(address, skip_instance_cache=True)

    def read(self, name: str, most: int) -> Stored | None:
        path = f"{self._folder}/{name}"
        self._files.invalidate_cache()
        try:
            size = self._files.size(path)
            content = self._files.cat_file(path, 0, min(most, size)) if size else b""
        except FileNotFoundError:
            return None
        return Stored(content, size, None)  # no fact about a file is common to all of them

    def write(self, name: str, content: bytes) -> None:
        if not self._files.isdir(self._folder):
            self._files.makedirs(self._folder, exist_ok=True)
            note_new_folder(self._folder)
        draft = f"{self._folder}/.{name}.part"
        with suppress(FileNotFoundError):  # an earlier draft, or a link that was planted
            self._files.rm_file(draft)
        self._files.pipe_file(draft, content)
        self._files.mv(draft, f"{self._folder}/{name}")

    def close(self) -> None:
        """fsspec has no call for that."""
