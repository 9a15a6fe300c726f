"""Classical federated ADMM: Bayesian-ADMM at a fixed unit variance, with losses taken at the mean.

client   θ_k = argmin ℓ_k(θ) + v_kᵀθ + (ρ/2) ‖θ − θ_g‖²
dual     v_k ← v_k + ρ (θ_k − θ_g)
server   θ_g = argmin ℓ_0(θ) − Σ v_kᵀθ + (ρ/2) Σ ‖θ − θ_k‖²

θ_g is `shared`, θ_k is `local`, v_k is `dual`, and ℓ_0 is minus the log prior.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyrofed.errors import require_positive
from pyrofed.gaussians.families import DiagonalGaussian, FullGaussian, Gaussian, Natural
from pyrofed.io.records import encodable, record
from pyrofed.methods.bayes_admm.drift import Drift, runaway
from pyrofed.methods.bayes_admm.rounds import INTEGRAL_TOLERANCE
from pyrofed.methods.memory_estimate import MemoryEstimate, of_draws
from pyrofed.methods.protocol import (
    BatchRequest,
    Outcome,
    Party,
    Progress,
    Server,
    require_one_iterate,
)
from pyrofed.methods.stages import Method
from pyrofed.methods.start_search import StartProposal, StartSearch, marked_if_unsound
from pyrofed.solvers.variational import MAX_EXACT_DIM, Subproblem, noise_for
from pyrofed.support.limits import ALL_ROWS

#: Subproblems are solved to this accuracy, within this many steps.
EXACT = 1e-10
MAX_STEPS = 100


@record("PointRound", added=["at_centre", "ahead"])
class PointRound(BatchRequest):
    shared: Tensor
    seed: int
    clients: int
    #: Whether this is the first round, at the prior's centre.
    at_centre: bool = False
    #: A point further along the estimate's drift, at which to take the loss as well.
    ahead: Tensor | None = None

    def client_step(self, party: Party, dual: Tensor | None) -> tuple[Tensor, PointReply]:
        """The client and dual steps."""
        rho = party.method.rho
        shared = self.shared.expand(len(party.likelihood), -1)
        dual = torch.zeros_like(shared) if dual is None else dual
        start = _as_gaussian(shared, rho)
        base = Natural(rho * shared - dual, start.precision)
        loss = party.likelihood.losses(INTEGRAL_TOLERANCE / self.clients)
        problem = Subproblem(loss, 1.0, base, noise_for(start, self.seed), point=True)
        at_shared = problem.of_loss(start)
        local = problem.solve(start, EXACT, MAX_STEPS, known=at_shared).gaussian.loc
        dual = dual + rho * (local - shared)
        reply = PointReply(
            pull=dual + rho * local,
            gap=(local - shared).square().sum(-1),
            loss=at_shared.value,
            loss_ahead=None if self.ahead is None else loss.values(self.ahead[None])[:, 0],
        )
        return dual, marked_if_unsound(reply, party.likelihood) if self.at_centre else reply

    def reply_form(self, server: Server) -> PointReply:
        ahead = None if self.ahead is None else torch.zeros(1)
        return PointReply(self.shared, torch.zeros(1), torch.zeros(1), ahead)

    def evaluations(self, server: Server) -> int:
        require_one_iterate(self, server.dim)
        return 1 if self.ahead is None else 2


@record("PointReply")
class PointReply:
    #: v_k + ρ θ_k.
    pull: Tensor
    #: ‖θ_k − θ_g‖².
    gap: Tensor
    #: At θ_g.
    loss: Tensor
    loss_ahead: Tensor | None = None


@encodable("ADMM")
@dataclass(frozen=True)
class ADMM(Method):
    """Classical federated ADMM, for the MAP estimate (without a Jacobian, as in `AutoDelta`).

    Args:
        rho: The penalty ρ.
        tolerance: Stop when clients and server agree this closely, relative to the estimate's size.
    """

    rho: float = 1.0
    tolerance: float = 1e-6

    point: ClassVar[bool] = True
    request_types: ClassVar = (PointRound, StartProposal)

    @property
    def memory(self) -> MemoryEstimate:
        return MemoryEstimate(ALL_ROWS, lambda dim: of_draws(dim, dim <= MAX_EXACT_DIM))

    def __post_init__(self) -> None:
        require_positive("rho", self.rho)
        require_positive("tolerance", self.tolerance)

    def max_rounds(self, server: Server) -> int:
        return 5000

    def start(self, server: Server) -> Progress:
        centre = server.prior.centre[None]
        request = PointRound(centre, server.seed, server.clients, at_centre=True)
        return Progress(request, Outcome(_as_gaussian(centre, 1.0)), None, {})

    def server_step(self, server: Server, progress: Progress, total: Any) -> Progress:
        return StartSearch(self._advance, _failed_start, _start_at)(server, progress, total)

    def _advance(self, server: Server, progress: Progress, total: PointReply) -> Progress:
        """The server step, and whether to stop."""
        sent = progress.request.shared
        start = _as_gaussian(sent, self.rho * server.clients)
        base = Natural(total.pull, start.precision)
        problem = Subproblem(server.prior, 1.0, base, noise_for(start, server.seed), point=True)
        shared = problem.solve(start, EXACT, MAX_STEPS).gaussian.loc
        estimate = _as_gaussian(shared, 1.0)

        # Gaps are gradients divided by ρ, so a large ρ makes them small far from the answer.
        gap = max(1.0, self.rho) * ((total.gap / server.clients).sqrt() + (shared - sent).norm())
        remaining = float(gap / (1 + shared.norm()))
        is_settled = remaining <= self.tolerance
        objective = float(total.loss + server.prior.values(sent[None]))
        figures = {"objective": objective, "remaining": remaining}
        if total.loss_ahead is not None and total.loss_ahead <= total.loss:
            failure = runaway(server.prior, progress.request.ahead - sent)
            return Progress(None, Outcome(estimate, failure=failure), None, figures)
        if is_settled and not math.isfinite(objective):  # such a client leaves θ_k at θ_g
            failure = "the estimate has come to rest where a client's log density is not finite"
            return Progress(None, Outcome(estimate, failure=failure), None, figures)

        # An estimate that may be running off to infinity is tested before it counts as converged.
        drift = (progress.memory or Drift()).after(shared)
        is_test_due = drift.is_marked or (is_settled and total.loss_ahead is None)
        ahead = drift.ahead(server.prior, shared) if is_test_due else None
        outcome = Outcome(estimate, converged=is_settled and ahead is None)
        request = PointRound(shared, server.seed, server.clients, ahead=ahead)
        return Progress(None if outcome.converged else request, outcome, drift, figures)


def _failed_start(progress: Progress, total: PointReply) -> Tensor | None:
    has_failed = progress.request.at_centre and not total.loss.isfinite()
    return progress.outcome.gaussian.loc if has_failed else None


def _start_at(server: Server, first: Progress, point: Tensor) -> Progress:
    return replace(first, request=PointRound(point, server.seed, server.clients))


def _as_gaussian(loc: Tensor, precision: float) -> Gaussian:
    """A point as the solver takes it. The family decides between Newton's method and L-BFGS."""
    family = FullGaussian if loc.shape[-1] <= MAX_EXACT_DIM else DiagonalGaussian
    return family.independent(loc, torch.full_like(loc, precision**-0.5))
