"""Bayesian-ADMM exactly as published (Möllenhoff et al., 2026), at a penalty that the user sets.

client   q_k = argmin E_q[ℓ_k / τ + ⟨η_k, T⟩] + ρ KL(q ‖ q_g)
dual     η_k ← η_k + γ ρ (λ_k − λ_g)
server   λ_g ← (1 − α) mean λ_k + α (λ_0 + Σ η_k)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

import torch

from pyrofed.gaussians.families import Gaussian, Natural
from pyrofed.io.records import for_each
from pyrofed.methods.bayes_admm.rounds import (
    Reply,
    Round,
    dual_weight,
    expectation_form,
    opening,
    solve_locally,
    with_prior,
    zero_like,
)
from pyrofed.methods.protocol import Outcome, Progress, Server
from pyrofed.model.marginal.likelihood import Likelihood
from pyrofed.solvers.expectation import expect
from pyrofed.solvers.search import Search
from pyrofed.solvers.variational import Subproblem, noise_for

EXACT = 1e-9
#: A subproblem that ends this far from stationary, in standard deviations, has no minimum.
UNSOLVED = 0.5


@dataclass(frozen=True)
class FixedPenalty:
    family: type[Gaussian]
    penalty: float
    damping: float
    server_weight: float | None
    temperature: float
    tolerance: float
    #: The coordinates in which the dual follows the gap between client and server.
    coordinates: Callable[[Gaussian], Natural] = attrgetter("natural")

    def _alpha(self, clients: int) -> float:
        return dual_weight(self.server_weight, self.penalty, clients)

    def start(self, server: Server) -> Progress:
        request = opening(server, self.family, self.penalty, EXACT)
        return Progress(request, Outcome(request.shared), None, {})

    def client_step(
        self, likelihood: Likelihood, dual: Natural | None, request: Round
    ) -> tuple[Natural, Reply]:
        shared, start = (for_each(q, len(likelihood)) for q in (request.shared, request.start))
        dual = dual or zero_like(shared.natural)
        problem = Subproblem(
            likelihood.losses(request.integral_tolerance),
            1 / (self.temperature * self.penalty),
            shared.natural - dual * (1 / self.penalty),
            noise_for(shared, request.seed),
        )
        found = problem.of_loss(start)
        precision = 1e-3 if any(report.integrates for report in likelihood.reports) else EXACT
        search = solve_locally(problem, request, found, precision, max_steps=100)
        local, alpha = search.best, self._alpha(request.clients)
        gap = self.coordinates(local) - self.coordinates(shared)
        dual = dual + gap * (self.damping * self.penalty)
        contribution = local.natural * ((1 - alpha) / request.clients) + dual * alpha
        unsolved = (~(search.remaining < UNSOLVED)).double()
        return dual, Reply(found * (1 / self.temperature), contribution, unsolved=unsolved)

    def reply_form(self, server: Server, request: Round) -> Reply:
        q = request.shared
        return Reply(expectation_form(q), q.natural, unsolved=torch.zeros(1))

    def server_step(self, server: Server, progress: Progress, total: Reply) -> Progress:
        assert total.contribution is not None and total.unsolved is not None
        sent, q = progress.request.shared, progress.request.start
        standing = Search.start(q).advance(
            total.expectation + expect(server.prior, q, noise_for(q, server.seed))
        )
        figures = {"objective": float(standing.slope.value), "remaining": float(standing.remaining)}
        update = with_prior(server, total.contribution, sent, self._alpha(server.clients), EXACT)
        if total.unsolved.any() or not update.remaining < UNSOLVED:
            whose = "a client's" if total.unsolved.any() else "the server's"
            failure = (
                f"{whose} subproblem has no minimum at rho={self.penalty:g}. Raise `rho`, lower "
                "`damping`, or leave `rho` out for the guarded default"
            )
            prior = server.prior
            if flat := [name for name in prior.shared.shapes if prior.sites[name].is_flat]:
                failure += f". A flat prior can be the cause too, and these sites have one: {flat}"
            return Progress(None, Outcome(sent, failure=failure), None, figures)
        moved = sent.whiten_gradient(sent.times(sent.precision, update.best.loc - sent.loc)).norm()
        converged = bool(max(standing.remaining, moved) <= self.tolerance)
        request = Round(update.best, self.penalty, server.seed, server.clients)
        return Progress(
            None if converged else request, Outcome(update.best, converged), None, figures
        )
