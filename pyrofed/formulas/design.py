"""Design matrices: which columns a list of terms has, and their values for some rows."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product

import torch
from torch import Tensor

from pyrofed.errors import require
from pyrofed.formulas.expressions import Values
from pyrofed.formulas.syntax import Literal, Node
from pyrofed.formulas.terms import Term, columns_in, term_name
from pyrofed.formulas.variables import Atom, Variable, Variables

MAX_COLUMNS = 5000
#: Among a client's values, a column of ones. It gives the number of rows.
ONES = Literal(1)


def require_few(count: int, most: int = MAX_COLUMNS) -> None:
    """A site must be able to refuse a stranger's formula before it runs out of memory."""
    require(count <= most, f"The formula has over {most:,} coefficients.")


@dataclass(frozen=True)
class Column:
    term: Term
    atoms: tuple[Atom, ...]

    @property
    def name(self) -> str:
        return ":".join(atom.name for atom in self.atoms) or term_name(())


@dataclass(frozen=True, eq=False)
class Block:
    """The columns of one term. As in R, those of its first variable change fastest."""

    term: Term
    variables: tuple[Variable, ...]
    #: How many of the first columns are left out, since other terms make them redundant.
    skipped: int = 0

    @cached_property
    def columns(self) -> list[Column]:
        products = product(*(variable.atoms for variable in reversed(self.variables)))
        return [Column(self.term, atoms[::-1]) for atoms in products][self.skipped :]

    def reads(self, columns: Collection[str]) -> bool:
        return any(name in columns for name in columns_in(v.quantity for v in self.variables))

    def matrix(self, values: Values) -> Tensor:
        if not self.variables:
            return values[ONES].unsqueeze(-1)
        factors = (variable.columns(values) for variable in self.variables)
        matrix = reduce(lambda a, b: (b[..., None] * a[..., None, :]).flatten(-2), factors)
        return matrix[..., self.skipped :] if self.skipped else matrix


@dataclass(frozen=True, eq=False)
class Design:
    blocks: tuple[Block, ...]

    @classmethod
    def of(cls, terms: Iterable[Term], variables: Variables) -> Design:
        """A factor loses its first level where the term without it is already in the model."""
        spanned: set[frozenset[Node]] = set()
        blocks = []
        width = 0
        for term in terms:
            factors = {node for node in term if variables.has_levels(node)}
            whole = {node for node in factors if frozenset(term) - {node} not in spanned}
            rest = frozenset(term) - factors
            is_redundant = bool(factors) and whole == factors and rest in spanned
            coded = tuple(variables.variable(node, node in whole) for node in term)
            width += math.prod(len(variable.atoms) for variable in coded)
            require_few(width)
            blocks.append(Block(term, coded, int(is_redundant)))
            spanned |= {frozenset(term), frozenset(term) - whole}
        return cls(tuple(blocks))

    @cached_property
    def columns(self) -> list[Column]:
        return [column for block in self.blocks for column in block.columns]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    def reads(self, columns: Collection[str]) -> bool:
        return any(block.reads(columns) for block in self.blocks)

    def matrix(self, values: Values) -> Tensor:
        """(..., rows, columns)."""
        parts = [block.matrix(values) for block in self.blocks]
        if not parts:
            return values[ONES].new_zeros(len(values[ONES]), 0)
        shape = torch.broadcast_shapes(*{part.shape[:-1] for part in parts})
        # Each column lies in one stretch of memory, which is quicker to write and to multiply.
        return torch.cat([part.expand(*shape, -1).mT for part in parts], -2).mT
