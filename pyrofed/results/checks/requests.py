"""What a study's sites are asked for `check`, `score` and `compare`.

Each works out what a client at hand does, and leaves out what would rest on too few rows.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from pyrofed.disclosure.census import is_few
from pyrofed.federation.questions import Question
from pyrofed.gaussians.global_seeds import seeded
from pyrofed.gaussians.noise import derive_seed
from pyrofed.io.records import encode, record
from pyrofed.methods.protocol import Party, Request, Server, require_due
from pyrofed.model.forward.observations import seen
from pyrofed.model.forward.simulation import Simulation
from pyrofed.model.inputs.data import Bound
from pyrofed.results.checks.checking import SUMS, ZEROS, replicate_sums
from pyrofed.results.checks.leave_one_out import ClientScores, LooTotals, leave_rows_out
from pyrofed.results.checks.scoring import (
    BINS,
    RowScores,
    Score,
    ScoreTotals,
    choose_outcome,
    score_rows,
)
from pyrofed.results.checks.stacking import MixtureFigures, trial_weights
from pyrofed.results.context import Context
from pyrofed.results.posterior_questions import context_at


@record("ResultDraws")
class ResultDraws:
    """What a site needs of one result."""

    theta: Tensor
    factors: tuple[str, ...]
    temperature: float

    @classmethod
    def of(cls, context: Context, temperature: float) -> ResultDraws:
        return cls(context.theta, context.prior.specification.factors, temperature)


class ResultsRequest(Request, ABC):
    """A question about one result or several. A party's ``peers`` have the model of each."""

    results: tuple[ResultDraws, ...]

    def evaluations(self, server: Server) -> int:
        """Each result's draws count against its own model."""
        return 0

    def _each(self, party: Party) -> Iterator[tuple[Context, Bound]]:
        for draws, peer in zip(self.results, party.peers, strict=True):
            (bound,) = peer.clients.values()
            yield context_at(peer, draws.theta, draws.factors), bound


class CountedRequest(ResultsRequest, ABC):
    """One whose reply holds counts of rows, which the sites first add up among themselves."""

    #: All the sites' answers to that tally.
    tally: tuple[Any, ...]

    @abstractmethod
    def counts(self, party: Party) -> Tensor: ...

    @abstractmethod
    def counts_form(self) -> Tensor: ...

    def with_tally(self, tally: tuple[Any, ...]) -> Self:
        return replace(self, tally=tally)  # type: ignore[type-var]

    def _judged_counts(self, party: Party) -> Tensor:
        return self.counts(party) if party.pooled_counts is None else party.pooled_counts

    @contextmanager
    def _privately_seeded(self, party: Party) -> Iterator[int]:
        """With known noise, each draw's sum would be one more equation in the rows' values."""
        seed = derive_seed(party.secret, encode(self.results))
        with seeded(seed, torch.get_default_device()):
            yield seed


@record("AskCheck")
class CheckRequest(CountedRequest):
    results: tuple[ResultDraws, ...]
    site: str | None
    tally: tuple[Any, ...] = ()

    question: ClassVar[str] = "check"

    def answer(self, party: Party, state: None) -> tuple[None, list[Tensor]]:
        with self._privately_seeded(party):
            sums = replicate_sums(*self._simulated(party), self.site, {})
        if is_few(self._judged_counts(party), party.min_cell).any():
            sums[0, ZEROS] = math.nan
        return None, [sums]

    def counts(self, party: Party) -> Tensor:
        """The outcomes that are zero, and the others."""
        context, simulation = self._simulated(party)
        outcome = simulation.sites[choose_outcome(simulation, context.factors, self.site)]
        kept = seen(outcome)
        is_zero = outcome.value.expand(kept.shape)[kept] == 0
        return torch.stack([is_zero.sum(), (~is_zero).sum()])

    def counts_form(self) -> Tensor:
        return torch.zeros(2)

    def reply_form(self, server: Server) -> Tensor:
        return torch.zeros(1 + len(self.results[0].theta), SUMS)

    def _simulated(self, party: Party) -> tuple[Context, Simulation]:
        ((context, bound),) = self._each(party)
        return context, context.simulation(bound, context.local_draws(bound), conditioned=True)


