"""Arithmetic on columns: the whole of what a formula can compute."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from pyrofed.dictionary.entries import Binary, Columns, Levels, Number, spelling
from pyrofed.errors import SettingsError, require
from pyrofed.formulas.syntax import Call, Literal, Name, Node, Operation

#: A column, or an expression that is already worked out → its values.
Values = Mapping[Node, Tensor]

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "I": torch.positive,
    "abs": torch.abs,
    "cos": torch.cos,
    "exp": torch.exp,
    "log": torch.log,
    "log10": torch.log10,
    "log1p": torch.log1p,
    "log2": torch.log2,
    "sin": torch.sin,
    "sqrt": torch.sqrt,
}
ARITHMETIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "+": torch.add,
    "-": torch.sub,
    "*": torch.mul,
    "/": torch.div,
    "**": torch.pow,
}
COMPARISONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "==": torch.eq,
    "!=": torch.ne,
    "<": torch.lt,
    "<=": torch.le,
    ">": torch.gt,
    ">=": torch.ge,
}
#: Functions that are no arithmetic, for the message that lists all.
_OF_TERMS = ("C", "bs", "ns", "poly", "s", "scale", "center", "offset", "trials", "weights")


def parts(node: Node) -> Iterator[Node]:
    """An expression, and all those inside it. Raises unless it is arithmetic."""
    yield node
    match node:
        case Name() | Literal():
            inner: tuple[Node, ...] = ()
        case Call(function, inner, options) if function in FUNCTIONS:
            require(len(inner) == 1 and not options, f"Cannot read {node}: write {function}(x).")
        case Call(function) if function in _OF_TERMS:
            raise SettingsError(f"{node} cannot be used here.")
        case Call("Surv" | "strata"):
            raise SettingsError(f"{node} cannot be used here. It belongs to the family 'cox'.")
        case Call(function):
            known = ", ".join(sorted([*FUNCTIONS, *_OF_TERMS], key=str.lower))
            raise SettingsError(f"A formula has no function {function!r}. It has {known}.")
        case Operation(symbols, inner):
            is_known = symbols[0] in (*ARITHMETIC, *COMPARISONS, "negative")
            require(is_known, f"{symbols[0]!r} is no arithmetic, so {node} cannot be worked out.")
    for part in inner:
        yield from parts(part)


def is_comparison(node: Node) -> bool:
    match node:
        case Call("I", (inner,)):
            return is_comparison(inner)
        case Operation((symbol,)):
            return symbol in COMPARISONS
    return False


def is_smooth(node: Node) -> bool:
    """Whether it is finite and continuous, whatever numbers its columns hold."""
    for part in parts(node):
        match part:
            case Call(function) if function.startswith("log") or function == "sqrt":
                return False
            case Operation(("**",), (_, power)) if not (
                isinstance(power, Literal) and isinstance(power.value, int)
            ):
                return False
            case Operation(symbols, (_, *others)):
                for symbol, other in zip(symbols, others, strict=False):
                    if symbol in COMPARISONS or (symbol == "/" and not isinstance(other, Literal)):
                        return False
    return True


def evaluate(node: Node, values: Values, columns: Columns) -> Tensor:
    """An expression that `parts` accepts. A missing value stays NaN, also in a comparison."""
    match node:
        case Name(text):
            require(
                isinstance(columns[text], Number | Binary),
                f"Column {text!r} has levels, so it cannot be used as a number.",
            )
            return values[node]
        case _ if node in values:
            return values[node]
        case Literal(value):
            require(not isinstance(value, str), f"The text {node} can only be compared to a level.")
            return torch.tensor(value, dtype=torch.float64)
        case Call(function, (argument,)):
            return FUNCTIONS[function](evaluate(argument, values, columns))
        case Operation(("negative",), (operand,)):
            return -evaluate(operand, values, columns)
        case Operation((symbol,), (left, right)) if symbol in COMPARISONS:
            a, b = _compared(left, right, values, columns)
            return COMPARISONS[symbol](a, b).double().masked_fill(a.isnan() | b.isnan(), torch.nan)
        case Operation(symbols, (first, *others)):
            result = evaluate(first, values, columns)
            for symbol, other in zip(symbols, others, strict=True):
                result = ARITHMETIC[symbol](result, evaluate(other, values, columns))
            return result
    raise SettingsError(f"{node} cannot be worked out.")


def _compared(left: Node, right: Node, values: Values, columns: Columns) -> tuple[Tensor, Tensor]:
    """A column with levels is compared by their order."""
    if isinstance(left, Name) and isinstance(right, Literal):
        entry = columns[left.text]
        levels = list(map(spelling, entry.levels)) if isinstance(entry, Levels | Binary) else []
        if spelling(right.value) in levels:
            return values[left], torch.tensor(float(levels.index(spelling(right.value))))
        require(
            not levels or (isinstance(entry, Binary) and not isinstance(right.value, str)),
            f"Column {left.text!r} has no level {right}.",
        )
    return evaluate(left, values, columns), evaluate(right, values, columns)
