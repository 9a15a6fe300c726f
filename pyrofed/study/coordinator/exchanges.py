"""The coordinator's side of one exchange: ask every site, and wait until each has answered."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyrofed.errors import AwaitingSites, MessageError, SiteError, StudyError, require
from pyrofed.study.coordinator.ledger import Failure, Ledger
from pyrofed.study.protocol.error_codes import ERROR_CODES, RARE_CELL_ADVICE, Notice
from pyrofed.study.protocol.invitation import Enrolment
from pyrofed.study.protocol.sealing import OVERHEAD, Direction, Kind, Message, stated_serial
from pyrofed.study.protocol.transport import Polling, Transport
from pyrofed.support.limits import MAX_MESSAGE_BYTES
from pyrofed.support.logs import log

#: The seconds after which the awaited sites are named.
PATIENCE = 5.0


@dataclass(frozen=True)
class Outgoing:
    title: str
    #: Site → the digest of what it is asked, by which the ledger knows the exchange.
    asked: dict[int, str]
    #: Site → what to send it, given the exchange's turn and the sites' salts.
    payloads: Callable[[int, dict[int, str]], Mapping[int, bytes]]
    #: The longest answer to accept, and how to decode one. That may raise `MessageError`.
    most: int
    read: Callable[[Any], Any]
    lasting: bool


class Exchanges:
    def __init__(
        self, folder: Path, enrolment: Enrolment, transport: Transport, timeout: float | None
    ) -> None:
        self.ledger = Ledger(folder)
        self._transport = transport
        self._timeout = timeout
        self.names = {site.number: site.name for site in enrolment.sites}
        self._seals = {site.number: site.seal(enrolment.terms) for site in enrolment.sites}
        self._polling = Polling(transport)
        #: Site → the last message that was looked at, so that each is judged once.
        self._seen: dict[int, bytes] = {}
        #: Site → its answer to the present exchange, as it was decoded on arrival.
        self._decoded: dict[int, Any] = {}

    def ask(self, outgoing: Outgoing) -> Iterator[Any]:
        """The answers, in the order of the sites. What has been answered is never asked again."""
        exchange = self.ledger.find(outgoing.title, outgoing.asked, outgoing.lasting)
        decoded = self._decoded = {}
        if awaited := self.ledger.awaited(exchange):
            self._wait(outgoing, awaited)
        return (
            decoded.pop(site)
            if site in decoded
            else outgoing.read(self.ledger.answer(exchange, site))
            for site in outgoing.asked
        )

    def close(self) -> None:
        self.ledger.close()
        for site, seal in self._seals.items():
            self._transport.send(site, seal.encrypt(self._message(Kind.CLOSE, site)))

    def _message(self, kind: Kind, site: int, payload: bytes = b"") -> Message:
        entries = self.ledger.entries
        return Message(kind, entries.serial, entries.links[site].digest, payload)

    def _wait(self, outgoing: Outgoing, awaited: list[int]) -> None:
        payloads = outgoing.payloads(self.ledger.present.turn, self.ledger.entries.salts)
        longest = max(map(len, payloads.values()))
        require(
            longest <= MAX_MESSAGE_BYTES,
            f"The request of {outgoing.title} has {longest:,} bytes, and a message may have "
            f"{MAX_MESSAGE_BYTES:,}.",
        )
        requests = {site: self._message(Kind.ASK, site, payloads[site]) for site in awaited}
        sealed = {site: self._seals[site].encrypt(request) for site, request in requests.items()}
        named = ""
        self._seen = {}
        for waited in self._polling.looks(self._timeout):
            with self._polling.through_outages():
                for site in list(sealed):
                    if self._collect(site, requests[site], outgoing):
                        del sealed[site]
                for site, message in sealed.items():
                    self._transport.send(site, message)
            if not sealed:
                return
            names = [self.names[site] for site in sealed]
            waiting = f"Waiting for {', '.join(map(repr, names))} to answer {outgoing.title}."
            if waited >= PATIENCE and waiting != named:
                log.warning("%s", waiting)
                named = waiting
        raise AwaitingSites(waiting, names)

    def _collect(self, site: int, request: Message, outgoing: Outgoing) -> bool:
        """Whether the site's answer has come, and is now in the ledger."""
        message = self._transport.fetch(site, OVERHEAD + outgoing.most + 1)
        if message is None or message == self._seen.get(site):
            return False
        self._seen[site] = message
        try:
            reply = self._open(site, message, request, outgoing)
        except MessageError as error:
            log.warning("%s", error.about(f"a reply of site {self.names[site]!r}"))
            return False
        if reply is not None and reply.kind is Kind.FAILURE:
            raise self._failure(site, reply)
        if reply is not None:
            self.ledger.accept(site, reply)
        return reply is not None

    def _open(
        self, site: int, message: bytes, request: Message, outgoing: Outgoing
    ) -> Message | None:
        """The reply to the request. None is the site's last word before it, which is no fault."""
        entries = self.ledger.entries
        first = self.ledger.present.first
        if entries.links[site].serial <= stated_serial(message) < first:
            return None
        reply = self._seals[site].decrypt(message, Direction.REPLY, outgoing.most, first)
        if reply.serial > entries.serial:
            raise StudyError(
                f"Site {self.names[site]!r} has answered a later request than this folder knows "
                "of, so the folder is an older copy. Restore the latest, or start a new study."
            )
        if reply.kind is Kind.FAILURE:
            if Notice.read(reply.payload).code not in ERROR_CODES:
                raise MessageError("wrongly shaped", "its failure has no known code")
            known = entries.failures.get(site)
            return None if known and reply.serial <= known.serial else reply
        if reply.link != request.digest:
            raise MessageError("replayed", "it answers another request")
        self._decoded[site] = outgoing.read(reply.payload)
        return reply

    def _failure(self, site: int, reply: Message) -> SiteError:
        name = self.names[site]
        notice = Notice.read(reply.payload)
        code = notice.code
        self.ledger.fail(site, Failure(serial=reply.serial, code=code))
        advice = "The details stay at the site. Once it has dealt with them, run the study again."
        return SiteError(
            f"Site {name!r} cannot go on ({code}): {notice.words}. "
            + (RARE_CELL_ADVICE if notice.names else advice),
            code,
            name,
        )
