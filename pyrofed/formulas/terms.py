"""What a formula's operators mean: its outcome, and its terms once products are multiplied out."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from pyrofed.errors import SettingsError, require
from pyrofed.formulas.syntax import (
    Call,
    Literal,
    Name,
    Node,
    Operation,
    names_in,
    number_in,
    settings_of,
)

CLIENT = "client"
#: Each product doubles the terms, so a short formula could otherwise exhaust a site's memory.
MAX_TERMS = 2000
MAX_ORDER = 6
#: What may follow a bar on the left, as in ``cases | trials(patients)``.
ADDITIONS = ("trials", "weights")

#: The variables that are multiplied together. The intercept has none.
Term = tuple[Node, ...]


@dataclass(frozen=True)
class Group:
    """``(terms | by)``, or ``(terms || by)`` if not ``correlated``."""

    terms: tuple[Term, ...]
    #: The columns whose values form the groups, without the client.
    by: tuple[str, ...]
    is_local: bool
    correlated: bool

    @property
    def name(self) -> str:
        return ":".join([CLIENT] * self.is_local + [*self.by])


@dataclass(frozen=True)
class Smooth:
    variable: Node
    size: int
    by: str | None


@dataclass(frozen=True)
class Terms:
    outcome: Node
    #: Lower orders come first.
    fixed: tuple[Term, ...]
    groups: tuple[Group, ...]
    smooths: tuple[Smooth, ...]
    offsets: tuple[Node, ...]
    #: One of `ADDITIONS` → its argument.
    additions: dict[str, Node]
    #: The calls that a family reads for itself, such as ``strata(client)``.
    specials: tuple[Call, ...]
    #: The columns that ``C(...)`` declares to have levels.
    factors: frozenset[str]

    @cached_property
    def variables(self) -> list[Node]:
        """Of the fixed terms, the groups' slopes and the smooths."""
        slopes = [term for group in self.groups for term in group.terms]
        nodes = [node for term in (*self.fixed, *slopes) for node in term]
        return list(dict.fromkeys(nodes + [smooth.variable for smooth in self.smooths]))

    @cached_property
    def covariates(self) -> list[str]:
        return columns_in(self.variables)

    @cached_property
    def columns(self) -> list[str]:
        """All that the formula reads."""
        by = [Name(column) for group in self.groups for column in group.by]
        nodes = [self.outcome, *self.variables, *by, *self.offsets, *self.additions.values()]
        special = [name for name in columns_in(self.specials) if name != CLIENT]
        return list(dict.fromkeys(columns_in(nodes) + special))


def columns_in(nodes: Iterable[Node]) -> list[str]:
    return list(dict.fromkeys(name for node in nodes for name in names_in(node)))


def term_name(term: Term) -> str:
    return ":".join(map(str, term)) or "Intercept"


def read_terms(text: str, specials: Collection[str] = ()) -> Terms:
    """``specials`` names the functions that the family reads."""
    from pyrofed.formulas.parsing import parse

    match parse(text):
        case Operation(("~",), (left, right)):
            return _Reader(specials).read(left, right)
    raise SettingsError(f"A formula has the form 'outcome ~ terms', unlike {text[:200]!r}.")


class _Reader:
    def __init__(self, specials: Collection[str]) -> None:
        self._special_names = specials
        self._factors: set[str] = set()

    def read(self, left: Node, right: Node) -> Terms:
        outcome, additions = _left_side(left)
        fixed: list[Term] = []
        groups: list[Group] = []
        smooths: list[Smooth] = []
        offsets: list[Node] = []
        specials: list[Call] = []
        for term in self._sum(right, [()]):
            match term:
                case (Operation(("|" | "||" as bar,), (slopes, by)),):
                    groups += self._groups(slopes, by, correlated=bar == "|")
                case (Call("s") as call,):
                    smooths.append(smooth := _smooth(call))
                    fixed += self._lines_of(smooth)
                case (Call("offset") as call,):
                    offsets.append(settings_of(call, "x")["x"])
                case (Call(function) as call,) if function in ADDITIONS:
                    additions.append(call)
                case (Call(function) as call,) if function in self._special_names:
                    specials.append(call)
                    self._factors |= set(names_in(call)) - {CLIENT}
                case _:
                    fixed.append(term)
        added = {call.function: settings_of(call, "x")["x"] for call in additions}
        require(len(added) == len(additions), "Give `trials` and `weights` only once each.")
        parts = (_ordered(fixed), tuple(groups), tuple(smooths), tuple(offsets))
        terms = Terms(outcome, *parts, added, tuple(specials), frozenset(self._factors))
        _check_columns(terms)
        return terms

    def _sum(self, node: Node, terms: list[Term]) -> list[Term]:
        """These terms, with those of ``node`` added or removed."""
        spellings = {frozenset(term): term for term in terms}
        for sign, part in _signed(node):
            if part == Literal(0):
                sign, part = "-" if sign == "+" else "+", Literal(1)
            for term in self._product(part):
                if sign == "+":
                    _add(term, spellings)
                else:
                    spellings.pop(frozenset(term), None)
        return list(spellings.values())

    def _product(self, node: Node) -> list[Term]:
        match node:
            case Literal(1):
                return [()]
            case Name() | Operation(("|" | "||",)):
                return [(node,)]
            case Call("C" | "factor", (Name(column),), ()):
                self._factors.add(column)
                return [(Name(column),)]
            case Call():
                return [(node,)]
            case Operation(("+" | "-" | "negative", *_)):
                return self._sum(node, [])
            case Operation(("**",), (base, power)):
                return self._power(self._product(base), number_in(power, "A power of terms"))
            case Operation(("*" | "/" | ":", *_) as symbols, (first, *others)):
                terms = self._product(first)
                for symbol, other in zip(symbols, others, strict=True):
                    terms = _combined(terms, symbol, self._product(other))
                return terms
        raise SettingsError(f"{node} is not a term. For arithmetic, write I({node}).")

    def _power(self, terms: list[Term], power: float) -> list[Term]:
        require(
            len(terms) > 1 and power in range(1, MAX_ORDER + 1),
            f"A power crosses several terms up to {MAX_ORDER} times, as in (a + b + c)**2. "
            "For the square of a column, write I(x**2).",
        )
        crossed = terms
        for _ in range(int(power) - 1):
            crossed = _combined(crossed, "*", terms)
        return crossed

    def _groups(self, slopes: Node, by: Node, correlated: bool) -> Iterator[Group]:
        terms = _ordered(self._sum(slopes, [()]))
        require(bool(terms), f"The groups of {by} have no terms.")
        for term in self._product(by):
            require(
                bool(term) and all(isinstance(node, Name) for node in term),
                f"Groups are formed by columns or by `client`, not by {by}.",
            )
            columns = tuple(str(node) for node in term if node != Name(CLIENT))
            yield Group(terms, columns, Name(CLIENT) in term, correlated)

    def _lines_of(self, smooth: Smooth) -> list[Term]:
        """The part of a smooth that its penalty leaves free."""
        line = (smooth.variable,)
        if smooth.by is None:
            return [line]
        self._factors.add(smooth.by)
        return _combined([(Name(smooth.by),)], "*", [line])


