"""What keeps a figure that a study's site works out from resting on single rows.

The census vouches for the rows as they are. A coordinator's ``at`` makes other rows, and can name
one patient's effect, so those need checks of their own.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from pyrofed.dictionary.entries import Binary, Entry, Levels
from pyrofed.disclosure.census import is_few
from pyrofed.errors import SiteError
from pyrofed.gaussians.noise import derive_seed, normals
from pyrofed.model.forward.simulation import Simulation, Values
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.batch import gradient
from pyrofed.model.runs.program import Program, Sites, at, free_values, near_centre, with_role
from pyrofed.model.runs.sites import Role
from pyrofed.results.averages.expectations import Expectations, joined, over_rows

#: A sum is rounded to this share of the standard deviation among its rows.
ROW_PRECISION = 2.0**-3
#: Rows that agree to this share of their size are taken to be the same, and a sum is no finer.
SAME_ROWS = 2.0**-24
#: A value this many sds from a column's mean is far, and its sums are looked at more closely.
FAR = 10.0
#: The relative change of the latents by which each row's part in a sum is measured.
NUDGE = 1e-6
#: Setting columns may leave a sum on few rows only if the real ones gave under this many times as
#: many. So a small site whose own rows are uneven is not refused.
CONCENTRATION = 4.0
#: Rows are counted in this many bundles, which is over twice any `min_cell`.
BUNDLES = 64


def few_rows(problem: str) -> SiteError:
    return SiteError(
        f"This site declines. {problem} To consent, put this in the site's rules:\nmin_cell = 0",
        "few-rows-in-question",
    )


def is_far(values: Tensor, column: Tensor, entry: Entry | None) -> bool:
    """Whether a setting could turn a slope into a threshold. No level can, nor a zero or a one."""
    if isinstance(entry, Binary | Levels):
        return not torch.isin(values, torch.arange(len(entry.levels))).all()
    present = column[~column.isnan()]
    is_near = (values - present.mean()).abs() <= FAR * present.std(correction=0)
    return not (is_near | (values == 0) | (values == 1)).all()


class GuardedSums:
    """The sums of `Expectations`, rounded, and refused where they would show a few rows."""

    def __init__(self, expectations: Expectations, min_cell: int, has_far_values: bool) -> None:
        self._own = expectations
        self._min_cell = min_cell
        if any(outcome.axis is None for outcome in expectations.outcomes.values()):
            raise few_rows("One of the model's outcomes is a single observation.")
        self._real = self._rows_behind(expectations.real) if has_far_values else None
        self._reach = LocalReach(expectations.context.program, expectations.bound)

    def sums(self, simulation: Simulation) -> Values:
        self._require_own_effects(simulation.bound)
        if self._real is not None:
            self._require_spread(simulation, self._real)
        return joined([self._rounded(rows) for rows in self._own.by_row(simulation)])

    def _rounded(self, rows: Values) -> Values:
        sums = self._own.sums(rows)
        for name, values in rows.items():
            spread, floor = _spread(values, self._own.outcomes[name].weights_like(values[0]))
            step = torch.maximum(ROW_PRECISION * spread, floor).log2().floor().exp2()
            sums[name] = torch.where(step > 0, (sums[name] / step).round() * step, sums[name])
        return sums

    def _rows_behind(self, simulation: Simulation) -> Values:
        """For each draw, the rows on which a sum turns. Infinite if all rows are the same."""
        own = self._own
        nudged = replace(simulation, known=lambda draws: _nudged(simulation.known(draws)))
        parts = []
        for rows, moved in zip(own.by_row(simulation), own.by_row(nudged), strict=True):
            sizes = {}
            for name, values in rows.items():
                weights = own.outcomes[name].weights_like(values[0])
                spread, floor = _spread(values, weights)
                size = _effective_rows((moved[name] - values) * weights)
                sizes[name] = torch.where(spread > floor, size, torch.inf)
            parts.append(sizes)
        return joined(parts)

    def _require_spread(self, simulation: Simulation, real: Values) -> None:
        for name, size in self._rows_behind(simulation).items():
            if (size < (real[name] / CONCENTRATION).clamp(max=self._min_cell)).any():
                raise few_rows(
                    f"With values in `at` so far from its own, the average of {name!r} would turn "
                    f"on fewer than {self._min_cell} rows."
                )

    def _require_own_effects(self, changed: Bound) -> None:
        """Setting a patient's number in every row would give that patient's effect."""
        few = self._reach.few(self._min_cell)
        if not any(mask.any() for mask in few.values()):
            return
        after = LocalReach(self._reach.program, changed)
        most = max(self._min_cell, min(BUNDLES, self._own.real.rows) / 2)
        for name, mask in few.items():
            if (after.bundles[name][mask] >= most).any():
                raise few_rows(
                    f"The values in `at` would give most rows a value of the local site {name!r} "
                    f"that rests on fewer than {self._min_cell} of them."
                )


def _nudged(known: Values) -> Values:
    return {
        name: values * (1 + NUDGE * normals(values.shape[1:], derive_seed("nudge", name)))
        if values.is_floating_point()
        else values
        for name, values in known.items()
    }


def _spread(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Of (draws, rows, ...): the sd among the rows, and the least difference that counts."""
    shares = (weights > 0) / (weights > 0).sum(0).clamp(min=1)
    mean = over_rows(values, shares)
    spread = over_rows((values - mean[:, None]).square_(), shares).sqrt()
    typical_weight = (weights * shares).sum(0)
    return spread * typical_weight, SAME_ROWS * mean.abs() * typical_weight


def _effective_rows(changes: Tensor) -> Tensor:
    """As many rows as would make up the whole change in equal parts. Zero if none changes."""
    relative = changes.abs() / changes.abs().amax(1, keepdim=True)
    return (relative.sum(1).square() / relative.square().sum(1)).nan_to_num(0.0)


class LocalReach:
    """On how many of a client's rows each value of its continuous local sites bears."""

    def __init__(self, program: Program, bound: Bound) -> None:
        self.program = program.unsummed
        # So near the prior's centre, no raw predictor saturates a link.
        choose = near_centre(1e-5, seed=0)
        start = free_values(self.program.run(bound, choose), Role.LOCAL) if program.local else {}
        self.point = {name: value.detach().requires_grad_() for name, value in start.items()}
        self.sites: Sites = self.program.run(bound, at(self.point, choose)) if start else {}
        #: Local site → for each of its values, the `BUNDLES` of terms that depend on it.
        self.bundles = {name: torch.zeros(value.shape) for name, value in start.items()}
        for bundle in self._bundles():
            for name, value in self.point.items():
                self.bundles[name] += gradient(bundle, value, keep=True) != 0

    def few(self, min_cell: int) -> Values:
        return {name: is_few(counts, min_cell) for name, counts in self.bundles.items()}

    def _bundles(self) -> list[Tensor]:
        """Terms of one shape belong to the same rows. Random weights keep them from cancelling."""
        total = torch.zeros(BUNDLES)
        for name, site in with_role(self.sites, Role.OBSERVED).items():
            terms = site.log_density()
            terms = terms * normals(terms.shape, derive_seed("bundle", name))
            if terms.dim():
                rows = terms.movedim(terms.shape.index(max(terms.shape)), 0)
                by_row = rows.reshape(len(rows), -1).sum(1)
                total = total.index_add(0, torch.arange(len(rows)) % BUNDLES, by_row)
        return list(total) if total.requires_grad else []
