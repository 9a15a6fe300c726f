"""What importance weights say: the corrected posterior, its evidence, and how far to trust them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from pyrofed.gaussians.families import FullGaussian
from pyrofed.io.records import record
from pyrofed.solvers.psis import PARETO_LIMIT, effective_size, smooth

#: A Gaussian whose log density is off by less (as a standard deviation, in nats) has quantiles
#: within the Monte Carlo error that weighted draws would bring.
NEGLIGIBLE_MISFIT = 0.06
#: The fewest effective draws, and the least share of all draws, that count as right.
ENOUGH = 400
EFFICIENCY = 0.04
#: With fewer effective draws the Gaussian is the better answer.
USABLE = 50
FEW_DIMENSIONS = 15
WIDENING = 1.25
#: Integrals whose error varies by more nats than this can bias a posterior noticeably.
INTEGRAL_LIMIT = 0.3


@record("Corrected")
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


def gaps(guide: FullGaussian, theta: Tensor, log_joint: Tensor) -> Tensor:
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

    @cached_property
    def _smoothed(self) -> tuple[Tensor, Tensor]:
        return smooth(self.ratios)

    @cached_property
    def size(self) -> float:
        return float(effective_size(self._smoothed[0]).nan_to_num(0.0))

    @property
    def pareto_k(self) -> float:
        return float(self._smoothed[1])

    @property
    def weights_doubt(self) -> str | None:
        """What is wrong with the weights, which more draws might mend."""
        # Pareto k misfires on nearly equal weights, so a small largest weight overrules it.
        heavy = self.pareto_k > PARETO_LIMIT and self.ratios.softmax(0).max() > 0.004
        if self.size >= max(ENOUGH, EFFICIENCY * len(self.theta)) and not heavy:
            return None
        return (
            f"the importance weights stayed poor ({self.size:.0f} effective draws, Pareto k "
            f"{self.pareto_k:.2f}), so it is far from Gaussian. Look for several modes, or for a "
            "funnel that a non-centred form or `local` would remove"
        )

    @property
    def reach_doubt(self) -> str | None:
        """Weights cannot show a region that no draw has reached.

        In a few dimensions the proposal follows a funnel or a ridge to its end. In many it
        cannot, and the sign of one is a posterior that is much wider than the Gaussian.
        """
        weights = self._smoothed[0].exp()
        sd = (weights @ (self.theta - weights @ self.theta).square()).sqrt()
        widening = float((sd / self.guide.scale).max())
        if (
            self.guide.dim <= FEW_DIMENSIONS
            or widening < WIDENING
            or self.size > len(self.theta) / 2
        ):
            return None
        return (
            f"the importance weights find it {widening:.1f} times as wide as the Gaussian, and in "
            f"{self.guide.dim} dimensions it may be wider still. Look for a funnel or a curved "
            "ridge that another form of a hierarchy, centred or not, would remove"
        )

    def corrected(self, varying: float, constant: float) -> Corrected:
        """The arguments are the errors of integrals over local sites, as in `Marginal.error`."""
        doubt = self.weights_doubt or self.reach_doubt
        if doubt is None and varying > INTEGRAL_LIMIT:
            doubt = (
                f"the integrals over local sites did not settle (their error is about "
                f"{varying:.1f} nats), so those sites are far from Gaussian given the shared ones"
            )
        kept = self._smoothed[0].isfinite()
        theta, log_weights = self.theta[kept], self._smoothed[0][kept]
        gap = gaps(self.guide, theta, self.log_joint[kept])
        mean = float(log_weights.exp() @ gap)
        misfit = float(log_weights.exp() @ (gap - mean).square()) ** 0.5
        exact = self.size >= USABLE and misfit < NEGLIGIBLE_MISFIT / 3
        value, error = evidence(self.ratios)
        if exact:  # the gaps then give a far better estimate than ratios to a Student-t
            value, error = mean - misfit**2 / 2, misfit / math.sqrt(self.size / 2) + 1e-9
        weighted = not exact and self.size >= USABLE
        return Corrected(
            theta if weighted else None,
            log_weights if weighted else None,
            value,
            math.hypot(error, constant),
            self.size,
            self.pareto_k,
            doubt,
        )
