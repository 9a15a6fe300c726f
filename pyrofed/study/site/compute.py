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
from torch import Tensor

from pyrofed.disclosure.census import Questionnaire
from pyrofed.disclosure.precision import misfit
from pyrofed.errors import MessageError, SiteError
from pyrofed.federation.clients import Envelope
from pyrofed.federation.in_process import InProcess
from pyrofed.federation.plan import Plan
from pyrofed.federation.totals import Total
from pyrofed.io.records import encode, map_tensors
from pyrofed.methods.correction.requests import DrawsReply
from pyrofed.methods.protocol import Party, Request
from pyrofed.model.inputs.data import Model, bind_clients
from pyrofed.model.marginal.likelihood import Likelihood
from pyrofed.model.runs.scope import isolated
from pyrofed.model.validation.active_rows import count_active
from pyrofed.model.validation.made_up import rows_of
from pyrofed.model.validation.report import Report
from pyrofed.results.averages.average import AverageRequest
from pyrofed.results.averages.settings import column_values
from pyrofed.results.averages.site_effects import SiteEffectsRequest
from pyrofed.results.checks.leave_one_out import LooRequest
from pyrofed.results.columns import Columns, Discretion
from pyrofed.results.describing import SquaresRequest, SumsRequest
from pyrofed.results.table1.discretion import TableTally
from pyrofed.results.table1.question import TableRequest
from pyrofed.results.table1.variables import ModelColumns
from pyrofed.study.protocol.checksums import checksums
from pyrofed.study.protocol.exposure import exposure_of, has_census, is_masked
from pyrofed.study.protocol.invitation import Terms
from pyrofed.study.protocol.masks import MaskedRequest
from pyrofed.study.protocol.payloads import (
    checked_reply,
    refused_as_misshapen,
    require_shape,
    unpack,
)
from pyrofed.study.protocol.rules import Demand, Rules
from pyrofed.study.protocol.sealed_counts import CensusRequest
from pyrofed.study.protocol.tallies import Tally
from pyrofed.study.protocol.terms import evaluations_needed
from pyrofed.study.site.cells import Cells, Safeguards
from pyrofed.study.site.curves import Opener, SiteCurves
from pyrofed.study.site.descriptive_tables import SiteTables
from pyrofed.study.site.masking import require_well_formed, require_well_formed_census
from pyrofed.survival.life_tables import CurveRequest
from pyrofed.training.minibatch.minibatches import Minibatches

