"""Which of a posterior's values are log ratios, so that `exp=` may turn them into ratios."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor
from torch.distributions import constraints

from pyrofed.errors import require
from pyrofed.gaussians.noise import normals
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.sites import Role
from pyrofed.model.runs.supports import base_support, declared_support
from pyrofed.results.averages.settings import formula_of

#: True for the log ratios, or the names of the sites to exponentiate.
Exp = bool | str | Sequence[str]


def chosen_sites(exp: Exp, prior: Prior, sites: Collection[str]) -> list[str]:
    """Those among ``sites`` that ``exp`` asks for."""
    if exp is True:
        ratios = log_ratio_sites(prior)
        return [name for name in sites if name in ratios]
    require(
        isinstance(exp, bool | str | Sequence),
        f"`exp` must be True, False or the names of sites, not {exp!r}.",
    )
    names = [] if exp is False else [exp] if isinstance(exp, str) else list(exp)
    for name in names:
        require(name in sites, f"`exp` names {name!r}, but the sites here are {list(sites)}.")
    return names


def exponentiated(draws: Mapping[str, Tensor], chosen: Collection[str]) -> dict[str, Tensor]:
    return {name: values.exp() if name in chosen else values for name, values in draws.items()}


def note_on_ratios(chosen: Collection[str], sites: Collection[str]) -> str:
    others = [name for name in sites if name not in chosen]
    if len(chosen) <= len(others):
        return f"Exponentiated: {', '.join(chosen) or 'nothing'}."
    return f"Exponentiated: all but {', '.join(others)}." if others else "Exponentiated."


def log_ratio_sites(prior: Prior) -> list[str]:
    """The latents that range over both signs, as coefficients do.

    That leaves out scales, probabilities, correlations and ordered cutpoints. A deterministic
    site is on the scale that the model's author chose, and may be a ratio already.
    """
    if formula := formula_of(prior.model):
        require(
            formula.link != "identity" or formula.outcome.startswith("log("),
            f"The coefficients of a {formula.family} formula are differences, and no log ratios. "
            "Leave out `exp`, or name the rows that it is for.",
        )
        return formula.coefficients
    # A reparametriser hides a site's support, so its range is read off values far apart.
    far = prior.constrain(prior.centre + 10 * normals((64, prior.shared.dim), seed=0))
    return [
        name
        for name, values in far.items()
        if _is_elementwise(prior, name) and _spans_both_signs(prior, name, values)
    ]


def _is_elementwise(prior: Prior, name: str) -> bool:
    return base_support(declared_support(prior.sites[name].message["fn"])).event_dim == 0


def _spans_both_signs(prior: Prior, name: str, values: Tensor) -> bool:
    site = prior.sites[name]
    if site.role is Role.DERIVED:
        return bool((values < 0).any() and (values > 0).any())
    support = base_support(declared_support(site.message["fn"]))
    if support is constraints.real:
        return True
    low, high = (getattr(support, end, None) for end in ("lower_bound", "upper_bound"))
    return bool(low is not None and high is not None and (torch.as_tensor(low) < -1).all())
