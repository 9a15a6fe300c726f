"""Bayesian-ADMM's default schedule, which needs no tuning.

While the server is far from the answer, clients solve their subproblems with ρ = 1. Each reply
also gives the true objective and natural gradient at the Gaussian that was sent. Once that
shows the server to be near, or the local solutions to be misleading, ρ becomes infinite: the
server takes natural-gradient steps with a line search, and clients only evaluate.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian, Gaussian, Natural
from pyrofed.io.records import choose, for_each, record
from pyrofed.methods.bayes_admm.rounds import (
    Reply,
    Round,
    expectation_form,
    grown,
    loss_at_solution,
    opening,
    solve_locally,
    with_prior,
    zero_like,
)
from pyrofed.methods.protocol import JointAtDraws, Outcome, Progress, Server
from pyrofed.model.marginal.likelihood import Likelihood
from pyrofed.solvers.anderson import Anderson
from pyrofed.solvers.expectation import Expectation, from_draws
from pyrofed.solvers.search import Search
from pyrofed.solvers.variational import Subproblem, noise_for

#: Local solutions only steer the search, so they can be rough.
LOCAL_TOLERANCE = 1.0
LOCAL_STEPS = 60
MAX_LOCAL_ROUNDS = 6
#: Lengths of the remaining step, in standard deviations. Clients solve while it is above FAR,
#: and steps are mixed once it is below NEAR.
FAR = 10.0
NEAR = 2.0
#: No parameter that is in use has a standard deviation this large.
UNBOUNDED = 1e18


@record("GuardedMemory")
class GuardedMemory:
    search: Search
    #: The search as it stood before its candidate gave way to a bolder proposal.
    fallback: Search | None
    mixing: Anderson
    #: The best objective after each round.
    objectives: tuple[float, ...]
    probe: JointAtDraws | None
    #: The Gaussian nearest to the prior.
    prior: Gaussian


@dataclass(frozen=True)
class Guarded:
    family: type[Gaussian]
    temperature: float
    tolerance: float

    def start(self, server: Server) -> Progress:
        request = opening(server, self.family, penalty=1.0, tolerance=0.3)
        memory = GuardedMemory(
            Search.start(request.start), None, Anderson(), (), None, request.shared
        )
        return Progress(request, Outcome(request.shared), memory, {})

    def resume(self, server: Server, q: Gaussian, prior: Gaussian) -> Progress:
        """Go on from a Gaussian that was found in some other way, by natural-gradient steps."""
        memory = GuardedMemory(Search.start(q), None, Anderson(), (math.inf,), None, prior)
        return Progress(Round(q, None, server.seed, server.clients), Outcome(q), memory, {})

    def client_step(
        self, likelihood: Likelihood, dual: Natural | None, request: Round
    ) -> tuple[Natural | None, Reply]:
        q, weight = request.start, 1 / self.temperature
        loss = likelihood.losses(request.integral_tolerance, request.steepness)
        noise = _noise(request)
        values, gradients = loss.gradients(q.draws(noise))
        found = from_draws(q, noise, values, gradients)
        if request.penalty is None:
            return None, Reply(found * weight, values=values * weight)
        anchor = for_each(request.shared, len(likelihood)).natural
        base = anchor - (dual or zero_like(anchor))
        problem = Subproblem(loss, weight, base, noise)
        search = solve_locally(problem, request, found, LOCAL_TOLERANCE, LOCAL_STEPS)
        dual = choose(search.slope.finite, _convex_dual(search, base), zero_like(base))
        return dual, Reply(found * weight, dual, values * weight)

    def reply_form(self, server: Server, request: Round) -> Reply:
        dual = None if request.penalty is None else request.shared.natural
        return Reply(expectation_form(request.shared), dual, torch.zeros(1, len(_noise(request))))

    def server_step(self, server: Server, progress: Progress, total: Reply) -> Progress:
        memory: GuardedMemory = progress.memory
        request = progress.request
        found, probe = _add_prior(server, request, total, memory.prior)
        judged = (Search.start(request.ball) if request.ball else memory.search).advance(found)
        taken, search = bool(judged.taken), judged
        if request.ball:  # it only judges the first proposal: its integrals are too rough for more
            search = Search.start(grown(request, found))
        elif not taken and memory.fallback is not None:
            search = memory.fallback
        bolder, mixing = None, Anderson()
        if total.contribution is not None and (request.ball or (taken and judged.remaining > NEAR)):
            bolder = with_prior(server, total.contribution, request.shared, 1.0, 0.1).candidate
        elif taken and self.family is FullGaussian and judged.remaining <= NEAR:
            mixing = memory.mixing.extended(judged.best.natural, judged.slope.natural(judged.best))
            bolder = mixing.extrapolate(judged.best)
        bold = bolder is not None and bool(bolder.valid)
        memory = GuardedMemory(
            replace(judged, candidate=bolder, fraction=torch.ones(1))
            if bolder and bold
            else search,
            search if bold else None,
            mixing,
            (*memory.objectives, float(search.slope.value)),
            probe if taken else memory.probe,
            memory.prior,
        )
        outcome = self._outcome(server, memory)
        penalty = 1.0 if bold and total.contribution is not None and _paying(memory) else None
        at_edge = request.extras.rows is not None or not found.finite
        request = Round(memory.search.candidate, penalty, server.seed, server.clients)
        request = request.given(rows=server.rows) if at_edge else request
        figures = {"objective": float(judged.slope.value), "remaining": float(judged.remaining)}
        over = outcome.converged or outcome.failure is not None
        return Progress(None if over else request, outcome, memory, figures)

    def _outcome(self, server: Server, memory: GuardedMemory) -> Outcome:
        search, rounds = memory.search, len(memory.objectives)
        if rounds > 1 and search.remaining <= self.tolerance:  # so short a step needs no check
            return Outcome(search.candidate, converged=True, joint=memory.probe)
        if self._at_floor(memory, server.integrates):
            return Outcome(search.best, converged=True, joint=memory.probe)
        failure = None
        if search.best.scale.max() > UNBOUNDED:
            site = server.prior.shared.site_at(int(search.best.scale.argmax()))
            failure = (
                f"the spread of site {site!r} grows without bound, so the posterior is improper. "
                "Give that site a proper prior"
            )
        elif search.stalled:
            failure = (
                "no step improves the objective any more. The posterior may be improper, or the "
                "log density may jump or be infinite for some values of the latent sites"
            )
        elif not search.slope.value.isfinite() and rounds > 5:
            failure = "the log density is not finite anywhere near the start"
        # After the first round the only Gaussian evaluated is the starting ball.
        return Outcome(search.candidate if rounds == 1 else search.best, failure=failure)

    def _at_floor(self, memory: GuardedMemory, integrates: bool) -> bool:
        """Whether the objective has stopped falling, with a gradient that is small but not zero.

        At a kink, as of a Laplace prior, or under numerical integrals, it gets no smaller.
        """
        search, objectives = memory.search, memory.objectives
        patience = 3 if self.family is FullGaussian else 15
        gain = min(objectives[:-patience], default=math.inf) - min(objectives[-patience:])
        # A long search is creeping along a valley, where a gain this small changes no interval.
        negligible = self.tolerance ** (
            1 if self.family is FullGaussian and len(objectives) > 12 else 2
        )
        flat = gain < negligible or bool(search.stalled)
        floor = (2.0 if integrates else 0.5) + 0.1 * math.sqrt(search.best.dim)
        return flat and bool(search.remaining < floor)


def _noise(request: Round) -> Tensor:
    """The first round only finds a start, for which fewer draws do."""
    return noise_for(request.start, request.seed, rough=request.ball is not None)


def _add_prior(
    server: Server, request: Round, total: Reply, prior: Gaussian
) -> tuple[Expectation, JointAtDraws]:
    """The expectations of minus the log joint density, and its values at their draws."""
    assert total.values is not None
    q, noise = request.start, _noise(request)
    draws = q.draws(noise)
    values, gradients = server.prior.gradients(draws)
    probe = JointAtDraws(draws[0], -(values + total.values)[0], prior.precision[0])
    return total.expectation + from_draws(q, noise, values, gradients), probe


def _paying(memory: GuardedMemory) -> bool:
    """Whether local solutions are still worth their cost: far away, and not yet creeping."""
    return bool(memory.search.remaining > FAR) and len(memory.objectives) < MAX_LOCAL_ROUNDS


def _convex_dual(search: Search, base: Natural) -> Natural:
    """The loss's natural gradient at a local solution, less any negative curvature.

    Clipping moves the fixed point, which is safe because natural-gradient steps end the fit.
    """
    q, slope = search.best, loss_at_solution(search, base)
    values, rebuild = q.spectrum(q.whiten(slope.curvature))
    return q.tangent(slope.gradient, q.unwhiten(rebuild(values.clamp(min=0))))
