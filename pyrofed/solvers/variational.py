"""The variational subproblem that clients and the server both solve, and its fixed draws."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from pyrofed.gaussians.families import FullGaussian, Gaussian, Natural
from pyrofed.gaussians.noise import Noise, compact_normals, derive_seed
from pyrofed.solvers.expectation import Expectation, Loss, at_mean, expect, of_quadratic
from pyrofed.solvers.search import Search, minimise
from pyrofed.support.limits import WIDE

#: Up to this dimension every guide has enough draws to be exact for a quadratic loss. Above it,
#: guides without correlation use a fixed number.
MAX_EXACT_DIM = 256
FIXED_DRAWS = 128
LEAST_DRAWS = 32
DRAWS_PER_DIM = 4
#: A search that ends further from stationary, in standard deviations, has not met a minimum.
UNSOLVED = 0.5
#: L-BFGS is allowed this many steps for each that Newton's method is.
LBFGS_STEPS = 5


def draw_count(dim: int, is_full: bool, rough: bool = False) -> int:
    """``rough`` halves them, unless they are already the fewest that are exact for a quadratic."""
    if is_full and dim > WIDE:
        return 2 * dim
    is_exact = is_full or dim <= MAX_EXACT_DIM
    count = max(LEAST_DRAWS, DRAWS_PER_DIM * dim) if is_exact else FIXED_DRAWS
    return count // 2 if rough else count


def noise_for(q: Gaussian, seed: int, rough: bool = False) -> Noise:
    """The antithetic standard normal draws behind every expectation of a fit."""
    count = draw_count(q.dim, isinstance(q, FullGaussian), rough)
    return compact_normals(count, q.dim, derive_seed(seed, "expectations"))


@dataclass(frozen=True)
class Solution:
    """Where the search for a `Subproblem`'s minimum ended."""

    search: Search
    base: Natural

    @property
    def gaussian(self) -> Gaussian:
        return self.search.best

    @property
    def is_minimum(self) -> Tensor:
        return self.search.remaining < UNSOLVED

    def loss_expectation(self) -> Expectation:
        """The weighted loss's own part of the objective there."""
        rest = self.search.objective + of_quadratic(self.base, self.gaussian) * -1
        return replace(rest, value=rest.value + self.gaussian.entropy)


#: A `Subproblem`'s weight and base → its solution, for a loss that the solver holds.
Solver = Callable[[float, Natural], Solution]


@dataclass(frozen=True)
class Subproblem:
    """Minimise  weight E[loss] − E⟨base, T⟩ − entropy,  or with ``point`` the same at the mean."""

    loss: Loss
    weight: float
    base: Natural
    noise: Noise
    point: bool = False
    #: A faster way to `of_loss`, which may give up and return None.
    shortcut: Callable[[Any, Tensor | None], Expectation | None] | None = None

    def of_loss(self, q: Gaussian, active: Tensor | None = None) -> Expectation:
        found = self.shortcut(q, active) if self.shortcut else None
        return found or (at_mean if self.point else expect)(self.loss, q, self.noise, active)

    def solve(
        self, start: Gaussian, tolerance: float, max_steps: int, known: Expectation | None = None
    ) -> Solution:
        """``known`` is `of_loss` at the start, if the caller has it already."""

        def objective(q: Gaussian, of_loss: Expectation) -> Expectation:
            return of_loss * self.weight + of_quadratic(self.base, q, self.point)

        search = Search.start(start, self.point)
        if known is not None:
            search = search.advance(objective(start, known))
        steps = max_steps if isinstance(start, FullGaussian) else max_steps * LBFGS_STEPS
        search = minimise(
            lambda q, active: objective(q, self.of_loss(q, active)), search, tolerance, steps
        )
        return Solution(search, self.base)
