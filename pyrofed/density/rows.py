"""Which arguments hold rows, and whether the model treats rows independently."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrofed.density.data import Bound
from pyrofed.density.program import Chooser, Program, Sites, total, with_role
from pyrofed.density.sites import Role
from pyrofed.errors import ModelError
from pyrofed.gaussians.noise import permutation

#: The split test reads at most this many rows, on at most this many clients of one model.
TESTED_ROWS = 2000
TESTED_CLIENTS = 3


@dataclass(frozen=True)
class Rows:
    #: Tensor arguments whose first axis runs over rows.
    arguments: tuple[str, ...] = ()
    #: Integer arguments that equal the number of rows.
    counts: tuple[str, ...] = ()
    #: Site → the axis of its terms that runs over rows. None if rows cannot be padded or split.
    axes: dict[str, int] | None = None

    def count(self, bound: Bound) -> int:
        return len(bound.arguments[self.arguments[0]]) if self.arguments else 1

    def take(self, bound: Bound, index: Tensor) -> Bound:
        taken = {key: bound.arguments[key][index] for key in self.arguments}
        return bound.given({**taken, **dict.fromkeys(self.counts, len(index))})


def guess_rows(cohort: Sequence[Bound], sites: Sites) -> Rows:
    """Rows are the arguments that are as long as the first client's observations everywhere."""
    by_lengths = defaultdict(list)
    for key, tensor in cohort[0].tensors.items():
        if tensor.dim():
            by_lengths[tuple(len(bound.arguments[key]) for bound in cohort)].append(key)
    if not by_lengths:
        return Rows()
    observed = {n for site in with_role(sites, Role.OBSERVED).values() for n in site.value.shape}
    lengths = max(by_lengths, key=lambda ns: (ns[0] in observed, len(set(ns)) > 1, ns[0]))
    counts = [
        key
        for key, value in cohort[0].arguments.items()
        if type(value) is int and tuple(bound.arguments[key] for bound in cohort) == lengths
    ]
    return Rows(tuple(by_lengths[lengths]), tuple(counts))


def verify_rows(
    rows: Rows, cohort: Sequence[Bound], program: Program, points: Sequence[Chooser], coupled: bool
) -> Rows:
    """Test a guess on the first clients, and refuse coupled rows unless the user allows them.

    A model that fails on other selections of rows has rows that we do not understand. It
    is left whole, and so is one whose rows are coupled.
    """
    if not rows.arguments:
        return rows
    verdicts = []
    for bound in cohort[:TESTED_CLIENTS]:
        test = _SplitTest(rows, bound, program.unsummed)
        try:
            axes = test.axes(points[0])
        except ModelError:
            raise
        except Exception:
            return Rows()
        culprit = test.coupled_site(points, axes or {})
        if culprit is not None and not coupled:
            raise ModelError(
                f"Site {culprit!r} on {bound.owner} couples the rows: a row's likelihood depends "
                "on which other rows the client holds, so the fit would differ from the pooled "
                "one. If the model standardises its inputs, do that beforehand with pooled "
                "figures from `pyrofed.describe`. If it is meant, as in a time series, pass "
                "`coupled_rows=True`."
            )
        verdicts.append(axes if culprit is None else None)
    return replace(rows, axes=verdicts[0] if all(v == verdicts[0] for v in verdicts) else None)


class _SplitTest:
    """Adding the same few rows must add the same log likelihood, whatever is there already."""

    def __init__(self, rows: Rows, bound: Bound, program: Program) -> None:
        self.rows, self.bound, self.program = rows, bound, program
        count = rows.count(bound)
        shuffled = permutation(count, seed=0)
        self.whole = torch.arange(count)
        self.extra = shuffled[:5]
        most = self.whole[:TESTED_ROWS]
        # Repeating one row moves any mean or spread, and keeps every group present.
        skewed = torch.cat([most, shuffled[-1:].repeat(len(most))])
        self.bases = [most, skewed, shuffled[-2:] if count > 2 else shuffled[-1:]]

    def run(self, index: Tensor, point: Chooser) -> Sites:
        return self.program.run(self.rows.take(self.bound, index), point)

    def axes(self, point: Chooser) -> dict[str, int] | None:
        before = self.run(self.whole, point)
        after = self.run(torch.cat([self.whole, self.extra]), point)
        for name, site in with_role(after, Role.SHARED).items():
            if name not in before or before[name].value.shape != site.value.shape:
                raise per_row_error(name, self.bound.owner)
        if before.keys() != after.keys():
            return None
        axes = {}
        for name, site in with_role(after, Role.OBSERVED, Role.LOCAL, Role.SUMMED).items():
            old, new = before[name].log_density().shape, site.log_density().shape
            grown = [axis for axis in range(-len(old), 0) if old[axis] != new[axis]]
            if len(old) != len(new) or len(grown) > 1:
                return None
            if grown and old[grown[0]] != len(self.whole):
                return None
            axes.update(dict.fromkeys([name], *grown) if grown else {})
        return axes

    def coupled_site(self, points: Sequence[Chooser], axes: dict[str, int]) -> str | None:
        first = self._increments(points[0], axes)
        if _spread(first) is None:
            return None
        # A constant, such as a binomial coefficient, changes no posterior.
        second = self._increments(points[1], axes)
        return _spread(
            [
                ({name: a[name] - b[name] for name in a}, size + other)
                for (a, size), (b, other) in zip(first, second, strict=False)
            ]
        )

    def _increments(
        self, point: Chooser, axes: dict[str, int]
    ) -> list[tuple[dict[str, float], float]]:
        """For each base that runs: what the extra rows add to each site, and the terms' size."""
        found = []
        for base in self.bases:
            try:
                old = self._sums(base, point, axes)
                new = self._sums(torch.cat([base, self.extra]), point, axes)
            except Exception:
                continue
            added = {name: value - old.get(name, 0.0) for name, value in new.items()}
            found.append((added, sum(map(abs, new.values()))))
        return found

    def _sums(self, index: Tensor, point: Chooser, axes: dict[str, int]) -> dict[str, float]:
        return {
            name: float(total([site.log_density()]))
            for name, site in self.run(index, point).items()
            if site.role is Role.OBSERVED or name in axes
        }


def _spread(increments: list[tuple[dict[str, float], float]]) -> str | None:
    """The site most to blame, if the increments differ by more than rounding."""
    for added, size in increments[1:]:
        reference, other = increments[0]
        if not abs(sum(added.values()) - sum(reference.values())) <= 1e-12 * (1 + size + other):
            return max(added, key=lambda name: abs(added[name] - reference.get(name, 0.0)))
    return None


def per_row_error(name: str, owner: str) -> ModelError:
    return ModelError(
        f"Site {name!r} has a value for each row of {owner}, so it cannot be shared. If it is an "
        f"outcome, put it in the client's data. If it is a latent of each row, pass "
        f"`local=[{name!r}]`. If its size only happens to follow the data, pass that size in "
        "`constants`. A `PyroSample` first read inside a plate also gets a value for each row."
    )
