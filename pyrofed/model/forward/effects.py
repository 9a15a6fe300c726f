"""The factors that belong to each outcome's density, and the calls that they rule out."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from pyrofed.errors import ModelError
from pyrofed.model.forward.observations import counted
from pyrofed.model.runs.program import Sites


@dataclass(frozen=True)
class Effects:
    #: Outcome → the factors that change its distribution.
    changed: dict[str, list[str]] = field(default_factory=dict)
    #: Outcome → the factors that stand in for it on some rows.
    censored: dict[str, list[str]] = field(default_factory=dict)

    def require_unchanged(self, outcomes: Collection[str]) -> None:
        if outcome := next((name for name in outcomes if name in self.changed), None):
            raise ModelError(
                f"The factor {' and '.join(map(repr, self.changed[outcome]))} changes the "
                f"distribution of site {outcome!r}, as a truncation or a hurdle does, and a factor "
                "cannot be drawn from. Observe the outcome under one distribution that has both "
                "`log_prob` and `sample`, such as `ZeroInflatedPoisson` or a truncated class of "
                "your own (see docs/results.md). If the factor is the likelihood of other data, "
                "write it as `pyro.sample(..., obs=...)`."
            )

    def owners(self, sites: Sites) -> dict[str, str]:
        """Factor → the outcome whose density it is part of. It must have a term for each row."""
        pairs = (*self.censored.items(), *self.changed.items())
        owners = {f: o for o, factors in pairs for f in factors if f in sites and o in sites}
        for factor, outcome in owners.items():
            if not counted(sites[factor]).dim() and counted(sites[outcome]).dim():
                raise ModelError(
                    f"The factor {factor!r} is part of the density of site {outcome!r}, but is "
                    "summed over rows, so no row's density is known. Give it one term for each "
                    "row, inside the rows' plate."
                )
        return owners
