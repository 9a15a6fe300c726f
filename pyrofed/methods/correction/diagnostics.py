"""What importance weights say: the corrected posterior, its evidence, and how far to trust them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian
from pyrofed.io.records import record
from pyrofed.solvers.monte_carlo import least_effective_size
from pyrofed.solvers.psis import PARETO_LIMIT, effective_size, smooth


@dataclass(frozen=True)
class Signs:
    """All that weighted draws tell of how far they can be trusted."""

    dim: int
    #: Whether they were drawn around the Gaussian, and not by chains.
    is_direct: bool
    draws: int
    #: The effective draws by the weights alone, and those of the value that has the fewest.
    size: float
    least_size: float
    pareto_k: float
    #: The greatest share of the weight that one draw has.
    heaviest: float
    #: The greatest ratio of a value's sd to the Gaussian's.
    widening: float


@dataclass(frozen=True)
class Trust:
    """What decides whether a result is kept, and whether it is flagged as approximate.

    A *misfit* is the standard deviation of the error in a log density, in nats.
    """

    #: Below this, quantiles are within the Monte Carlo error that weighted draws would bring.
    negligible_misfit: float = 0.06
    #: This many effective draws give a mean to within 0.05 standard deviations.
    enough_draws: int = 400
    #: If a smaller share of the draws is effective, the proposal has missed the posterior's shape.
    least_efficiency: float = 0.04
    #: With fewer effective draws, the Gaussian is the better answer.
    usable_draws: int = 50
    #: Pareto k can be large though the weights are nearly equal. It counts only if one draw has
    #: more than this share of the weight, which is that of one among 250 equal draws.
    heavy_weight: float = 0.004
    #: In up to this many dimensions, the proposal can follow a funnel or a ridge to its end.
    few_dimensions: int = 15
    #: In more, a posterior this many times as wide as the Gaussian may be wider still.
    widening: float = 1.25
    #: Integrals whose error varies by more nats than this can bias a posterior noticeably.
    integral_error: float = 0.3


TRUST = Trust()


@record("Corrected", added=["chain"])
class Corrected:
    #: Weighted draws, or None where the Gaussian stands.
    draws: Tensor | None
    log_weights: Tensor | None
    log_evidence: float
    log_evidence_se: float
    #: None if the Gaussian was right without any weighting.
    effective_size: float | None = None
    pareto_k: float | None = None
    #: Why the result may be wrong, if there is a reason.
    doubt: str | None = None
    #: Each draw's chain. None if the draws are independent.
    chain: Tensor | None = None


def log_ratios_to_guide(guide: FullGaussian, theta: Tensor, log_joint: Tensor) -> Tensor:
    """The log ratios of the joint density to the Gaussian. They are constant if it is exact."""
    return log_joint - guide.log_prob_of_noise((theta - guide.loc) @ guide.cholesky)


def evidence(log_ratios: Tensor) -> tuple[float, float]:
    """The log of the ratios' mean, and its standard error. Antithetic pairs count as one draw."""
    relative = log_ratios.softmax(0) * len(log_ratios)
    error = relative.std() / math.sqrt(len(log_ratios) / 2)
    return float(log_ratios.logsumexp(0)) - math.log(len(log_ratios)), float(error)


