"""The integral over the local sites of clients with many rows, taken on a stand-in for the rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from pyrofed.io.records import T, choose, map_tensors
from pyrofed.model.marginal.forest import Forest, trivial_forest
from pyrofed.model.marginal.marginal import Marginal
from pyrofed.model.marginal.modes import Conditional, Joint, find_modes, of_draws
from pyrofed.model.marginal.quadrature import integrate
from pyrofed.model.marginal.quadrature_rules import rules_by_size
from pyrofed.model.marginal.stand_in_checks import draws_compared, in_a_round, in_the_correction
from pyrofed.model.marginal.stand_in_rows import Expander, Expansion, StandIn
from pyrofed.model.runs.fastest import fastest_agreeing
from pyrofed.model.validation.packing import Packed
from pyrofed.support.slowdowns import note_slowdown

#: With fewer rows, in all or for each shared value, a stand-in saves little and is seldom exact.
LEAST_ROWS = 500
LEAST_ROWS_EACH = 10


def can_condense(part: Packed, forest: Forest | None) -> bool:
    batch = part.batch
    is_plain = batch.steepness is None and batch.program.nesting is None and batch.is_central
    has_many = part.rows >= max(LEAST_ROWS, LEAST_ROWS_EACH * batch.shared.dim)
    return forest is not None and forest.is_trivial and is_plain and has_many and bool(batch.axes)


class Condensed:
    """A checked call makes a stand-in around its draws, and the rows take over if that errs.

    Other calls only steer a search, and keep the stand-in at the best fit that it has met.
    """

    def __init__(self, parts: Sequence[Packed], expander: Expander, tolerance: float) -> None:
        """``tolerance`` is for each member."""
        self.expander = expander
        self.is_checked = math.isfinite(tolerance)
        self.tolerance = tolerance * len(expander.kept)
        self.exact = [
            Marginal(p.batch, trivial_forest(*p.start.shape), p.start, tolerance * len(p.batch))
            for p in parts
        ]
        self._members = [part.clients for part in expander.rows.parts]
        start = torch.cat([part.start for part in parts])[:, None]
        self._start = Conditional(start, torch.zeros_like(start), torch.zeros_like(start))
        self._expansion: Expansion | None = None
        self.stands_in = True
        self.error = torch.zeros(2)

    def __call__(self, theta: Tensor, differentiate: bool) -> tuple[Tensor, Tensor | None]:
        if self.stands_in and theta.shape[1] >= 2 * draws_compared(theta.shape[2], differentiate):
            found, reason = fastest_agreeing([partial(self._on_stand_in, theta, differentiate)])
            if found is not None:
                return found
            note_slowdown("local sites are integrated over all rows", reason)
            self.stands_in = False
        parts = zip(self.exact, self._members, strict=True)
        results = [exact(_own(theta, members), differentiate) for exact, members in parts]
        self.error = torch.stack([exact.error for exact in self.exact]).sum(0)
        return _joined(results)

    def _on_stand_in(self, theta: Tensor, differentiate: bool) -> tuple[Tensor, Tensor | None]:
        if not self.is_checked and self._expansion is not None:
            is_false = self._follow(theta, self._expansion)
            values, slopes = self._marginal(self._expansion)(theta, differentiate)
            return values.masked_fill(is_false[:, None], -math.inf), slopes
        self._expansion = self._expanded(theta, self._start, torch.ones(len(self._start.loc)) > 0)
        marginal = self._marginal(self._expansion)
        if not self.is_checked:
            return marginal(theta, differentiate)
        check = in_a_round if differentiate else in_the_correction
        added, left = check(partial(self._compared, marginal.joint), theta, self.tolerance)
        values, slopes = marginal(theta, differentiate)
        self.error = marginal.error + left
        return values + added, slopes

    def _marginal(self, expansion: Expansion) -> Marginal:
        start = expansion.origin[:, self.expander.kept.shared.dim :]
        batch = self.expander.stand_in(expansion)
        return Marginal(batch, trivial_forest(*start.shape), start, self.tolerance / 2)

    def _expanded(self, theta: Tensor, guess: Conditional, active: Tensor) -> Expansion:
        """Around the draws' mean, and the modes there. Inactive members' are arbitrary."""
        centre = theta.mean(1, keepdim=True)
        found = []
        for exact, members in zip(self.exact, self._members, strict=True):
            own = map_tensors(itemgetter(members), guess)
            if active[members].any():
                (own,) = find_modes(exact.joint, _own(centre, members), [own.loc])
            found.append(own)
        means, sds = (part.expand(len(active), -1) for part in (centre[:, 0], theta.std(1)))
        return self.expander.around(means, sds, _joined(found), active)

    def _follow(self, theta: Tensor, old: Expansion) -> Tensor:
        """Expand afresh only where the rows are to fit better, and say whose promise was false.

        A search could exploit an expansion at a poor fit, which falls further than the rows do.
        """
        centre = theta.mean(1, keepdim=True)
        (modes,) = find_modes(self._marginal(old).joint, centre, None)
        _, plane, bend = self.expander.stand_in(old).apart(centre, modes.loc[:, :, None])
        # About what a client's own best fit gains over the pooled one.
        is_promising = old.derivatives.value - (plane + bend)[:, 0, 0] > theta.shape[2]
        if not is_promising.any():
            return is_promising
        new = self._expanded(theta, modes, is_promising)
        is_better = new.derivatives.value < old.derivatives.value
        self._expansion = choose(is_promising & is_better, new, old)
        return is_promising & ~is_better

    @torch.no_grad()
    def _compared(self, joint: Joint, theta: Tensor) -> tuple[Tensor, Tensor]:
        """What the stand-in misses, from the same few nodes on it and on the rows, and its bend."""
        gaussian = find_modes(joint, theta, None)
        rules = rules_by_size(joint.forest.levels[0].width, theta.device)[:1]
        on_rows = []
        for exact, members in zip(self.exact, self._members, strict=True):
            point, own = map_tensors(partial(_own, members=members), (theta, gaussian))
            steps = torch.arange(theta.shape[1]).split(exact.batch.draws_per_call(len(rules[0])))
            parts = (integrate(exact.joint, *of_draws((point, own), d), rules).value for d in steps)
            on_rows.append(torch.cat(list(parts), 1))
        assert isinstance(joint.batch, StandIn)
        *_, bend = joint.batch.apart(theta, gaussian[0].loc[:, :, None])
        return torch.cat(on_rows) - integrate(joint, theta, gaussian, rules).value, bend[..., 0]


def _own(tensor: Tensor, members: Tensor) -> Tensor:
    return tensor if len(tensor) == 1 else tensor[members]


def _joined(parts: list[T]) -> T:
    return map_tensors(lambda *tensors: torch.cat(tensors), *parts)
