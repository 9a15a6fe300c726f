"""Classical federated ADMM: Bayesian-ADMM at a fixed unit variance, with losses taken at the mean.

client   θ_k = argmin ℓ_k(θ) + v_kᵀθ + (ρ/2) ‖θ − θ_g‖²
dual     v_k ← v_k + ρ (θ_k − θ_g)
server   θ_g = argmin ℓ_0(θ) − Σ v_kᵀθ + (ρ/2) Σ ‖θ − θ_k‖²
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
from pyrofed.methods.bayes_admm.rounds import INTEGRAL_TOLERANCE, with_prior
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
from pyrofed.methods.start_search import FromGoodStart, StartProposal
from pyrofed.model.marginal.likelihood import Likelihood
from pyrofed.solvers.variational import MAX_EXACT_DIM, Subproblem, noise_for
from pyrofed.support.limits import ALL_ROWS

EXACT = 1e-10


@record("PointRound", added=["at_centre", "ahead"])
class PointRound(BatchRequest):
    shared: Tensor
    seed: int
    clients: int
    #: Whether this is the first round, at the prior's centre.
    at_centre: bool = False
    #: A point further along the estimate's drift, at which to take the loss as well.
    ahead: Tensor | None = None

    def client_step(self, party: Party, state: Any) -> tuple[Any, PointReply]:
        return party.method.client_step(party.likelihood, state, self)

    def reply_form(self, server: Server) -> PointReply:
        return server.method.reply_form(server, self)

    def evaluations(self, server: Server) -> int:
        require_one_iterate(self, server.dim)
        return 1 if self.ahead is None else 2


@record("PointReply")
class PointReply:
    #: v_k + ρ θ_k.
    pull: Tensor
    #: ‖θ_k − θ_g‖².
    gap: Tensor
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
        return Progress(request, Outcome(_ball(centre, 1.0)), None, {})

    @property
    def _stage(self) -> FromGoodStart:
        steps = _Steps(self.rho, self.tolerance)
        return FromGoodStart(steps, steps)

    def client_step(self, likelihood: Likelihood, state: Any, request: Any) -> tuple[Any, Any]:
        return self._stage.client_step(likelihood, state, request)

    def reply_form(self, server: Server, request: Any) -> Any:
        return self._stage.reply_form(server, request)

    def server_step(self, server: Server, progress: Progress, total: Any) -> Progress:
        return self._stage.server_step(server, progress, total)


@dataclass(frozen=True)
class _Steps:
    rho: float
    tolerance: float

    def client_step(
        self, likelihood: Likelihood, dual: Tensor | None, request: PointRound
    ) -> tuple[Tensor, PointReply]:
        shared = request.shared.expand(len(likelihood), -1)
        dual = torch.zeros_like(shared) if dual is None else dual
        start = _ball(shared, self.rho)
        base = Natural(self.rho * shared - dual, start.precision)
        loss = likelihood.losses(INTEGRAL_TOLERANCE / request.clients)
        problem = Subproblem(loss, 1.0, base, noise_for(start, request.seed), point=True)
        found = problem.of_loss(start)
        local = problem.solve(start, EXACT, max_steps=100, known=found).best.loc
        dual = dual + self.rho * (local - shared)
        ahead = None if request.ahead is None else loss.values(request.ahead[None])[:, 0]
        gap = (local - shared).square().sum(-1)
        return dual, PointReply(dual + self.rho * local, gap, found.value, ahead)

    def reply_form(self, server: Server, request: PointRound) -> PointReply:
        ahead = None if request.ahead is None else torch.zeros(1)
        return PointReply(request.shared, torch.zeros(1), torch.zeros(1), ahead)

    def server_step(self, server: Server, progress: Progress, total: PointReply) -> Progress:
        sent, drift = progress.request.shared, progress.memory or Drift()
        start = _ball(sent, self.rho * server.clients)
        shared = with_prior(
            server, Natural(total.pull, start.precision), start, 1.0, EXACT, point=True
        ).best.loc
        # Gaps are gradients divided by ρ, so a large ρ makes them small far from the answer.
        gap = max(1.0, self.rho) * ((total.gap / server.clients).sqrt() + (shared - sent).norm())
        remaining = float(gap / (1 + shared.norm()))
        objective = float(total.loss + server.prior.values(sent[None]))
        figures = {"objective": objective, "remaining": remaining}
        if total.loss_ahead is not None and total.loss_ahead <= total.loss:
            failure = runaway(server.prior, progress.request.ahead - sent)
            return Progress(None, Outcome(_ball(shared, 1.0), failure=failure), None, figures)
        drift, is_settled = drift.after(shared), remaining <= self.tolerance
        if is_settled and not math.isfinite(objective):  # a client with no density cannot pull
            failure = "the estimate has come to rest where a client's log density is not finite"
            return Progress(None, Outcome(_ball(shared, 1.0), failure=failure), None, figures)
        is_due = drift.is_marked or (is_settled and total.loss_ahead is None)
        ahead = drift.ahead(server.prior, shared) if is_due else None
        outcome = Outcome(_ball(shared, 1.0), converged=is_settled and ahead is None)
        request = PointRound(shared, server.seed, server.clients, ahead=ahead)
        return Progress(None if outcome.converged else request, outcome, drift, figures)

    def is_at_centre(self, request: PointRound) -> bool:
        return request.at_centre

    def is_finite(self, total: PointReply) -> bool:
        return bool(total.loss.isfinite())

    def moved_to(self, server: Server, opening: Progress, point: Tensor) -> Progress:
        return replace(opening, request=replace(opening.request, shared=point, at_centre=False))


def _ball(loc: Tensor, precision: float) -> Gaussian:
    """Its family decides between Newton's method and L-BFGS."""
    family = FullGaussian if loc.shape[-1] <= MAX_EXACT_DIM else DiagonalGaussian
    return family.independent(loc, torch.full_like(loc, precision**-0.5))
