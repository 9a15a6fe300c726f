"""When the default schedule has converged, and when it gives up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pyrofed.gaussians.families import FullGaussian, Gaussian
from pyrofed.methods.protocol import JointAtDraws, Outcome, Server
from pyrofed.solvers.search import Search


@dataclass(frozen=True)
class StoppingRule:
    """Steps are in posterior standard deviations, and the objective is in nats."""

    #: A fit has converged once the step that remains is shorter.
    tolerance: float
    #: It has also converged if this many rounds gained less than the tolerance's square, which is
    #: about what so short a step would gain, while the step that remains is below a floor.
    patience: int
    #: After this many rounds a search is creeping along a valley, where a gain as large as the
    #: tolerance itself changes no interval.
    long_search: float
    #: At a kink, such as a Laplace prior's, the estimated step does not shrink below a floor.
    floor: float = 0.5
    #: Numerical integrals over local sites add their own noise to it.
    floor_with_integrals: float = 2.0
    #: Every coordinate adds noise, so the floor rises with the root of the dimension.
    floor_per_root_dim: float = 0.1
    #: No parameter of a proper posterior has a standard deviation this large.
    unbounded_scale: float = 1e18
    #: Each of these rounds shrinks the Gaussian a hundredfold, in search of a finite objective.
    rounds_to_become_finite: int = 5

    @classmethod
    def of(cls, family: type[Gaussian], tolerance: float) -> StoppingRule:
        if family is FullGaussian:
            return cls(tolerance, patience=3, long_search=12)
        # L-BFGS needs many rounds to learn the correlations, and may gain little meanwhile.
        return cls(tolerance, patience=15, long_search=math.inf)

    def outcome(
        self,
        server: Server,
        search: Search,
        objectives: Sequence[float],
        joint: JointAtDraws | None,
    ) -> Outcome:
        """``objectives`` has the best value after each round."""
        is_first = len(objectives) == 1  # the only Gaussian evaluated so far is the ball
        if not is_first and search.remaining <= self.tolerance:  # so short a step needs no check
            return Outcome(search.candidate, converged=True, joint=joint)
        if self.is_at_floor(search, objectives, server.integrates):
            return Outcome(search.best, converged=True, joint=joint)
        failure = self._failure(server, search, len(objectives))
        return Outcome(search.candidate if is_first else search.best, failure=failure)

    def is_at_floor(self, search: Search, objectives: Sequence[float], integrates: bool) -> bool:
        """Whether the objective has stopped falling, with a gradient that is small but not zero."""
        earlier = min(objectives[: -self.patience], default=math.inf)
        gain = earlier - min(objectives[-self.patience :])
        negligible = self.tolerance if len(objectives) > self.long_search else self.tolerance**2
        floor = self.floor_with_integrals if integrates else self.floor
        floor += self.floor_per_root_dim * math.sqrt(search.best.dim)
        return bool((gain < negligible or search.stalled) and search.remaining < floor)

    def _failure(self, server: Server, search: Search, rounds: int) -> str | None:
        if search.best.scale.max() > self.unbounded_scale:
            site = server.prior.shared.site_at(int(search.best.scale.argmax()))
            return (
                f"the spread of site {site!r} grows without bound, so the posterior is improper. "
                "Give that site a proper prior"
            )
        if search.stalled:
            return (
                "no step improves the objective any more. The posterior may be improper, or the "
                "log density may jump or be infinite for some values of the latent sites"
            )
        if not search.objective.value.isfinite() and rounds > self.rounds_to_become_finite:
            return "the log density is not finite anywhere near the start"
        return None
