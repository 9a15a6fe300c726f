"""`Site`: the process beside a site's data, which waits for requests and sends replies.

It decrypts and logs. `state.py` keeps the order of requests, and `compute.py` works out answers.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from pyrofed.errors import MessageError, StudyError, require
from pyrofed.io.atomic import FilePath
from pyrofed.io.private import PRIVATE_FOLDER
from pyrofed.study.coordinator.ledger import SET_UP_SERIAL
from pyrofed.study.protocol.documents import sole_use
from pyrofed.study.protocol.error_codes import Notice
from pyrofed.study.protocol.invitation import Invitation
from pyrofed.study.protocol.rules import Rules
from pyrofed.study.protocol.sealing import MOST_READ, Direction, Kind, Message
from pyrofed.study.protocol.terms import load_model, read_plan, require_model_choice
from pyrofed.study.protocol.transport import FolderTransport, Polling
from pyrofed.study.site.compute import SiteComputation
from pyrofed.study.site.outbox import Outbox, Review
from pyrofed.study.site.rehearsal import Rehearsal, rehearse
from pyrofed.study.site.state import STATE_FILE, Responder, Saved, usual_folder
from pyrofed.study.storage.addresses import check_public, protocol_of
from pyrofed.support.logs import log
from pyrofed.tables.options import TableOptions

CLOSED = (
    "The coordinator has closed the study. If it is to go on, start this site again once the "
    "coordinator has asked."
)


class Site:
    """One site's side of a study. `pyrofed site` is this on the command line.

    Args:
        invitation: The file that the coordinator sent.
        model: The site's own copy of the model file. It is run only if its hash is the one in the
            invitation. A study of a formula has none: write ``Site(invitation, data)``.
        data: A file of the site's rows, or a DataFrame.
        rules: The site's limits, or a TOML file of them.
        folder: Where the site keeps its state and its log. The default is beside the invitation.
        options: How to read the file of rows.
        review: Called with each new reply in words. The reply leaves only if it returns True.
        device: Where to compute.
    """

    def __init__(
        self,
        invitation: FilePath,
        model: FilePath | pd.DataFrame | None = None,
        data: FilePath | pd.DataFrame | None = None,
        *,
        rules: Rules | FilePath | None = None,
        folder: FilePath | None = None,
        options: TableOptions = TableOptions(),  # noqa: B008 (options are immutable)
        review: Review | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.invitation = Invitation.read(invitation)
        if data is None:
            model, data = None, model
        require(data is not None, "A site needs its `data`.")
        require_model_choice(model, self.invitation.terms)
        if not isinstance(rules, Rules):
            rules = Rules.read(rules) if rules else Rules()
        self.folder = Path(folder or usual_folder(invitation, self.invitation)).expanduser()
        build = partial(_computation, self.invitation, model, data, options, rules, device)
        self._rehearse = lambda: rehearse(build(), rules, not options.repeated_rows)
        self._responder = Responder(
            self.folder / STATE_FILE, self.invitation, rules, build, device, options.repeated_rows
        )
        self._outbox = Outbox(self.folder, self.invitation, review)

    def rehearse(self) -> Rehearsal:
        """Whether this site would take part, what would leave, and which columns are at risk.

        It sends nothing, and writes nothing.

        Raises:
            PyrofedError: The model file is not the study's, or the rows do not fit the model.
        """
        return self._rehearse()

    def run(self, *, once: bool = False, exchange: FilePath | None = None) -> None:
        """Answer requests until the coordinator closes the study.

        Args:
            once: Answer the request that is there, if any, and return.
            exchange: The exchange folder as this machine sees it, if not as the invitation does.

        Raises:
            PyrofedError: The site declines, or fails. The coordinator is sent only a code.
        """
        transport = self._transport(exchange)
        with self._working():
            self._poll(transport, once)

    def answer(self, request: bytes) -> bytes | None:
        """The sealed reply to a sealed request, or None if it closes the study.

        This is for ways of carrying messages other than a folder. If the site declines or fails,
        the reply holds the code, and the error goes to the site's log.

        Raises:
            MessageError: The request is refused, and has changed nothing.
        """
        with self._working():
            saved = self._responder.load()
            opened = self._open(saved, request)
            return None if opened.kind is Kind.CLOSE else self._reply(saved, opened, request)[0]

    def _transport(self, exchange: FilePath | None) -> FolderTransport:
        if exchange is None:
            check_public(exchange := self.invitation.exchange)
            if protocol_of(exchange) == "file" and not Path(exchange).is_dir():
                raise StudyError(
                    f"The invitation's exchange folder {exchange!r} is not on this machine. "
                    "Name the folder that this site sees as its `exchange`."
                )
        return FolderTransport(str(exchange), self.invitation.terms.study, Direction.REPLY)

    @contextmanager
    def _working(self) -> Iterator[None]:
        try:
            self.folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        except OSError as error:
            raise StudyError(f"Cannot make {str(self.folder)!r}: {error.strerror}.") from error
        with sole_use(self.folder):
            yield

    def _poll(self, transport: FolderTransport, once: bool) -> None:
        polling = Polling(transport)
        number = self.invitation.site.number
        set_up = self._set_up_request()
        seen = reply = error = None
        released = self._outbox.count()
        for _ in polling.looks(0 if once else None):
            with polling.through_outages():
                message = transport.fetch(number, MOST_READ) or seen or set_up
                if message not in (None, seen):
                    seen = message
                    saved = self._responder.load()
                    opened = self._open_or_wait(saved, message, once)
                    if opened is not None and opened.kind is Kind.CLOSE:
                        return log.info(CLOSED)
                    if opened is not None:
                        reply, error = self._reply(saved, opened, message)
                        polling.restart()
                if reply is not None:
                    transport.send(number, reply)
                if error is not None:
                    raise error
        if self._outbox.count() == released:
            return log.info(
                "There is no new request in %s", transport.place(number, Direction.REQUEST)
            )
        return log.info("The coordinator needs %s", transport.place(number, Direction.REPLY))

    def _set_up_request(self) -> bytes | None:
        """The coordinator sends no first request, so the site makes it from its invitation."""
        if self._responder.load().serial > SET_UP_SERIAL:
            return None
        terms = self.invitation.terms
        return self.invitation.seal.encrypt(Message(Kind.ASK, SET_UP_SERIAL, terms.digest))

    def _open_or_wait(self, saved: Saved, message: bytes, once: bool) -> Message | None:
        try:
            return self._open(saved, message)
        except MessageError as error:
            if once:
                raise
            log.warning("%s", error)
            return None

    def _open(self, saved: Saved, message: bytes) -> Message:
        try:
            return self.invitation.seal.decrypt(message, Direction.REQUEST, since=saved.serial)
        except MessageError as error:
            self._outbox.log("refused", reason=error.reason)
            raise error.about("a request") from None

    def _reply(
        self, saved: Saved, request: Message, sealed: bytes
    ) -> tuple[bytes, Exception | None]:
        """The sealed reply, and the error that ends this site's work, if there is one."""
        try:
            payload = self._responder.answer(saved, request)
        except Exception as error:
            notice = Notice.of(error)
            code = notice.code
            self._outbox.log("failed", code=code, error="".join(traceback.format_exception(error)))
            failure = Message(Kind.FAILURE, request.serial, request.digest, notice.payload)
            if code == "question-not-allowed":  # the fit can go on without an answer
                log.warning("%s", error)
                return self._outbox.release(failure, sealed), None
            return self._outbox.release(failure, sealed), error
        answer = Message(Kind.ANSWER, request.serial, request.digest, payload)
        return self._outbox.release(answer, sealed), None


def _computation(
    invitation: Invitation,
    model: FilePath | None,
    data: FilePath | pd.DataFrame,
    options: TableOptions,
    rules: Rules,
    device: torch.device | str | None,
) -> SiteComputation:
    file = load_model(model, invitation.terms)
    plan = read_plan(invitation.terms, device)
    name = invitation.site.name
    file = replace(file, constants=plan.constants)  # these need no column
    rows, left_out = file.at_site(data, f"site {name!r}", options)
    return SiteComputation(file.model, name, rows, invitation.terms, plan, rules, device, left_out)
