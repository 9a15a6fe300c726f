"""Choosing the smallest quadrature rules that are accurate enough, by comparing them on a pilot."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pyrofed.model.marginal.quadrature_rules import Rule

MAX_NODES = 5000

#: For each level, the place of its rule on its ladder.
Rungs = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Choice:
    rules: list[Rule]
    #: (members, 1): what the rules miss at every draw alike.
    offset: Tensor | float = 0.0
    #: In nats: how much the error that is left varies between draws, and how large it is.
    error: tuple[float, float] = (0.0, 0.0)


@dataclass(frozen=True, eq=False)
class Climber:
    """Raises each level's rule until the next one changes the result by under the tolerance.

    Only variation between draws can bias a posterior, so the mean change is added back.
    """

    ladders: list[list[Rule]]
    #: Rules → (2, members, draws): the values, and their slopes away from the draws' middle.
    trial: Callable[[list[Rule]], Tensor]
    tolerance: float
    #: Whether the correction will follow, so that the tolerance may grow with the cost.
    provisional: bool
    _results: dict[Rungs, Tensor] = field(default_factory=dict)

    def choose(self) -> Choice:
        # Parents need more than the smallest rule in order to be recentred.
        rungs = (1,) * (len(self.ladders) - 1) + (0,)
        depths = range(len(rungs) - 1, -1, -1)
        # A parent's wider rule can ask more of its children's, so each rise starts from the leaves.
        while (depth := next((d for d in depths if self._falls_short(rungs, d)), None)) is not None:
            rungs = self._raised(rungs, depth, 1) or rungs
        offset, varying, constant = torch.zeros(()), 0.0, 0.0
        for depth in depths:
            if judge := self._judge(rungs, depth):
                missed, size = self._shortfall(rungs, judge, depth)
                offset, pair = offset + missed, (rungs, judge)
            else:  # the rules have run out, and the last change is all that is known of the error
                pair = self._raised(rungs, depth, -min(1, rungs[depth])) or rungs, rungs
                size = typical((self._result(pair[1]) - self._result(pair[0]))[0].sum(0))
            varying, constant = varying + self._change(*pair), constant + size
        return Choice(self._rules(rungs), offset, (varying, constant))

    def _judge(self, rungs: Rungs, depth: int) -> Rungs | None:
        # The two smallest rules make errors of one order, and can agree by chance.
        return (rungs[depth] == 0 and self._raised(rungs, depth, 2)) or self._raised(
            rungs, depth, 1
        )

    def _change(self, coarse: Rungs, fine: Rungs) -> float:
        values, slopes = (self._result(fine) - self._result(coarse)).sum(1)
        return typical(values - values.nanmedian()) + typical(slopes)

    def _falls_short(self, rungs: Rungs, depth: int) -> bool:
        judge = self._judge(rungs, depth)
        return judge is not None and self._change(rungs, judge) > self._allowed(rungs)

    def _allowed(self, rungs: Rungs) -> float:
        rules = self._rules(rungs)
        if not self.provisional or any(rule.far_reaching for rule in rules):
            return self.tolerance
        return self.tolerance * max(1.0, nodes(rules) / 16) ** 0.5

    def _shortfall(self, rungs: Rungs, judge: Rungs, depth: int) -> tuple[Tensor, float]:
        """What a rule misses everywhere, as of heavy tails, and how well that is known."""

        def gap(fine: Rungs, coarse: Rungs) -> Tensor:
            change = self._result(fine)[0] - self._result(coarse)[0]
            return change.nanmedian(1, keepdim=True)[0].nan_to_num(0.0, 0.0, 0.0)

        changes = [float(gap(judge, rungs).sum().abs())]
        # Once the rules have disagreed, one agreement between neighbours may be chance.
        while max(changes[-2:]) > 2 * self._allowed(judge) and (
            finer := self._raised(judge, depth, 1)
        ):
            changes.append(float(gap(finer, judge).sum().abs()))
            judge = finer
        return gap(judge, rungs), changes[-1]

    def _result(self, rungs: Rungs) -> Tensor:
        if rungs not in self._results:
            self._results[rungs] = self.trial(self._rules(rungs))
        return self._results[rungs]

    def _rules(self, rungs: Rungs) -> list[Rule]:
        return [rules[rung] for rules, rung in zip(self.ladders, rungs, strict=True)]

    def _raised(self, rungs: Rungs, depth: int, by: int) -> Rungs | None:
        """None if there is no such rule, or if it would cost too much."""
        raised = (*rungs[:depth], rungs[depth] + by, *rungs[depth + 1 :])
        exists = raised[depth] < len(self.ladders[depth])
        return raised if exists and nodes(self._rules(raised)) <= MAX_NODES else None


def nodes(rules: list[Rule]) -> int:
    return math.prod(map(len, rules))


def typical(differences: Tensor) -> float:
    finite = differences[differences.isfinite()]
    return float(finite.abs().mean()) if len(finite) else 0.0
