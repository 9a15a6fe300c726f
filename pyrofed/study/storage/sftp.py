"""A folder on an SFTP server. Every wait for the server has an end."""

from __future__ import annotations

import asyncio
import posixpath
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import asyncssh
import fsspec.config
from fsspec.asyn import get_loop, sync
from fsspec.utils import infer_storage_options

from pyrofed.study.storage.base import Stored, note_new_folder
from pyrofed.study.storage.ssh_login import log_in

#: The longest block that every server must take, and how many are on their way at once.
BLOCK, WINDOW = 2**15, 64

Result = TypeVar("Result")


class SFTPStorage:
    """It works in fsspec's thread, since a caller such as Jupyter has its own event loop."""

    def __init__(self, address: str, patience: float) -> None:
        self._settings = fsspec.config.conf.get("sftp", {}) | infer_storage_options(address)
        self._folder = self._settings["path"].rstrip("/")
        self._patience = patience
        self._loop = get_loop()
        self._connection: asyncssh.SSHClientConnection | None = None

    def read(self, name: str, most: int) -> Stored | None:
        return self._run(self._read, f"{self._folder}/{name}", most)

    def write(self, name: str, content: bytes) -> None:
        self._run(self._write, name, content)

    def close(self) -> None:
        if self._connection is not None:
            self._loop.call_soon_threadsafe(self._connection.abort)

    def _run(self, work: Callable[..., Awaitable[Result]], *arguments: Any) -> Result:
        async def watched() -> Result:
            try:
                async with asyncio.timeout(self._patience) as self._deadline:
                    if self._connection is None:
                        self._connection = await log_in(self._settings)
                        self._heard()
                        self._sftp = await self._connection.start_sftp_client()
                    return await work(*arguments)
            except TimeoutError:
                raise ConnectionError(
                    f"the SFTP server was silent for {self._patience:g} seconds"
                ) from None

        return sync(self._loop, watched)

    def _heard(self) -> None:
        """The limit is on silence, so that a long message gets through a slow line."""
        if not self._deadline.expired():
            self._deadline.reschedule(self._loop.time() + self._patience)

    async def _read(self, path: str, most: int) -> Stored | None:
        try:
            file = await self._sftp.open(path, "rb", block_size=BLOCK, max_requests=WINDOW)
        except asyncssh.SFTPNoSuchFile:
            return None
        facts = await file.stat()
        size = facts.size or 0
        blocks = {}
        async for offset, block in await file.read_parallel(min(most, size), 0):
            blocks[offset] = block
            self._heard()
        # After an error the connection is dropped, since a polite close could wait for ever.
        await file.close()
        return Stored(b"".join(blocks[offset] for offset in sorted(blocks)), size, facts.mtime)

    async def _write(self, name: str, content: bytes) -> None:
        await self._make_folder()
        # One name for all drafts, so that those of lost connections do not pile up.
        draft, target = f"{self._folder}/.{name}.part", f"{self._folder}/{name}"
        await self._remove(draft)
        try:
            await self._upload(draft, content)
            await self._rename(draft, target)
        except asyncssh.SFTPError as error:
            await self._remove(draft)
            raise OSError(f"the SFTP server would not store {target} ({error})") from error

    async def _upload(self, path: str, content: bytes) -> None:
        # "x" does not follow a link that another user of the folder has planted.
        file = await self._sftp.open(path, "xb")
        offsets = iter(range(0, len(content), BLOCK))

        async def send_blocks() -> None:
            for offset in offsets:
                await file.write(content[offset : offset + BLOCK], offset)
                self._heard()

        await asyncio.gather(*(send_blocks() for _ in range(WINDOW)))
        await file.close()

    async def _rename(self, draft: str, target: str) -> None:
        try:
            await self._sftp.posix_rename(draft, target)
        except asyncssh.SFTPOpUnsupported:  # the standard's own rename replaces nothing
            await self._remove(target)
            await self._sftp.rename(draft, target)

    async def _remove(self, path: str) -> None:
        """Servers differ in how they report a missing file. One that stays fails the next step."""
        with suppress(asyncssh.SFTPError):
            await self._sftp.remove(path)
        self._heard()

    async def _make_folder(self) -> None:
        if await self._sftp.isdir(self._folder or "/"):
            return
        if not await self._sftp.isdir(parent := posixpath.dirname(self._folder)):
            raise FileNotFoundError(f"there is no folder {parent!r}")
        await self._sftp.makedirs(self._folder, exist_ok=True)
        note_new_folder(self._folder)