#: What a site may be asked beside the fit.
QUESTIONS = (
    CurveRequest,
    SumsRequest,
    SquaresRequest,
    LooRequest,
    TableRequest,
    AverageRequest,
    SiteEffectsRequest,
)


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
        left_out: int = 0,
    ) -> None:
        self.left_out = left_out
        self.terms = terms
        self.plan = plan
        self.exposure = exposure_of(terms, plan.method)
        self._rules = rules
        #: What `answer` and `cells` must run in.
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
        party.min_cell = rules.min_cell
        self._tables = SiteTables(name, terms.sites, self._bound, data, ModelColumns.of(prior))
        # An observed site that made-up arguments do not give may be named after a row.
        public = {n: v for n, v in report.factors.items() if v is not None or n in prior.sites}
        self.report = replace(report, factors=public)
        self.cells = Cells(self._bound, report, prior, party.likelihood, rules)
        stages = plan.method.stages(None)
        later = (kind for stage in stages for kind in stage.request_types())
        self._allowed = {*plan.method.request_types, *later, *QUESTIONS}

    @property
    def sent_report(self) -> Report:
        """Where there is a census, the number of rows leaves with that, under a mask."""
        is_withheld = has_census(self.terms, self.plan.method)
        return replace(self.report, rows=0) if is_withheld else self.report

    @property
    def sent_left_out(self) -> tuple[int, int]:
        """The least and the most rows that it admits to have left out as incomplete."""
        least = self._rules.min_cell
        return (1, least - 1) if 0 < self.left_out < least else (self.left_out, self.left_out)

    def checksums(self) -> tuple[str, ...]:
        return checksums(self.terms.study, list(self._by_row().values()))

    def evaluations(self, envelope: Envelope) -> int:
        """The points at which it has the likelihood evaluated, if the plan has such a request."""
        with _as_failure(), refused_as_misshapen():
            require_shape(type(envelope.body) in self._allowed)
            # Leaving out any other term would single out the rows that remain.
            require_shape(all(self.report.factors[name] is not None for name in envelope.factors))
            return envelope.body.evaluations(self._server)

    def counts(self, questions: Questionnaire | Tally, opened: Opener) -> Any:
        if isinstance(questions, TableTally):
            self._rules.allow_question("table1")
            return self._tables.counts(questions)
        if isinstance(questions, Tally):
            self._rules.allow_question(CurveRequest.question)
            return self._curves(opened).counts(questions)
        with _as_failure():
            require_shape(questions.covers(self.cells.questions))
        return self.cells.answer(questions)

    def first_envelope(self) -> Envelope:
        """The request of the first round, as a coordinator with this site's report would ask it."""
        server = replace(self._server, clients=len(self.terms.sites) or 1)
        factors = server.prior.specification.factors
        return Envelope(1, None, factors, self.plan.method.start(server).request)

    def is_masked(self, envelope: Envelope) -> bool:
        return is_masked(self.terms, self.plan.method, envelope.body)

    def demand(self, counting: bool) -> Demand:
        """What the study asks of this site. ``counting`` the rows that take part has a cost."""
        report = self.report
        exchanges = self.terms.needs.exchanges
        batching = self.plan.set_up.batching
        with self.scope():
            rows = count_active(self._bound, report) if counting else report.rows
        batches = 1
        if batching is not None and isinstance(self.clients.party.likelihood, Minibatches):
            batches = math.ceil(report.rows / batching.size)
        needed = evaluations_needed(self.plan, report.shared.dim, exchanges)
        return Demand(rows, rows // batches, report.shared.dim, exchanges, needed, self.exposure)

    def answer(
        self,
        envelope: Envelope,
        masked: MaskedRequest | None,
        safeguards: Safeguards,
        opened: Opener,
    ) -> tuple[Any, Total]:
        """The site's message, and what it adds to a total, if its rules allow that sum."""
        request = envelope.body
        is_among_all = masked is not None and len(masked.members) == len(masked.keys)
        pooled = safeguards.pooled if is_among_all else None
        if has_census(self.terms, self.plan.method) and safeguards.pooled is None:
            self._rules.allow_no_census()
        if request.question is not None:
            self._rules.allow_question(request.question)
        if request.question == "describe":
            discretion = {} if safeguards.is_exempt else self.cells.discretion(pooled)
            self._offer_columns(request, masked, discretion)
        elif not safeguards.is_exempt:
            self.cells.allow_sums(pooled)
        if isinstance(request, CurveRequest):
            with _as_failure():  # other sites' rows hide an event only in a total over all
                require_shape(pooled is not None and len(request.tallies) == 2)
            party = self.clients.party
            party.columns = dict.fromkeys(party.clients, self._curves(opened).agreed(request))
        if isinstance(request, TableRequest):
            rows = self._tables.agreed(request, self._rules.min_cell, opened if pooled else None)
            self.clients.party.columns = dict.fromkeys(self.clients.party.clients, rows)
        if isinstance(request, AverageRequest | SiteEffectsRequest):
            self._rules.allow_misfit(self._worst_misfit(request))
            self.clients.party.columns = {self._tables.name: self._tables.table}
        message, reply = self.reply(envelope)
        if isinstance(reply.value, DrawsReply):
            self._rules.allow_misfit(self._misfit(reply.value.losses))
        return message, reply

    def reply(self, envelope: Envelope) -> tuple[Any, Total]:
        request = envelope.body
        if envelope.builds_on is not None and str(envelope.builds_on) not in self.clients.states:
            raise SiteError("The request builds on a round that this site lacks.", "state-changed")
        with _as_failure(), refused_as_misshapen():
            form = request.reply_form(self._server)
        (message,) = self.clients.answer(envelope)
        # So that no request, however it is shaped, draws out more than the method documents.
        with _as_failure():
            reply = checked_reply(request, self.plan.method, form, message)
        if form is not None:  # sites may compute in different precisions
            reply = map_tensors(lambda tensor, due: tensor.to(due.dtype), reply, form)
        return message, Total(reply, len(encode(message)))

    def _misfit(self, losses: Tensor) -> float:
        """The reference is the prior's centre, which no coordinator can choose."""
        party = self.clients.party
        centre = party.likelihood.losses().values(self._server.prior.centre[None, None])
        return misfit(losses * party.method.temperature, float(centre), self.report.rows)

    def _worst_misfit(self, request: AverageRequest | SiteEffectsRequest) -> float:
        """Each draw gives a figure of its own, so none may be one that sets a few rows apart."""
        party = self.clients.party
        likelihood = party.likelihood
        if not isinstance(likelihood, Likelihood):
            likelihood = request.context(party).likelihood([self._bound])
        points = torch.cat([self._server.prior.centre[None], request.theta])
        (losses,) = likelihood.losses().values(points[None])
        worst = losses[1:].nan_to_num(-math.inf, -math.inf).max()
        return misfit(worst[None], float(losses[0]), self.report.rows)

    def _offer_columns(
        self, request: Request, masked: MaskedRequest | None, discretion: dict[str, Discretion]
    ) -> None:
        # Down any other axis than the rows, a sum could be that of one row.
        columns = self._by_row()
        if masked is not None:
            columns = {key: columns[key] for key in masked.common_arguments if key in columns}
        offered = Columns(self._bound.owner, columns, self._rules.min_rows, discretion)
        if masked is not None and isinstance(request, SquaresRequest):
            # If sites added zero for a column that they lack, the total would be its holder's own.
            with _as_failure(), refused_as_misshapen():
                require_shape(set(request.columns) <= set(offered.names))
        party = self.clients.party
        party.columns = dict.fromkeys(party.clients, offered)

    def _curves(self, opened: Opener) -> SiteCurves:
        values = column_values(self._bound, self._tables.table, self._tables.offered.forms)
        offered = {name: values[name] for name in self._tables.offered.names}
        return SiteCurves(offered, self._rules.min_cell, opened)

    def _by_row(self) -> dict[str, Any]:
        rows = rows_of(self._bound, self.report.forms)
        return {key: self._bound.arguments[key] for key in rows.arguments}


def read_request(payload: bytes, site: int) -> Any:
    """A well-formed `CensusRequest`, `MaskedRequest` or `Envelope`."""
    with _as_failure(), refused_as_misshapen():
        request = envelope = unpack(payload, overflows=False)
        if isinstance(request, CensusRequest):
            require_well_formed_census(request, site)
            return request
        if isinstance(request, MaskedRequest):
            require_well_formed(request, site)
            envelope = request.envelope_for(site)
        require_shape(isinstance(envelope, Envelope) and type(envelope.number) is int)
        return request


@contextmanager
def _as_failure() -> Iterator[None]:
    """The seal was whole, so the coordinator sent this and must hear that it was refused."""
    try:
        yield
    except MessageError as error:
        code = f"{error.reason.replace(' ', '-')}-request"
        raise SiteError(str(error.about("a request")), code) from error
