"""Multi-start for mixtures: follow several starting points at once, and keep the best.

A mixture has poor local optima, in which components coincide or lie empty. And clients that solved
alone would each label the components in their own way. `Phase` lists the parts of its fit.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from operator import itemgetter
from typing import Any, cast

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian, Gaussian
from pyrofed.gaussians.noise import derive_seed, normals
from pyrofed.io.records import map_tensors, record, same_form
from pyrofed.methods.bayes_admm.components import Tie, TiedPrior, declares_mixture, find_twins
from pyrofed.methods.bayes_admm.natural_gradient import NEAR, SearchMemory, continue_from
from pyrofed.methods.bayes_admm.rounds import Reply, expectation_form
from pyrofed.methods.bayes_admm.schedule import figures_of
from pyrofed.methods.memory_estimate import LOSS_NUMBERS
from pyrofed.methods.protocol import BatchRequest, Outcome, Party, Progress, Server, require_due
from pyrofed.methods.start_search import ServerStep
from pyrofed.model.priors.prior import Prior
from pyrofed.solvers.expectation import Expectation, Loss, from_draws
from pyrofed.solvers.search import Search
from pyrofed.solvers.variational import noise_for

STARTS = 16
#: A message grows with the starts times the square of the dimension.
MAX_DIM = 128
#: The least curvature that a step assumes, as a share of its start's precision. It keeps a flat
#: direction from throwing a component off the data. The starts spread over this range.
DAMPING_RANGE = (0.02, 0.2)
#: A start's standard deviations are at most the prior's divided by this.
NARROWER_THAN_PRIOR = 10


@dataclass(frozen=True)
class PhaseLengths:
    """In rounds. The minima keep an early leader from winning before a slower, better start."""

    #: These two leave room for the other phases within the exchanges that a study allows.
    most_locating: int = 8
    most_comparing: int = 14
    least_for_two_components: int = 5
    #: Among three components or more, two can share a pair of clusters and be slow to part.
    least_for_more_components: int = 10
    #: If nothing was tied, one start carries on from the locating rounds and leads at first.
    least_without_tie: int = 8

    def least_comparing(self, tie: Tie) -> int:
        if tie.is_void:
            return self.least_without_tie
        is_in_pairs = tie.average.diagonal().min() >= 1 / 2
        return self.least_for_two_components if is_in_pairs else self.least_for_more_components


@record("Lap")
class MultiStartRequest(BatchRequest):
    """Asks for the loss's expectations under each of several Gaussians."""

    candidates: Gaussian
    seed: int

    @property
    def noise(self) -> Tensor:
        return noise_for(self.candidates, self.seed, rough=True)

    def client_step(self, party: Party, state: Any) -> tuple[None, Expectation]:
        return None, self.expect(party.likelihood.losses()) * (1 / party.method.temperature)

    def reply_form(self, server: Server) -> Expectation:
        return map_tensors(lambda tensor: tensor[None], expectation_form(self.candidates))

    def evaluations(self, server: Server) -> int:
        dim = server.dim
        form = FullGaussian(torch.zeros(STARTS, dim), torch.zeros(STARTS, dim, dim))
        require_due(server.method.has_several_starts(dim) and same_form(self.candidates, form))
        return STARTS * len(self.noise)

    def expect(self, loss: Loss) -> Expectation:
        """With leading axes for the clients and the candidates."""
        noise = self.noise
        parts = []
        # Two candidates have the draws of an ordinary round, which is what memory is set aside for.
        for some in torch.arange(STARTS).split(max(2, LOSS_NUMBERS // noise.numel())):
            q = map_tensors(itemgetter(some), self.candidates)
            draws = q.draws(noise)
            values, slopes = loss.gradients(draws.flatten(0, 1)[None])
            axes = draws.shape[:2]
            parts.append(from_draws(q, noise, values.unflatten(1, axes), slopes.unflatten(1, axes)))
        return map_tensors(lambda *tensors: torch.cat(tensors, 1), *parts)


MULTI_START_REQUESTS = (MultiStartRequest,)


def can_search(dim: int) -> bool:
    return dim <= MAX_DIM


@record("Locating", renamed={"memory": "guarded"})
class Locating:
    memory: SearchMemory
    tie: Tie


@record("Racing", renamed={"least_rounds": "least", "rounds": "laps"})
class Comparing:
    #: With a leading axis over the starts.
    search: Search
    starts: Gaussian
    #: The Gaussian nearest to the prior.
    prior: Gaussian
    least_rounds: int
    rounds: int = 0


class Phase(Enum):
    #: The first round shows whether the model is a mixture. If not, SINGLE follows at once.
    RECOGNISING = auto()
    #: Ordinary rounds find roughly where the data lies, with interchangeable components tied.
    LOCATING = auto()
    #: Starts are scattered over the data, and each exchange moves all of them by one step.
    COMPARING = auto()
    #: Ordinary rounds go on from the best.
    SINGLE = auto()

    @classmethod
    def of(cls, progress: Progress) -> Phase:
        if isinstance(progress.memory, Comparing):
            return cls.COMPARING
        if isinstance(progress.memory, Locating):
            return cls.LOCATING
        return cls.RECOGNISING if progress.request.ball else cls.SINGLE


@dataclass(frozen=True)
class MultiStart:
    #: Of `NaturalGradientVI`.
    step: ServerStep
    lengths: PhaseLengths = PhaseLengths()

    def __call__(self, server: Server, progress: Progress, total: Any) -> Progress:
        steps: dict[Phase, ServerStep] = {
            Phase.RECOGNISING: self._recognise,
            Phase.LOCATING: self._locate,
            Phase.COMPARING: self._compare,
            Phase.SINGLE: self.step,
        }
        return steps[Phase.of(progress)](server, progress, total)

    def _recognise(self, server: Server, progress: Progress, total: Reply) -> Progress:
        twins = find_twins(server.prior.shared, total.expectation)
        tie = Tie.of(twins, progress.memory.prior, total.expectation)
        if tie.is_void and not declares_mixture(server.prior):
            return self.step(server, progress, total)
        progress = replace(progress, memory=Locating(progress.memory, tie))
        if tie.is_void:
            return self._locate(server, progress, total)
        # The clients' first solutions have labels of their own, so they solve again under the tie.
        again = replace(progress.request, shared=tie.impose(progress.request.shared))
        return replace(progress, request=again)

    def _locate(self, server: Server, progress: Progress, total: Reply) -> Progress:
        tie = progress.memory.tie
        tied = replace(server, prior=cast(Prior, TiedPrior(server.prior, tie)))
        after = self.step(tied, replace(progress, memory=progress.memory.memory), total)
        memory: SearchMemory = after.memory
        # One row's posterior is √rows times as wide as the whole one. Half of that is near enough.
        near_enough = max(NEAR, math.sqrt(server.rows) / 2)
        is_far = progress.request.ball or memory.search.remaining > near_enough
        has_time = len(memory.objectives) < self.lengths.most_locating
        if after.outcome.failure or (is_far and has_time and after.request is not None):
            return replace(after, memory=Locating(memory, tie))
        starts = _scatter(server, memory.search.candidate, memory.prior, tie)
        least = self.lengths.least_comparing(tie)
        comparing = Comparing(Search.start(starts), starts, memory.prior, least)
        request = MultiStartRequest(starts, server.seed)
        return Progress(request, Outcome(memory.search.best), comparing, after.figures)

    def _compare(self, server: Server, progress: Progress, total: Expectation) -> Progress:
        memory: Comparing = progress.memory
        pooled = map_tensors(itemgetter(0), total + progress.request.expect(server.prior))
        search = memory.search.advance(_damped(pooled, memory.starts))
        leader = map_tensors(itemgetter(search.objective.value.argmin(0, keepdim=True)), search)
        memory = replace(memory, search=search, rounds=memory.rounds + 1)
        is_decided = memory.rounds >= memory.least_rounds and leader.remaining < NEAR
        if is_decided or memory.rounds == self.lengths.most_comparing:
            single = continue_from(server, leader.candidate, memory.prior)
            return replace(single, figures=figures_of(leader))
        request = MultiStartRequest(search.candidate, server.seed)
        return Progress(request, Outcome(leader.best), memory, figures_of(leader))


def _scatter(server: Server, q: Gaussian, prior: Gaussian, tie: Tie) -> Gaussian:
    """Starts around ``q`` whose means are as spread as the posterior would be after one row."""
    share = tie.average.diagonal()
    of_prior = prior.scale**-2
    of_row = (q.scale**-2 - of_prior / share).clamp(min=0) / server.rows
    noise = normals((STARTS, q.dim), derive_seed(server.seed, "starts"))
    noise = noise - (share < 1) * (noise @ tie.average)  # twins stay centred on the data
    # What the data leaves open lies at the prior's centre in the first quarter of the starts, and
    # is spread ever more widely over the prior in the others.
    spread = torch.linspace(-0.5, 1.5, STARTS).clamp(min=0)[:, None]
    shift = of_row * q.loc + of_prior * prior.loc + noise * (of_row + spread * of_prior).sqrt()
    loc = shift / (of_row + of_prior)
    if tie.is_void:  # the search so far may well be right
        loc[0] = q.loc
    scale = torch.minimum(q.scale, prior.scale / NARROWER_THAN_PRIOR)
    return FullGaussian.independent(loc, scale.expand_as(loc))


def _damped(pooled: Expectation, starts: Gaussian) -> Expectation:
    """With a curvature that is positive, and at least each start's share in `DAMPING_RANGE`."""
    eigenvalues, rebuild = starts.spectrum(starts.whiten(pooled.curvature))
    low, high = map(math.log10, DAMPING_RANGE)
    least = torch.logspace(low, high, STARTS)[:, None]
    return replace(pooled, curvature=starts.unwhiten(rebuild(eigenvalues.abs().clamp(min=least))))
