"""The default penalty schedule: ρ = 1, and then ρ → ∞, which is natural-gradient VI.

Far from the answer, clients solve their subproblems with ρ = α = 1, which covers a long way in one
exchange. Every reply also gives the pooled objective and its natural gradient at the Gaussian that
was sent. So the server runs a line search over the rounds, and keeps only what is an improvement.
Once it is near, or the clients' solutions have misled it, ρ is infinite and clients only evaluate.
The server's own work costs no exchange, so it still solves its subproblem with the exact prior.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch

from pyrofed.gaussians.families import FullGaussian, Gaussian, Natural
from pyrofed.io.records import choose, map_tensors, record
from pyrofed.methods.bayes_admm.first_round import widened
from pyrofed.methods.bayes_admm.handover import Handover
from pyrofed.methods.bayes_admm.rounds import Accuracy, Reply, Round
from pyrofed.methods.bayes_admm.schedule import PenaltySchedule, figures_of
from pyrofed.methods.bayes_admm.stopping import StoppingRule
from pyrofed.methods.protocol import JointAtDraws, Outcome, Progress, Server
from pyrofed.solvers.anderson import Anderson
from pyrofed.solvers.expectation import Expectation, from_draws
from pyrofed.solvers.search import Search
from pyrofed.solvers.variational import Solution, Subproblem

#: The step that remains is measured in standard deviations. Above FAR, local solutions are worth
#: their cost. Up to NEAR, the objective is close enough to a quadratic for Anderson mixing.
FAR = 10.0
NEAR = 2.0
#: If this many rounds at ρ = 1 have not come near, they are creeping.
MAX_LOCAL_ROUNDS = 6
#: Over a step this short, the prior is as good as quadratic. The server solves to within this.
SHORT = 0.25
#: A pooled quadratic that takes the server more steps than this has led it too far to be trusted.
POOLED_STEPS = 8
#: A proposal is the line search's own step over again if they differ by less than this share of it.
SAME_STEP = 0.25


class Step(Enum):
    """Where the next q_g comes from."""

    #: The paper's server step, from the clients' solutions.
    ADMM = auto()
    #: The same as ρ → ∞: the exact prior times the quadratic that the clients' gradients give.
    POOLED = auto()
    #: A natural-gradient step from the best Gaussian so far, shortened after each rejection.
    LINE_SEARCH = auto()
    #: A mix of the last few pooled steps.
    ANDERSON = auto()


@record("GuardedMemory", renamed={"anderson": "mixing", "joint": "probe"})
class SearchMemory:
    #: Its candidate is the q_g that was sent.
    search: Search
    #: If that came from another kind of step: the line search to return to, if it is rejected.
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
    #: None unless the correction follows, and the user has set no tolerance.
    handover: Handover | None = None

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
        of_prior, joint = self._of_prior(server, request, total, memory.prior)
        pooled = total.expectation + of_prior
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
        proposal, anderson = self._propose(server, progress, total, of_prior, step, search)
        if proposal is not None and proposal.valid:
            apart = line_search.candidate.distance_to(proposal)
            is_same = not request.ball and apart < SAME_STEP * search.remaining
            fallback = None if is_same else line_search
            search = replace(search, candidate=proposal, fraction=torch.ones(1))
        else:
            step = Step.LINE_SEARCH
            search = line_search
            fallback = None
        memory = SearchMemory(search, fallback, anderson, objectives, joint_at_best, memory.prior)

        outcome = self._outcome(server, memory)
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
        if self.family is not FullGaussian:
            return Step.LINE_SEARCH
        if search.remaining <= NEAR:
            return Step.ANDERSON
        # The line search knows best while it shortens its steps, or doubles them down a wall.
        return Step.POOLED if search.fraction == 1 else Step.LINE_SEARCH

    def _propose(
        self,
        server: Server,
        progress: Progress,
        total: Reply,
        of_prior: Expectation,
        step: Step,
        search: Search,
    ) -> tuple[Gaussian | None, Anderson]:
        """The next q_g, or None to leave it to the line search. The next round checks it."""
        request: Round = progress.request
        if step is Step.LINE_SEARCH:
            return None, Anderson()
        if step is Step.ADMM:
            return self.server_update(server, request, total).search.candidate, Anderson()
        pooled = None
        if search.remaining > SHORT and search.fraction == 1:
            pooled = self._pooled_step(server, request, total, of_prior)
        if step is Step.POOLED:
            return pooled, Anderson()
        target = search.objective.natural(search.best) if pooled is None else pooled.natural
        anderson = progress.memory.anderson.extended(search.best.natural, target)
        return anderson.extrapolate(search.best) or pooled, anderson

    def _pooled_step(
        self, server: Server, request: Round, total: Reply, of_prior: Expectation
    ) -> Gaussian | None:
        """None if the prior does not make up for negative curvature in the clients' quadratic."""
        q = request.evaluated
        quadratic = total.expectation.natural(q)
        problem = Subproblem(server.prior, 1.0, quadratic, request.noise(self.accuracy))
        solution = problem.solve(q, SHORT, POOLED_STEPS, known=of_prior)
        return solution.search.candidate if solution.is_minimum else None

    def _outcome(self, server: Server, memory: SearchMemory) -> Outcome:
        search, objectives, joint = memory.search, memory.objectives, memory.joint
        rule = StoppingRule.of(self.family, self.tolerance)
        outcome = rule.outcome(server, search, objectives, joint)
        is_open = not outcome.converged and outcome.failure is None and len(objectives) > 1
        if self.handover is None or joint is None or not is_open:
            return outcome
        ending = self.handover.ending(search, objectives, joint)
        return outcome if ending is None else Outcome(ending, converged=True, joint=joint)

    def _of_prior(
        self, server: Server, request: Round, total: Reply, prior: Gaussian
    ) -> tuple[Expectation, JointAtDraws]:
        """The expectations of minus the log prior, and the log joint density at their draws."""
        assert total.values is not None
        noise = request.noise(self.accuracy)
        draws = request.evaluated.draws(noise)
        values, gradients = server.prior.gradients(draws)
        joint = JointAtDraws(draws[0], -(values + total.values)[0], prior.precision[0])
        return from_draws(request.evaluated, noise, values, gradients), joint


def next_penalty(step: Step, search: Search, rounds: int) -> float | None:
    """ρ stays 1 while ADMM steps succeed far from the answer. After that it is infinite."""
    # The first round measures its step in the ball, which says nothing of how far there is to go.
    # A client that proves to be near does not solve, so it costs little to ask.
    is_far = rounds == 1 or search.remaining > FAR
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
