"""The guarded schedule, with several starts if the model is a mixture.

A mixture has poor optima, in which components coincide or lie empty, and clients that solve alone
would each label the components in their own way. So its fit has three parts:

1. Guarded rounds find roughly where the data lies, with interchangeable components tied together.
2. Starts that are scattered as widely as single rows are race in the same exchanges.
3. Guarded rounds go on from the best.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, cast

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian, Gaussian, Natural
from pyrofed.gaussians.noise import derive_seed, normals
from pyrofed.io.records import map_tensors, record, same_form
from pyrofed.methods.bayes_admm.components import Tie, TiedPrior, declares_mixture, find_twins
from pyrofed.methods.bayes_admm.guarded import NEAR, Guarded, GuardedMemory
from pyrofed.methods.bayes_admm.rounds import Reply, Round, expectation_form
from pyrofed.methods.memory_estimate import LOSS_NUMBERS
from pyrofed.methods.protocol import BatchRequest, Outcome, Party, Progress, Server, require_due
from pyrofed.model.marginal.likelihood import Likelihood
from pyrofed.model.priors.prior import Prior
from pyrofed.solvers.expectation import Expectation, Loss, from_draws
from pyrofed.solvers.search import Search
from pyrofed.solvers.variational import noise_for

STARTS = 16
#: A race's messages grow with the starts times the square of the dimension.
MAX_DIM = 128
MAX_LOCATING = 8
MAX_LAPS = 14
#: The least curvature that a step assumes, as a share of its start's precision. Like an EM step's,
#: it keeps a flat direction from throwing a component off the data. It differs between the starts.
BOLDEST, SHYEST = 0.02, 0.2


@record("Lap")
class MultiStartRequest(BatchRequest):
    """The server's request: expectations under each of several Gaussians."""

    candidates: Gaussian
    seed: int

    @property
    def noise(self) -> Tensor:
        return noise_for(self.candidates, self.seed, rough=True)

    def client_step(self, party: Party, state: Any) -> tuple[None, Expectation]:
        return None, _expect(party.likelihood.losses(), self) * (1 / party.method.temperature)

    def reply_form(self, server: Server) -> Expectation:
        return map_tensors(lambda tensor: tensor[None], expectation_form(self.candidates))

    def evaluations(self, server: Server) -> int:
        dim = server.dim
        form = FullGaussian(torch.zeros(STARTS, dim), torch.zeros(STARTS, dim, dim))
        require_due(server.method.has_several_starts(dim) and same_form(self.candidates, form))
        return STARTS * len(self.noise)


@record("Locating")
class Locating:
    guarded: GuardedMemory
    tie: Tie


@record("Racing")
class Racing:
    search: Search
    starts: Gaussian
    #: The Gaussian nearest to the prior.
    prior: Gaussian
    #: The laps before which no start is declared the winner.
    least: int
    laps: int = 0


