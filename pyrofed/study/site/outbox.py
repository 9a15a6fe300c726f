"""A site's log, and its copy of every reply that it has released, with the request."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pyrofed.errors import StudyError
from pyrofed.io.atomic import append_line, write_atomically, writing
from pyrofed.study.protocol.error_codes import Notice
from pyrofed.study.protocol.invitation import Invitation
from pyrofed.study.protocol.sealing import LAST_SERIAL, Kind, Message, sha256
from pyrofed.study.site.inspection import describe_message
from pyrofed.support.logs import log

#: Given a reply in words, whether it may leave.
Review = Callable[[str], bool]


@dataclass(frozen=True)
class Outbox:
    folder: Path
    invitation: Invitation
    review: Review | None

    def release(self, opened: Message, request: bytes) -> bytes:
        """The sealed reply, once it is in the log. The same reply gives the same bytes again."""
        copy = self.folder / "sent" / f"{opened.serial:05}-{opened.digest[:12]}.reply"
        if copy.exists():
            return copy.read_bytes()
        message = self.invitation.seal.encrypt(opened)
        self._hold_for_review(message, request)
        code = {"code": Notice.read(opened.payload).code} if opened.kind is Kind.FAILURE else {}
        self.log(
            "sent", file=f"sent/{copy.name}", bytes=len(message), sha256=sha256(message), **code
        )
        with writing(copy, "copy of a reply"):
            copy.parent.mkdir(exist_ok=True)
        write_atomically(copy.with_suffix(".request"), request, "copy of a request")
        write_atomically(copy, message, "copy of a reply")
        what = "the withdrawal" if opened.serial == LAST_SERIAL else f"reply {opened.serial}"
        log.info("Released %s, of %s bytes.", what, f"{len(message):,}")
        return message

    def count(self) -> int:
        """Of the replies released so far."""
        return sum(1 for _ in self.folder.glob("sent/*.reply"))

    def _hold_for_review(self, message: bytes, request: bytes) -> None:
        if self.review is None:
            return
        held = self.folder / "held.reply"
        write_atomically(held, message, "held reply")
        write_atomically(held.with_suffix(".request"), request, "held request")
        words = describe_message(self.invitation, message, request, folder=self.folder)
        command = f"pyrofed inspect --all INVITATION {held} --state {self.folder}"
        if not self.review(f"{words}\nFor every number: {command}"):
            raise StudyError("The reply was not released. Run the site again to see it again.")

    def log(self, event: str, **details: object) -> None:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        line = json.dumps({"time": time, "event": event, **details})
        append_line(self.folder / "log.jsonl", line, "site's log")
