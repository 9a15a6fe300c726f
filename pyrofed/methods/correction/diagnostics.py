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
    #: Every value needs this many effective draws, in its bulk and in its tails. Draws of which the
    #: share below is effective need fewer, since they come close to the posterior as they are.
    enough_draws: int = 1000
    ample_share: float = 0.25
    #: Chains that leave some value under this share of the draws that their weights allow may not
    #: have reached a funnel's neck, and need the larger number below. Poor weights lower that share
    #: too, so it counts only where at least half of the draws are effective.
    mixed_share: float = 0.1
    enough_if_slow: int = 3500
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

    def doubt(self, signs: Signs) -> str | None:
        """Why weighted draws may be wrong. `python -m inference.flags` tries these thresholds."""
        enough = min(self.enough_draws, self.ample_share * signs.draws)
        has_heavy_tail = signs.pareto_k > PARETO_LIMIT and signs.heaviest > self.heavy_weight
        is_short = not signs.least_size >= enough
        share = signs.size / signs.draws
        is_slow = is_short and share >= self.ample_share
        mixed = min(self.enough_if_slow, self.mixed_share * signs.size)
        is_slow |= signs.least_size < mixed and share >= 1 / 2
        if is_slow and not signs.is_direct:
            return (
                f"the server's sampler mixed slowly, and left one value {signs.least_size:.0f} "
                "effective draws"
            )
        if is_short or has_heavy_tail:
            return (
                f"the importance weights stayed poor ({signs.least_size:.0f} effective draws for "
                f"one value, Pareto k {signs.pareto_k:.2f}). Look for values that the data leave "
                "almost free, and give those firmer priors"
            )
        # No weight can show a region that the draws missed. A wide posterior hints at one.
        is_wide = signs.dim > self.few_dimensions and signs.widening >= self.widening
        if signs.is_direct and is_wide and signs.size <= signs.draws / 2:
            return (
                f"the importance weights find it {signs.widening:.1f} times as wide as the "
                f"Gaussian, and in {signs.dim} dimensions it may be wider still"
            )
        return None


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

    @property
    def doubt(self) -> str | None:
        return TRUST.doubt(self.signs)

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
