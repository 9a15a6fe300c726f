"""Whether a model treats rows independently, tested by running it on other selections of them.

If rows are independent, adding some must change the log likelihood by the same amount whichever
other rows there are. A model that centres its inputs, or uses a lag, fails that test.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, tee

import torch
from torch import Tensor

from pyrofed.errors import ModelError
from pyrofed.gaussians.noise import permutation
from pyrofed.model.runs.program import Chooser, Program, Sites, with_role
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation.selections import Selection

#: One test adds many copies of a single row. Three for each row halve a standard deviation, which
#: exposes a model that uses one. In a large table, far fewer move a threshold past some row.
COPIES_PER_ROW = 3
MOST_COPIES = 2000
#: Rounding, as a share of the terms' size. Even one row's term varies with its place in a matrix.
ROUNDING = 1e-11

#: The rows before and after a change.
Trial = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class SiteSums:
    """A number for each site, and the size of the terms that were added to make them."""

    by_site: dict[str, float]
    size: float

    @staticmethod
    def of(sites: Sites, also: Collection[str] = (), but: Collection[str] = ()) -> SiteSums:
        terms = {
            # An impossible value of a discrete site says nothing about the other rows.
            name: site.log_density().nan_to_num(0.0, 0.0, 0.0)
            for name, site in sites.items()
            if (site.role is Role.OBSERVED or name in also) and name not in but
        }
        size = sum(float(term.abs().sum()) for term in terms.values())
        return SiteSums({name: float(term.sum()) for name, term in terms.items()}, size)

    def __sub__(self, other: SiteSums) -> SiteSums:
        names = self.by_site | other.by_site
        by_site = {n: self.by_site.get(n, 0.0) - other.by_site.get(n, 0.0) for n in names}
        return SiteSums(by_site, self.size + other.size)

    @property
    def vanishes(self) -> bool:
        return abs(sum(self.by_site.values())) <= ROUNDING * (1 + self.size)


@dataclass(frozen=True, eq=False)
class CouplingTrials:
    selection: Selection
    program: Program
    points: Sequence[Chooser]

    @property
    def whole(self) -> Tensor:
        return torch.arange(self.selection.count)

    def axes(self) -> dict[str, int] | None:
        """Site → the one axis of its terms that grows with the rows, if all sites are so simple."""
        whole = self.whole
        before, after = (self._sites(index) for index in (whole, torch.cat([whole, whole])))
        for name, site in with_role(after, Role.SHARED).items():
            if name not in before or before[name].value.shape != site.value.shape:
                raise _per_row_error(name, self.selection.bound.owner)
        if before.keys() != after.keys():
            return None
        axes = {}
        for name, site in with_role(after, Role.OBSERVED, Role.LOCAL, Role.SUMMED).items():
            old = before[name].log_density().shape
            new = site.log_density().shape
            if len(old) != len(new):
                return None
            for axis in (axis for axis in range(-len(old), 0) if old[axis] != new[axis]):
                if name in axes or old[axis] != len(whole):
                    return None
                axes[name] = axis
        return axes

    def by_adding(self, per_row: Collection[str]) -> ModelError | None:
        """Test whether all the rows add the same amount to very different sets of other rows."""
        whole = self.whole
        one, other = self._unlike_rows()
        copies = other.repeat(min(COPIES_PER_ROW * len(whole), MOST_COPIES))
        # The first two bases differ in their first, last, least and greatest values, which shows
        # a lag or a rescaling. The last two keep every group present.
        bases = [one.repeat(2), copies, torch.cat([whole, copies]), whole]
        return self._compare(((b, torch.cat([b, whole])) for b in bases), per_row, ())

    def _unlike_rows(self) -> tuple[Tensor, Tensor]:
        """A row at random, and one that differs from it in as many values as any."""
        shuffled = permutation(self.selection.count, seed=0).flip(0)
        differences = torch.zeros(len(shuffled))
        for tensor in self.selection.bound.tensors.values():
            if tensor.shape[:1] == shuffled.shape and tensor.layout is torch.strided:
                differences += (tensor != tensor[shuffled[0]]).reshape(len(tensor), -1).sum(1)
        others = shuffled.roll(-1)
        return shuffled[0], others[differences[others].argmax()]

    def by_swapping(self) -> ModelError | None:
        """For a model with a fixed number of rows: replace some of them with copies of one."""
        whole = self.whole
        head, tail = whole.tensor_split(2)
        bases = (head, torch.full_like(head, len(whole) - 1))
        trials = [(torch.cat([b, tail]), torch.cat([b, torch.zeros_like(tail)])) for b in bases]
        # For a site without a term for each of them, these are parts of one observation, not rows.
        observed = with_role(self.program.run(self.selection.bound, self.points[0]), Role.OBSERVED)
        joint = [name for name, site in observed.items() if len(whole) not in site.log_prob().shape]
        return self._compare(trials, (), joint)

    def _compare(
        self, trials: Iterable[Trial], also: Collection[str], but: Collection[str]
    ) -> ModelError | None:
        """An error for the site most to blame, if the first two trials that run disagree.

        The terms compared are the observed sites', with those in ``also`` and without ``but``.
        """
        gaps: list[SiteSums] = []
        for point, own in zip(self.points, tee(trials, len(self.points)), strict=True):
            changes = list(islice(self._changes(own, point, also, but), 2))
            if len(changes) < 2:
                return None
            gap = changes[0] - changes[1]
            if gap.vanishes:
                return None
            gaps.append(gap)
        # A constant gap, such as a binomial coefficient makes, changes no posterior.
        moving = gaps[0] - gaps[1]
        if moving.vanishes:
            return None
        name = max(moving.by_site, key=lambda name: abs(moving.by_site[name]))
        error = _scaled_error if self._is_scaled_by_count(name) else _coupled_error
        return error(name, self.selection.bound.owner)

    def _changes(
        self, trials: Iterable[Trial], point: Chooser, also: Collection[str], but: Collection[str]
    ) -> Iterator[SiteSums]:
        def sums(index: Tensor) -> SiteSums:
            with self.selection.run(self.program, index, point) as sites:
                return SiteSums.of(sites, also, but)

        for before, after in trials:
            with suppress(Exception):  # a model may fail on odd rows, and the next trial serves
                yield sums(after) - sums(before)

    def _is_scaled_by_count(self, name: str) -> bool:
        with suppress(Exception):  # this only chooses between two messages
            once, twice = (self._sites(self.whole.repeat(n))[name].scale() for n in (1, 2))
            return math.isclose(float(once), 2 * float(twice))
        return False

    def _sites(self, index: Tensor) -> Sites:
        with self.selection.run(self.program, index, self.points[0]) as sites:
            return sites


def _coupled_error(name: str, owner: str) -> ModelError:
    return ModelError(
        f"Site {name!r} on {owner} couples the rows: a row's likelihood depends on which other "
        "rows the client holds, so the fit would differ from the pooled one. If the model "
        "standardises, imputes or filters its inputs, do that with pooled figures from "
        "`pyrofed.describe`. If each client is meant to be one independent unit, such as one time "
        "series, pass `coupled_rows=True`. A lookup table belongs in `constants`."
    )


def _scaled_error(name: str, owner: str) -> ModelError:
    return ModelError(
        f"Site {name!r} on {owner} has a scale that is divided by the number of rows, which "
        "couples the rows: each client would count as much as all the pooled data. Remove that "
        "`poutine.scale`. Every row counts once, and pyrofed scales its own minibatches."
    )


def _per_row_error(name: str, owner: str) -> ModelError:
    return ModelError(
        f"Site {name!r} has a value for each row of {owner}, so it cannot be shared. If it is an "
        f"outcome, put it in the client's data. If it is a latent of each row, pass "
        f"`local=[{name!r}]`. If its size only happens to follow the data, pass that size in "
        "`constants`. A `PyroSample` first read inside a plate also gets a value for each row."
    )