@record("AskScore")
class ScoreRequest(CountedRequest):
    """The reply's bins are running totals, and NaN where two bins are joined.

    So sites with different rules still add up to bins that all of them allow.
    """

    results: tuple[ResultDraws, ...]
    #: Of the results, in the mixture that is scored.
    weights: tuple[float, ...]
    site: str | None
    #: Whether a site predicts with its own local sites, or as a new client.
    is_known: bool
    tally: tuple[Any, ...] = ()

    question: ClassVar[str] = "score"

    def answer(self, party: Party, state: None) -> tuple[None, list[ScoreTotals]]:
        totals = self._scores(party).totals()
        counts = self._judged_counts(party)
        ends = _bin_ends(counts[:BINS], party.min_cell)
        bins = totals.bins.cumsum(0).where(ends[:, None], math.nan)
        hides_right = is_few(counts[BINS], party.min_cell).any()
        return None, [ScoreTotals(totals.moments, bins, totals.right.where(~hides_right, math.inf))]

    def counts(self, party: Party) -> Tensor:
        """Each bin's rows with the outcome and without it, and then the right and the wrong."""
        forecast = self._scores(party).forecast
        if forecast is None:
            return self.counts_form().long()
        bins, right = replace(
            forecast, weights=(forecast.weights > 0).double(), widths=None
        ).totals()
        rows = torch.cat([bins[:, 0], bins[:, 0].sum()[None]])
        hits = torch.cat([bins[:, 2], right.nan_to_num(0.0)[None]])
        return torch.stack([hits, rows - hits], 1).round().long()

    def counts_form(self) -> Tensor:
        return torch.zeros(BINS + 1, 2)

    def reply_form(self, server: Server) -> ScoreTotals:
        require_due(len(self.weights) == len(self.results))
        return ScoreTotals(torch.zeros(3), torch.zeros(BINS, 3), torch.zeros(()))

    def _scores(self, party: Party) -> RowScores:
        parts = []
        with self._privately_seeded(party) as seed:
            for context, bound in self._each(party):
                local = context.local_draws(bound if self.is_known else None)
                simulation = context.simulation(bound, local, conditioned=True)
                parts.append(score_rows(context, simulation, self.site, seed))
        return RowScores.mixed(parts, self.weights)

    @staticmethod
    def score(total: ScoreTotals) -> Score:
        ends = ~total.bins[:, 0].isnan()
        if not ends.any():
            return total.score()
        bins = torch.zeros_like(total.bins)
        bins[ends] = total.bins[ends].diff(dim=0, prepend=bins[:1])
        return replace(total, bins=bins).score(ends)


def _bin_ends(cells: Tensor, min_cell: int) -> Tensor:
    """(bins,): where to end each run of bins, so that no run has a small count."""
    ends = [0]
    for end in range(1, BINS + 1):
        sides = torch.stack([cells[ends[-1] : end].sum(0), cells[end:].sum(0)])
        if not is_few(sides, min_cell).any():
            ends.append(end)
    return torch.isin(torch.arange(1, BINS + 1), torch.tensor(ends))


@record("AskComparison")
class ComparisonRequest(ResultsRequest):
    results: tuple[ResultDraws, ...]

    question: ClassVar[str] = "compare"

    def answer(
        self, party: Party, state: None
    ) -> tuple[None, list[tuple[LooTotals, MixtureFigures]]]:
        by_model = [
            leave_rows_out(context, [bound], draws.temperature)[0]
            for (context, bound), draws in zip(self._each(party), self.results, strict=True)
        ]
        scores = ClientScores("this site", by_model)
        figures = zip(*map(scores.mixture, trial_weights(len(by_model))), strict=True)
        return None, [(scores.totals(), MixtureFigures(*map(torch.stack, figures)))]

    def reply_form(self, server: Server) -> tuple[LooTotals, MixtureFigures]:
        weights = trial_weights(len(self.results))
        one = weights[0]
        square = one.outer(one)
        figures = MixtureFigures(weights[:, 0], weights, square.expand(len(weights), -1, -1))
        return LooTotals(one[0], one, square, one, one), figures


class StudyQuestion(Question):
    """Its outcome is the total of the replies to one request about these results."""

    def __init__(self, contexts: Sequence[Context], request: Request, seed: int) -> None:
        self._request = request
        self.about = tuple(context.prior for context in contexts)
        self.seed = seed
        self.device = contexts[0].theta.device

    def first_request(self) -> Request:
        return self._request
