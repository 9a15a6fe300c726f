"""Penalty schedules, which choose each round's ρ and say when to stop. The paper's ρ is fixed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import Tensor

from pyrofed.gaussians.families import Gaussian, Natural
from pyrofed.methods.bayes_admm.bayes_admm import Iteration
from pyrofed.methods.bayes_admm.first_round import ball_at_centre, nearest_to_prior
from pyrofed.methods.bayes_admm.rounds import Accuracy, Reply, Round, is_large
from pyrofed.methods.protocol import Outcome, Progress, Server
from pyrofed.solvers.expectation import expect
from pyrofed.solvers.search import Search
from pyrofed.solvers.variational import Solution, Subproblem, noise_for

SERVER_STEPS = 100


@dataclass(frozen=True)
class PenaltySchedule(ABC):
    iteration: Iteration
    family: type[Gaussian]
    #: The step that may remain at convergence, in posterior standard deviations.
    tolerance: float
    #: Each ρ that a round may have, starting with that of the first. None is infinity.
    penalties: tuple[float | None, ...]

    accuracy: ClassVar[Accuracy]
    has_soft_edges: ClassVar[bool]

    @abstractmethod
    def advance(self, server: Server, progress: Progress, total: Reply) -> Progress:
        """Given the sum of a round's replies, name the next round or stop."""

    def first_memory(self, request: Round) -> Any:
        return None

    def start(self, server: Server) -> Progress:
        prior = nearest_to_prior(server, self.family, self.accuracy.prior)
        ball = ball_at_centre(server, prior)
        large = self.accuracy.is_rough and is_large(server)
        request = Round(prior, self.penalties[0], server.seed, server.clients, ball, is_large=large)
        return Progress(request, Outcome(prior), self.first_memory(request), {})

    def failed_start(self, progress: Progress, total: Any) -> Tensor | None:
        request = progress.request
        if isinstance(request, Round) and request.is_at_centre and not total.expectation.finite:
            return progress.request.ball.loc
        return None

    def start_at(self, server: Server, first: Progress, point: Tensor) -> Progress:
        """The first round again, at the point on which the search for a start has agreed."""
        request = replace(
            first.request,
            ball=replace(first.request.ball, loc=point),
            has_agreed_start=True,
            soft_edge_rows=server.rows if self.has_soft_edges else None,
        )
        return replace(first, request=request)

    def server_update(self, server: Server, request: Round, total: Reply) -> Solution:
        """The iteration's server step, solved numerically since the prior need not be Gaussian."""
        assert request.penalty is not None and total.contribution is not None

        def solve(weight: float, base: Natural) -> Solution:
            problem = Subproblem(server.prior, weight, base, noise_for(request.shared, server.seed))
            return problem.solve(request.shared, self.accuracy.server, SERVER_STEPS)

        return self.iteration.server_step(
            solve, total.contribution, request.penalty, server.clients
        )


class FixedPenalty(PenaltySchedule):
    """The iteration as it is published: one ρ, exact solutions, and every server step is kept."""

    accuracy = Accuracy(
        client=1e-9,
        client_with_integrals=1e-3,
        client_steps=100,
        server=1e-9,
        prior=1e-9,
        is_rough=False,
    )
    has_soft_edges = False

    def advance(self, server: Server, progress: Progress, total: Reply) -> Progress:
        assert total.unsolved is not None
        request: Round = progress.request
        old = request.shared
        of_prior = expect(server.prior, request.evaluated, request.noise(self.accuracy))
        pooled = Search.start(request.evaluated).advance(total.expectation + of_prior)
        update = self.server_update(server, request, total)
        if total.unsolved.any() or not update.is_minimum:
            failure = _no_minimum(
                server, request, "a client's" if total.unsolved.any() else "the server's"
            )
            return Progress(None, Outcome(old, failure=failure), None, figures_of(pooled))
        new = update.gaussian
        moved = old.whiten_gradient(old.times(old.precision, new.loc - old.loc)).norm()
        converged = bool(max(pooled.remaining, moved) <= self.tolerance)
        following = None if converged else Round(new, request.penalty, server.seed, server.clients)
        return Progress(following, Outcome(new, converged), None, figures_of(pooled))


def figures_of(search: Search) -> dict[str, float]:
    """For the history."""
    return {"objective": float(search.objective.value), "remaining": float(search.remaining)}


def _no_minimum(server: Server, request: Round, whose: str) -> str:
    failure = (
        f"{whose} subproblem has no minimum at rho={request.penalty:g}. Raise `rho`, lower "
        "`damping`, or leave `rho` out for the default"
    )
    flat = [name for name in server.prior.shared.shapes if server.prior.sites[name].is_flat]
    if flat:
        failure += f". A flat prior can be the cause too, and these sites have one: {flat}"
    return failure
