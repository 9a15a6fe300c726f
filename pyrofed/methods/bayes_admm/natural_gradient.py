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
from torch import Tensor

from pyrofed.gaussians.families import DiagonalGaussian, FullGaussian, Gaussian, Natural
from pyrofed.gaussians.noise import Noise
from pyrofed.io.records import choose, map_tensors, record
from pyrofed.methods.bayes_admm.early_stop import Handover, Settling
from pyrofed.methods.bayes_admm.first_round import widened
from pyrofed.methods.bayes_admm.pooled_step import SHORT, pooled_step
from pyrofed.methods.bayes_admm.rounds import Accuracy, Reply, Round, is_large
from pyrofed.methods.bayes_admm.schedule import PenaltySchedule, figures_of
from pyrofed.methods.bayes_admm.stopping import StoppingRule
from pyrofed.methods.protocol import JointAtDraws, Outcome, Progress, Server
from pyrofed.solvers.anderson import Anderson
from pyrofed.solvers.expectation import Expectation, expect_sum
from pyrofed.solvers.search import Search
from pyrofed.solvers.variational import Solution
from pyrofed.support.limits import WIDE

#: The step that remains is measured in standard deviations. Above FAR, local solutions are worth
#: their cost. Up to NEAR, the objective is close enough to a quadratic for Anderson mixing.
FAR = 10.0
NEAR = 2.0
#: If this many rounds at ρ = 1 have not come near, they are creeping.
MAX_LOCAL_ROUNDS = 6
#: The `reach` of a loss with local sites. One client's falls without end along their scale. Where a
#: prior is what bends, as in a horseshoe, a reach would only leave the Gaussian too narrow.
REACH = 3.0
#: A proposal is the line search's own step over again if they differ by less than this share of it.
SAME_STEP = 0.25
#: A wide fit keeps the joint density at only this many pairs of draws, since all fill two matrices.
JOINT_PAIRS = 128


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
    #: How to end before the tolerance is met. None if the user has set one.
    early_stop: Handover | Settling | None = None

    accuracy = Accuracy(
        client=1.0, client_with_integrals=1.0, client_steps=60, server=0.1, prior=0.3, is_rough=True
    )
    has_soft_edges = True

    def first_memory(self, request: Round) -> SearchMemory:
        search = Search.start(request.evaluated)
        prior = request.shared
        if prior.dim > WIDE and isinstance(prior, FullGaussian):  # it has no correlations
            prior = DiagonalGaussian(prior.loc, prior.precision.diagonal(dim1=-2, dim2=-1).clone())
        return SearchMemory(search, None, Anderson(), (), None, prior)

    def advance(self, server: Server, progress: Progress, total: Reply) -> Progress:
        memory: SearchMemory = progress.memory
        request: Round = progress.request

        # Accept or reject the Gaussian that was evaluated.
        noise = request.noise(self.accuracy)
        of_prior, of_draws = expect_sum(server.prior, 1, request.evaluated, noise)
        pooled = total.expectation + of_prior
        search = (
            Search.against(request.ball, pooled) if request.ball else memory.search.advance(pooled)
        )
        if request.ball:  # its integrals are too rough to give a direction
            line_search = Search.start(widened(request.ball, pooled, request.seed))
        elif not search.accepted and memory.fallback is not None:
            line_search = memory.fallback
        else:
            line_search = search
        figures = figures_of(search)
        objectives = (*memory.objectives, float(line_search.objective.value))
        joint = memory.joint
        # Only a full guide is corrected, or stops early.
        if search.accepted and total.values is not None and self.family is FullGaussian:
            reported = request.reported(self.accuracy)
            assert reported is not None
            losses = of_draws[:, reported] + total.values
            joint = _joint(request.evaluated, noise, reported, losses, memory.prior)

        # Choose the next one. It is the line search's own, unless a longer step is on offer.
        step = self.next_step(request, search)
        proposal, anderson = self._propose(server, progress, total, of_prior, noise, step, search)
        if proposal is not None and proposal.valid:
            fallback = line_search if request.ball or _differs(proposal, line_search) else None
            search = replace(search, candidate=proposal, fraction=torch.ones(1))
        else:
            step = Step.LINE_SEARCH
            search = line_search
            fallback = None
        memory = SearchMemory(search, fallback, anderson, objectives, joint, memory.prior)

        outcome = self._outcome(server, memory)
        if outcome.converged or outcome.failure is not None:
            # No step follows, and the correction needs the room.
            ended = replace(memory, search=Search.start(outcome.gaussian), fallback=None)
            return Progress(None, outcome, replace(ended, anderson=Anderson()), figures)
        has_met_edge = request.soft_edge_rows is not None or not pooled.finite
        following = Round(
            search.candidate,
            next_penalty(step, search, len(objectives)),
            server.seed,
            server.clients,
            soft_edge_rows=server.rows if has_met_edge else None,
            is_large=is_large(server),
        )
        return Progress(following, outcome, memory, figures)

    def next_step(self, request: Round, search: Search) -> Step:
        """``search`` has just accepted or rejected the request's Gaussian."""
        if request.ball:
            return Step.POOLED if request.penalty is None else Step.ADMM
        if not search.accepted:
            return Step.LINE_SEARCH
        if request.penalty is not None and search.remaining > NEAR:
            return Step.ADMM
        # The other families have L-BFGS in their line search instead.
        if self.family is not FullGaussian:
            return Step.LINE_SEARCH
        # A wide model's step is long through its many entries, even where each of them is near.
        if search.remaining <= NEAR or search.best.dim > WIDE:
            return Step.ANDERSON
        # The line search knows best while it shortens its steps, or doubles them down a wall.
        return Step.POOLED if search.fraction == 1 else Step.LINE_SEARCH

    def _propose(
        self,
        server: Server,
        progress: Progress,
        total: Reply,
        of_prior: Expectation,
        noise: Noise,
        step: Step,
        search: Search,
    ) -> tuple[Gaussian | None, Anderson]:
        """The next q_g, or None to leave it to the line search. The next round checks it."""
        request: Round = progress.request
        if step is Step.LINE_SEARCH:
            return None, Anderson()
        if step is Step.ADMM:
            return self.server_update(server, request, total).search.candidate, Anderson()
        q = request.evaluated
        # From the ball no trust region applies, as a step may widen it by any factor.
        newtons = q.from_natural(search.objective.natural(q)) if request.ball else search.candidate
        length = math.sqrt(q.dim) if request.ball else float(search.remaining)
        pooled = None
        if search.accepted and newtons.valid and length > SHORT and search.fraction == 1:
            pooled = pooled_step(
                server.prior, q, total.expectation, of_prior, newtons, noise, length
            )
        if step is Step.POOLED:
            return pooled, Anderson()
        target = search.objective.natural(q) if pooled is None else pooled.natural
        anderson = progress.memory.anderson.extended(q.natural, target)
        return anderson.extrapolate(q) or pooled, anderson

    def _outcome(self, server: Server, memory: SearchMemory) -> Outcome:
        search, objectives, joint = memory.search, memory.objectives, memory.joint
        rule = StoppingRule.of(self.family, self.tolerance)
        outcome = rule.outcome(server, search, objectives, joint)
        is_open = not outcome.converged and outcome.failure is None and len(objectives) > 1
        if self.early_stop is None or joint is None or not is_open:
            return outcome
        ending = self.early_stop.ending(search, objectives, joint)
        return outcome if ending is None else Outcome(ending, converged=True, joint=joint)


