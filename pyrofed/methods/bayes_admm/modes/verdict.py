"""When the search may stop, and whether doubt remains.

No search can prove that it has the best mode. The signs are that starts of different origins reach
the same objective, and that nothing better has turned up for a time. The later the best mode was
reached, the harder the problem is, and the longer that time must be.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from pyrofed.methods.bayes_admm.modes.candidates import NEAR_MODE, NEGLIGIBLE, YOUNG, Candidates

#: This leaves room for the rounds and the correction within the exchanges that a study allows.
MOST_EXCHANGES = 16
#: New candidates take about this many exchanges to show their worth.
MATURING = 4
#: Objectives within so many nats count as the same.
SAME = 1.0
#: A mode that so many origins have reached is well supported. Each one fewer adds to the wait,
#: and each one more takes an exchange off it.
ENOUGH = 3
LONGER_WAIT = 2
#: A mode that is reached by this exchange is one on which the clients' own searches agreed.
AT_ONCE = 2
#: A supported search goes on for at most so many exchanges, for candidates that may yet matter.
GRACE = 2


@dataclass(frozen=True)
class Verdict:
    candidates: Candidates
    #: The best objective after each exchange.
    objectives: tuple[float, ...]
    is_hierarchical: bool = False

    @property
    def same(self) -> float:
        """Gaussians creep along a funnel, so their objectives differ more within one mode."""
        return SAME * (math.sqrt(self.candidates.gaussian.dim) if self.is_hierarchical else 1)

    @property
    def reached_in(self) -> int:
        """The exchange in which the present objective was first reached, counting from one."""
        return 1 + sum(value > self.objectives[-1] + self.same for value in self.objectives)

    @property
    def support(self) -> int:
        """The origins that have reached it. The clients' agreement counts as one more."""
        is_best = self.candidates.value <= self.objectives[-1] + self.same
        return len(self.candidates.origin[is_best].unique()) + (self.reached_in <= AT_ONCE)

    @property
    def overdue(self) -> float:
        """By how many exchanges the best mode has outlasted its wait. Negative if it has not."""
        if self.support < 2:
            return -math.inf
        lacking = self._enough - self.support
        wait = min(self.reached_in // 2 + 1, MATURING) + max(LONGER_WAIT * lacking, lacking)
        return len(self.objectives) - max(self.reached_in + max(wait, 1), MATURING)

    @property
    def wants_more_candidates(self) -> bool:
        return self.overdue < 0 and len(self.objectives) + MATURING <= MOST_EXCHANGES

    @property
    def is_over(self) -> bool:
        if len(self.objectives) >= MOST_EXCHANGES or self.overdue >= GRACE:
            return True
        return self.overdue >= 0 and not self._has_rivals()

    @property
    def doubt(self) -> str | None:
        if self.support < 2:
            reason = "was reached from one start alone"
        elif self.reached_in > MOST_EXCHANGES - 2:
            reason = "turned up only as the search ran out of exchanges"
        else:
            return None
        return f"the posterior has many modes, and the best {reason}, so a better one may exist"

    @property
    def _enough(self) -> int:
        """A late mode shows that there are many, and their number grows with the dimension."""
        is_late = self.reached_in > MATURING
        return max(ENOUGH, self.candidates.gaussian.dim // 2) if is_late else ENOUGH

    def _has_rivals(self) -> bool:
        """Whether a candidate could lead after one more step, or is nearing a lesser mode."""
        candidates = self.candidates
        gap = candidates.value - self.objectives[-1]
        could_lead = gap - candidates.pace < -self.same
        is_apart = ~candidates.lie_beside(candidates.leader)
        is_climbing = is_apart & (gap < NEGLIGIBLE) & (candidates.remaining > NEAR_MODE)
        is_grown = candidates.is_moving & (candidates.age > YOUNG)
        return bool((is_grown & (could_lead | is_climbing)).any())
