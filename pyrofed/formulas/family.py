"""What a family is: the part of a model that turns the linear predictor into an outcome."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, ClassVar

import pyro
from torch import Tensor

from pyrofed.errors import DataError, require
from pyrofed.formulas.expressions import Values
from pyrofed.formulas.priors import Law, Priors, Scale
from pyrofed.formulas.syntax import Node
from pyrofed.formulas.terms import Terms
from pyrofed.formulas.variables import Variables

#: Raises for the first row in which a mask is true, given what is wrong there.
Refuse = Callable[[Tensor, str], None]
#: The plate over a client's rows.
ROWS = "rows of the table"


class Family(ABC):
    """It is made from public figures alone. The defaults suit one outcome for each row."""

    name: ClassVar[str]
    #: "identity", "log" or "logit". Under the last two, exp(coefficient) is a ratio.
    link: ClassVar[str]
    #: If not, the family has intercepts of its own, and gets a predictor that is centred.
    has_intercept: ClassVar[bool] = True
    #: Whether an undeclared outcome of numbers is read as levels, and whether their order matters.
    has_levels: ClassVar[bool] = False
    is_ordered: ClassVar[bool] = False
    #: Whether the outcome is a count.
    counts: ClassVar[bool] = False
    #: The functions on the right side that it reads for itself, in `Terms.specials`.
    specials: ClassVar[tuple[str, ...]] = ()
    additions: ClassVar[tuple[str, ...]] = ("weights",)

    #: Whether a row's likelihood depends on the client's other rows.
    coupled_rows = False
    local: tuple[str, ...] = ()
    #: What begins the names of each linear predictor's parameters. Most families have one.
    prefixes: tuple[str, ...] = ("",)
    #: The names of the model's arguments that `arguments` makes.
    argument_names: tuple[str, ...] = ("outcome",)

    def __init__(self, terms: Terms, variables: Variables) -> None:
        self.terms = terms
        self.variables = variables
        #: The observed site.
        self.outcome = str(terms.outcome)
        self._priors: dict[str, Law] = {}

    @classmethod
    def quantities(cls, terms: Terms) -> list[Node]:
        """The arithmetic that it reads."""
        return [terms.outcome]

    @classmethod
    def measures(cls, terms: Terms) -> list[Node]:
        """The quantities whose `Spread` it needs, in `Variables.spreads`."""
        return []

    @classmethod
    def needed(cls, terms: Terms) -> list[str]:
        """The columns on the left side that a prediction needs too, such as a time."""
        return []

    def scale(self) -> Scale:
        return Scale()

    def default_priors(self, level: float) -> dict[str, Law]:
        """Of its own parameters. ``level`` is the prior sd that an intercept would have."""
        return {}

    def choose_priors(self, priors: Priors, level: float) -> None:
        defaults = self.default_priors(level)
        self._priors = {name: priors.choose(name, prior) for name, prior in defaults.items()}

    def conditions(self, values: Values, refuse: Refuse) -> dict[str, Tensor]:
        """Those of its arguments that new rows have too."""
        return {}

    def arguments(self, values: Values, refuse: Refuse) -> dict[str, Tensor]:
        """From a client's columns. It is not called for new rows that lack the outcome."""
        outcome = self.variables.values(self.terms.outcome, values)
        refuse(~outcome.isfinite(), f"The outcome {self.outcome} is not a finite number")
        return {"outcome": self.checked(outcome, values, refuse)}

    def checked(self, outcome: Tensor, values: Values, refuse: Refuse) -> Tensor:
        return outcome

    def sample_shared(self) -> dict[str, Tensor]:
        return {name: pyro.sample(name, law.distribution()) for name, law in self._priors.items()}

    def observe(
        self, predictor: Tensor, shared: Mapping[str, Tensor], data: Mapping[str, Any], rows: Any
    ) -> None:
        """``rows`` is the plate over the rows. Several predictors are along the last axis."""
        weights = data.get("weights")
        with rows, nullcontext() if weights is None else pyro.poutine.scale(scale=weights):
            likelihood = self.distribution(predictor, shared, data)
            pyro.sample(self.outcome, likelihood, obs=data.get("outcome"))

    @abstractmethod
    def distribution(
        self, predictor: Tensor, shared: Mapping[str, Tensor], data: Mapping[str, Any]
    ) -> Any: ...

    def report(self, shared: Mapping[str, Tensor], intercept: Tensor | float) -> dict[str, Tensor]:
        """Its parameters. The predictor that it got is the user's terms plus ``intercept``."""
        return {name: shared[name] for name in self._priors}

    def levels(self) -> tuple[str, ...]:
        """Of an outcome that must have some."""
        levels = (
            self.variables.levels(self.outcome) if self.outcome in self.variables.columns else ()
        )
        require(
            len(levels) > 1,
            f"The {self.name} family needs an outcome with two or more `Levels`, "
            f"unlike {self.outcome}.",
        )
        return levels


def refusal(owner: str, labels: Callable[[int], str]) -> Refuse:
    """``labels`` names a row, given its place among those that were kept."""

    def refuse(is_wrong: Tensor, problem: str) -> None:
        if is_wrong.any():
            others = int(is_wrong.sum()) - 1
            rows = labels(int(is_wrong.int().argmax())) + (
                f" and {others:,} more" if others else ""
            )
            raise DataError(f"{problem} in {rows} of {owner}.")

    return refuse
