"""Where a study stands, from the coordinator's files alone. It needs no torch, and no lock."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pyrofed.errors import MessageError
from pyrofed.study.coordinator.folder import StudyFolder
from pyrofed.study.coordinator.ledger import SET_UP_TITLE, Ledger
from pyrofed.study.protocol.error_codes import Notice
from pyrofed.study.protocol.sealing import (
    LAST_SERIAL,
    MOST_READ,
    Direction,
    Kind,
    Seal,
    stated_serial,
)
from pyrofed.study.protocol.transport import Transport

AWAITED = "awaited"


@dataclass(frozen=True)
class Status:
    """Where a study stands."""

    #: The present exchange.
    exchange: str
    #: The exchanges since the invitations were last written, with the present one.
    exchanges: int
    closed: bool
    #: Site → what it has done in that exchange, in words.
    sites: dict[str, str]
    #: The sites from which no answer has come.
    awaited: list[str]
    #: The saved result, or the folder of a plan's results, once there is one.
    result: Path | None

    def __repr__(self) -> str:
        count = f"{self.exchanges} exchange{'s' * (self.exchanges != 1)}"
        asked = "the set-up" if self.exchange == SET_UP_TITLE else self.exchange
        if self.closed:
            lines = [f"The study is closed, after {count}."]
        elif self.awaited:
            lines = [
                f"Waiting for {len(self.awaited)} of {len(self.sites)} sites to answer {asked}."
            ]
        else:
            lines = [f"No site is awaited for {asked}. The next step is the coordinator's."]
        lines += [f"  {name!r}: {standing}" for name, standing in self.sites.items()]
        if self.result:
            lines.append(
                f"{'Findings are in' if self.result.is_dir() else 'The result is'} {self.result}"
            )
        return "\n".join(lines)


def status_of(folder: StudyFolder, transport: Transport) -> Status:
    ledger = Ledger(folder.work)
    sites = {
        site.name: _standing(ledger, place, site.seal(folder.enrolment.terms), transport)
        for place, site in enumerate(folder.enrolment.sites, 1)
    }
    names = [name for name, words in sites.items() if words.startswith(AWAITED)]
    result = folder.outcome
    has_result = result.is_file() or any(result.glob("*.json"))
    entries = ledger.entries
    return Status(
        ledger.title, entries.count, entries.closed, sites, names, result if has_result else None
    )


def _standing(ledger: Ledger, place: int, seal: Seal, transport: Transport) -> str:
    """A reply may have arrived that no run has collected yet."""
    message = transport.fetch(seal.site, MOST_READ)
    is_withdrawal = message is not None and stated_serial(message) == LAST_SERIAL
    if place not in ledger.awaited and not is_withdrawal:
        return "answered" if place in ledger.members else "not asked"
    if message is None or 0 <= stated_serial(message) < ledger.first:
        return AWAITED
    try:
        reply = seal.decrypt(message, Direction.REPLY)
    except MessageError as error:
        return f"{AWAITED}; its reply is {error.reason}"
    if reply.kind is Kind.ANSWER:
        return "replied, to be collected"
    return "withdrawn" if is_withdrawal else f"{AWAITED}; {Notice.read(reply.payload).words}"
