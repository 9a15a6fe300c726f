"""The search for the main mode, and for others that hold mass, in a model that may have several.

1. In one exchange each client searches its own posterior from many starts. The sums of their
   quadratics give the first candidates, and show where else modes may lie.
2. In each later exchange all candidates take a step on the pooled objective, and points are
   screened for new candidates. That goes on until the best mode is well supported.
3. Ordinary rounds go on from the best.

`modes/` has the parts. A model whose likelihood is convex never gets here.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from pyrofed.gaussians.families import FullGaussian
from pyrofed.gaussians.noise import derive_seed
from pyrofed.io.records import record
from pyrofed.methods.bayes_admm.modes.candidates import Candidates, rows
from pyrofed.methods.bayes_admm.modes.exploring import Explore, Explored, Region
from pyrofed.methods.bayes_admm.modes.lesser import lesser_modes
from pyrofed.methods.bayes_admm.modes.migration import SUPERSEDED, Handover
from pyrofed.methods.bayes_admm.modes.need import needs_search
from pyrofed.methods.bayes_admm.modes.screening import Groups, Scatter
from pyrofed.methods.bayes_admm.modes.size import SearchSize
from pyrofed.methods.bayes_admm.modes.verdict import Verdict
from pyrofed.methods.bayes_admm.modes.weighing import Weigh, Weighed
from pyrofed.methods.bayes_admm.natural_gradient import continue_from
from pyrofed.methods.bayes_admm.rounds import Round
from pyrofed.methods.correction.structure import structure_of
from pyrofed.methods.protocol import Outcome, Progress, Server
from pyrofed.methods.start_search import ServerStep
from pyrofed.model.priors.convexity import declares_mixture

#: A message grows with the candidates times the square of the dimension.
MAX_DIM = 128
#: The shares of the moving candidates that are new after the first screening, and after later ones.
FIRST_TURNOVER = 0.5
TURNOVER = 0.2

MULTI_START_REQUESTS = (Explore, Weigh, Handover)


def can_search(dim: int) -> bool:
    return dim <= MAX_DIM


@record("Comparing")
class Comparing:
    candidates: Candidates
    scatter: Scatter
    #: The best objective after each exchange.
    objectives: tuple[float, ...]
    #: How to go on if the search meets no finite objective.
    ordinary: Progress
    #: The points that are out for screening.
    groups: Groups | None = None


@dataclass(frozen=True)
class MultiStart:
    #: Of `NaturalGradientVI`.
    step: ServerStep

    @staticmethod
    def start(server: Server, first: Progress) -> Progress:
        """The search, in place of the ordinary ``first`` round, if the model needs it."""
        return _explore(server, first.request, first) if needs_search(server.prior) else first

    def __call__(self, server: Server, progress: Progress, total: Any) -> Progress:
        request = progress.request
        if progress.memory == SUPERSEDED:
            return server.method.start(server)
        if isinstance(request, Explore):
            return _after_exploring(server, progress, total)
        if isinstance(request, Weigh):
            return _after_weighing(server, progress, total)
        after = self.step(server, progress, total)
        if request.ball and after.request is not None and needs_search(server.prior):
            # The prior's centre was no start, or release 0.1.0 sent this round.
            return replace(_explore(server, request, after), figures=after.figures)
        before = progress.outcome
        outcome = replace(after.outcome, other_modes=before.other_modes, doubt=before.doubt)
        return replace(after, outcome=outcome)


def _explore(server: Server, first: Round, ordinary: Progress) -> Progress:
    assert isinstance(first.shared, FullGaussian)
    region = Region(first.shared, first.evaluated.loc)
    request = Explore(region, SearchSize.of(server), server.seed, server.rows)
    return Progress(request, ordinary.outcome, ordinary, {})


def _after_exploring(server: Server, progress: Progress, total: Explored) -> Progress:
    region = progress.request.region
    products = FullGaussian.from_natural(rows(total.quadratics, 0) + region.prior.natural)
    candidates = Candidates.start_at_distinct(products)
    if not candidates.is_moving.any():
        return progress.memory
    memory = Comparing(candidates, Scatter.of(region, total), (), progress.memory)
    outcome = Outcome(rows(candidates.gaussian, [0]))
    return Progress(*_weighing(server, memory, FIRST_TURNOVER, outcome), {})


def _after_weighing(server: Server, progress: Progress, total: Weighed) -> Progress:
    memory: Comparing = progress.memory
    request: Weigh = progress.request
    pooled = rows(total.expectation + request.expect(server.prior), 0)
    candidates = memory.candidates.advance(request.gaussians, pooled)
    if memory.groups is not None:
        losses = total.losses + server.prior.values(request.points[None])
        new = memory.scatter.picked(memory.groups, losses, candidates)
        candidates = candidates.thinned(SearchSize.of(server).candidates - len(new.origin)) + new
    objective = float(candidates.value.min())
    memory = replace(memory, candidates=candidates, objectives=(*memory.objectives, objective))
    if math.isinf(objective) and (len(memory.objectives) > 1 or not candidates.is_moving.any()):
        return memory.ordinary

    verdict = Verdict(candidates, memory.objectives, structure_of(server.prior).is_hierarchical)
    best = rows(candidates.gaussian, [candidates.leader])
    figures = {"objective": objective}
    if not verdict.is_over:
        turnover = TURNOVER if verdict.wants_more_candidates else 0
        return Progress(*_weighing(server, memory, turnover, Outcome(best)), figures)
    single = continue_from(server, best, memory.scatter.region.prior)
    others = lesser_modes(server.prior, candidates)
    outcome = replace(single.outcome, other_modes=others, doubt=verdict.doubt)
    return replace(single, outcome=outcome, figures=figures)


def _weighing(
    server: Server, memory: Comparing, turnover: float, outcome: Outcome
) -> tuple[Weigh, Outcome, Comparing]:
    size = SearchSize.of(server)
    groups, points = None, torch.zeros(0, server.dim)
    if count := math.ceil(turnover * size.candidates):
        seed = derive_seed(server.seed, "screening", len(memory.objectives))
        layout = server.prior.shared
        # A mixture's components are labels, and swapping those finds only copies.
        may_swap = len(memory.objectives) == 1 and not declares_mixture(server.prior)
        each = size.points // count
        groups = memory.scatter.groups(layout, memory.candidates, count, each, seed, may_swap)
        points = groups.points.flatten(0, 1)
    trials = memory.candidates.trials(memory.scatter.region.prior)
    return Weigh(trials, points, server.seed, server.rows), outcome, replace(memory, groups=groups)
