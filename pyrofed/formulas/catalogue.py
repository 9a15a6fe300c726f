"""The families that a formula can name."""

from __future__ import annotations

from pyrofed.errors import require
from pyrofed.formulas import families
from pyrofed.formulas.cox import Cox
from pyrofed.formulas.family import Family

FAMILIES: list[type[Family]] = [
    families.Gaussian,
    families.Student,
    families.Bernoulli,
    families.Binomial,
    families.Poisson,
    families.NegativeBinomial,
    families.Gamma,
    families.Beta,
    families.Ordinal,
    families.Categorical,
    Cox,
]
#: As brms and Bambi spell them.
OTHER_NAMES = {
    "normal": "gaussian",
    "t": "student",
    "negbinomial": "negativebinomial",
    "cumulative": "ordinal",
}


def family_named(name: str) -> type[Family]:
    known = {_plain(family.name): family for family in FAMILIES}
    key = OTHER_NAMES.get(_plain(name), _plain(name))
    listed = ", ".join(family.name for family in FAMILIES)
    require(key in known, f"`family` must be one of {listed}, not {name!r}.")
    return known[key]


def _plain(name: object) -> str:
    return "".join(filter(str.isalpha, name.lower())) if isinstance(name, str) else ""
