"""Where a study stands, from the coordinator's files alone. It needs no torch, and no lock."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pyrofed.errors import MessageError
from pyrofed.study.coordinator.folder import StudyFolder
from pyrofed.study.coordinator.ledger import Ledger
from pyrofed.study.protocol.error_codes import Notice
from pyrofed.study.protocol.invitation import InvitedSite
from pyrofed.study.protocol.sealing import MOST_READ, Direction, Kind, stated_serial
from pyrofed.study.protocol.transport import Transport

AWAITED = "awaited"


@dataclass(frozen=True)
class Status:
    """Where a study stands."""

    #: The present exchange.
    exchange: str
    closed: bool
    #: Site → what it has done in that exchange, in words.
    sites: dict[str, str]
    #: The sites from which no answer has come.
    awaited: list[str]
    #: The saved result, once there is one.
    result: Path | None

    def __repr__(self) -> str:
        lines = [f"The study is {'closed after' if self.closed else 'at'} {self.exchange}."]
        lines += [f"  {name!r}: {standing}" for name, standing in self.sites.items()]
        return "\n".join(lines + ([f"The result is {self.result}"] if self.result else []))


def status_of(folder: StudyFolder, transport: Transport) -> Status:
    ledger = Ledger(folder.path)
    awaited = ledger.awaited(ledger.present)

    def standing(site: InvitedSite) -> str:
        if site.number not in ledger.present.asked:
            return "not asked"
        return _pending(folder, ledger, site, transport) if site.number in awaited else "answered"

    sites = {site.name: standing(site) for site in folder.enrolment.sites}
    names = [name for name, words in sites.items() if words.startswith(AWAITED)]
    result = folder.result if folder.result.exists() else None
    return Status(ledger.present.title, ledger.entries.closed, sites, names, result)


def _pending(folder: StudyFolder, ledger: Ledger, site: InvitedSite, transport: Transport) -> str:
    """A reply may have arrived that no run has collected yet."""
    message = transport.fetch(site.number, MOST_READ)
    if message is None or 0 <= stated_serial(message) < ledger.present.first:
        return AWAITED
    try:
        reply = site.seal(folder.enrolment.terms).decrypt(message, Direction.REPLY)
    except MessageError as error:
        return f"{AWAITED}; its reply is {error.reason}"
    if reply.kind is Kind.ANSWER:
        return "replied, to be collected"
    return f"{AWAITED}; {Notice.read(reply.payload).words}"
