"""Carrying sealed messages, and waiting for them."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol

from pyrofed.study.protocol.invitation import stem
from pyrofed.study.protocol.sealing import HEADER, Direction
from pyrofed.study.storage.addresses import protocol_of
from pyrofed.study.storage.base import Stored
from pyrofed.study.storage.connection import Connection, Unreachable
from pyrofed.support.logs import log

#: Between looks at a local folder, and at storage that charges for each.
LONGEST_LOCAL_PAUSE, LONGEST_REMOTE_PAUSE = 0.25, 30.0
#: The seconds for which a server may be silent. A study's timeout sets them, within these.
LEAST_PATIENCE, MOST_PATIENCE = 5.0, 30.0
#: A file that looks unchanged is read whole again, in case of damage that left no trace: this
#: seldom at least, and so seldom that it costs these bytes a second.
REREAD_SECONDS, REREAD_RATE = 10.0, 500
#: The seconds between reminders of an outage.
REMINDER = 600.0


class Transport(Protocol):
    """One side's way to the other. It may lose, repeat, delay or damage anything."""

    #: The most seconds between two looks. The least are a hundredth of that.
    longest_pause: float

    def send(self, site: int, message: bytes) -> None:
        """See that this message is on its way. It is called at every look until it is answered."""

    def fetch(self, site: int, most: int) -> bytes | None:
        """The other side's latest message, if any. More than ``most`` bytes need not be read."""


@dataclass(frozen=True)
class Copy:
    """A file as it was last read or written."""

    stored: Stored
    taken: float = field(default_factory=time.monotonic)

    def matches(self, glance: Stored) -> bool:
        """Sizes repeat and clocks are coarse, but each message's header has a nonce of its own."""
        return glance == replace(self.stored, content=self.stored.content[: HEADER.size])

    def serves(self, most: int) -> bool:
        length = len(self.stored.content)
        is_recent = time.monotonic() - self.taken < max(REREAD_SECONDS, length / REREAD_RATE)
        return is_recent and length >= min(most, self.stored.size)


class FolderTransport:
    """An exchange folder, which holds each site's latest request and its latest reply.

    A look reads only a file's header, unless the file has changed.
    """

    def __init__(
        self, exchange: str, study: str, outgoing: Direction, timeout: float | None = None
    ) -> None:
        self.exchange = exchange
        self.study = study
        self.outgoing = outgoing
        is_local = protocol_of(exchange) == "file"
        self.longest_pause = LONGEST_LOCAL_PAUSE if is_local else LONGEST_REMOTE_PAUSE
        patience = min(max(timeout or math.inf, LEAST_PATIENCE), MOST_PATIENCE)
        self._connection = Connection(exchange, patience)
        self._copies: dict[str, Copy] = {}

    def name(self, site: int, direction: Direction) -> str:
        return f"{stem(self.study, site)}.{direction.name.lower()}"

    def place(self, site: int, direction: Direction) -> str:
        return f"{self.exchange.rstrip('/')}/{self.name(site, direction)}"

    def send(self, site: int, message: bytes) -> None:
        name = self.name(site, self.outgoing)
        glance = self._read(name, HEADER.size)
        if _may_be(glance, message) and self._content(name, glance, len(message)) == message:
            return
        self._connection.run(lambda storage: storage.write(name, message))
        glance = self._read(name, HEADER.size)
        if glance is not None and _may_be(glance, message):
            self._copies[name] = Copy(replace(glance, content=message))

    def fetch(self, site: int, most: int) -> bytes | None:
        name = self.name(site, Direction(1 - self.outgoing))
        return self._content(name, self._read(name, HEADER.size), most)

    def _content(self, name: str, glance: Stored | None, most: int) -> bytes | None:
        if glance is None:
            return None
        copy = self._copies.get(name)
        if copy is None or not (copy.matches(glance) and copy.serves(most)):
            if (stored := self._read(name, most)) is None:
                return None
            copy = self._copies[name] = Copy(stored)
        return copy.stored.content[:most]

    def _read(self, name: str, most: int) -> Stored | None:
        return self._connection.run(lambda storage: storage.read(name, most))


def _may_be(glance: Stored | None, message: bytes) -> bool:
    return glance is not None and glance.size == len(message) and message.startswith(glance.content)


class Polling:
    """Looks at a transport, ever more rarely. An outage that follows a good look is waited out."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._worked = False
        #: When the present outage was last reported.
        self._reported: float | None = None
        self.restart()

    def restart(self) -> None:
        """Something has come, so more may come soon."""
        self._started = time.monotonic()

    def looks(self, timeout: float | None) -> Iterator[float]:
        """The seconds waited before each look. With a timeout of zero there is one look."""
        self.restart()
        limit = math.inf if timeout is None else timeout
        longest = self._transport.longest_pause
        while True:
            yield time.monotonic() - self._started
            waited = time.monotonic() - self._started
            if waited >= limit:
                return
            time.sleep(min(max(waited / 10, longest / 100), longest, limit - waited))

    @contextmanager
    def through_outages(self) -> Iterator[None]:
        try:
            yield
        except Unreachable as error:
            if not self._worked:
                raise
            if self._reported is None or time.monotonic() - self._reported >= REMINDER:
                log.warning("%s. Trying again.", error)
                self._reported = time.monotonic()
        else:
            if self._reported is not None:
                log.warning("The exchange folder works again.")
            self._worked = True
            self._reported = None
