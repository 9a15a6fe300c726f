"""The settings of Bayesian-ADMM and of the methods that are special cases of it."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal

from pyrofed.errors import require, require_positive
from pyrofed.gaussians.families import FAMILIES, DiagonalGaussian, FullGaussian, Gaussian, Natural
from pyrofed.io.records import encodable
from pyrofed.methods.bayes_admm.bayes_admm import Iteration
from pyrofed.methods.bayes_admm.drift import flat_values
from pyrofed.methods.bayes_admm.early_stop import Handover, Settling
from pyrofed.methods.bayes_admm.modes.need import needs_search
from pyrofed.methods.bayes_admm.multi_start import MULTI_START_REQUESTS, MultiStart, can_search
from pyrofed.methods.bayes_admm.natural_gradient import (
    REACH,
    NaturalGradientVI,
    SearchMemory,
    continue_from,
    convex_gap,
)
from pyrofed.methods.bayes_admm.plateau import PlateauTest
from pyrofed.methods.bayes_admm.rounds import Round
from pyrofed.methods.bayes_admm.schedule import FixedPenalty, PenaltySchedule
from pyrofed.methods.correction.importance import Correction
from pyrofed.methods.memory_estimate import (
    MemoryEstimate,
    of_correction,
    of_draws,
    of_evaluations,
    of_search,
)
from pyrofed.methods.protocol import Progress, Server
from pyrofed.methods.stages import Method, Rounds, Stage
from pyrofed.methods.start_search import ServerStep, StartProposal, StartSearch
from pyrofed.solvers.variational import Solution, draw_count
from pyrofed.support.limits import ALL_ROWS, FULL_GUIDE, WIDE

Guide = Literal["auto", "full", "diagonal", "isotropic"]


@dataclass(frozen=True)
class Effort:
    #: The default, in posterior standard deviations.
    tolerance: float
    max_rounds: int


#: A full guide's natural-gradient step is Newton's, so its length is the distance that is left.
NEWTON = Effort(tolerance=0.05, max_rounds=300)
#: Any other step can be short while the optimum is still far away.
GRADUAL = Effort(tolerance=0.002, max_rounds=1000)


@encodable("BayesADMM")
@dataclass(frozen=True)
class BayesADMM(Method):
    """Bayesian-ADMM (Möllenhoff et al., 2026): variational inference on data that is never pooled.

    The target is the Gaussian q, over the unconstrained shared sites, that minimises
    Σ_k E_q[ℓ_k] / τ + E_q[ℓ_0] − entropy(q), where ℓ_k is minus client k's log likelihood and
    ℓ_0 is minus the log prior.

    Args:
        guide: The family. "auto" is "full", which takes up to 6,144 shared values.
        rho: The penalty ρ on KL(client ‖ server). None starts at 1 and goes on by natural-gradient
            steps, which need no tuning. A number gives the paper's iteration exactly, which can
            break down.
        damping: γ, the step of the dual update. Only with ``rho``.
        server_weight: α, the weight of the duals against the clients' mean. The default is the
            paper's 1 / (1 + ρK). Only with ``rho``.
        temperature: τ. Only 1 targets the posterior.
        tolerance: Stop when the step that remains is shorter, in posterior standard deviations.
            By default, rounds that the correction follows stop as soon as it can take over.
        correct: Whether to correct a converged full guide by importance sampling.
    """

    guide: Guide = "auto"
    rho: float | None = None
    _: KW_ONLY
    damping: float = 1.0
    server_weight: float | None = None
    temperature: float = 1.0
    tolerance: float | None = None
    correct: bool = True

    point: ClassVar[bool] = False
    request_types: ClassVar = (Round, *MULTI_START_REQUESTS, StartProposal)

    def __post_init__(self) -> None:
        require(
            self.guide in ("auto", *FAMILIES),
            f"`guide` must be one of {['auto', *FAMILIES]}, not {self.guide!r}.",
        )
        for name, most in (("rho", math.inf), ("server_weight", 1), ("tolerance", math.inf)):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name), most)
        require_positive("damping", self.damping)
        require_positive("temperature", self.temperature)
        require(
            self.rho is not None or (self.damping == 1 and self.server_weight is None),
            "`damping` and `server_weight` belong to the fixed iteration: give `rho` as well.",
        )

    def family(self, dim: int) -> type[Gaussian]:
        if self.guide == "auto":  # beyond the limit, `start` refuses, but see `as_begun`
            return FAMILIES["full" if dim <= FULL_GUIDE.most else "diagonal"]
        return FAMILIES[self.guide]

    def as_begun(self, q: Gaussian) -> BayesADMM:
        """For a fit that has reached ``q``. In release 0.1.0, a wide one had a diagonal guide."""
        is_old = self.guide == "auto" and q.dim > WIDE and type(q) is DiagonalGaussian
        return replace(self, guide="diagonal") if is_old else self

    @property
    def memory(self) -> MemoryEstimate:
        limit = FULL_GUIDE if self.guide == "full" else ALL_ROWS
        return MemoryEstimate(limit, self._client_bytes, server_bytes=self._server_bytes)

    def _server_bytes(self, dim: int) -> int:
        is_full = self.family(dim) is FullGaussian
        return max(of_search(dim, is_full), of_correction(dim) if is_full and self.correct else 0)

    def _client_bytes(self, dim: int) -> tuple[int, int]:
        if any(self.schedule(dim).penalties):
            return of_draws(dim, self.family(dim) is FullGaussian)
        return of_evaluations(dim)

    @property
    def takes_few_rounds(self) -> bool:
        return self.rho is None and self.guide in ("auto", "full")

    def evaluations_per_round(self, dim: int) -> int:
        return draw_count(dim, self.family(dim) is FullGaussian)

    def temperature_for(self, rows: int, dim: int) -> float:
        return self.temperature

    def stages(self, rounds: int | None) -> list[Stage]:
        return [Rounds(rounds), Correction(self.family)] if self.correct else [Rounds(rounds)]

    def has_several_starts(self, dim: int) -> bool:
        return self._effort(dim) is NEWTON and can_search(dim)

    def _effort(self, dim: int) -> Effort:
        return NEWTON if self.rho is None and self.family(dim) is FullGaussian else GRADUAL

    def _is_wide(self, dim: int) -> bool:
        return dim > WIDE and self.family(dim) is FullGaussian

    def _iteration(self) -> Iteration:
        return Iteration(self.damping, self.server_weight, self.temperature)

    def _early_stop(self, server: Server) -> Handover | Settling | None:
        if self.tolerance is not None or self.family(server.dim) is not FullGaussian:
            return None
        if server.dim > WIDE:
            return Settling()
        return Handover(flat_values(server.prior)) if self.correct else None

    def schedule(self, dim: int, early_stop: Handover | Settling | None = None) -> PenaltySchedule:
        tolerance = self.tolerance or self._effort(dim).tolerance
        if self.rho is not None:
            return FixedPenalty(self._iteration(), self.family(dim), tolerance, (self.rho,))
        iteration = replace(
            self._iteration(),
            server_weight=1.0,
            gap=convex_gap,
            gap_with_integrals=partial(convex_gap, reach=REACH),
        )
        # A client that solves needs matrices of its own, for its Gaussian and its dual.
        penalties = (None,) if self._is_wide(dim) else (1.0, None)
        return NaturalGradientVI(iteration, self.family(dim), tolerance, penalties, early_stop)

    def max_rounds(self, server: Server) -> int:
        # A wide fit may have begun with a diagonal guide: see `as_begun`.
        return (GRADUAL if server.dim > WIDE else self._effort(server.dim)).max_rounds

    def start(self, server: Server) -> Progress:
        if self.guide == "auto":
            FULL_GUIDE.check(server.dim)
        first = self.schedule(server.dim).start(server)
        return MultiStart.start(server, first) if self.has_several_starts(server.dim) else first

    def start_from(self, server: Server, earlier: Progress) -> Progress | None:
        memory = earlier.memory
        # Other rows may favour another mode.
        is_searched = self.has_several_starts(server.dim) and needs_search(server.prior)
        if is_searched or not isinstance(memory, SearchMemory) or earlier.outcome.failure:
            return None
        q = earlier.outcome.gaussian  # a step that no round has checked can be far worse
        return continue_from(server, q, memory.prior) if q.dim == server.dim else None

    def server_step(self, server: Server, progress: Progress, total: Any) -> Progress:
        if (begun := self.as_begun(progress.outcome.gaussian)) is not self:
            return begun.server_step(server, progress, total)
        schedule = self.schedule(server.dim, self._early_stop(server))
        # Each wrapper passes an ordinary round straight on to the schedule.
        step: ServerStep = schedule.advance
        if self.has_several_starts(server.dim):
            step = MultiStart(step)
        step = PlateauTest(step)
        step = StartSearch(step, schedule.failed_start, schedule.start_at)
        return step(server, progress, total)


@encodable("PVI")
@dataclass(frozen=True)
class PVI(BayesADMM):
    """Partitioned variational inference: ρ = 1 and α = 1, with updates damped by ``damping``."""

    damping: float = 1.0
    _: KW_ONLY
    guide: Guide = "auto"
    rho: float | None = 1.0
    server_weight: float | None = 1.0
    correct: bool = False


@encodable("BregmanADMM")
@dataclass(frozen=True)
class BregmanADMM(BayesADMM):
    """Bregman-ADMM: the dual follows differences of E[T] instead of natural parameters."""

    rho: float | None = 1.0
    _: KW_ONLY
    guide: Guide = "auto"
    correct: bool = False

    def __post_init__(self) -> None:
        require_positive("rho", self.rho)
        super().__post_init__()

    def _iteration(self) -> Iteration:
        return replace(super()._iteration(), gap=_moment_gap)


def _moment_gap(local: Solution, shared: Gaussian) -> Natural:
    return local.gaussian.moments() - shared.moments()
