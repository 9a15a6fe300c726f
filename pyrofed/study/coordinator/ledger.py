"""The coordinator's record of what it has asked, and of the answers that it has accepted."""

from __future__ import annotations

from pathlib import Path
from typing import ClassVar

from pydantic import Field

from pyrofed.errors import FileError
from pyrofed.io.atomic import discard, write_atomically
from pyrofed.study.protocol.documents import VERSION, Document, Strict
from pyrofed.study.protocol.sealing import Message, sha256

#: The first exchange has no payload and needs no message: the invitation stands for it.
SET_UP_TITLE = "set-up"
SET_UP_SERIAL = 1


class Exchange(Strict):
    #: What a person would call it, such as "exchange 3".
    title: str
    #: Site → the digest of the payload that it is sent.
    asked: dict[int, str]
    #: The serial under which it was first asked. A failure has it asked again under a new one.
    first: int
    #: Whether its answers are still needed once another exchange of the fit has begun.
    lasting: bool
    #: If it is asked again with new salts, the ``first`` that it began with.
    began: int | None = None

    @property
    def turn(self) -> int:
        return self.began or self.first


class Link(Strict):
    """A site's last answer before the present exchange. At first it is the study's terms."""

    serial: int
    digest: str


class Failure(Strict):
    serial: int
    code: str


class Entries(Document):
    kind: ClassVar[str] = "ledger"

    serial: int
    #: Those whose answers are kept. The last is the present one.
    exchanges: tuple[Exchange, ...]
    links: dict[int, Link]
    #: Those of the present exchange.
    failures: dict[int, Failure]
    closed: bool = False
    #: Site → the salt that its masks now need.
    salts: dict[int, str] = Field(default_factory=dict)


class Ledger:
    """Each change is one atomic write, and each can be made again after a crash."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "ledger.json"
        self._answers = folder / "answers"
        self.entries = Entries.read(self._path)

    @classmethod
    def create(cls, folder: Path, sites: list[int], terms: str) -> None:
        (folder / "answers").mkdir()
        asked = dict.fromkeys(sites, sha256(b""))
        set_up = Exchange(title=SET_UP_TITLE, asked=asked, first=SET_UP_SERIAL, lasting=True)
        links = dict.fromkeys(sites, Link(serial=0, digest=terms))
        entries = Entries(serial=SET_UP_SERIAL, exchanges=(set_up,), links=links, failures={})
        entries.write(folder / "ledger.json")

    @property
    def present(self) -> Exchange:
        return self.entries.exchanges[-1]

    def awaited(self, exchange: Exchange) -> list[int]:
        return [site for site in exchange.asked if not self._file(exchange, site).exists()]

    def answered(self, asked: dict[int, str]) -> Exchange | None:
        same = (exchange for exchange in self.entries.exchanges if exchange.asked == asked)
        return next((exchange for exchange in same if not self.awaited(exchange)), None)

    def find(self, title: str, asked: dict[int, str], lasting: bool) -> Exchange:
        """The exchange that has asked just this and is answered or present, or else a new one."""
        if exchange := self.answered(asked):
            return exchange
        if self.present.asked != asked:
            self.begin(title, asked, lasting, {})
        elif self.entries.closed:
            self._change(serial=self.entries.serial + 1, closed=False)
        return self.present

    def begin(
        self, title: str, asked: dict[int, str], lasting: bool, salts: dict[int, str]
    ) -> None:
        """Make this the present exchange, with these new salts. Any answers to it are dropped."""
        old = self.present
        serial = self.entries.serial + 1
        answered = old.asked.keys() - set(self.awaited(old))
        links = self.entries.links | {
            site: Link(serial=old.first, digest=self._read(old, site)[0]) for site in answered
        }
        kept = [e for e in self.entries.exchanges if (e.lasting or lasting) and not self.awaited(e)]
        kept = [exchange for exchange in kept if exchange.asked != asked]
        began = old.turn if old.asked == asked else None
        new = Exchange(title=title, asked=asked, first=serial, lasting=lasting, began=began)
        self._change(
            serial=serial,
            exchanges=(*kept, new),
            links=links,
            failures={},
            closed=False,
            salts=self.entries.salts | salts,
        )
        needed = {self._file(exchange, site) for exchange in kept for site in exchange.asked}
        for path in set(self._answers.iterdir()) - needed:
            discard(path)

    def accept(self, site: int, answer: Message) -> None:
        content = bytes.fromhex(answer.digest + answer.link) + answer.payload
        write_atomically(self._file(self.present, site), content, "answer")

    def answer(self, exchange: Exchange, site: int) -> bytes:
        return self._read(exchange, site)[1]

    def fail(self, site: int, failure: Failure) -> None:
        """The new serial tells a fresh failure from this one, which may still be on its way."""
        failures = self.entries.failures | {site: failure}
        self._change(serial=self.entries.serial + 1, failures=failures)

    def reopen(self) -> None:
        """Ask for the sites' reports afresh, if nothing has been built on them."""
        if self.present.title == SET_UP_TITLE:
            serial = self.entries.serial + 1
            set_up = self.present.model_copy(update={"first": serial})
            self._change(serial=serial, exchanges=(set_up,))

    def close(self) -> None:
        if not self.entries.closed:
            self._change(serial=self.entries.serial + 1, closed=True)

    def _read(self, exchange: Exchange, site: int) -> tuple[str, bytes]:
        path = self._file(exchange, site)
        content = path.read_bytes()
        if sha256(content[32:]) != content[:32].hex():
            raise FileError(f"{str(path)!r} is damaged: its content does not match its checksum.")
        return content[:32].hex(), content[64:]

    def _file(self, exchange: Exchange, site: int) -> Path:
        return self._answers / f"{exchange.first}-site-{site}"

    def _change(self, **changes: object) -> None:
        entries = self.entries.model_copy(update=changes | {"version": VERSION})
        entries.write(self._path)
        self.entries = entries
