"""A formula as a tree of names, numbers and calls."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pyrofed.errors import SettingsError, require

#: The operators, from the one that binds least.
PRECEDENCE = ["~", "| ||", "== != < <= > >=", "+ -", "* /", ":", "negative", "**"]
RANK = {symbol: rank for rank, row in enumerate(PRECEDENCE) for symbol in row.split()}


@dataclass(frozen=True)
class Name:
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Literal:
    value: float | str

    def __str__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[Node, ...]
    options: tuple[tuple[str, Node], ...] = ()

    def __str__(self) -> str:
        options = [f"{key}={value}" for key, value in self.options]
        return f"{self.function}({', '.join([*map(str, self.arguments), *options])})"


@dataclass(frozen=True)
class Operation:
    """Operands from left to right, with a symbol before each but the first. "negative" has one.

    A long sum is thus one node, and no deeper than a short one.
    """

    symbols: tuple[str, ...]
    operands: tuple[Node, ...]

    @property
    def rank(self) -> int:
        return RANK[self.symbols[0]]

    def __str__(self) -> str:
        first, *others = (
            f"({node})" if isinstance(node, Operation) and node.rank <= self.rank else str(node)
            for node in self.operands
        )
        if not others:
            return f"-{first}"
        symbols = [symbol if symbol in (":", "**") else f" {symbol} " for symbol in self.symbols]
        return first + "".join(map(str.__add__, symbols, others))


Node = Name | Literal | Call | Operation


def names_in(node: Node) -> Iterator[str]:
    """The columns that a part of a formula reads."""
    match node:
        case Name(text):
            yield text
        case Call(_, arguments, options):
            for part in (*arguments, *(value for _, value in options)):
                yield from names_in(part)
        case Operation(_, operands):
            for part in operands:
                yield from names_in(part)


def number_in(node: Node, what: str) -> float:
    match node:
        case Literal(int() | float() as value):
            return value
        case Operation(("negative",), (operand,)):
            return -number_in(operand, what)
    raise SettingsError(f"{what} must be a number, not {node}.")


def settings_of(call: Call, *names: str) -> dict[str, Node]:
    """A call's arguments by name, whether they were given by name or by position."""
    given = dict(zip(names, call.arguments, strict=False)) | dict(call.options)
    require(
        len(given) == len(call.arguments) + len(call.options)
        and given.keys() <= {*names}
        and names[0] in given,
        f"Cannot read {call}: write {call.function}({', '.join(names)}).",
    )
    return given
