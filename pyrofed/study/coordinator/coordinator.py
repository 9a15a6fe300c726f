"""A study while one call has it open, such as a fit or a whole plan.

The coordinator checks that the call has a model to which the sites consented, and that their
reports agree. It then offers the sites as the call's clients.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from pyrofed.disclosure.census import Questionnaire
from pyrofed.errors import DataError, PyrofedError
from pyrofed.io.files import Format
from pyrofed.io.private import PRIVATE_FILE
from pyrofed.io.records import record
from pyrofed.model.inputs.data import Model
from pyrofed.model.inputs.remote import Remote
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.scope import isolated
from pyrofed.model.validation.report import Report
from pyrofed.plans.analysis_plan import AnalysisPlan
from pyrofed.study.coordinator.exchanges import Exchanges, Outgoing
from pyrofed.study.coordinator.folder import StudyFolder
from pyrofed.study.coordinator.ledger import SET_UP_TITLE, Asked
from pyrofed.study.coordinator.matching import candidates, matching
from pyrofed.study.coordinator.remote_clients import (
    LONGEST_REPORT,
    AgreedModel,
    RemoteClients,
    ask,
    sealed_counts,
)
from pyrofed.study.coordinator.set_up_replies import checked_key, checked_set_up_reply
from pyrofed.study.protocol.checksums import SetUpReply, require_distinct_rows
from pyrofed.study.protocol.differences import CensusQuestions
from pyrofed.study.protocol.error_codes import concerning
from pyrofed.study.protocol.exposure import has_census
from pyrofed.study.protocol.invitation import Terms
from pyrofed.study.protocol.payloads import KEY_REQUEST
from pyrofed.study.protocol.sealed_counts import SealedCounts
from pyrofed.study.protocol.sealing import sha256

FORECAST = Format("census forecast", version=1, mode=PRIVATE_FILE)


@record("CensusForecast")
class CensusForecast:
    """What the set-up gave before an amendment. If it does so again, the census is done with it."""

    keys: tuple[str, ...]
    #: Model → what its census counts.
    cells: dict[int, Questionnaire]


class Coordinator:
    def __init__(self, folder: StudyFolder, plan: AnalysisPlan, exchanges: Exchanges) -> None:
        self.exchanges = exchanges
        self._folder = folder
        self._terms = folder.enrolment.terms
        self._plan = plan
        self._fits = list(plan.fits.values())

    def place_of(self, model: Model, fitted: Prior | None = None) -> int:
        """Of the study's model that is this one, as it was ``fitted``."""
        places = candidates(model, [fit.file.model for fit in self._fits])
        priors = {place: self._agreed[place].server.prior for place in places}
        with isolated(self._fits[0].plan.seed):
            return matching(model, fitted, priors)

    def sites(self, *places: int) -> RemoteClients:
        """For these models, once each site has consented and counted its rows."""
        models = [self.counted[place] for place in places]
        return RemoteClients(self.exchanges, self._terms, lambda: self._keys, models)

    def sites_about(self, results: Sequence[Prior], usual: int) -> RemoteClients:
        """For a question about these results, or else about the ``usual`` model's rows."""
        return self.sites(*([self.place_of(prior.model, prior) for prior in results] or [usual]))

    @cached_property
    def counted(self) -> list[AgreedModel]:
        """All the models' censuses go in one exchange."""
        return self.exchanges.together([partial(self._census, model) for model in self._agreed])

    def _census(self, model: AgreedModel) -> AgreedModel:
        if not has_census(self._terms, model.server.method):
            return model
        return model.counted(self._count(model.place, _cells_of(model), self._keys))

    def _count(
        self, place: int, cells: Questionnaire, keys: tuple[str, ...]
    ) -> tuple[SealedCounts, ...]:
        questions = CensusQuestions.of(cells, self._terms)
        return sealed_counts(self.exchanges, "the census", (place,), keys, questions)

    def forecast(self, terms: Terms) -> CensusForecast | None:
        """For terms that amend these. None if they have a site or a model that is not known yet."""
        fits = [model.fit_digest for model in self._terms.models]
        amendment = terms.amendments[-1]
        has_sites = set(terms.sites) <= set(amendment.sites) - set(amendment.rejoining)
        has_models = all(model.fit_digest in fits for model in terms.models)
        if not (amendment.had_sums and has_sites and has_models):
            return None
        models = dict(enumerate(self._agreed[fits.index(m.fit_digest)] for m in terms.models))
        cells = {p: _cells_of(m) for p, m in models.items() if has_census(terms, m.server.method)}
        keys = dict(zip(self._terms.sites, self._keys, strict=True))
        return CensusForecast(tuple(keys[name] for name in terms.sites), cells) if cells else None

    @cached_property
    def _agreed(self) -> list[AgreedModel]:
        sites = self._set_up_replies
        try:
            return [
                self._agree(place, {n: (r, *r.further)[place] for n, r in sites.items()})
                for place in range(len(self._fits))
            ]
        except PyrofedError as error:
            # So that a site can mend its file without a new study.
            self.exchanges.ledger.reopen()
            if self._terms.counts_at_once:
                error.args = (f"{error} The rows are counted, so first amend with --new-rows.",)
            raise

    def _agree(self, place: int, replies: dict[str, SetUpReply]) -> AgreedModel:
        fit = self._fits[place]
        reports = {name: reply.report for name, reply in replies.items()}
        with concerning(place, list(self._plan.fits)), isolated(fit.plan.seed):
            require_distinct_rows(replies)
            _require_same_arguments(reports)
            return AgreedModel(place, fit, reports, fit.plan.server(fit.file.model, reports))

    @cached_property
    def _set_up_replies(self) -> dict[str, SetUpReply]:
        has_key = bool(self._terms.sites)
        read = partial(checked_set_up_reply, has_key=has_key, models=len(self._fits))
        steps: list[Callable[[], Any]] = [lambda: list(self._ask_all(SET_UP_TITLE, b"", read))]
        if self._terms.counts_at_once:
            forecast: CensusForecast = FORECAST.read(self._folder.forecast())
            steps += [partial(self._count, *pair, forecast.keys) for pair in forecast.cells.items()]
        answers = self.exchanges.together(steps)[0]
        return dict(zip(self.exchanges.names.values(), answers, strict=True))

    @cached_property
    def _keys(self) -> tuple[str, ...]:
        """The sites' public keys. A study that 0.1.0 began needs one more exchange for them."""
        if self._terms.sites:
            return tuple(str(reply.key) for reply in self._set_up_replies.values())
        title = "the request for keys"
        return tuple(self._ask_all(title, KEY_REQUEST, lambda answer: checked_key(answer.key)))

    def _ask_all(self, title: str, payload: bytes, read: Callable[[Any], Any]) -> Iterator[Any]:
        sites = self.exchanges.names
        entry = Asked(title=title, asked=dict.fromkeys(sites, sha256(payload)), lasting=True)
        payloads = dict.fromkeys(sites, payload)
        return ask(self.exchanges, Outgoing(entry, lambda *_: payloads, LONGEST_REPORT, read))


@dataclass(frozen=True)
class OpenStudy(Remote):
    """The clients of one of a plan's analyses, while the plan has the study open."""

    coordinator: Coordinator
    #: The places of the models that the analysis is of.
    places: tuple[int, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.coordinator.exchanges.names.values())

    def reach(self, *about: Prior) -> AbstractContextManager[RemoteClients]:
        return nullcontext(self.coordinator.sites(*self.places))


def _cells_of(model: AgreedModel) -> Questionnaire:
    with isolated(model.fit.plan.seed):
        return Questionnaire.of(list(model.reports.values()), model.server.prior)


def _require_same_arguments(reports: dict[str, Report]) -> None:
    """Where a column is missing or misnamed, the model would use its argument's default."""
    holders = {key: name for name, report in reports.items() for key in report.forms}
    for name, report in reports.items():
        if missing := [key for key in holders if key not in report.forms]:
            raise DataError(
                f"Site {holders[missing[0]]!r} gives the model {missing[0]!r}, but site {name!r} "
                "does not. Once every site's file has the same columns, run the study again."
            )
