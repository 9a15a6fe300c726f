"""A regulariser h: the part of an objective that has kinks, and is handled by its proximal map."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from pyrofed.io.records import map_tensors, record, tensors_in


@record("LowRank")
class LowRank:
    """A weight on the nuclear norm of a matrix that lies in the vector from ``start`` on."""

    start: int
    shape: tuple[int, int]
    weight: float

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.shape[0] * self.shape[1])

    def matrices(self, x: Tensor) -> Tensor:
        # A decomposition raises on an overflow, which the caller will see in its loss anyway.
        return x[:, self.span].unflatten(1, self.shape).nan_to_num(0, 0, 0)


@record("Regulariser")
class Regulariser:
    """h(x) = Σ slope |x − loc| + ½ ridge x² + Σ radius ‖group‖ + nuclear norms, within a box.

    Tensors are (1, dim), or (1, 1) if all entries are alike. None is a term that no entry has.
    Terms overlap only where their proximal maps compose.
    """

    slope: Tensor | None = None
    loc: Tensor | None = None
    ridge: Tensor | None = None
    lower: Tensor | None = None
    upper: Tensor | None = None
    #: Each entry's group, numbered from 1, and that group's weight. Entries in none have 0.
    group: Tensor | None = None
    radius: Tensor | None = None
    groups: int = 0
    low_rank: tuple[LowRank, ...] = ()

    @property
    def is_separable(self) -> bool:
        return self.group is None and not self.low_rank

    def times(self, factor: float) -> Regulariser:
        """factor × h, within the same box."""
        slope, ridge, radius = map_tensors(
            lambda weights: factor * weights, (self.slope, self.ridge, self.radius)
        )
        low_rank = tuple(replace(term, weight=factor * term.weight) for term in self.low_rank)
        return replace(self, slope=slope, ridge=ridge, radius=radius, low_rank=low_rank)

    def is_weighted(self, dim: int) -> Tensor:
        """(dim,): the entries that have any term but the box."""
        is_weighted = torch.zeros(dim, dtype=torch.bool)
        for weights in tensors_in((self.slope, self.ridge, self.radius)):
            is_weighted |= weights[0] > 0
        for term in self.low_rank:
            is_weighted[term.span] = True
        return is_weighted

    def value(self, x: Tensor) -> Tensor:
        """At points (count, dim) inside the box."""
        total = x.new_zeros(len(x))
        if self.slope is not None:
            total += (self.slope * (x if self.loc is None else x - self.loc).abs()).sum(1)
        if self.ridge is not None:
            total += (self.ridge * x.square()).sum(1) / 2
        if self.radius is not None:
            squares = x.square()
            total += (self.radius * squares / self._group_sums(squares).sqrt()).nansum(1)
        for term in self.low_rank:
            total += term.weight * torch.linalg.svdvals(term.matrices(x)).sum(1)
        return total

    def prox(self, x: Tensor, step: Tensor | float) -> Tensor:
        """argmin h(y) + Σ (y − x)² / (2 step). Steps must be `levelled`. It may return ``x``."""
        if self.ridge is not None:
            shrinkage = 1 + step * self.ridge
            x = x / shrinkage
            step = step / shrinkage
        if self.slope is not None:
            threshold = step * self.slope
            offset = x if self.loc is None else x - self.loc
            x = offset - offset.clamp(-threshold, threshold)
            x = x if self.loc is None else x + self.loc
        if self.radius is not None:
            norms = self._group_sums(x.square()).sqrt().clamp(min=torch.finfo(x.dtype).tiny)
            x = x * (1 - step * self.radius / norms).clamp(min=0)
        for term in self.low_rank:
            left, values, right = torch.linalg.svd(term.matrices(x), full_matrices=False)
            steps = torch.as_tensor(step).to(x).expand_as(x)[:, term.start, None]
            shrunk = left * (values - steps * term.weight).clamp(min=0)[:, None] @ right
            x = x.slice_scatter(shrunk.flatten(1), 1, term.span.start, term.span.stop)
        return self.boxed(x)

    def boxed(self, x: Tensor) -> Tensor:
        """The nearest points within the bounds."""
        return x if self.lower is None else x.clamp(self.lower, self.upper)

    def levelled(self, values: Tensor) -> Tensor:
        """(count, dim), with each entry of a group or a matrix replaced by their mean."""
        if self.group is not None:
            means = self._group_sums(values) / self._group_sums(torch.ones_like(values))
            values = torch.where(self.group > 0, means, values)
        for term in self.low_rank:
            values = values.clone()
            values[:, term.span] = values[:, term.span].mean(1, keepdim=True)
        return values

    def kinks(self) -> list[Tensor]:
        """Where an entry's own terms are not smooth. NaN stands for nowhere."""
        kinks = [bound for bound in (self.lower, self.upper) if bound is not None]
        if self.slope is not None:
            loc = torch.zeros_like(self.slope) if self.loc is None else self.loc
            kinks.append(loc.where(self.slope > 0, torch.nan))
        return kinks

    def on_kink(self, x: Tensor) -> Tensor:
        """Which entries lie on a kink of their own, or in a group that is zero."""
        is_on_kink = torch.zeros_like(x, dtype=torch.bool)
        for kink in self.kinks():
            is_on_kink |= x == kink
        if self.radius is not None:
            is_on_kink |= (self._group_sums(x.abs()) == 0) & (self.radius > 0)
        return is_on_kink

    def part(self, index: Tensor) -> Regulariser:
        """Of the entries at an ascending ``index``, which splits no group and no matrix."""
        some = map_tensors(lambda t: t if t.shape[1] == 1 else t[:, index], self)
        held = [term for term in self.low_rank if (index == term.start).any()]
        moved = (replace(term, start=int((index < term.start).sum())) for term in held)
        return replace(some, low_rank=tuple(moved))

    def _group_sums(self, values: Tensor) -> Tensor:
        """For each entry, the sum over its group."""
        assert self.group is not None
        group = self.group.expand_as(values)
        sums = values.new_zeros(len(values), self.groups + 1).scatter_add(1, group, values)
        return sums.gather(1, group)
