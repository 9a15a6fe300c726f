"""The default penalty schedule: ρ = 1, and then ρ → ∞, which is natural-gradient VI.

Far from the answer, clients solve their subproblems with ρ = α = 1, which covers a long way in one
exchange. Every reply also gives the pooled objective and its natural gradient at the Gaussian that
was sent. So the server runs a line search over the rounds, and keeps only what is an improvement.
Once it is near, or the clients' solutions have misled it, ρ is infinite and clients only evaluate.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch

from pyrofed.gaussians.families import FullGaussian, Gaussian, Natural
from pyrofed.io.records import choose, map_tensors, record
from pyrofed.methods.bayes_admm.first_round import widened
from pyrofed.methods.bayes_admm.rounds import Accuracy, Reply, Round
from pyrofed.methods.bayes_admm.schedule import PenaltySchedule, figures_of
from pyrofed.methods.bayes_admm.stopping import StoppingRule
from pyrofed.methods.protocol import JointAtDraws, Outcome, Progress, Server
from pyrofed.solvers.anderson import Anderson
from pyrofed.solvers.expectation import Expectation, from_draws
from pyrofed.solvers.search import Search
from pyrofed.solvers.variational import Solution

#: The step that remains is measured in standard deviations. Above FAR, local solutions are worth
#: their cost. Up to NEAR, the objective is close enough to a quadratic for Anderson mixing.
FAR = 10.0
NEAR = 2.0
#: If this many rounds at ρ = 1 have not come near, they are creeping.
MAX_LOCAL_ROUNDS = 6


class Step(Enum):
    """Where the next q_g comes from."""

    #: The paper's server step, from the clients' solutions.
    ADMM = auto()
    #: A natural-gradient step from the best Gaussian so far, shortened after each rejection.
    LINE_SEARCH = auto()
    #: A mix of the last few natural-gradient steps.
    ANDERSON = auto()


@record("GuardedMemory", renamed={"anderson": "mixing", "joint": "probe"})
class SearchMemory:
    #: Its candidate is the q_g that was sent.
    search: Search
    #: If that came from an ADMM or Anderson step: the line search to return to, if it is rejected.
    fallback: Search | None
    anderson: Anderson
    #: The best objective after each round.
    objectives: tuple[float, ...]
    #: Under the best Gaussian, for the correction.
    joint: JointAtDraws | None
    #: The Gaussian nearest to the prior.
    prior: Gaussian


@dataclass(frozen=True)
class NaturalGradientVI(PenaltySchedule):
    penalties: tuple[float | None, ...] = (1.0, None)

    accuracy = Accuracy(
        client=1.0, client_with_integrals=1.0, client_steps=60, server=0.1, prior=0.3, is_rough=True
    )
    has_soft_edges = True

    def first_memory(self, request: Round) -> SearchMemory:
        search = Search.start(request.evaluated)
        return SearchMemory(search, None, Anderson(), (), None, request.shared)

    def advance(self, server: Server, progress: Progress, total: Reply) -> Progress:
        memory: SearchMemory = progress.memory
        request: Round = progress.request

        # Accept or reject the Gaussian that was evaluated.
        pooled, joint = self._add_prior(server, request, total, memory.prior)
        search = (Search.start(request.ball) if request.ball else memory.search).advance(pooled)
        if request.ball:  # its integrals are too rough to give a direction
            line_search = Search.start(widened(request.ball, pooled, request.seed))
        elif not search.accepted and memory.fallback is not None:
            line_search = memory.fallback
        else:
            line_search = search
        figures = figures_of(search)
        objectives = (*memory.objectives, float(line_search.objective.value))
        joint_at_best = joint if search.accepted else memory.joint

        # Choose the next one. It is the line search's own, unless a longer step is on offer.
        step = self.next_step(request, search)
        proposal = None
        anderson = Anderson()
        if step is Step.ADMM:
            proposal = self.server_update(server, request, total).search.candidate
        elif step is Step.ANDERSON:
            target = search.objective.natural(search.best)
            anderson = memory.anderson.extended(search.best.natural, target)
            proposal = anderson.extrapolate(search.best)
        if proposal is not None and proposal.valid:
            search = replace(search, candidate=proposal, fraction=torch.ones(1))
            fallback = line_search
        else:
            step = Step.LINE_SEARCH
            search = line_search
            fallback = None
        memory = SearchMemory(search, fallback, anderson, objectives, joint_at_best, memory.prior)

        rule = StoppingRule.of(self.family, self.tolerance)
        outcome = rule.outcome(server, search, objectives, joint_at_best)
        if outcome.converged or outcome.failure is not None:
            return Progress(None, outcome, memory, figures)
        has_met_edge = request.soft_edge_rows is not None or not pooled.finite
        following = Round(
            search.candidate,
            next_penalty(step, search, len(objectives)),
            server.seed,
            server.clients,
            soft_edge_rows=server.rows if has_met_edge else None,
        )
        return Progress(following, outcome, memory, figures)

    def next_step(self, request: Round, search: Search) -> Step:
        """``search`` has just accepted or rejected the request's Gaussian."""
        if request.ball:
            return Step.ADMM
        if not search.accepted:
            return Step.LINE_SEARCH
        if request.penalty is not None and search.remaining > NEAR:
            return Step.ADMM
        # The other families have L-BFGS in their line search instead.
        if self.family is FullGaussian and search.remaining <= NEAR:
            return Step.ANDERSON
        return Step.LINE_SEARCH

    def _add_prior(
        self, server: Server, request: Round, total: Reply, prior: Gaussian
    ) -> tuple[Expectation, JointAtDraws]:
        """The expectations of minus the log joint density, and that density at their draws."""
        assert total.values is not None
        noise = request.noise(self.accuracy)
        draws = request.evaluated.draws(noise)
        values, gradients = server.prior.gradients(draws)
        joint = JointAtDraws(draws[0], -(values + total.values)[0], prior.precision[0])
        return total.expectation + from_draws(request.evaluated, noise, values, gradients), joint


def next_penalty(step: Step, search: Search, rounds: int) -> float | None:
    """ρ stays 1 while ADMM steps succeed far from the answer. After that it is infinite."""
    is_far = search.remaining > FAR
    return 1.0 if step is Step.ADMM and is_far and rounds < MAX_LOCAL_ROUNDS else None


def continue_from(server: Server, q: Gaussian, prior: Gaussian) -> Progress:
    """Go on by natural-gradient steps from a Gaussian that was reached in some other way."""
    memory = SearchMemory(Search.start(q), None, Anderson(), (math.inf,), None, prior)
    return Progress(Round(q, None, server.seed, server.clients), Outcome(q), memory, {})


def convex_gap(local: Solution, shared: Gaussian) -> Natural:
    """λ_k − λ_g for a rough solution, without the loss's negative curvature.

    At an exact solution, λ_k is the subproblem's base plus the loss's natural gradient. This takes
    λ_k so, and the new dual is then that gradient, or zero if it is not finite. Clipping the
    curvature moves the fixed point, which is safe only because natural-gradient steps end the fit.
    """
    q = local.gaussian
    loss = local.loss_expectation()
    eigenvalues, rebuild = q.spectrum(q.whiten(loss.curvature))
    gradient = q.tangent(loss.gradient, q.unwhiten(rebuild(eigenvalues.clamp(min=0))))
    zero = map_tensors(torch.zeros_like, local.base)
    return (local.base - shared.natural) + choose(local.search.objective.finite, gradient, zero)