@dataclass(frozen=True, eq=False)
class Weighted:
    """Draws with their log joint density, and its log ratio to the proposal's."""

    guide: FullGaussian
    theta: Tensor
    log_joint: Tensor
    ratios: Tensor
    #: Each draw's chain. None if the draws are independent.
    chain: Tensor | None = None
    #: Of the log of the proposal's normaliser.
    proposal_error: float = 0.0

    @cached_property
    def _smoothed(self) -> tuple[Tensor, Tensor]:
        return smooth(self.ratios)

    @cached_property
    def size(self) -> float:
        """The effective number of draws."""
        return float(effective_size(self._smoothed[0]).nan_to_num(0.0))

    @property
    def pareto_k(self) -> float:
        return float(self._smoothed[1])

    @property
    def weights_doubt(self) -> str | None:
        """What is wrong with the weights, which more draws might mend."""
        has_heavy_weight = self.ratios.softmax(0).max() > TRUST.heavy_weight
        has_heavy_tail = self.pareto_k > PARETO_LIMIT and has_heavy_weight
        enough = max(TRUST.enough_draws, TRUST.least_efficiency * len(self.theta))
        if self.size >= enough and not has_heavy_tail:
            return None
        return (
            f"the importance weights stayed poor ({self.size:.0f} effective draws, Pareto k "
            f"{self.pareto_k:.2f}), so the likelihood is far from a quadratic. Look for several "
            "modes, or for values that the data leave almost free, and give those firmer priors"
        )

    @property
    def coverage_doubt(self) -> str | None:
        """No weight can show a region that the draws missed. A wide posterior hints at one."""
        weights = self._smoothed[0].exp()
        sd = (weights @ (self.theta - weights @ self.theta).square()).sqrt()
        widening = float((sd / self.guide.scale).max())
        if (
            self.guide.dim <= TRUST.few_dimensions
            or widening < TRUST.widening
            or self.size > len(self.theta) / 2
        ):
            return None
        return (
            f"the importance weights find it {widening:.1f} times as wide as the Gaussian, and in "
            f"{self.guide.dim} dimensions it may be wider still"
        )

    @property
    def mixing_doubt(self) -> str | None:
        assert self.chain is not None
        size = least_effective_size(self.theta, self._smoothed[0].exp(), self.chain)
        if size >= TRUST.enough_draws:
            return None
        return f"the server's sampler mixed slowly, and left one value {size:.0f} effective draws"

    @cached_property
    def signs(self) -> Signs:
        weights = self._smoothed[0].exp()
        sd = (weights @ (self.theta - weights @ self.theta).square()).sqrt()
        chain = torch.arange(len(weights)) if self.chain is None else self.chain
        return Signs(
            dim=self.guide.dim,
            is_direct=self.chain is None,
            draws=len(weights),
            size=self.size,
            least_size=least_effective_size(self.theta, weights, chain),
            pareto_k=self.pareto_k,
            heaviest=float(self.ratios.softmax(0).max()),
            widening=float((sd / self.guide.scale).max()),
        )

    @cached_property
    def doubt(self) -> str | None:
        of_proposal = self.coverage_doubt if self.chain is None else self.mixing_doubt
        return self.weights_doubt or of_proposal

    def corrected(self, varying: float, constant: float) -> Corrected:
        """The arguments are the errors of integrals over local sites, as in `Marginal.error`."""
        doubt = self.doubt
        if doubt is None and varying > TRUST.integral_error:
            doubt = (
                f"the integrals over local sites did not settle (their error is about "
                f"{varying:.1f} nats), so those sites are far from Gaussian given the shared ones"
            )
        kept = self._smoothed[0].isfinite()
        theta = self.theta[kept]
        log_weights = self._smoothed[0][kept]
        log_ratios = log_ratios_to_guide(self.guide, theta, self.log_joint[kept])
        mean = float(log_weights.exp() @ log_ratios)
        misfit = float(log_weights.exp() @ (log_ratios - mean).square()) ** 0.5
        exact = self.size >= TRUST.usable_draws and misfit < TRUST.negligible_misfit / 3
        value, error = evidence(self.ratios)
        error = math.hypot(error, self.proposal_error)
        if exact:  # these then give a far better estimate than ratios to a Student-t
            value = mean - misfit**2 / 2
            error = misfit / math.sqrt(self.size / 2) + 1e-9
        weighted = not exact and self.size >= TRUST.usable_draws
        return Corrected(
            theta if weighted else None,
            log_weights if weighted else None,
            value,
            math.hypot(error, constant),
            self.size,
            self.pareto_k,
            doubt,
            self.chain[kept] if weighted and self.chain is not None else None,
        )
