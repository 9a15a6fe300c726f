"""The family of ``Surv(time, event) ~ ...``: proportional hazards, with or without strata."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from torch import Tensor

from pyrofed.dictionary.entries import Number
from pyrofed.errors import SettingsError, require
from pyrofed.formulas.expressions import Values
from pyrofed.formulas.family import Family, Refuse
from pyrofed.formulas.priors import WIDTH, Law, law
from pyrofed.formulas.syntax import Call, Name, Node
from pyrofed.formulas.terms import CLIENT, Terms, columns_in
from pyrofed.formulas.variables import Variables
from pyrofed.survival.baseline import SmoothBaseline
from pyrofed.survival.cox import PartialLikelihood

#: The sites of a shared baseline: the log of about its integral, and its shape in time.
LEVEL, SHAPE = "baseline", "baseline's shape"


@dataclass(frozen=True)
class Surv:
    time: Name
    event: Node
    entry: Name | None = None

    @classmethod
    def of(cls, terms: Terms) -> Surv:
        match terms.outcome:
            case Call("Surv", (Name() as time, event), ()):
                return cls(time, event)
            case Call("Surv", (Name() as entry, Name() as time, event), ()):
                return cls(time, event, entry)
        raise SettingsError(
            "The cox family's outcome is Surv(time, event), or for late entry Surv(entry, time, "
            f"event), where each time is a column. It cannot read {terms.outcome}."
        )

    @property
    def times(self) -> list[Name]:
        return [self.time] if self.entry is None else [self.time, self.entry]


class Cox(Family):
    """With ``strata(client)`` it is Cox's partial likelihood, and else a `SmoothBaseline`."""

    name = "cox"
    link = "log"
    has_intercept = False
    specials = ("strata",)

    def __init__(self, terms: Terms, variables: Variables) -> None:
        super().__init__(terms, variables)
        self.surv = surv = Surv.of(terms)
        self.outcome = str(surv.event)
        self.coupled_rows = bool(terms.specials)
        self._strata = _inner_strata(terms)
        for time in surv.times:
            is_number = isinstance(variables.columns[time.text], Number)
            require(is_number, f"The time {time} must be a `Number`.")
        require(
            not variables.has_levels(surv.event),
            f"The event {surv.event} has levels. Declare it as `Binary`, or name the level that is "
            f"the event, as in Surv({surv.time}, {surv.event} == 'dead').",
        )
        for name in columns_in([surv.time, surv.event]):
            require(name not in terms.covariates, f"{name!r} is both the outcome and a covariate.")
        self.baseline = None
        if not self.coupled_rows:
            self.baseline = SmoothBaseline(variables.spreads[surv.time].high)
        optional = {"entry": surv.entry, "strata": self._strata}
        self.argument_names = ("time", *filter(optional.get, optional), "outcome")

    @classmethod
    def quantities(cls, terms: Terms) -> list[Node]:
        surv = Surv.of(terms)
        _inner_strata(terms)
        return [*surv.times, surv.event]

    @classmethod
    def measures(cls, terms: Terms) -> list[Node]:
        return [] if terms.specials else [Surv.of(terms).time]

    @classmethod
    def needed(cls, terms: Terms) -> list[str]:
        return [Surv.of(terms).time.text]

    def default_priors(self, level: float) -> dict[str, Law]:
        # Events by the horizon may be rare, or it may lie far beyond the last of them.
        return {} if self.coupled_rows else {LEVEL: law("Normal", 0, math.hypot(level, 2 * WIDTH))}

    def conditions(self, values: Values, refuse: Refuse) -> dict[str, Tensor]:
        surv = self.surv
        time = values[surv.time]
        refuse(time < 0, f"The time {surv.time} is negative")
        arguments = {"time": time}
        if surv.entry is not None:
            entry = arguments["entry"] = values.get(surv.entry, torch.zeros_like(time))
            refuse(entry < 0, f"The time {surv.entry} is negative")
            if surv.entry in values:
                refuse(entry >= time, f"{surv.entry} is not before {surv.time}")
        if self._strata:
            codes = torch.zeros_like(time).long()
            for name in self._strata:
                codes = codes * len(self.variables.levels(name)) + values[Name(name)].long()
            arguments["strata"] = codes
        return arguments

    def arguments(self, values: Values, refuse: Refuse) -> dict[str, Tensor]:
        event = self.variables.values(self.surv.event, values)
        refuse((event != 0) & (event != 1), f"The event {self.outcome} is not 0 or 1")
        return {"outcome": event}

    def sample_shared(self) -> dict[str, Tensor]:
        if self.baseline is None:
            return {}
        return super().sample_shared() | {SHAPE: pyro.sample(SHAPE, self.baseline.prior)}

    def distribution(
        self, predictor: Tensor, shared: Mapping[str, Tensor], data: Mapping[str, Any]
    ) -> Any:
        time, entry = data["time"], data.get("entry")
        if self.baseline is None:
            return PartialLikelihood(predictor, time, entry, data.get("strata"))
        return self.baseline.given(shared[SHAPE], predictor + shared[LEVEL], time, entry)

    def report(self, shared: Mapping[str, Tensor], intercept: Tensor | float) -> dict[str, Tensor]:
        """A baseline is read as a curve, so its numbers are shown only if there are no others."""
        has_terms = any(self.terms.fixed) or self.terms.groups
        return {} if has_terms else {name: shared[name] for name in (LEVEL, SHAPE)}


def _inner_strata(terms: Terms) -> list[str]:
    """The columns that divide a client's stratum, if the rest of the formula allows strata."""
    if not terms.specials:
        return []
    for call in terms.specials:
        require(
            not call.options and all(isinstance(node, Name) for node in call.arguments),
            f"Cannot read {call}: write strata(client), or strata(client, column).",
        )
    names = columns_in(terms.specials)
    require(
        CLIENT in names,
        "Strata must include the client, as in strata(client, sex), since a risk set that spanned "
        "clients would need their patients' dates.",
    )
    require(
        "weights" not in terms.additions,
        "A partial likelihood takes no weights. Leave out `strata` for a shared baseline.",
    )
    require(
        not any(group.is_local and not group.by and () in group.terms for group in terms.groups),
        "strata(client) gives each client a baseline of its own, so an intercept for the client "
        "would cancel. Choose one of the two. For slopes alone, write (0 + x | client).",
    )
    inner = [name for name in names if name != CLIENT]
    for name in inner:
        require(
            (Name(name),) not in terms.fixed,
            f"{name!r} forms strata, so its own effect would cancel. Leave that term out.",
        )
    return inner
