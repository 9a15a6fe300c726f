"""What a site has sent, from its log and from the very bytes that left."""

from __future__ import annotations

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyrofed.errors import FileError, MessageError
from pyrofed.methods.correction.requests import Draws
from pyrofed.model.runs.scope import isolated
from pyrofed.study.protocol.bundles import Part, split
from pyrofed.study.protocol.error_codes import Notice
from pyrofed.study.protocol.invitation import Invitation
from pyrofed.study.protocol.masks import MaskedReply, MaskedRequest, NewSalt, PublicKey
from pyrofed.study.protocol.payloads import unpack
from pyrofed.study.protocol.rules import POOLED_QUESTIONS
from pyrofed.study.protocol.sealed_counts import SealedCounts
from pyrofed.study.protocol.sealing import Kind, Message, sha256
from pyrofed.study.protocol.tallies import Tally
from pyrofed.study.site.consent_form import FIT_SUMS, LEAVING

#: Who can read a part of a reply.
COORDINATOR, TOTAL, SITES = "The coordinator", "The coordinator, in total", "The sites, in total"
SET_UP = (
    "the columns' names and types, checksums of the whole table, and a public key. In a study "
    "without a census, also the number of rows"
)
COUNTS = "counts of rows, by which the sites find figures that would rest on few patients"
LOSSES = "how badly each of many given values fits all the site's rows together"


@dataclass(frozen=True)
class Content:
    """The parts of a reply that are of one kind."""

    what: str
    reader: str
    detail: str = ""


@dataclass(frozen=True)
class Sent:
    time: str
    #: Within the site's folder.
    file: str
    length: int
    sha256: str
    #: Each kind of content → how many parts hold it. Empty if the reply cannot be opened.
    contents: dict[Content, int]
    #: Why not.
    trouble: str = ""
    message: bytes = b""
    request: bytes = b""


def read_log(folder: Path) -> list[dict[str, Any]]:
    path = folder / "log.jsonl"
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise FileError(
            f"Cannot read the site's log {str(path)!r}: {error.strerror}. Either the site has sent "
            "nothing yet, or it keeps its state in another folder."
        ) from error
    events = []
    for number, line in enumerate(lines, 1):
        event = None
        with suppress(ValueError):
            event = json.loads(line)
        is_sound = isinstance(event, dict) and {"time", "event"} <= event.keys()
        events.append(event if is_sound and event else {"event": "damaged", "line": number})
    return events


def replies(invitation: Invitation, folder: Path, events: list[dict[str, Any]]) -> list[Sent]:
    """A site that is killed before it has kept a copy logs the reply again, and sends that."""
    entries = {event["file"]: event for event in events if event["event"] == "sent"}
    return [_reply(invitation, folder, entry) for entry in entries.values()]


def _reply(invitation: Invitation, folder: Path, entry: dict[str, Any]) -> Sent:
    logged = entry["time"], entry["file"], entry["bytes"], entry["sha256"]
    path = folder / entry["file"]
    try:
        message, request = path.read_bytes(), path.with_suffix(".request").read_bytes()
    except OSError:
        return Sent(*logged, {}, "Its copy is missing")
    if sha256(message) != entry["sha256"]:
        return Sent(*logged, {}, "Its copy differs from what was logged")
    try:
        reply = invitation.seal.decrypt(message, None)
        asked = invitation.seal.decrypt(request, None).payload if request else b""
        return Sent(*logged, _contents(reply, asked), "", message, request)
    except MessageError:
        return Sent(*logged, {}, "It opens only with another invitation, or another release")


def _contents(reply: Message, asked: bytes) -> dict[Content, int]:
    if reply.kind is Kind.FAILURE:
        notice = Notice.read(reply.payload)
        return {Content(f"The code “{notice.code}”", COORDINATOR, notice.words): 1}
    requests = {part.slot: part for part in split(asked)}
    contents: dict[Content, int] = defaultdict(int)
    with isolated():
        for part in split(reply.payload):
            contents[_content(unpack(part.payload), requests[part.slot])] += 1
    return contents


def _content(answer: Any, asked: Part) -> Content:
    if not asked.payload:
        return Content("Set-up", COORDINATOR, SET_UP)
    if isinstance(answer, NewSalt | PublicKey):
        what = "A random number" if isinstance(answer, NewSalt) else "A public key"
        return Content(f"{what}, for the masks", COORDINATOR)
    request = unpack(asked.payload)
    if isinstance(answer, SealedCounts):
        return Content("Tally" if isinstance(request.questions, Tally) else "Census", SITES, COUNTS)
    body = (request.envelope if isinstance(request, MaskedRequest) else request).body
    reader = TOTAL if isinstance(answer, MaskedReply) else COORDINATOR
    if isinstance(body, Draws):
        return Content("Correction of a fit", reader, LOSSES)
    if body.question is None:
        return Content("Round of a fit", reader, FIT_SUMS)
    # A mask cannot hide a figure to which the other sites add nothing.
    reader = reader if body.question in POOLED_QUESTIONS else COORDINATOR
    return Content(f"Answer to “{body.question}”", reader, LEAVING[body.question])
