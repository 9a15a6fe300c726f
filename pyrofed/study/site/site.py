"""`Site`: the process beside a site's data, which waits for requests and sends replies.

It decrypts and logs. `responder.py` keeps the order of messages, `turn.py` applies the rules to
each request in one, and `compute.py` works out a model's answers.
"""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from pyrofed.errors import MessageError, SiteError, require
from pyrofed.io.atomic import FilePath
from pyrofed.study.protocol.error_codes import Notice
from pyrofed.study.protocol.invitation import Invitation
from pyrofed.study.protocol.rules import Rules
from pyrofed.study.protocol.sealing import MOST_READ, Direction, Kind, Message, stated_serial
from pyrofed.study.protocol.terms import require_model_choice
from pyrofed.study.protocol.transport import FolderTransport, Polling
from pyrofed.study.site.models import SiteModels
from pyrofed.study.site.outbox import Outbox, Review
from pyrofed.study.site.premises import site_transport, working_in
from pyrofed.study.site.rehearsal import Rehearsal, rehearse
from pyrofed.study.site.responder import Responder, Saved
from pyrofed.study.site.state import STATE_FILE, usual_folder
from pyrofed.study.site.withdrawal import WITHDRAWN, has_withdrawn, withdraw, withdrawal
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
            invitation. A plan may need a list of them. A study of formulas has none: write
            ``Site(invitation, data)``.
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
        model: FilePath | Sequence[FilePath] | pd.DataFrame | None = None,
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
        files: Any = [] if model is None else model if isinstance(model, list | tuple) else [model]
        require_model_choice(files, self.invitation.terms)
        if not isinstance(rules, Rules):
            rules = Rules.read(rules) if rules else Rules()
        self.folder = Path(folder or usual_folder(invitation, self.invitation)).expanduser()
        self._models = partial(SiteModels, self.invitation, files, data, options, rules, device)
        self._responder = Responder(self.folder / STATE_FILE, self._models())
        self._outbox = Outbox(self.folder, self.invitation, review)

    def rehearse(self) -> Rehearsal:
        """Whether this site would take part, what would leave, and which columns are at risk.

        It sends nothing, and writes nothing.

        Raises:
            PyrofedError: The model file is not the study's, or the rows do not fit the model.
        """
        return rehearse(self._models(), self._responder.load())

    def run(self, *, once: bool = False, exchange: FilePath | None = None) -> None:
        """Answer requests until the coordinator closes the study.

        Args:
            once: Answer the request that is there, if any, and return.
            exchange: The exchange folder as this machine sees it, if not as the invitation does.

        Raises:
            PyrofedError: The site declines, or fails. The coordinator is sent only a code.
        """
        transport = site_transport(self.invitation, exchange)
        with working_in(self.folder):
            if has_withdrawn(self.folder, self.invitation):
                transport.send(self.invitation.site.number, withdrawal(self._outbox))
                raise SiteError(WITHDRAWN, "withdrawn")
            self._poll(transport, once)

    def withdraw(self, *, exchange: FilePath | None = None) -> None:
        """Leave the study for good, and tell the coordinator. What has been sent stays sent."""
        withdraw(self.invitation, self.folder, exchange)

    def answer(self, request: bytes) -> bytes | None:
        """The sealed reply to a sealed request, or None if it closes the study.

        This is for ways of carrying messages other than a folder. If the site declines or fails,
        the reply holds the code, and the error goes to the site's log.

        Raises:
            MessageError: The request is refused, and has changed nothing.
        """
        with working_in(self.folder):
            if has_withdrawn(self.folder, self.invitation):
                return withdrawal(self._outbox)
            saved = self._responder.load()
            opened = self._open(saved, request)
            return None if opened.kind is Kind.CLOSE else self._reply(saved, opened, request)[0]

    def _poll(self, transport: FolderTransport, once: bool) -> None:
        polling = Polling(transport)
        number = self.invitation.site.number
        set_up = cache(self._set_up_request)  # it reads the state, which may be large
        seen = reply = error = None
        released = self._outbox.count()
        for _ in polling.looks(0 if once else None):
            with polling.through_outages():
                message = self._if_current(transport.fetch(number, MOST_READ)) or seen or set_up()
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
        """A request for the set-up alone is not waited for, since the invitation stands for it."""
        terms = self.invitation.terms
        if terms.counts_at_once or self._responder.load().serial > terms.set_up_serial:
            return None
        return self.invitation.seal.encrypt(Message(Kind.ASK, terms.set_up_serial, terms.digest))

    def _if_current(self, message: bytes | None) -> bytes | None:
        """One from before an amendment stays in the exchange folder until the coordinator runs."""
        is_old = message and 0 <= stated_serial(message) < self.invitation.terms.set_up_serial
        return None if is_old else message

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
            has_begun = saved.current is not None and saved.current.is_built_on
            if code == "question-not-allowed" and has_begun:  # the fits can go on without it
                log.warning("%s", error)
                return self._outbox.release(failure, sealed), None
            return self._outbox.release(failure, sealed), error
        answer = Message(Kind.ANSWER, request.serial, request.digest, payload)
        return self._outbox.release(answer, sealed), None
