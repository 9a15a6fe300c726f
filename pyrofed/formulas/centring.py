"""The scale on which default priors are set: that of centred columns.

In ``arm * year``, the coefficient of ``arm`` is its effect in the year 0, which may be huge. Its
effect in a typical year is not. So the default priors are on the coefficients that the model would
have if each variable were centred, and a linear map gives the user's own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from pyrofed.formulas.design import Column
from pyrofed.formulas.variables import Atom


@dataclass(frozen=True, eq=False)
class Centring:
    #: Centred coefficients → the user's. It is upper triangular, with ones on its diagonal.
    matrix: np.ndarray
    #: The default prior sd of each centred coefficient.
    scales: np.ndarray

    @classmethod
    def of(cls, columns: Sequence[Column], unit: float, level: float, centre: bool) -> Centring:
        """``unit`` is the prior sd of the effect of one sd, and ``level`` that of an intercept."""
        places = {frozenset(column.atoms): place for place, column in enumerate(columns)}
        matrix = np.eye(len(columns))
        has_intercept = frozenset() in places
        scales = np.array(
            [
                (unit if has_intercept else level) / math.prod(atom.sd for atom in column.atoms)
                if column.atoms
                else level
                for column in columns
            ]
        )
        by_measures: dict[frozenset[Atom], list[int]] = {}
        for place, column in enumerate(columns):
            by_measures.setdefault(_measures(column), []).append(place)
        widening = np.zeros(len(columns))
        for place, column in enumerate(columns):
            centred = _centrable(column, places) if centre else []
            for atoms in _subsets(centred):
                lower = places[frozenset(column.atoms) - atoms]
                matrix[lower, place] = math.prod(-atom.mean for atom in atoms)
            # Where the rows may lie far from a slope's zero, what it is added to may be large.
            distances = {
                atom: atom.doubt + (0.0 if atom in centred else abs(atom.mean))
                for atom in column.atoms
                if atom.is_measured
            }
            for atoms in _subsets([atom for atom in distances if distances[atom]]):
                reach = scales[place] * math.prod(distances[atom] for atom in atoms)
                for lower in by_measures.get(_measures(column) - atoms, ()) if atoms else ():
                    if not has_intercept or set(columns[lower].term) < set(column.term):
                        widening[lower] += reach**2
        return cls(matrix, np.sqrt(scales**2 + widening))


def _measures(column: Column) -> frozenset[Atom]:
    return frozenset(atom for atom in column.atoms if atom.is_measured)


def _subsets(atoms: Sequence[Atom]) -> Iterator[frozenset[Atom]]:
    for size in range(len(atoms) + 1):
        yield from map(frozenset, combinations(atoms, size))


def _centrable(column: Column, places: dict[frozenset[Atom], int]) -> list[Atom]:
    """Centring adds lower-order columns, so it leaves the model the same only if it has those."""
    centred: list[Atom] = []
    for atom in sorted(column.atoms, key=lambda atom: not atom.is_measured):
        if all(frozenset(column.atoms) - atoms in places for atoms in _subsets([*centred, atom])):
            centred.append(atom)
    return centred
