"""What a site computes for one model: its report at set-up, and the answer to each request.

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

from pyrofed.disclosure.precision import misfit
from pyrofed.errors import MessageError, SiteError
from pyrofed.federation.clients import Envelope
from pyrofed.federation.in_process import InProcess
from pyrofed.federation.totals import Total
from pyrofed.io.files import digest
from pyrofed.io.records import encode, map_tensors
from pyrofed.methods.correction.requests import DrawsReply
from pyrofed.methods.protocol import Party, Request
from pyrofed.model.inputs.clients import bind_clients
from pyrofed.model.marginal.likelihood import Likelihood
from pyrofed.model.runs.scope import isolated
from pyrofed.model.validation.active_rows import count_active
from pyrofed.model.validation.made_up import rows_of
from pyrofed.model.validation.report import Report
from pyrofed.plans.planned_fit import PlannedFit
from pyrofed.results.averages.average import AverageRequest
from pyrofed.results.averages.settings import column_values
from pyrofed.results.averages.site_effects import SiteEffectsRequest
from pyrofed.results.checks.influence import InfluenceRequest
from pyrofed.results.checks.leave_one_out import LooRequest
from pyrofed.results.checks.requests import (
    CheckRequest,
    ComparisonRequest,
    CountedRequest,
    ScoreRequest,
)
from pyrofed.results.columns import Columns, Discretion
from pyrofed.results.describing import SquaresRequest, SumsRequest
from pyrofed.results.posterior_questions import context_at
from pyrofed.results.table1.discretion import TableTally
from pyrofed.results.table1.question import TableRequest
from pyrofed.results.table1.variables import ModelColumns
from pyrofed.study.protocol.checksums import checksums
from pyrofed.study.protocol.exposure import exposure_of, has_census, is_masked
from pyrofed.study.protocol.invitation import Invitation
from pyrofed.study.protocol.masks import MaskedRequest
from pyrofed.study.protocol.payloads import (
    checked_reply,
    refused_as_misshapen,
    require_shape,
    unpack,
)
from pyrofed.study.protocol.rules import Demand, Rules
from pyrofed.study.protocol.sealed_counts import CensusRequest
from pyrofed.study.protocol.tallies import CheckTally, ExitTally, ReachTally
from pyrofed.study.protocol.terms import evaluations_needed
from pyrofed.study.site.cells import Cells
from pyrofed.study.site.curves import Opener, SiteCurves
from pyrofed.study.site.descriptive_tables import SiteTables
from pyrofed.study.site.masking import Masked, require_well_formed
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
    CheckRequest,
    ScoreRequest,
    ComparisonRequest,
    InfluenceRequest,
)


class SiteComputation:
    """For the model at one ``place`` in the study's terms."""

    def __init__(
        self,
        invitation: Invitation,
        place: int,
        fit: PlannedFit,
        data: Any,
        left_out: int,
        rules: Rules,
        device: torch.device | str | None,
    ) -> None:
        name = invitation.site.name
        model = fit.file.model
        self.left_out = left_out
        self.terms = terms = invitation.terms
        self.needs = terms.models[place].needs
        self.file = fit.file
        self.plan = plan = fit.plan
        self.exposure = exposure_of(terms, plan.method)
        self.has_census = has_census(terms, plan.method)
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
        offered = ModelColumns.of(prior, fit.file.described)
        self._tables = SiteTables(name, terms.sites, self._bound, data, offered)
        if offered.described:
            described = offered.values(self._bound, data)
            self.identity["what a Table 1 describes"] = digest("", described)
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
        return replace(self.report, rows=0) if self.has_census else self.report

    @property
    def sent_left_out(self) -> tuple[int, int]:
        """The least and the most rows that it admits to have left out as incomplete."""
        least = self._rules.min_cell
        return (1, least - 1) if 0 < self.left_out < least else (self.left_out, self.left_out)

    def checksums(self) -> tuple[str, ...]:
        return checksums(self.terms.study, list(self._by_row().values()))

    def row_values(self) -> dict[str, Tensor]:
        """What the model takes from each row. A site's own groups are numbered anew each time."""
        if self._tables.offered.formula is None:
            return self._by_row()
        values = column_values(self._bound, self._tables.table, self.report.forms)
        return {name: values[name] for name in self._tables.offered.names if name in values}

    def evaluations(self, request: Request, factors: tuple[str, ...]) -> int:
        """The points at which it has the likelihood evaluated, if the plan has such a request."""
        with as_failure(), refused_as_misshapen():
            require_shape(type(request) in self._allowed)
            # Leaving out any other term would single out the rows that remain.
            require_shape(all(self.report.factors[name] is not None for name in factors))
            return request.evaluations(self._server)

    def tally(self, tally: TableTally | ReachTally | ExitTally, opened: Opener) -> Any:
        if isinstance(tally, TableTally):
            return self._tables.counts(tally)
        return self._curves(opened).counts(tally)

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
        exchanges = self.needs.exchanges
        batching = self.plan.set_up.batching
        with self.scope():
            rows = count_active(self._bound, report) if counting else report.rows
        batches = 1
        if batching is not None and isinstance(self.clients.party.likelihood, Minibatches):
            batches = math.ceil(report.rows / batching.size)
        needed = max(
            self.needs.evaluations, evaluations_needed(self.plan, report.shared.dim, exchanges)
        )
        return Demand(rows, rows // batches, report.shared.dim, exchanges, needed, self.exposure)

    def answer(
        self,
        envelope: Envelope,
        masked: MaskedRequest | None,
        opened: Opener | None,
        discretion: dict[str, Discretion],
    ) -> tuple[Any, Total]:
        """The site's message, and what it adds to a total.

        Without ``opened``, no other site's rows hide a patient in this reply.
        """
        request = envelope.body
        party = self.clients.party
        if request.question == "describe":
            self._offer_columns(request, masked, discretion)
        if isinstance(request, CurveRequest):
            with as_failure():
                require_shape(opened is not None and len(request.tallies) == 2)
            assert opened is not None
            party.columns = dict.fromkeys(party.clients, self._curves(opened).agreed(request))
        if isinstance(request, TableRequest):
            rows = self._tables.agreed(request, self._rules.min_cell, opened)
            party.columns = dict.fromkeys(party.clients, rows)
        if isinstance(request, CountedRequest):
            tally = CheckTally(envelope.factors, request.with_tally(()))
            party.pooled_counts = opened(tally, request.tally) if opened else None
        if isinstance(request, AverageRequest | SiteEffectsRequest):
            self.allow_draws(request.theta, envelope.factors)
            party.columns = {self._tables.name: self._tables.table}
        message, reply = self.reply(envelope)
        if isinstance(reply.value, DrawsReply):
            self._rules.allow_misfit(self._misfit(reply.value.losses))
        return message, reply

    def reply(self, envelope: Envelope) -> tuple[Any, Total]:
        request = envelope.body
        if envelope.builds_on is not None and str(envelope.builds_on) not in self.clients.states:
            raise SiteError("The request builds on a round that this site lacks.", "state-changed")
        with as_failure(), refused_as_misshapen():
            form = request.reply_form(self._server)
        (message,) = self.clients.answer(envelope)
        # So that no request, however it is shaped, draws out more than the method documents.
        with as_failure():
            reply = checked_reply(request, self.plan.method, form, message)
        if form is not None:  # sites may compute in different precisions
            reply = map_tensors(lambda tensor, due: tensor.to(due.dtype), reply, form)
        return message, Total(reply, len(encode(message)))

    def _misfit(self, losses: Tensor) -> float:
        """The reference is the prior's centre, which no coordinator can choose."""
        party = self.clients.party
        centre = party.likelihood.losses().values(self._server.prior.centre[None, None])
        return misfit(losses * party.method.temperature, float(centre), self.report.rows)

    def allow_draws(self, theta: Tensor, factors: tuple[str, ...]) -> None:
        """Each draw gives a figure of its own, so none may be one that sets a few rows apart."""
        party = self.clients.party
        likelihood = party.likelihood
        if not isinstance(likelihood, Likelihood):
            likelihood = context_at(party, theta, factors).likelihood([self._bound])
        points = torch.cat([self._server.prior.centre[None], theta])
        (losses,) = likelihood.losses().values(points[None])
        worst = losses[1:].nan_to_num(-math.inf, -math.inf).max()
        self._rules.allow_misfit(misfit(worst[None], float(losses[0]), self.report.rows))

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
            with as_failure(), refused_as_misshapen():
                require_shape(set(request.columns) <= set(offered.names))
        party = self.clients.party
        party.columns = dict.fromkeys(party.clients, offered)

    def _curves(self, opened: Opener) -> SiteCurves:
        values = self._tables.offered.values(self._bound, self._tables.table)
        offered = {name: values[name] for name in self._tables.offered.names}
        return SiteCurves(offered, self._rules.min_cell, opened)

    def _by_row(self) -> dict[str, Any]:
        rows = rows_of(self._bound, self.report.forms)
        return {key: self._bound.arguments[key] for key in rows.arguments}


def read_request(payload: bytes, site: int) -> Any:
    """A well-formed `CensusRequest`, `MaskedRequest` or `Envelope`."""
    with as_failure(), refused_as_misshapen():
        request = unpack(payload, overflows=False)
        if isinstance(request, Masked):
            require_well_formed(request, site)
        if not isinstance(request, CensusRequest):
            envelope = request.envelope_for(site) if isinstance(request, MaskedRequest) else request
            require_shape(isinstance(envelope, Envelope) and type(envelope.number) is int)
        return request


@contextmanager
def as_failure() -> Iterator[None]:
    """The seal was whole, so the coordinator sent this and must hear that it was refused."""
    try:
        yield
    except MessageError as error:
        code = f"{error.reason.replace(' ', '-')}-request"
        raise SiteError(str(error.about("a request")), code) from error