def _signed(node: Node) -> Iterator[tuple[str, Node]]:
    match node:
        case Operation(("+" | "-", *_) as symbols, (first, *others)):
            yield from _signed(first)
            yield from zip(symbols, others, strict=True)
        case Operation(("negative",), (operand,)):
            yield "-", operand
        case _:
            yield "+", node


def _combined(left: list[Term], symbol: str, right: list[Term]) -> list[Term]:
    require(len(left) * len(right) <= 5 * MAX_TERMS, "The formula has too many terms.")
    outer = [tuple(node for term in left for node in term)] if symbol == "/" else left
    products = [tuple(dict.fromkeys(a + b)) for b in right for a in outer]
    require(
        all(len(term) <= MAX_ORDER for term in products),
        f"An interaction can have at most {MAX_ORDER} variables.",
    )
    return _distinct({":": [], "/": left, "*": left + right}[symbol] + products)


def _distinct(terms: Iterable[Term]) -> list[Term]:
    spellings: dict[frozenset[Node], Term] = {}
    for term in terms:
        _add(term, spellings)
    return list(spellings.values())


def _add(term: Term, spellings: dict[frozenset[Node], Term]) -> None:
    """a:b is b:a, and keeps the spelling that came first."""
    spellings.setdefault(frozenset(term), term)
    require(len(spellings) <= MAX_TERMS, "The formula has too many terms.")


def _ordered(terms: list[Term]) -> tuple[Term, ...]:
    for node in (node for term in terms for node in term):
        is_own_term = isinstance(node, Operation) or (
            isinstance(node, Call) and node.function in ("s", "offset", *ADDITIONS)
        )
        require(not is_own_term, f"{node} must be a term of its own, outside any product or group.")
    return tuple(sorted(_distinct(terms), key=len))


def _left_side(node: Node) -> tuple[Node, list[Call]]:
    match node:
        case Operation(("|",), (outcome, added)):
            parts = list(_signed(added))
            calls = [c for sign, c in parts if sign == "+" and isinstance(c, Call)]
            require(
                len(calls) == len(parts) and all(call.function in ADDITIONS for call in calls),
                f"After the outcome, a bar takes trials(...) or weights(...), not {added}.",
            )
            return outcome, calls
    return node, []


def _smooth(call: Call) -> Smooth:
    given = settings_of(call, "x", "k", "by")
    size = number_in(given.get("k", Literal(10)), f"`k` in {call}")
    require(size in range(4, 101), f"`k` in {call} must be a whole number from 4 to 100.")
    by = given.get("by")
    require(by is None or isinstance(by, Name), f"`by` in {call} must be a column with levels.")
    return Smooth(given["x"], int(size), None if by is None else str(by))


def _check_columns(terms: Terms) -> None:
    outcomes = columns_in([terms.outcome])
    require(bool(outcomes), f"The outcome {terms.outcome} names no column.")
    require(
        CLIENT not in terms.columns,
        "`client` stands for the holder of the rows, and can only form groups, as in (1 | client).",
    )
    if isinstance(terms.outcome, Name):
        require(
            outcomes[0] not in terms.covariates,
            f"{outcomes[0]!r} is both the outcome and a covariate.",
        )
