"""A site's last word: it answers every request, past or to come, with the code "withdrawn"."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from pyrofed.io.atomic import FilePath, write_atomically
from pyrofed.study.protocol.error_codes import Notice
from pyrofed.study.protocol.invitation import Invitation
from pyrofed.study.protocol.sealing import LAST_SERIAL, Direction, Kind, Message
from pyrofed.study.site.outbox import Outbox
from pyrofed.study.site.premises import site_transport, working_in
from pyrofed.support.logs import log

WITHDRAWN = "This site has withdrawn from the study. Only an invitation as a new site undoes that."


def withdraw(invitation: Invitation, folder: Path, exchange: FilePath | None) -> None:
    transport = site_transport(invitation, exchange)
    number = invitation.site.number
    with working_in(folder):
        write_atomically(_note(folder, invitation), b"", "note of the withdrawal")
        transport.send(number, withdrawal(Outbox(folder, invitation, None)))
    log.info("%s The coordinator needs %s", WITHDRAWN, transport.place(number, Direction.REPLY))


def has_withdrawn(folder: Path, invitation: Invitation) -> bool:
    return _note(folder, invitation).exists()


def withdrawal(outbox: Outbox) -> bytes:
    """The sealed message. It holds nothing of the rows, so it needs no review."""
    terms = outbox.invitation.terms
    message = Message(Kind.FAILURE, LAST_SERIAL, terms.digest, Notice("withdrawn").payload)
    return replace(outbox, review=None).release(message, b"")


def _note(folder: Path, invitation: Invitation) -> Path:
    """A site that is added again has another number."""
    return folder / f"withdrawn-site-{invitation.site.number}"
