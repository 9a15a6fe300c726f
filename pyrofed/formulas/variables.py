"""The factors of a term: each turns one quantity into one or more columns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from pyrofed.dictionary.entries import Columns, Levels, spelling
from pyrofed.errors import require
from pyrofed.formulas import bases
from pyrofed.formulas.expressions import Values, evaluate
from pyrofed.formulas.spreads import INDICATOR, Spread
from pyrofed.formulas.syntax import Call, Name, Node, number_in, settings_of

#: The functions that need to know where their argument lies → their settings.
TRANSFORMS = {
    "bs": ("x", "df", "knots"),
    "ns": ("x", "df", "knots"),
    "poly": ("x", "degree"),
    "scale": ("x",),
    "center": ("x",),
}
MAX_BASIS = 100


@dataclass(frozen=True)
class Atom:
    """One column of one variable. A column of a design is a product of these."""

    name: str
    #: Zero for a level, so that the prior of a rare one is not tied to the intercept's.
    mean: float
    sd: float
    doubt: float = 0.0
    #: Whether zero may lie far from its values, unlike a level's.
    is_measured: bool = True


@dataclass(frozen=True, eq=False)
class Variable:
    quantity: Node
    atoms: tuple[Atom, ...]
    #: Values → (..., atoms).
    columns: Callable[[Values], Tensor]


@dataclass(frozen=True, eq=False)
class Variables:
    """The variables of one formula, from its public figures alone."""

    columns: Columns
    spreads: Mapping[Node, Spread]

    def has_levels(self, node: Node) -> bool:
        return isinstance(node, Name) and isinstance(self.columns[node.text], Levels)

    def levels(self, column: str) -> tuple[str, ...]:
        return tuple(map(spelling, getattr(self.columns[column], "levels", ())))

    def values(self, node: Node, values: Values) -> Tensor:
        """A quantity's numbers, or the indices of its levels."""
        return values[node] if self.has_levels(node) else evaluate(node, values, self.columns)

    def variable(self, node: Node, all_levels: bool = False) -> Variable:
        if self.has_levels(node):
            return self._dummies(node, 0 if all_levels else 1)
        quantity = quantity_of(node)
        spread = self.spreads[quantity]
        numbers = partial(self.values, quantity)
        if quantity is node:
            is_measured = spread is not INDICATOR
            centre = spread.mean if is_measured else 0.0
            atom = Atom(str(node), centre, spread.sd, spread.doubt, is_measured)
            return Variable(node, (atom,), lambda values: numbers(values).unsqueeze(-1))
        assert isinstance(node, Call)
        if node.function in ("scale", "center"):
            require(
                not spread.doubt,
                f"{node} needs the rows' mean, which a declared range does not give. Write the "
                f"figures out, as in I(({quantity} - 60) / 10). The fit itself needs no scaling.",
            )
            unit = spread.sd if node.function == "scale" else 1.0
            atom = Atom(str(node), 0.0, spread.sd / unit)
            return Variable(
                quantity, (atom,), lambda values: (numbers(values)[..., None] - spread.mean) / unit
            )
        basis = _basis(node, spread)
        usual = basis(bases.grid(spread.low, spread.high))
        doubt = 0.5 if spread.doubt else 0.0
        atoms = tuple(
            Atom(f"{node}[{place + 1}]", mean, sd, doubt)
            for place, (mean, sd) in enumerate(zip(*_moments(usual), strict=True))
        )
        return Variable(quantity, atoms, lambda values: basis(numbers(values)))

    def _dummies(self, node: Node, first: int) -> Variable:
        levels = self.levels(str(node))
        require(
            len(levels) > first, f"Column {str(node)!r} has only one level, so it has no effect."
        )
        atoms = tuple(
            Atom(f"{node}[{level}]", 0.0, INDICATOR.sd, is_measured=False)
            for level in levels[first:]
        )

        def dummies(values: Values) -> Tensor:
            codes = values[node]
            kept = torch.arange(first, len(levels), device=codes.device)
            return (codes.unsqueeze(-1) == kept).double()

        return Variable(node, atoms, dummies)


def _moments(columns: Tensor) -> tuple[list[float], list[float]]:
    return columns.mean(0).tolist(), columns.std(0).tolist()


def quantity_of(node: Node) -> Node:
    """The column or the arithmetic from which a variable is made."""
    if isinstance(node, Call) and node.function in TRANSFORMS:
        return settings_of(node, *TRANSFORMS[node.function])["x"]
    return node


def require_range(node: object, spread: Spread) -> None:
    require(spread.low < spread.high, f"{node} needs a column that varies.")


def _basis(call: Call, spread: Spread) -> Callable[[Tensor], Tensor]:
    require_range(call, spread)
    given = settings_of(call, *TRANSFORMS[call.function])
    choices = " or ".join(f"`{name}`" for name in TRANSFORMS[call.function][1:])
    require(len(given) == 2, f"{call} needs {choices}.")
    if call.function == "poly":
        degree = _count(given["degree"], 1, f"The degree of {call}")
        return partial(bases.legendre, low=spread.low, high=spread.high, degree=degree)
    # A spline without inner knots has this many columns.
    least = bases.CUBIC if call.function == "bs" else 1
    if "df" in given:
        pieces = _count(given["df"], least, f"`df` in {call}") - least + 1
        breaks = np.linspace(spread.low, spread.high, pieces + 1).tolist()
    else:
        breaks = [spread.low, *_knots(given["knots"], call), spread.high]
        require(
            all(a < b for a, b in pairwise(breaks)),
            f"The knots of {call} must rise, between {spread.low:g} and {spread.high:g}.",
        )
    return bases.b_spline(breaks) if call.function == "bs" else bases.natural_spline(breaks)


def _count(node: Node, least: int, what: str) -> int:
    number = number_in(node, what)
    require(
        number in range(least, MAX_BASIS + 1),
        f"{what} must be a whole number from {least} to {MAX_BASIS}.",
    )
    return int(number)


def _knots(node: Node, call: Call) -> list[float]:
    is_list = isinstance(node, Call) and node.function == "c" and not node.options
    knots = node.arguments if isinstance(node, Call) and is_list else (node,)
    require(len(knots) <= MAX_BASIS, f"A spline can have at most {MAX_BASIS} knots.")
    return [number_in(knot, f"Each of the knots in {call}, as in c(40, 60),") for knot in knots]
