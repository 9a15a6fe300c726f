"""Choosing the smallest quadrature rules that are accurate enough, by comparing them on a pilot."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pyrofed.model.marginal.quadrature_rules import Rule

MAX_NODES = 5000

#: For each level, the place of its rule among that level's candidates, smallest first.
Ranks = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Choice:
    rules: list[Rule]
    #: (members, 1): what the rules miss at every draw alike.
    offset: Tensor | float = 0.0
    #: In nats: how much the error that is left varies between draws, and how large it is.
    error: tuple[float, float] = (0.0, 0.0)


@dataclass(frozen=True, eq=False)
class RuleSearch:
    """Raises each level's rule until the next one changes the result by under the tolerance.

    Only variation between draws can bias a posterior, so the mean change is added back.
    """

    candidates: list[list[Rule]]
    #: Rules → (2, members, draws): the values, and their slopes away from the draws' middle.
    trial: Callable[[list[Rule]], Tensor]
    tolerance: float
    #: Whether the correction will follow, so that the tolerance may grow with the cost.
    provisional: bool
    _results: dict[Ranks, Tensor] = field(default_factory=dict)

    def choose(self) -> Choice:
        # Parents need more than the smallest rule in order to be recentred.
        ranks = (1,) * (len(self.candidates) - 1) + (0,)
        depths = range(len(ranks) - 1, -1, -1)
        # A parent's wider rule can need more of its children's, so always look at leaves first.
        while (depth := next((d for d in depths if self._falls_short(ranks, d)), None)) is not None:
            ranks = self._raised(ranks, depth, 1) or ranks
        offset = torch.zeros(())
        varying = 0.0
        constant = 0.0
        for depth in depths:
            if reference := self._reference(ranks, depth):
                missed, size = self._shortfall(ranks, reference, depth)
                offset = offset + missed
                pair = (ranks, reference)
            else:  # the rules have run out, and the last change is all that is known of the error
                pair = self._raised(ranks, depth, -min(1, ranks[depth])) or ranks, ranks
                size = typical((self._result(pair[1]) - self._result(pair[0]))[0].sum(0))
            varying = varying + self._change(*pair)
            constant = constant + size
        return Choice(self._rules(ranks), offset, (varying, constant))

    def _reference(self, ranks: Ranks, depth: int) -> Ranks | None:
        """The larger rule against which one level's is compared."""
        # The two smallest rules make errors of one order, and can agree by chance.
        return (ranks[depth] == 0 and self._raised(ranks, depth, 2)) or self._raised(
            ranks, depth, 1
        )

    def _change(self, coarse: Ranks, fine: Ranks) -> float:
        values, slopes = (self._result(fine) - self._result(coarse)).sum(1)
        return typical(values - values.nanmedian()) + typical(slopes)

    def _falls_short(self, ranks: Ranks, depth: int) -> bool:
        reference = self._reference(ranks, depth)
        return reference is not None and self._change(ranks, reference) > self._allowed(ranks)

    def _allowed(self, ranks: Ranks) -> float:
        rules = self._rules(ranks)
        if not self.provisional or any(rule.far_reaching for rule in rules):
            return self.tolerance
        return self.tolerance * max(1.0, nodes(rules) / 16) ** 0.5

    def _shortfall(self, ranks: Ranks, reference: Ranks, depth: int) -> tuple[Tensor, float]:
        """The error that a rule makes at all draws, as from heavy tails, and its uncertainty."""

        def gap(fine: Ranks, coarse: Ranks) -> Tensor:
            change = self._result(fine)[0] - self._result(coarse)[0]
            return change.nanmedian(1, keepdim=True)[0].nan_to_num(0.0, 0.0, 0.0)

        changes = [float(gap(reference, ranks).sum().abs())]
        # Once the rules have disagreed, one agreement between neighbours may be chance.
        while max(changes[-2:]) > 2 * self._allowed(reference) and (
            finer := self._raised(reference, depth, 1)
        ):
            changes.append(float(gap(finer, reference).sum().abs()))
            reference = finer
        return gap(reference, ranks), changes[-1]

    def _result(self, ranks: Ranks) -> Tensor:
        if ranks not in self._results:
            self._results[ranks] = self.trial(self._rules(ranks))
        return self._results[ranks]

    def _rules(self, ranks: Ranks) -> list[Rule]:
        return [rules[rank] for rules, rank in zip(self.candidates, ranks, strict=True)]

    def _raised(self, ranks: Ranks, depth: int, by: int) -> Ranks | None:
        """None if there is no such rule, or if it would cost too much."""
        raised = (*ranks[:depth], ranks[depth] + by, *ranks[depth + 1 :])
        exists = raised[depth] < len(self.candidates[depth])
        return raised if exists and nodes(self._rules(raised)) <= MAX_NODES else None


def nodes(rules: list[Rule]) -> int:
    return math.prod(map(len, rules))


def typical(differences: Tensor) -> float:
    finite = differences[differences.isfinite()]
    return float(finite.abs().mean()) if len(finite) else 0.0
