"""Carrying sealed messages, and waiting for them."""

from __future__ import annotations

import math
import os
import posixpath
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol
from urllib.parse import urlsplit

from pyrofed.errors import PyrofedError, StudyError, require
from pyrofed.study.protocol.invitation import stem
from pyrofed.study.protocol.sealing import Direction
from pyrofed.support.extras import import_extra
from pyrofed.support.logs import log

#: What an invitation may point to, with the package and the extra that each needs.
PROTOCOLS = {"file": None, "s3": ("s3fs", "s3"), "sftp": ("paramiko", "sftp")}
SHORTEST_PAUSE = 0.005
#: Between looks at a local folder, and at storage that charges for each.
LONGEST_LOCAL_PAUSE, LONGEST_REMOTE_PAUSE = 0.1, 30.0


class Transport(Protocol):
    """One side's way to the other. It may lose, repeat, delay or damage anything."""

    #: The most seconds between two looks.
    longest_pause: float

    def send(self, site: int, message: bytes) -> None:
        """See that this message is on its way. It is called at every look until it is answered."""

    def fetch(self, site: int, most: int) -> bytes | None:
        """The other side's latest message, if any. More than ``most`` bytes need not be read."""


class Unreachable(StudyError):
    """The exchange folder cannot be read or written."""


def protocol_of(exchange: str) -> str:
    return exchange.split("://")[0] if "://" in exchange else "file"


def check_public(exchange: str) -> None:
    """Refuse an address that must not stand in an invitation."""
    require(
        protocol_of(exchange) in PROTOCOLS and exchange.count("://") < 2,
        "An invitation's exchange must be a folder, or begin with s3:// or sftp://. For other "
        "storage, each side names it as its own `exchange`.",
    )
    require(
        "://" not in exchange or urlsplit(exchange).password is None,
        "The exchange's address holds a password, which every invitation would repeat. Leave it "
        "out, and use a key or fsspec's own configuration.",
    )


class FolderTransport:
    """An exchange folder, which holds each site's latest request and its latest reply."""

    def __init__(self, exchange: str, study: str, outgoing: Direction) -> None:
        self.exchange = exchange
        self.study = study
        self.outgoing = outgoing
        is_local = protocol_of(exchange) == "file"
        self.longest_pause = LONGEST_LOCAL_PAUSE if is_local else LONGEST_REMOTE_PAUSE
        self._opened: tuple[Any, str] | None = None

    def name(self, site: int, direction: Direction) -> str:
        return f"{stem(self.study, site)}.{direction.name.lower()}"

    def place(self, site: int, direction: Direction) -> str:
        return f"{self.exchange.rstrip('/')}/{self.name(site, direction)}"

    def send(self, site: int, message: bytes) -> None:
        name = self.name(site, self.outgoing)
        if self._read(name, len(message) + 1) == message:
            return
        with self._storage() as (storage, root):
            if protocol_of(self.exchange) == "s3":  # where a write is atomic, and folders are names
                storage.pipe_file(f"{root}/{name}", message)
                return
            # Others write here too, and could plant a link under a name that they can guess.
            draft = f"{root}/.{name}.{secrets.token_hex(8)}.part"
            _make_folder(storage, root)
            storage.pipe_file(draft, message)
            storage.mv(draft, f"{root}/{name}")

    def fetch(self, site: int, most: int) -> bytes | None:
        return self._read(self.name(site, Direction(1 - self.outgoing)), most)

    def _read(self, name: str, most: int) -> bytes | None:
        with self._storage() as (storage, root):
            try:
                path = f"{root}/{name}"
                part = {"start": 0, "end": most} if storage.size(path) > most else {}
                return storage.cat_file(path, **part)
            except FileNotFoundError:
                return None

    @contextmanager
    def _storage(self) -> Iterator[tuple[Any, str]]:
        try:
            self._opened = self._opened or self._open()
            self._opened[0].invalidate_cache()
            yield self._opened
        except PyrofedError:
            raise
        except Exception as error:  # each kind of storage has errors of its own
            self._opened = None
            raise Unreachable(f"Cannot use the exchange folder: {error}") from error

    def _open(self) -> tuple[Any, str]:
        import fsspec

        if needed := PROTOCOLS.get(protocol_of(self.exchange)):
            import_extra(*needed)
        if "://" not in self.exchange:  # so that "::" in a folder's name stays text
            return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(self.exchange))
        options: dict[str, Any] = {"skip_instance_cache": True}
        if protocol_of(self.exchange) == "sftp":
            from pyrofed.study.protocol.known_hosts import KnownHosts

            options["host_key_policy"] = KnownHosts
        return fsspec.url_to_fs(self.exchange, **options)


def _make_folder(storage: Any, root: str) -> None:
    """Only its last part, and never in silence: a mistyped folder would be waited on for ever."""
    if storage.isdir(root):
        return
    if not storage.isdir(parent := posixpath.dirname(root)):
        raise FileNotFoundError(f"there is no folder {parent!r}")
    storage.makedirs(root, exist_ok=True)
    log.warning("Made the exchange folder %r, which did not exist.", root)


class Polling:
    """Looks at a transport, ever more rarely. An outage that follows a good look is waited out."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._worked = False
        self._outage = False
        self.restart()

    def restart(self) -> None:
        """Something has come, so more may come soon."""
        self._started = time.monotonic()

    def looks(self, timeout: float | None) -> Iterator[float]:
        """The seconds waited before each look. With a timeout of zero there is one look."""
        self.restart()
        limit = math.inf if timeout is None else timeout
        while True:
            yield time.monotonic() - self._started
            waited = time.monotonic() - self._started
            if waited >= limit:
                return
            pause = min(max(waited / 10, SHORTEST_PAUSE), self._transport.longest_pause)
            time.sleep(min(pause, limit - waited))

    @contextmanager
    def through_outages(self) -> Iterator[None]:
        try:
            yield
        except Unreachable as error:
            if not self._worked:
                raise
            if not self._outage:
                log.warning("%s. Trying again.", error)
            self._outage = True
        else:
            self._worked = True
            self._outage = False
