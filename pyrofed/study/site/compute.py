"""What a site computes: its report at set-up, and the answer to each request.

Requests and replies are checked against the agreed plan, so nothing else can be drawn out.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pyrofed.errors import MessageError, SiteError
from pyrofed.federation.clients import Envelope
from pyrofed.federation.in_process import InProcess
from pyrofed.federation.plan import Plan
from pyrofed.federation.totals import Total
from pyrofed.io.records import encode, map_tensors
from pyrofed.methods.protocol import Party
from pyrofed.model.inputs.data import Model, bind_clients
from pyrofed.model.runs.scope import isolated
from pyrofed.model.validation.active_rows import count_active
from pyrofed.model.validation.made_up import rows_of
from pyrofed.results.checks.leave_one_out import LooRequest
from pyrofed.results.columns import Columns
from pyrofed.results.describing import SquaresRequest, SumsRequest
from pyrofed.study.protocol.checksums import checksums
from pyrofed.study.protocol.exposure import exposure_of, is_masked
from pyrofed.study.protocol.invitation import Terms
from pyrofed.study.protocol.masks import MaskedRequest
from pyrofed.study.protocol.payloads import (
    checked_reply,
    refused_as_misshapen,
    require_shape,
    unpack,
)
from pyrofed.study.protocol.rules import Demand, Rules
from pyrofed.study.protocol.terms import evaluations_needed
from pyrofed.study.site.masking import require_well_formed
from pyrofed.training.minibatch.minibatches import Minibatches

#: What a site may be asked beside the fit.
QUESTIONS = (SumsRequest, SquaresRequest, LooRequest)


class SiteComputation:
    def __init__(
        self,
        model: Model,
        name: str,
        data: Any,
        terms: Terms,
        plan: Plan,
        rules: Rules,
        device: torch.device | str | None,
    ) -> None:
        self._terms = terms
        self._plan = plan
        self.exposure = exposure_of(terms, plan.method)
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
        stages = plan.method.stages(None)
        later = (kind for stage in stages for kind in stage.request_types())
        self._allowed = {*plan.method.request_types, *later, *QUESTIONS}

    def checksums(self) -> tuple[str, ...]:
        return checksums(self._terms.study, list(self._by_row().values()))

    def read(self, payload: bytes, site: int) -> tuple[Envelope, MaskedRequest | None, int]:
        """A checked request, how to mask its reply, and its evaluations of the likelihood."""
        with _as_failure(), refused_as_misshapen():
            envelope = unpack(payload, overflows=False)
            masked = envelope if isinstance(envelope, MaskedRequest) else None
            if masked is not None:
                require_well_formed(masked, site)
                envelope = masked.envelope_for(site)
            require_shape(isinstance(envelope, Envelope) and type(envelope.number) is int)
            require_shape(type(envelope.body) in self._allowed)
            # Leaving out any other term would single out the rows that remain.
            require_shape(all(self.report.factors[name] is not None for name in envelope.factors))
            return envelope, masked, envelope.body.evaluations(self._server)

    def is_masked(self, envelope: Envelope) -> bool:
        return is_masked(self._terms, self._plan.method, envelope.body)

    def demand(self, counting: bool) -> Demand:
        """What the study asks of this site. ``counting`` the rows that take part has a cost."""
        report = self.report
        exchanges = self._terms.needs.exchanges
        batching = self._plan.set_up.batching
        with self.scope():
            rows = count_active(self._bound, report) if counting else report.rows
        batches = 1
        if batching is not None and isinstance(self.clients.party.likelihood, Minibatches):
            batches = math.ceil(report.rows / batching.size)
        needed = evaluations_needed(self._plan, report.shared.dim, exchanges)
        return Demand(rows, rows // batches, report.shared.dim, exchanges, needed, self.exposure)

    def answer(self, envelope: Envelope, arguments: Iterable[str] | None) -> tuple[Any, Total]:
        """The site's message, and what it adds to a total. ``arguments`` are those to describe."""
        request = envelope.body
        if request.question is not None:
            self._rules.allow_question(request.question)
        if request.question == "describe":
            self._offer_columns(arguments)
        if envelope.builds_on is not None and str(envelope.builds_on) not in self.clients.states:
            raise SiteError("The request builds on a round that this site lacks.", "state-changed")
        with _as_failure(), refused_as_misshapen():
            form = request.reply_form(self._server)
        (message,) = self.clients.answer(envelope)
        # So that no request, however it is shaped, draws out more than the method documents.
        with _as_failure():
            reply = checked_reply(request, self._plan.method, form, message)
        if form is not None:  # sites may compute in different precisions
            reply = map_tensors(lambda tensor, due: tensor.to(due.dtype), reply, form)
        return message, Total(reply, len(encode(message)))

    def _offer_columns(self, arguments: Iterable[str] | None) -> None:
        # Down any other axis than the rows, a sum could be that of one row.
        columns = self._by_row()
        if arguments is not None:
            columns = {key: columns[key] for key in arguments if key in columns}
        party = self.clients.party
        offered = Columns(self._bound.owner, columns, self._rules.min_rows)
        party.columns = dict.fromkeys(party.clients, offered)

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
