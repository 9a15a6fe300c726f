"""Priors as data: a name from a fixed list and a few numbers."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrofed.errors import SettingsError, require
from pyrofed.formulas.syntax import Call, number_in, settings_of

#: A default prior has this many times the scale of the data.
WIDTH = 2.5
#: The default global scale of a horseshoe, as an effect of one sd of a column.
HORSESHOE_SCALE = 0.1

REAL = {
    "Normal": ("loc", "scale"),
    "StudentT": ("df", "loc", "scale"),
    "Cauchy": ("loc", "scale"),
    "Laplace": ("loc", "scale"),
}
POSITIVE = {
    "HalfNormal": ("scale",),
    "HalfCauchy": ("scale",),
    "Exponential": ("rate",),
    "Gamma": ("concentration", "rate"),
    "InverseGamma": ("concentration", "rate"),
    "LogNormal": ("loc", "scale"),
}
CORRELATION = {"LKJ": ("concentration",)}
HORSESHOE = {"Horseshoe": ("scale",)}
#: A prior's name → its parameters.
PARAMETERS = REAL | POSITIVE | CORRELATION | HORSESHOE


@dataclass(frozen=True)
class Scale:
    """What is known of a linear predictor before the fit, and sets the default priors."""

    #: The prior mean and sd of its value in a typical row.
    location: float = 0.0
    level: float = WIDTH
    #: The size of a large effect on it.
    unit: float = 1.0


@dataclass(frozen=True)
class Law:
    """One prior distribution, which reads and prints as ``Normal(0, 2.5)``."""

    name: str
    numbers: tuple[float, ...]

    @classmethod
    def read(cls, given: Any, owner: str) -> Law:
        """From text, or from a Pyro distribution of one value."""
        from pyrofed.formulas.parsing import parse

        what = f"The prior of {owner!r}"
        if isinstance(given, str) and given.lower() in ("horseshoe", "horseshoe()"):
            return law("Horseshoe", HORSESHOE_SCALE)
        call = parse(given) if isinstance(given, str) else None
        name = call.function if isinstance(call, Call) else type(given).__name__
        require(name in PARAMETERS, f"{what} must be one of {', '.join(PARAMETERS)}.")
        keys = PARAMETERS[name]
        if isinstance(call, Call):
            settings = settings_of(call, *keys)
            require(len(settings) == len(keys), f"{what} needs {name}({', '.join(keys)}).")
            numbers = [float(number_in(settings[key], f"`{key}` in {call}")) for key in keys]
        else:
            numbers = [_scalar(getattr(given, key), what) for key in keys]
        for key, number in zip(keys, numbers, strict=True):
            require(math.isfinite(number), f"{what} needs a finite `{key}`.")
            require(key == "loc" or number > 0, f"{what} needs a positive `{key}`.")
        return cls(name, tuple(numbers))

    def distribution(self, *shape: int) -> Any:
        """Of one value, or of an event of independent ones."""
        return _distribution(self, shape, torch.get_default_device())

    def text(self, digits: int | None = None) -> str:
        """Exact unless ``digits`` is given, and without the exponents that the parser lacks."""
        numbers = (
            np.format_float_positional(number, digits, fractional=False, trim="-")
            for number in self.numbers
        )
        return f"{self.name}({', '.join(numbers)})"

    def __str__(self) -> str:
        return self.text(4)


@lru_cache(maxsize=1024)
def _distribution(prior: Law, shape: tuple[int, ...], device: torch.device) -> Any:
    numbers = torch.from_numpy(np.array(prior.numbers)).to(device)
    each = getattr(dist, prior.name)(*numbers.unbind(), validate_args=False)
    return each.expand(shape).to_event(len(shape)) if shape else each


def law(name: str, *numbers: float) -> Law:
    return Law(name, tuple(map(float, numbers)))


def _scalar(value: Tensor, what: str) -> float:
    require(value.numel() == 1, f"{what} must be of one value. Give each coefficient its own.")
    # Through text, so that a float32 of 0.1 becomes 0.1.
    return float(str(value.detach().cpu().numpy().reshape(())))


class Priors:
    """The user's priors, handed out to the parts of a model, and the table of all that it uses."""

    def __init__(self, given: Mapping[str, Law]) -> None:
        self._given = given
        self._known: dict[str, None] = {}
        #: Parameter → its prior, in words.
        self.table: dict[str, str] = {}

    def given(self, kinds: Collection[str], *keys: str) -> Law | None:
        """The user's prior under the first of these keys that has one."""
        self._known |= dict.fromkeys(keys)
        chosen = next((self._given[key] for key in keys if key in self._given), None)
        require(
            chosen is None or chosen.name in kinds,
            f"The prior of {keys[0]!r} must be one of {', '.join(kinds)}, not {chosen}.",
        )
        return chosen

    def choose(self, name: str, default: Law, *wider_keys: str) -> Law:
        """The prior of a parameter. The user's must have the support of the default."""
        kinds = next(kinds for kinds in (REAL, POSITIVE, CORRELATION) if default.name in kinds)
        chosen = self.given(kinds, name, *wider_keys) or default
        self.note(name, str(chosen))
        return chosen

    def horseshoe(self, name: str, laws: Collection[Law]) -> Law | None:
        """The prior of the global scale that these horseshoes share."""
        require(len(laws) < 2, "All horseshoes in a model share one scale, so give them the same.")
        for horseshoe in laws:
            self.note(name, str(overall := Law("HalfCauchy", horseshoe.numbers)))
            return overall
        return None

    def note(self, name: str, text: str) -> None:
        require(
            name not in self.table,
            f"Two parameters would be named {name!r}. Remove a repeated term, or rename a column.",
        )
        self.table[name] = text

    def require_all_used(self) -> None:
        if unknown := [key for key in self._given if key not in self._known]:
            raise SettingsError(
                f"`priors` has {unknown[0]!r}, but this model takes priors for "
                f"{', '.join(map(repr, self._known))}."
            )
