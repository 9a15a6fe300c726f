"""A site's answers to the requests in one message, and the state that follows from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pyrofed.disclosure.census import ENOUGH
from pyrofed.errors import SiteError
from pyrofed.federation.clients import Envelope
from pyrofed.federation.totals import Total
from pyrofed.io.records import encode
from pyrofed.methods.protocol import Request
from pyrofed.results.checks.leave_one_out import LooRequest
from pyrofed.results.checks.requests import CountedRequest, ResultsRequest
from pyrofed.results.columns import Discretion
from pyrofed.results.table1.discretion import TableTally
from pyrofed.study.protocol.bundles import Part, join
from pyrofed.study.protocol.differences import CensusQuestions
from pyrofed.study.protocol.masks import MaskedRequest, NewSalt, PublicKey
from pyrofed.study.protocol.payloads import KEY_REQUEST, pack, refused_as_misshapen, require_shape
from pyrofed.study.protocol.sealed_counts import CensusRequest, SealedCounts
from pyrofed.study.protocol.sealing import sha256
from pyrofed.study.protocol.tallies import CheckTally, Tally
from pyrofed.study.site.cells import Counted
from pyrofed.study.site.comparing import Comparer
from pyrofed.study.site.compute import as_failure, read_request
from pyrofed.study.site.masking import Masked, Masker, subject_of
from pyrofed.study.site.models import SiteModels
from pyrofed.study.site.state import SiteState
from pyrofed.survival.life_tables import CurveRequest


class Turn:
    """If any request is refused, so is the message, and its ``state`` is thrown away."""

    def __init__(self, state: SiteState, models: SiteModels, own: dict[int, Counted]) -> None:
        self.state = state
        self._models = models
        self._rules = models.rules
        self._comparer = Comparer(models, state.cohorts)
        #: By model, the census of this site's rows alone. It outlasts the turn, to save time.
        self._own = own
        place = models.terms.place_of(models.invitation.site)
        self._masker = Masker(place, models.terms, models.rules)
        #: The last turn whose replies were worked out before this message.
        self._spent = state.masks.turn

    def reply(self, parts: Sequence[Part]) -> bytes:
        payloads = []
        salts = []
        for part in parts:
            with self._models.concerning(part.models[0]), self._models[part.models[0]].scope():
                answer = self._answer(part)
                payloads.append(replace(part, payload=pack(answer)))
            salts += [answer] if isinstance(answer, NewSalt) else []
        return pack(salts[0]) if salts else join(payloads)

    def _answer(self, part: Part) -> Any:
        if part.payload == KEY_REQUEST:
            return PublicKey(self.state.masks.key.public)
        if not part.payload:
            key = self.state.masks.key.public
            return self._models.set_up_reply(key, self._models.sends_checksums)
        request = read_request(part.payload, self._masker.site)
        if isinstance(request, CensusRequest):
            return self._masked(part, request, partial(self._counts, part.models, request))
        masked = request if isinstance(request, MaskedRequest) else None
        envelope = masked.envelope_for(self._masker.site) if masked else request
        points = self._points(part.models, envelope.body, envelope.factors)
        compute = partial(self._computed, part.models, envelope, masked, points)
        model = self._models[part.models[0]]
        if masked is not None:
            # Sites that take part in turns have states of different lineage.
            known = self.state.models[part.models[0]]
            lineage = "" if model.exposure.subsets else known.lineage(envelope)
            return self._masked(part, masked, lambda: compute()[1], lineage)
        if not any(self._models[place].is_masked(envelope) for place in part.models):
            return compute()[0]
        if not self._models.terms.sites:  # 0.1.0 left it behind, and the coordinator asks again
            return PublicKey(self.state.masks.key.public)
        raise SiteError(
            "The coordinator asks for a reply without a mask, which the invitation does not say.",
            "unmasked-not-allowed",
        )

    def _masked(
        self, part: Part, request: Masked, work_out: Callable[[], Any], lineage: str = ""
    ) -> Any:
        self._masker.check(self.state.masks, request)
        subject = subject_of(part.models, request)
        turn = self.state.masks.turn
        is_held = subject in self.state.masks.held
        # A message may begin one new turn, and no later message may add to that.
        if not is_held and (request.turn <= self._spent or turn not in (self._spent, request.turn)):
            raise SiteError("The request's turn has been used for another.", "state-changed")
        self._remember(part.models, request)
        if not is_held:
            reply = work_out()
            masks = self.state.masks.holding(request, subject, lineage, reply)
            self.state = replace(self.state, masks=masks)
        return self._masker.answer(self.state.masks, part, request)

    def _remember(self, places: tuple[int, ...], request: Masked) -> None:
        """Keep what opens the totals of counts, and those of a census once they come."""
        if isinstance(request, MaskedRequest):
            for place in set(places) & set(request.census):
                self._keep_census(place, request.census[place])
        elif isinstance(request.questions, Tally):
            tallies = self.state.models[places[0]].safeguards.tallies
            key = _digest(places, request.questions)
            self.state = self.state.with_safeguards(places[0], tallies=tallies | {key: request})
        else:
            self.state = self.state.with_safeguards(places[0], request=request)

    def _keep_census(self, place: int, answers: tuple[SealedCounts, ...]) -> None:
        safeguards = self.state.models[place].safeguards
        if safeguards.request is None or safeguards.pooled is not None:
            return
        questions = safeguards.request.questions
        assert isinstance(questions, CensusQuestions)
        total = self._masker.count_seal(self.state.masks, (place,), safeguards.request).total(
            answers
        )
        self.state = self.state.with_safeguards(place, pooled=Counted(questions.cells, total))

    def _opened(
        self, places: tuple[int, ...], tally: Tally, answers: tuple[SealedCounts, ...]
    ) -> Any:
        """The total of a tally that this site has answered."""
        request = self.state.models[places[0]].safeguards.tallies.get(_digest(places, tally))
        if request is None:
            raise SiteError("The coordinator asks a question without its tallies.", "other-counts")
        return self._masker.count_seal(self.state.masks, places, request).total(answers)

    def _counts(self, places: tuple[int, ...], request: CensusRequest) -> tuple[Any, ...]:
        """Counts have no place among the exchanges that the rules limit: they give no sum."""
        asked = request.questions
        model = self._models[places[0]]
        with as_failure():
            if isinstance(asked, CheckTally):
                require_shape(isinstance(asked.request, CountedRequest))
            else:
                require_shape(len(places) == 1)
            if isinstance(asked, CensusQuestions):
                require_shape(asked == CensusQuestions.of(asked.cells, self._models.terms))
                require_shape(asked.cells.covers(model.cells.questions))
        if isinstance(asked, CensusQuestions):
            return self._comparer.counts(places[0], asked), model.sent_left_out
        if isinstance(asked, CheckTally):
            points = self._points(places, asked.request, asked.factors)
            self._models.allow_question(str(asked.request.question))
            self._spend(points, exchanges=0)
            self._join(places, asked.request)
            return (asked.request.counts(model.clients.party).clamp(max=ENOUGH).cpu(),)
        if isinstance(asked, TableTally):  # it is the same for a table by site
            self._models.allow_question("table1", "table1_by_site")
        else:
            self._models.allow_question(CurveRequest.question)
        return (model.tally(asked, partial(self._opened, places)),)

    def _points(
        self, places: tuple[int, ...], request: Request, factors: tuple[str, ...]
    ) -> dict[int, int]:
        """Model → the points at which a well-formed request has its likelihood evaluated."""
        points = dict.fromkeys(places, 0)
        points[places[0]] = self._models[places[0]].evaluations(request, factors)
        with as_failure(), refused_as_misshapen():
            if not isinstance(request, ResultsRequest):
                require_shape(len(places) == 1)
                return points
            shares = [
                (place, LooRequest(draws.theta, draws.temperature), draws.factors)
                for place, draws in zip(places, request.results, strict=True)
            ]
        for place, alike, own_factors in shares:
            points[place] += self._models[place].evaluations(alike, own_factors)
        return points

    def _spend(self, points: dict[int, int], exchanges: int) -> None:
        for place, count in points.items():
            model = self.state.models[place]
            totals = model.exchanges + exchanges, model.evaluations + count
            self._rules.allow(*totals)
            spent = replace(model, exchanges=totals[0], evaluations=totals[1])
            self.state = self.state.with_model(place, spent)

    def _join(self, places: tuple[int, ...], request: Request) -> None:
        """Let the first model's party answer for all the results that a request is about."""
        if not isinstance(request, ResultsRequest):
            return
        for place, draws in zip(places, request.results, strict=True):
            self._models[place].allow_draws(draws.theta, draws.factors)
        party = self._models[places[0]].clients.party
        party.peers = [self._models[place].clients.party for place in places]
        party.secret = sha256(f"noise {self.state.masks.secret}".encode())

    def _computed(
        self,
        places: tuple[int, ...],
        envelope: Envelope,
        masked: MaskedRequest | None,
        points: dict[int, int],
    ) -> tuple[Any, Total]:
        """A new reply as an unmasked message, and what it adds to a total."""
        request = envelope.body
        first = places[0]
        self._spend(points, exchanges=1)
        if request.question is not None:
            self._models.allow_question(request.question)
        is_among_all = masked is not None and len(masked.members) == len(masked.keys)
        discretion = {place: self._allowed(place, request, is_among_all) for place in points}
        self._join(places, request)
        known = self.state.models[first]
        is_pooled = is_among_all and all(self.state.models[p].safeguards.pooled for p in places)
        model = self._models[first]
        model.clients.states = known.clients
        opened = partial(self._opened, places) if is_pooled else None
        answer = model.answer(envelope, masked, opened, discretion[first])
        state = self.state.with_model(first, known.after(envelope, model.clients.states))
        if cohort := state.cohorts.get(state.terms):
            sent = {state.terms: replace(cohort, has_sent_sums=True)}
            state = replace(state, cohorts=state.cohorts | sent)
        self.state = state
        return answer

    def _allowed(self, place: int, request: Request, is_among_all: bool) -> dict[str, Discretion]:
        """Refuse a model's sums if they would show a few rows. A description leaves those out."""
        model = self._models[place]
        safeguards = self.state.models[place].safeguards
        if model.has_census and safeguards.pooled is None:
            self._rules.allow_no_census()
        pooled = safeguards.pooled if is_among_all else None
        is_unlimited = self._rules.min_cell <= 1 and not self._models.terms.amendments
        if safeguards.is_exempt or (pooled is None and is_unlimited):
            return {}
        counted = pooled or self._own_census(place)
        with self._models.concerning(place):
            if request.question != "describe":
                model.cells.allow_sums(counted, pooled is not None)
            self._comparer.allow_sums(place, counted)
        return model.cells.discretion(counted, pooled is not None)

    def _own_census(self, place: int) -> Counted:
        if place not in self._own:
            self._own[place] = self._comparer.own_census(place)
        return self._own[place]


def _digest(places: tuple[int, ...], tally: Tally) -> str:
    return sha256(encode((places, tally)))
