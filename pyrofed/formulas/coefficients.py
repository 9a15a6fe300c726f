"""The coefficients of the fixed terms, and their priors.

They are one site, of centred coefficients in units of their default priors' sds. What its values
mean does not depend on the user's priors, so a posterior can be reweighted from one to another.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from pyrofed.formulas.centring import Centring
from pyrofed.formulas.design import Column
from pyrofed.formulas.priors import HORSESHOE, REAL, WIDTH, Law, Priors, Scale, law
from pyrofed.formulas.terms import term_name

SITE = "scaled coefficients"
GLOBAL_SCALE = "horseshoe"
LOCAL_SCALES = "horseshoe's own scales"
STANDARD = law("Normal", 0, 1)


class Coefficients:
    """``prefixes`` has one item for each linear predictor, which all have the same columns."""

    def __init__(
        self,
        columns: Sequence[Column],
        prefixes: Sequence[str],
        scale: Scale,
        priors: Priors,
        has_intercept: bool = True,
    ) -> None:
        is_placed = bool(columns) and not columns[0].atoms
        level = scale.level if is_placed else float(np.hypot(scale.level, scale.location))
        centring = Centring.of(columns, WIDTH * scale.unit, level, centre=True)
        #: The default prior sd of the centred intercept.
        self.level = float(centring.scales[0]) if is_placed else level
        # If the family has its own intercepts, this one only keeps the predictor centred.
        first = int(not has_intercept)
        self._shape = (len(prefixes), len(columns)) if len(prefixes) > 1 else (len(columns),)
        self._rows = [
            k * len(columns) + j for k in range(len(prefixes)) for j in range(len(columns))
        ]
        self._rows = [row for row in self._rows if row % len(columns) >= first]
        matrix = (centring.matrix * centring.scales)[:, first:]
        self._matrix = torch.from_numpy(np.kron(np.eye(len(prefixes)), matrix))
        shift = np.zeros(len(columns))
        if is_placed and has_intercept:
            shift[0] = scale.location
        self._shift = torch.from_numpy(np.tile(shift, len(prefixes)))
        self.names = [prefix + column.name for prefix in prefixes for column in columns[first:]]
        #: A place in the site → the user's prior of that coefficient.
        self._given: dict[int, Law] = {}
        shrunk: dict[int, Law] = {}
        for place, (name, row) in enumerate(zip(self.names, self._rows, strict=True)):
            j = row % len(columns)
            chosen = _given_prior(name, columns[j], priors)
            default = law("Normal", shift[j], centring.scales[j])
            is_centred = np.count_nonzero(centring.matrix[j]) > 1
            priors.note(name, str(chosen or f"{default}{', centred' * bool(is_centred)}"))
            if chosen is not None:
                (shrunk if chosen.name in HORSESHOE else self._given)[place] = chosen
        self._shrunk = list(shrunk)
        self._horseshoe = priors.horseshoe(GLOBAL_SCALE, set(shrunk.values()))

    def sample(self) -> Tensor:
        """The user's coefficients, as (columns,) or (predictors, columns)."""
        device = torch.get_default_device()
        matrix, shift = self._matrix.to(device), self._shift.to(device)
        if self._horseshoe is not None:
            overall = pyro.sample(GLOBAL_SCALE, self._horseshoe.distribution())
            own = law("HalfCauchy", 1).distribution(len(self._shrunk))
            matrix = matrix * self._shrinkage(overall, pyro.sample(LOCAL_SCALES, own))
        if not self.names:
            return shift.view(self._shape)
        if self._given:
            prior = _Replaced(self._given, matrix[self._rows], shift[self._rows])
        else:
            prior = STANDARD.distribution(len(self.names))
        coefficients = matrix @ pyro.sample(SITE, prior).double() + shift
        return coefficients if len(self._shape) == 1 else coefficients.view(self._shape)

    def _shrinkage(self, overall: Tensor, own: Tensor) -> Tensor:
        """The regularised horseshoe, whose slab is the default prior."""
        scales = overall.unsqueeze(-1) * own / WIDTH
        chosen = torch.eye(len(self.names), dtype=scales.dtype, device=scales.device)[self._shrunk]
        return (scales / (1 + scales.square()).sqrt()) @ chosen + (1 - chosen.sum(0))

    def report(self, shared: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Tensor | float]:
        """Each by its name, and the first predictor's intercept."""
        if not self.names:
            return {}, 0.0
        scaled = shared[SITE].double()
        others = {}
        if self._horseshoe is not None:
            scaled = scaled * self._shrinkage(shared[GLOBAL_SCALE], shared[LOCAL_SCALES])
            others[GLOBAL_SCALE] = shared[GLOBAL_SCALE]
        values = scaled @ self._matrix.to(scaled).T + self._shift.to(scaled)
        named = {name: values[..., row] for name, row in zip(self.names, self._rows, strict=True)}
        return named | others, values[..., 0]


def _given_prior(name: str, column: Column, priors: Priors) -> Law | None:
    if not column.atoms:
        return priors.given(REAL, name, column.name)
    return priors.given(REAL | HORSESHOE, name, column.name, term_name(column.term), "coefficients")


class _Replaced(dist.TorchDistribution):
    """Standard normal values, except where the user's coefficient has a prior of its own.

    The coefficients are ``matrix @ value + shift``. The matrix is triangular, so the change of
    variables costs only its diagonal.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector

    def __init__(self, given: Mapping[int, Law], matrix: Tensor, shift: Tensor) -> None:
        size = len(shift)
        is_given = torch.tensor([place in given for place in range(size)])
        self._matrix = torch.where(is_given[:, None], matrix, torch.eye(size, dtype=matrix.dtype))
        self._shift = shift * is_given
        self._places: dict[Law, list[int]] = {}
        for place in range(size):
            self._places.setdefault(given.get(place, STANDARD), []).append(place)
        super().__init__(event_shape=torch.Size([size]), validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        values = value.double() @ self._matrix.T + self._shift
        terms = [
            prior.distribution().log_prob(values[..., places]).sum(-1)
            for prior, places in self._places.items()
        ]
        return sum(terms, self._matrix.diagonal().log().sum())

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._solved(
            [p.distribution().sample((*sample_shape, len(own))) for p, own in self._places.items()]
        )

    @property
    def loc(self) -> Tensor:
        return self._solved(
            [p.distribution().loc.expand(len(own)) for p, own in self._places.items()]
        )

    def _solved(self, parts: list[Tensor]) -> Tensor:
        order = torch.tensor([place for own in self._places.values() for place in own]).argsort()
        values = (torch.cat(parts, -1)[..., order] - self._shift).unsqueeze(-1)
        return torch.linalg.solve_triangular(self._matrix, values, upper=True).squeeze(-1)
