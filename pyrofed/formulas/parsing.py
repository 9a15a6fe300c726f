"""Reading a formula's text into the tree of `syntax.py`.

Only the scanner and the parser of `formulae` are used. Its other parts look names up among Python's
own and call them, whereas a name here is never more than text. They also import much of SciPy, so
this module is imported on first use.
"""

from __future__ import annotations

from typing import Any

from formulae import expr
from formulae.parser import ParseError, Parser
from formulae.scanner import ScanError, Scanner

from pyrofed.errors import SettingsError, require
from pyrofed.formulas.syntax import RANK, Call, Literal, Name, Node, Operation

MAX_LENGTH = 20_000
MAX_DEPTH = 40


class _Scanner(Scanner):
    """Also reads R's ``^`` and lme4's ``||``."""

    def scan_token(self) -> None:
        if self.match("^"):
            self.add_token("STAR_STAR")
        elif self.match("|"):
            self.match("|")
            self.add_token("PIPE")
        else:
            super().scan_token()


def parse(text: str) -> Node:
    require(isinstance(text, str), f"A formula must be text, not a {type(text).__name__}.")
    require(0 < len(text) <= MAX_LENGTH, f"A formula must have 1 to {MAX_LENGTH:,} characters.")
    try:
        parser = Parser(_Scanner(text).scan(add_intercept=False))
        tree = parser.parse()
    except (ScanError, ParseError, ValueError) as error:
        reason = "it ends too soon" if str(error).endswith("''") else str(error).rstrip(".")
        raise _unreadable(text, reason) from None
    except IndexError:
        raise _unreadable(text, "a backquote is not closed") from None
    except RecursionError:
        raise _unreadable(text, "it has too many brackets within brackets") from None
    # The parser stops without a word at what it does not expect.
    if not parser.at_end():
        symbol = parser.peek().lexeme
        hint = ". Put a group's terms in brackets, as in (1 | client)" if "|" in symbol else ""
        raise _unreadable(text, f"{symbol!r} is out of place{hint}")
    return _converted(tree, 0)


def _unreadable(text: str, reason: str) -> SettingsError:
    return SettingsError(f"Cannot read {text[:200]!r}: {reason}.")


def _converted(tree: Any, depth: int) -> Node:
    require(depth < MAX_DEPTH, "The formula has too many brackets within brackets.")
    match tree:
        case expr.Grouping():
            return _converted(tree.expression, depth + 1)
        case expr.Variable(level=None):
            return Name(tree.name.lexeme)
        case expr.QuotedName():
            return Name(tree.expression.lexeme[1:-1])
        case expr.Literal(value=int() | float() | str()):
            require(isinstance(tree.value, str) or tree.value < 1e300, "A number is too large.")
            return Literal(tree.value)
        case expr.Unary():
            operand = _converted(tree.right, depth + 1)
            return operand if tree.operator.lexeme == "+" else Operation(("negative",), (operand,))
        case expr.Binary(operator=token, left=expr.Unary()) if token.kind == "STAR_STAR":
            # The parser takes -x**2 for (-x)**2, unlike R and Python.
            power = expr.Binary(tree.left.right, token, tree.right)
            return _converted(expr.Unary(tree.left.operator, power), depth + 1)
        case expr.Binary():
            return _chain(tree, depth + 1)
        case expr.Call(callee=expr.Variable(level=None)):
            return _call(tree, depth + 1)
    raise SettingsError("A formula can hold only columns, numbers, operators and its functions.")


def _symbol(tree: Any) -> str:
    return tree.operator.lexeme.replace("^", "**")


def _chain(tree: Any, depth: int) -> Operation:
    rank = RANK[_symbol(tree)]
    symbols, operands = [], []
    while isinstance(tree, expr.Binary) and RANK[_symbol(tree)] == rank:
        symbols.append(_symbol(tree))
        operands.append(_converted(tree.right, depth))
        tree = tree.left
    require(
        len(symbols) == 1 or symbols[0] in ("+", "-", "*", "/", ":"),
        f"Use brackets to say which {symbols[0]!r} comes first.",
    )
    return Operation(tuple(reversed(symbols)), (_converted(tree, depth), *reversed(operands)))


def _call(tree: Any, depth: int) -> Call:
    named = [item for item in tree.args if isinstance(item, expr.Assign)]
    plain = [item for item in tree.args if not isinstance(item, expr.Assign)]
    return Call(
        tree.callee.name.lexeme,
        tuple(_converted(item, depth) for item in plain),
        tuple((item.name.name.lexeme, _converted(item.value, depth)) for item in named),
    )
