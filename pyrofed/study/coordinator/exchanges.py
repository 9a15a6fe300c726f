"""The coordinator's side of one exchange: ask every site, and wait until each has answered.

Sites are known here by their places. Only their files and their seals go by their numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pyrofed.errors import AwaitingSites, MessageError, SiteError, StudyError, require
from pyrofed.model.runs.scope import released
from pyrofed.study.coordinator.ledger import Asked, Failure, Ledger
from pyrofed.study.protocol.bundles import PART_BYTES, Part, join, split
from pyrofed.study.protocol.error_codes import ERROR_CODES, REMEDIES, Notice
from pyrofed.study.protocol.invitation import Enrolment
from pyrofed.study.protocol.masks import new_salt_in
from pyrofed.study.protocol.payloads import require_shape
from pyrofed.study.protocol.sealing import (
    LAST_SERIAL,
    OVERHEAD,
    Direction,
    Kind,
    Message,
    stated_serial,
)
from pyrofed.study.protocol.terms import fit_names
from pyrofed.study.protocol.transport import Polling, Transport
from pyrofed.support.limits import MAX_MESSAGE_BYTES
from pyrofed.support.logs import log

T = TypeVar("T")

#: The seconds after which the awaited sites are named.
PATIENCE = 5.0


@dataclass(frozen=True)
class Outgoing:
    #: By this the ledger knows it.
    entry: Asked
    #: Site → what to send it, given the exchange's turn and the sites' salts.
    payloads: Callable[[int, dict[int, str]], Mapping[int, bytes]]
    #: The longest answer to accept, and how to decode one. That may raise `MessageError`.
    most: int
    read: Callable[[Any], Any]


class Deferred(Exception):
    """A step of `Exchanges.together` cannot go on until the next exchange is over."""


class Exchanges:
    def __init__(
        self, folder: Path, enrolment: Enrolment, transport: Transport, timeout: float | None
    ) -> None:
        self.ledger = Ledger(folder)
        self._transport = transport
        self._timeout = timeout
        self._terms = enrolment.terms
        self._sites = dict(enumerate(enrolment.sites, 1))
        self.names = {place: site.name for place, site in self._sites.items()}
        self._seals = {place: site.seal(self._terms) for place, site in self._sites.items()}
        self._polling = Polling(transport)
        #: Site → the last message that was looked at, so that each is judged once.
        self._seen: dict[int, bytes] = {}
        #: Slot and site → its answer in the present exchange, as it was decoded on arrival.
        self._decoded: dict[tuple[int, int], Any] = {}
        #: While steps run `together`: the requests for the next exchange.
        self._gathered: list[Outgoing] | None = None

    def ask(self, outgoing: Outgoing) -> Iterator[Any]:
        """The answers, in the order of the sites. What has been answered is never asked again."""
        with released():  # a wait can take days
            if not self.ledger.answered(outgoing.entry):
                if self._gathered is not None:
                    self._gathered.append(outgoing)
                    raise Deferred
                self._exchange([outgoing])
        entry = self.ledger.answered(outgoing.entry)
        assert entry is not None
        decoded = self._decoded if entry.first == self.ledger.first else {}
        return (
            decoded.pop((entry.slot, site))
            if (entry.slot, site) in decoded
            else outgoing.read(self.ledger.answer(entry, site))
            for site in entry.asked
        )

    def together(
        self, steps: Sequence[Callable[[], T]], after_exchange: Callable[[], Any] = lambda: None
    ) -> list[T]:
        """What each step returns. Their requests share exchanges.

        A step is cut short where it asks something new, and is called again once that is answered.
        """
        results: dict[int, T] = {}
        while True:
            gathered = self._gathered = []
            try:
                for place, step in enumerate(steps):
                    with suppress(Deferred):
                        results[place] = results[place] if place in results else step()
            finally:
                self._gathered = None
            if not gathered:
                return [results[place] for place in range(len(steps))]
            with released():
                self._exchange(list({repr(o.entry.subject): o for o in gathered}.values()))
            after_exchange()

    def close(self) -> None:
        self.ledger.close()
        for site, seal in self._seals.items():
            message = seal.encrypt(self._message(Kind.CLOSE, site))
            self._transport.send(self._sites[site].number, message)

    def _message(self, kind: Kind, site: int, payload: bytes = b"") -> Message:
        entries = self.ledger.entries
        return Message(kind, entries.serial, entries.links[site].digest, payload)

    def _exchange(self, outgoing: list[Outgoing]) -> None:
        """A site whose state may be a copy gives a new salt first, and all are then asked again."""
        while not self.ledger.answered(outgoing[0].entry):
            self.ledger.open([request.entry for request in outgoing])
            self._decoded = {}
            self._wait(outgoing, self._requests(outgoing))
            log.info("The sites have answered %s.", self.ledger.title)

    def _requests(self, outgoing: list[Outgoing]) -> dict[int, Message]:
        ledger = self.ledger
        each = [request.payloads(ledger.turn, ledger.entries.salts) for request in outgoing]
        payloads = {
            site: join(
                [
                    Part(payloads[site], slot, request.entry.models)
                    for slot, (request, payloads) in enumerate(zip(outgoing, each, strict=True))
                    if site in payloads
                ]
            )
            for site in ledger.awaited
        }
        longest = max(map(len, payloads.values()))
        require(
            longest <= MAX_MESSAGE_BYTES,
            f"The request of {ledger.title} has {longest:,} bytes, and a message may have "
            f"{MAX_MESSAGE_BYTES:,}.",
        )
        return {site: self._message(Kind.ASK, site, payload) for site, payload in payloads.items()}

    def _wait(self, outgoing: list[Outgoing], requests: dict[int, Message]) -> None:
        sealed = {site: self._seals[site].encrypt(request) for site, request in requests.items()}
        named = ""
        self._seen = {}
        for waited in self._polling.looks(self._timeout):
            with self._polling.through_outages():
                for site in list(sealed):
                    if self._collect(site, requests[site], outgoing):
                        del sealed[site]
                for site, message in sealed.items():
                    self._transport.send(self._sites[site].number, message)
            if not sealed:
                return
            names = [self.names[site] for site in sealed]
            waiting = f"Waiting for {', '.join(map(repr, names))} to answer {self.ledger.title}."
            if waited >= PATIENCE and waiting != named:
                log.warning("%s", waiting)
                named = waiting
        raise AwaitingSites(waiting, names)

    def _collect(self, site: int, request: Message, outgoing: list[Outgoing]) -> bool:
        """Whether the site's answer has come, and is now in the ledger."""
        most = min(MAX_MESSAGE_BYTES, sum(part.most + PART_BYTES for part in outgoing))
        message = self._transport.fetch(self._sites[site].number, OVERHEAD + most + 1)
        if message is None or message == self._seen.get(site):
            return False
        self._seen[site] = message
        try:
            reply = self._open(site, message, request, most)
            if reply is None:
                return False
            if reply.kind is Kind.FAILURE:
                raise self._failure(site, reply)
            salt = new_salt_in(reply.payload)
            if salt is None:
                self._decode(site, reply.payload, outgoing)
        except MessageError as error:
            log.warning("%s", error.about(f"a reply of site {self.names[site]!r}"))
            return False
        self.ledger.accept(site, reply, salt)
        return True

    def _open(self, site: int, message: bytes, request: Message, most: int) -> Message | None:
        """The reply to the request. None is the site's last word before it, which is no fault."""
        entries = self.ledger.entries
        first = self.ledger.first
        if entries.links[site].serial <= stated_serial(message) < first:
            return None
        reply = self._seals[site].decrypt(message, Direction.REPLY, most, first)
        if entries.serial < reply.serial < LAST_SERIAL:
            raise StudyError(
                f"Site {self.names[site]!r} has answered a later request than this folder knows "
                "of, so the folder is an older copy. Restore the latest, or start a new study."
            )
        if reply.kind is Kind.FAILURE:
            if Notice.read(reply.payload).code not in ERROR_CODES:
                raise MessageError("wrongly shaped", "its failure has no known code")
            known = entries.failures.get(site)
            return None if known and reply.serial <= known.serial < LAST_SERIAL else reply
        if reply.link != request.digest:
            raise MessageError("replayed", "it answers another request")
        return reply

    def _decode(self, site: int, payload: bytes, outgoing: list[Outgoing]) -> None:
        parts = split(payload)
        slots = [slot for slot, request in enumerate(outgoing) if site in request.entry.asked]
        require_shape([part.slot for part in parts] == slots)
        self._decoded |= {(p.slot, site): outgoing[p.slot].read(p.payload) for p in parts}

    def _failure(self, site: int, reply: Message) -> SiteError:
        name = self.names[site]
        notice = Notice.read(reply.payload)
        code = notice.code
        self.ledger.fail(site, Failure(serial=reply.serial, code=code))
        fit = dict(enumerate(fit_names(self._terms))).get(notice.model)  # type: ignore[arg-type]
        where = "" if fit is None else f" with the fit {fit!r}"
        advice = "The details stay at the site. Once it has dealt with them, run the study again."
        return SiteError(
            f"Site {name!r} cannot go on{where} ({code}): {notice.words}. "
            + REMEDIES.get(code, advice),
            code,
            name,
        )
