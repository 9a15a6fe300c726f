"""One round of Bayesian-ADMM (Möllenhoff et al., Federated ADMM from Bayesian Duality, 2026).

    client   q_k = argmin E_q[ℓ_k / τ + ⟨η_k, T⟩] + ρ KL(q ‖ q_g)
    dual     η_k ← η_k + γ ρ (λ_k − λ_g)
    server   λ_g ← (1 − α) mean_k λ_k + α (λ_0 + Σ_k η_k)

    q_g, λ_g  `shared`: the server's Gaussian, and its natural parameter     ρ  `penalty`
    q_k, λ_k  `local`: those of client k, whose loss is ℓ_k                  γ  `damping`
    η_k       `dual`, which starts at zero                                   α  `server_weight`
    λ_0       the prior's natural parameter                                  τ  `temperature`
    T         the statistic (θ, −½ θθᵀ)                                      K  `clients`

As ρ → ∞, clients stay at q_g and only evaluate their losses. A round is then one step of
natural-gradient variational inference. A `PenaltySchedule` chooses ρ for each round. The
default one also sets α = 1, and keeps negative curvature out of the duals by its own `gap`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pyrofed.gaussians.families import Gaussian, Natural
from pyrofed.solvers.variational import Solution, Solver


def natural_gap(local: Solution, shared: Gaussian) -> Natural:
    """λ_k − λ_g."""
    return local.gaussian.natural - shared.natural


def dual_weight(given: float | None, penalty: float, clients: int) -> float:
    """α, the weight of the duals against the clients' mean. The default is the paper's."""
    return given or 1 / (1 + penalty * clients)


@dataclass(frozen=True)
class Iteration:
    """``solve(weight, base)`` minimises weight E_q[ℓ] − E_q⟨base, T⟩ − entropy(q) for a loss ℓ."""

    damping: float = 1.0
    server_weight: float | None = None
    temperature: float = 1.0
    #: How the dual step measures λ_k − λ_g.
    gap: Callable[[Solution, Gaussian], Natural] = natural_gap
    #: What takes its place if the loss has integrals over local sites.
    gap_with_integrals: Callable[[Solution, Gaussian], Natural] | None = None

    def client_step(
        self, solve: Solver, shared: Gaussian, dual: Natural, penalty: float
    ) -> Solution:
        """q_k. This is the objective above divided by ρ, and the solver's loss is ℓ_k."""
        return solve(1 / (self.temperature * penalty), shared.natural - dual * (1 / penalty))

    def dual_step(
        self, dual: Natural, local: Solution, shared: Gaussian, penalty: float
    ) -> Natural:
        return dual + self.gap(local, shared) * (self.damping * penalty)

    def contribution(self, local: Solution, dual: Natural, penalty: float, clients: int) -> Natural:
        """(1 − α) λ_k / K + α η_k. The server needs only the sum of these over the clients."""
        alpha = dual_weight(self.server_weight, penalty, clients)
        if alpha == 1:  # λ_k plays no part, even if it has overflowed
            return dual
        return local.gaussian.natural * ((1 - alpha) / clients) + dual * alpha

    def server_step(self, solve: Solver, total: Natural, penalty: float, clients: int) -> Solution:
        """q_g. The solver's loss is minus the log prior, so λ_g = total + α λ_0 for a Gaussian one.

        The prior enters here alone, and so counts once however many clients there are.
        """
        return solve(dual_weight(self.server_weight, penalty, clients), total)
