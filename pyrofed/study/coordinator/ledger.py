"""The coordinator's record of what it has asked, and of the answers that it has accepted."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from pyrofed.errors import FileError
from pyrofed.io.atomic import discard, write_atomically
from pyrofed.study.protocol.bundles import split
from pyrofed.study.protocol.documents import VERSION, Document, Strict
from pyrofed.study.protocol.invitation import Terms
from pyrofed.study.protocol.sealing import Message, sha256

SET_UP_TITLE = "set-up"


class Asked(Strict):
    """One request. Sites are known by their places."""

    #: What a person would call it, such as "exchange 3".
    title: str
    #: Site → the digest of the payload that it is sent.
    asked: dict[int, str]
    #: Whether its answers are still needed once another round of its fit has begun.
    lasting: bool
    models: tuple[int, ...] = (0,)
    #: Whether the coordinator reads sums over rows in the answers.
    is_sum: bool = False
    #: The serial under which its exchange began. A failure has it asked again under a new one.
    first: int = 0
    #: Its place among that exchange's requests.
    slot: int = 0
    #: If it is asked again with new salts, the ``first`` that it began with.
    began: int | None = None

    @property
    def subject(self) -> tuple[tuple[int, ...], dict[int, str]]:
        return self.models, self.asked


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
    #: The requests whose answers are kept. The last are those of the present exchange.
    exchanges: tuple[Asked, ...]
    links: dict[int, Link]
    #: Those of the present exchange.
    failures: dict[int, Failure]
    closed: bool = False
    #: Site → the salt that its masks now need.
    salts: dict[int, str] = Field(default_factory=dict)
    #: Those that sites have given in place of an answer to the present exchange.
    new_salts: dict[int, str] = Field(default_factory=dict)
    #: The exchanges so far, with the present one.
    count: int = 1
    #: Whether sums have been asked for, and the models of those that all sites have answered.
    has_sums: bool = False
    summed: tuple[int, ...] = ()


class Ledger:
    """Each change is one atomic write, and each can be made again after a crash."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "ledger.json"
        self._answers = folder / "answers"
        self.entries = Entries.read(self._path)

    @classmethod
    def create(cls, folder: Path, terms: Terms, salts: dict[int, str]) -> None:
        sites = range(1, len(terms.sites) + 1)
        serial = terms.set_up_serial
        asked = dict.fromkeys(sites, sha256(b""))
        set_up = Asked(title=SET_UP_TITLE, asked=asked, first=serial, lasting=True)
        links = dict.fromkeys(sites, Link(serial=0, digest=terms.digest))
        count = 0 if terms.counts_at_once else 1  # its first exchange then takes this one's place
        entries = Entries(
            serial=serial, exchanges=(set_up,), links=links, failures={}, salts=salts, count=count
        )
        entries.write(folder / "ledger.json")

    @property
    def first(self) -> int:
        """The serial under which the present exchange began."""
        return self.entries.exchanges[-1].first

    @property
    def turn(self) -> int:
        return self.entries.exchanges[-1].began or self.first

    @property
    def present(self) -> list[Asked]:
        return [request for request in self.entries.exchanges if request.first == self.first]

    @property
    def title(self) -> str:
        *others, last = dict.fromkeys(request.title for request in self.present)
        return f"{', '.join(others)} and {last}" if others else last

    @property
    def members(self) -> list[int]:
        """The sites that take part in the present exchange."""
        return sorted({site for request in self.present for site in request.asked})

    @property
    def awaited(self) -> list[int]:
        return [site for site in self.members if not self._file(self.first, site).exists()]

    def answered(self, request: Asked) -> Asked | None:
        """The entry that has asked just this, if all of its answers are in."""
        same = (known for known in self.entries.exchanges if known.subject == request.subject)
        return next(filter(self._is_answered, same), None)

    def _is_answered(self, request: Asked) -> bool:
        return request.first != self.first or not (self.awaited or self.entries.new_salts)

    def open(self, requests: Sequence[Asked]) -> None:
        """Make these the present exchange, unless they are it and it needs only more answers."""
        is_present = [old.subject for old in self.present] == [new.subject for new in requests]
        if not is_present or not self.awaited:
            self._begin(requests, self.turn if is_present else None)
        elif self.entries.closed:
            self._change(serial=self.entries.serial + 1, closed=False)

    def _begin(self, requests: Sequence[Asked], began: int | None) -> None:
        entries = self.entries
        serial = entries.serial + 1
        links = entries.links | {
            site: Link(serial=self.first, digest=self._read(self.first, site)[0])
            for site in set(self.members) - set(self.awaited)
        }
        answered = list(filter(self._is_answered, entries.exchanges))
        summed = {model for request in answered if request.is_sum for model in request.models}
        going_on = {request.models for request in requests if not request.lasting}
        kept = [old for old in answered if old.lasting or old.models not in going_on]
        new = [
            request.model_copy(update={"first": serial, "slot": slot, "began": began})
            for slot, request in enumerate(requests)
        ]
        self._change(
            serial=serial,
            exchanges=(*kept, *new),
            links=links,
            failures={},
            closed=False,
            salts=entries.salts | entries.new_salts,
            new_salts={},
            count=entries.count + 1,
            has_sums=entries.has_sums or any(request.is_sum for request in requests),
            summed=tuple(sorted({*entries.summed, *summed})),
        )
        needed = {self._file(old.first, site) for old in kept for site in old.asked}
        for path in set(self._answers.iterdir()) - needed:
            discard(path)

    def accept(self, site: int, answer: Message, new_salt: str | None) -> None:
        if new_salt is not None:
            self._change(new_salts=self.entries.new_salts | {site: new_salt})
        content = bytes.fromhex(answer.digest + answer.link) + answer.payload
        write_atomically(self._file(self.first, site), content, "answer")

    def answer(self, request: Asked, site: int) -> bytes:
        parts = split(self._read(request.first, site)[1])
        return next(part.payload for part in parts if part.slot == request.slot)

    def fail(self, site: int, failure: Failure) -> None:
        """The new serial tells a fresh failure from this one, which may still be on its way."""
        failures = self.entries.failures | {site: failure}
        self._change(serial=self.entries.serial + 1, failures=failures)

    def reopen(self) -> None:
        """Ask for the sites' reports afresh, if nothing has been built on them."""
        if self.title == SET_UP_TITLE:
            serial = self.entries.serial + 1
            set_up = self.present[0].model_copy(update={"first": serial})
            self._change(serial=serial, exchanges=(set_up,))

    def forget(self, site: int) -> None:
        """Drop its answer to the present exchange."""
        discard(self._file(self.first, site))
        self._change(failures={s: f for s, f in self.entries.failures.items() if s != site})

    def close(self) -> None:
        if not self.entries.closed:
            self._change(serial=self.entries.serial + 1, closed=True)

    def _read(self, first: int, site: int) -> tuple[str, bytes]:
        path = self._file(first, site)
        content = path.read_bytes()
        if sha256(content[32:]) != content[:32].hex():
            raise FileError(f"{str(path)!r} is damaged: its content does not match its checksum.")
        return content[:32].hex(), content[64:]

    def _file(self, first: int, site: int) -> Path:
        return self._answers / f"{first}-site-{site}"

    def _change(self, **changes: object) -> None:
        entries = self.entries.model_copy(update=changes | {"version": VERSION})
        entries.write(self._path)
        self.entries = entries