def _joint(
    q: Gaussian, noise: Noise, reported: Tensor, losses: Tensor, prior: Gaussian
) -> JointAtDraws:
    """``losses`` is minus the log joint density at ``q.draws(noise[reported])``."""
    pairs = torch.arange(len(reported)).view(2, -1)
    kept = (pairs[:, :JOINT_PAIRS] if q.dim > WIDE else pairs).flatten()
    return JointAtDraws(q.draws(noise[reported[kept]])[0], -losses[0, kept], prior.precision[0])


def _differs(proposal: Gaussian, line_search: Search) -> bool:
    """If not, returning to the line search would only have a rejected step tried again."""
    own = line_search.candidate
    if proposal is own:
        return False
    return not own.distance_to(proposal) < SAME_STEP * line_search.remaining


def next_penalty(step: Step, search: Search, rounds: int) -> float | None:
    """ρ stays 1 while ADMM steps succeed far from the answer. After that it is infinite."""
    # The first round measures its step in the ball, which says nothing of how far there is to go.
    # A client that proves to be near does not solve, so it costs little to ask.
    is_far = rounds == 1 or search.remaining > FAR
    return 1.0 if step is Step.ADMM and is_far and rounds < MAX_LOCAL_ROUNDS else None


def continue_from(server: Server, q: Gaussian, prior: Gaussian) -> Progress:
    """Go on by natural-gradient steps from a Gaussian that was reached in some other way."""
    memory = SearchMemory(Search.start(q), None, Anderson(), (math.inf,), None, prior)
    request = Round(q, None, server.seed, server.clients, is_large=is_large(server))
    return Progress(request, Outcome(q), memory, {})


def convex_gap(local: Solution, shared: Gaussian, reach: float = math.inf) -> Natural:
    """λ_k − λ_g for a rough solution, with the loss's negative curvature replaced.

    At an exact solution, λ_k is the subproblem's base plus the loss's natural gradient. This takes
    λ_k so, and the new dual is then that gradient, or zero if it is not finite. Changing the
    curvature moves the fixed point, which is safe only because natural-gradient steps end the fit.
    Where the loss is concave, its slope is followed for ``reach`` of the client's own sds.
    """
    q = local.gaussian
    loss = local.loss_expectation()
    curvature = loss.curvature
    if not type(q)(q.loc, curvature).valid.all():  # which is far cheaper than eigenvalues
        eigenvalues, rebuild = q.spectrum(q.whiten(curvature))
        is_concave = (eigenvalues < 0).double()
        pull = q.times(rebuild(is_concave), q.whiten_gradient(loss.gradient)).norm(dim=-1)
        # After round 1, q is narrower than this client's rows alone would make it.
        own_sd = eigenvalues.abs().amax(-1).clamp(max=1).rsqrt()
        stiffness = eigenvalues.clamp(min=0) + is_concave * (pull / (reach * own_sd))[..., None]
        curvature = q.unwhiten(rebuild(stiffness))
    gradient = q.tangent(loss.gradient, curvature)
    zero = map_tensors(torch.zeros_like, local.base)
    return (local.base - shared.natural) + choose(local.search.objective.finite, gradient, zero)
