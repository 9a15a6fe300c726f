"""What a site computes: its report at set-up, and the answer to each request.

Requests and replies are checked against the agreed plan, so nothing else can be drawn out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pyrofed.errors import MessageError, SiteError
from pyrofed.federation.clients import Envelope
from pyrofed.federation.in_process import InProcess
from pyrofed.federation.plan import Plan
from pyrofed.methods.protocol import Party
from pyrofed.model.inputs.data import Model, bind_clients
from pyrofed.model.runs.scope import isolated
from pyrofed.model.validation.active_rows import count_active
from pyrofed.model.validation.made_up import rows_of
from pyrofed.results.checks.leave_one_out import LooRequest
from pyrofed.results.columns import Columns
from pyrofed.results.describing import SquaresRequest, SumsRequest
from pyrofed.study.protocol.checksums import checksums
from pyrofed.study.protocol.payloads import (
    checked_reply,
    refused_as_misshapen,
    require_shape,
    unpack,
)
from pyrofed.study.protocol.rules import Demand, Rules
from pyrofed.study.protocol.terms import evaluations_needed
from pyrofed.training.minibatch.minibatches import Minibatches

#: What a site may be asked beside the fit.
QUESTIONS = (SumsRequest, SquaresRequest, LooRequest)


class SiteComputation:
    def __init__(
        self,
        model: Model,
        name: str,
        data: Any,
        plan: Plan,
        rules: Rules,
        device: torch.device | str | None,
    ) -> None:
        self._plan = plan
        self._rules = rules
        #: What `read` and `answer` must run in.
        self.scope = partial(isolated, plan.seed, device)
        with self.scope():
            party = Party(bind_clients(model, {name: data}, plan.constants), plan.method)
            self._bound = party.clients[name]
            self.clients = InProcess(party)
            report = self.clients.set_up(plan.set_up)[name]
            self.identity = self.clients.identity()
            # Another site's model may be the one that has the other local sites.
            self._server = replace(plan, local=report.matched).server(model, {name: report})
        prior = party.prior = self._server.prior
        # An observed site that made-up arguments do not give may be named after a row.
        public = {n: v for n, v in report.factors.items() if v is not None or n in prior.sites}
        self.report = replace(report, factors=public)
        # Down any other axis, a sum could be that of one row.
        party.columns = {name: Columns(self._bound.owner, self._by_row(), rules.min_rows)}
        stages = plan.method.stages(None)
        later = (kind for stage in stages for kind in stage.request_types())
        self._allowed = {*plan.method.request_types, *later, *QUESTIONS}

    def checksums(self, study: str) -> tuple[str, ...]:
        return checksums(study, list(self._by_row().values()))

    def read(self, payload: bytes) -> tuple[Envelope, int]:
        """A checked request, and the number of points at which it has the likelihood evaluated."""
        with _as_failure(), refused_as_misshapen():
            envelope = unpack(payload, overflows=False)
            require_shape(isinstance(envelope, Envelope) and type(envelope.number) is int)
            require_shape(type(envelope.body) in self._allowed)
            # Leaving out any other term would single out the rows that remain.
            require_shape(all(self.report.factors[name] is not None for name in envelope.factors))
            return envelope, envelope.body.evaluations(self._server)

    def demand(self, exchanges: int, counting: bool) -> Demand:
        """What the study asks of this site. ``counting`` the rows that take part has a cost."""
        report = self.report
        batching = self._plan.set_up.batching
        with self.scope():
            rows = count_active(self._bound, report) if counting else report.rows
        batches = 1
        if batching is not None and isinstance(self.clients.party.likelihood, Minibatches):
            batches = math.ceil(report.rows / batching.size)
        needed = evaluations_needed(self._plan, report.shared.dim, exchanges)
        return Demand(rows, rows // batches, report.shared.dim, exchanges, needed)

    def answer(self, envelope: Envelope) -> Any:
        request = envelope.body
        if request.question is not None:
            self._rules.allow_question(request.question)
        if envelope.builds_on is not None and str(envelope.builds_on) not in self.clients.states:
            raise SiteError("The request builds on a round that this site lacks.", "state-changed")
        with _as_failure(), refused_as_misshapen():
            form = request.reply_form(self._server)
        (message,) = self.clients.answer(envelope)
        # So that no request, however it is shaped, draws out more than the method documents.
        with _as_failure():
            checked_reply(request, self._plan.method, form, message)
        return message

    def _by_row(self) -> dict[str, Any]:
        rows = rows_of(self._bound, self.report.forms)
        return {key: self._bound.arguments[key] for key in rows.arguments}


@contextmanager
def _as_failure() -> Iterator[None]:
    """The seal was whole, so the coordinator sent this and must hear that it was refused."""
    try:
        yield
    except MessageError as error:
        code = f"{error.reason.replace(' ', '-')}-request"
        raise SiteError(str(error.about("a request")), code) from error