@dataclass(frozen=True)
class Restarts:
    guarded: Guarded

    def start(self, server: Server) -> Progress:
        return self.guarded.start(server)

    def client_step(
        self, likelihood: Likelihood, dual: Natural | None, request: Round
    ) -> tuple[Natural | None, Reply]:
        return self.guarded.client_step(likelihood, None if request.ball else dual, request)

    def reply_form(self, server: Server, request: Round) -> Reply:
        return self.guarded.reply_form(server, request)

    def server_step(self, server: Server, progress: Progress, total: Any) -> Progress:
        if isinstance(progress.memory, Racing):
            return self._lap(server, progress.memory, progress.request, total)
        if isinstance(progress.memory, Locating):
            return self._locate(server, progress, total)
        if progress.request.ball:
            return self._first_step(server, progress, total)
        return self.guarded.server_step(server, progress, total)

    def _first_step(self, server: Server, progress: Progress, total: Reply) -> Progress:
        twins = find_twins(server.prior.shared, total.expectation)
        tie = Tie.of(twins, progress.memory.prior, total.expectation)
        if tie.is_void and not declares_mixture(server.prior):
            return self.guarded.server_step(server, progress, total)
        progress = replace(progress, memory=Locating(progress.memory, tie))
        if tie.is_void:
            return self._locate(server, progress, total)
        # The clients' first solutions have labels of their own, so they solve again under the tie.
        again = replace(progress.request, shared=tie.impose(progress.request.shared))
        return replace(progress, request=again)

    def _locate(self, server: Server, progress: Progress, total: Reply) -> Progress:
        memory, tie = progress.memory.guarded, progress.memory.tie
        tied = replace(server, prior=cast(Prior, TiedPrior(server.prior, tie)))
        step = self.guarded.server_step(tied, replace(progress, memory=memory), total)
        search, prior = step.memory.search, step.memory.prior
        # A row's own noise is √rows posterior standard deviations, so this is near enough.
        far = progress.request.ball or search.remaining > max(NEAR, math.sqrt(server.rows) / 2)
        patient = step.request is not None and len(step.memory.objectives) < MAX_LOCATING
        if step.outcome.failure or (far and patient):
            return replace(step, memory=Locating(step.memory, tie))
        starts = _scatter(server, search.candidate, prior, tie)
        race = Racing(Search.start(starts), starts, prior, _least_laps(tie))
        return Progress(
            MultiStartRequest(starts, server.seed), Outcome(search.best), race, step.figures
        )

    def _lap(
        self, server: Server, race: Racing, lap: MultiStartRequest, total: Expectation
    ) -> Progress:
        found = map_tensors(lambda tensor: tensor[0], total + _expect(server.prior, lap))
        search = race.search.advance(_damped(found, race.starts))
        first = search.slope.value.argmin(0, keepdim=True)
        leader = map_tensors(lambda tensor: tensor[first], search)
        figures = {"objective": float(leader.slope.value), "remaining": float(leader.remaining)}
        race = replace(race, search=search, laps=race.laps + 1)
        if race.laps == MAX_LAPS or (race.laps >= race.least and leader.remaining < NEAR):
            resumed = self.guarded.resume(server, leader.candidate, race.prior)
            return replace(resumed, figures=figures)
        return Progress(
            MultiStartRequest(search.candidate, lap.seed), Outcome(leader.best), race, figures
        )


def _least_laps(tie: Tie) -> int:
    """A leader can look settled before better starts have overtaken it."""
    if tie.is_void:  # it has a head start, from the first part
        return 8
    # Among three components or more, two can share a pair of clusters and be slow to part.
    return 5 if tie.average.diagonal().min() >= 1 / 2 else 10


def _expect(loss: Loss, lap: MultiStartRequest) -> Expectation:
    """With axes for the clients and the candidates."""
    noise, parts = lap.noise, []
    # Two candidates have the draws of an ordinary round, which is what memory is set aside for.
    for some in torch.arange(STARTS).split(max(2, LOSS_NUMBERS // noise.numel())):
        q = map_tensors(itemgetter(some), lap.candidates)
        draws = q.draws(noise)
        values, slopes = loss.gradients(draws.flatten(0, 1)[None])
        axes = draws.shape[:2]
        parts.append(from_draws(q, noise, values.unflatten(1, axes), slopes.unflatten(1, axes)))
    return map_tensors(lambda *tensors: torch.cat(tensors, 1), *parts)


def _scatter(server: Server, q: Gaussian, prior: Gaussian, tie: Tie) -> Gaussian:
    """Starts that are as spread as the posterior would be after one typical row."""
    share, vague = tie.average.diagonal(), prior.scale**-2
    of_row = (q.scale**-2 - vague / share).clamp(min=0) / server.rows
    noise = normals((STARTS, q.dim), derive_seed(server.seed, "starts"))
    noise = noise - (share < 1) * (noise @ tie.average)  # twins stay centred on the data
    # What the data leaves open starts at the prior's centre, or in later starts roams the prior.
    roaming = torch.linspace(-0.5, 1.5, STARTS).clamp(min=0)[:, None]
    pull = of_row * q.loc + vague * prior.loc + noise * (of_row + roaming * vague).sqrt()
    loc = pull / (of_row + vague)
    if tie.is_void:  # the search so far may well be right
        loc[0] = q.loc
    return FullGaussian.independent(loc, torch.minimum(q.scale, prior.scale / 10).expand_as(loc))


def _damped(found: Expectation, starts: Gaussian) -> Expectation:
    values, rebuild = starts.spectrum(starts.whiten(found.curvature))
    least = torch.logspace(math.log10(BOLDEST), math.log10(SHYEST), STARTS)[:, None]
    return replace(found, curvature=starts.unwhiten(rebuild(values.abs().clamp(min=least))))
