"""Which of a posterior's values are log ratios, so that `exp=` may turn them into ratios."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from pyrofed.errors import require
from pyrofed.gaussians.noise import normals, uniforms
from pyrofed.model.forward.observations import is_factor
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.batch import gradient
from pyrofed.model.runs.handlers import Message
from pyrofed.model.runs.program import at_centre, near_centre, total, with_role
from pyrofed.model.runs.sites import Role
from pyrofed.model.runs.supports import base_support, declared_support
from pyrofed.model.validation import made_up
from pyrofed.results.averages.expectations import mean_of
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
    ratios = {name: draws[name].exp() for name in chosen if name in draws}
    for name, values in ratios.items():
        require(
            not values.isinf().any(),
            f"{name!r} is too large to be a log ratio. Leave out `exp`, or name the sites for it.",
        )
    return {**draws, **ratios}


def note_on_ratios(chosen: Collection[str], sites: Collection[str]) -> str:
    others = [name for name in sites if name not in chosen]
    if len(chosen) <= len(others):
        return f"Exponentiated: {', '.join(chosen) or 'nothing'}."
    return f"Exponentiated: all but {', '.join(others)}." if others else "Exponentiated."


def log_ratio_sites(prior: Prior) -> list[str]:
    """The latents that range over both signs and move an outcome's mean, as coefficients do.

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
    scaling = _scales_and_scaled(prior)
    return [
        name
        for name, values in far.items()
        if name not in scaling
        and _is_elementwise(prior, name)
        and _spans_both_signs(prior, name, values)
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


def _scales_and_scaled(prior: Prior) -> set[str]:
    """Such as `log_sigma`, and the standard normal that a scale multiplies.

    With every latent at its mean, the first kind moves no outcome's mean, and the second moves it
    by an amount that depends on the first.
    """
    try:
        means, slopes = _slopes(prior, ())
        scales = {name for name, own in slopes.items() if not own.any()}
        moved_means, rescaled = _slopes(prior, scales)
    except (RuntimeError, ValueError):  # an outcome has no mean, or none on made-up arguments
        return set()
    # The factors of a product have no slope at zero either, and are no scales.
    if scales >= slopes.keys() or not means.allclose(moved_means, equal_nan=True):
        return set()
    return scales | {name for name, own in slopes.items() if not own.allclose(rescaled[name])}


def _slopes(prior: Prior, moved: Collection[str]) -> tuple[Tensor, dict[str, Tensor]]:
    """A mix of the outcomes' means on each set of made-up arguments, and its slope in each site."""

    def at_mean(seed: int, msg: Message, role: Role, transform: Any) -> Any:
        if role is Role.SUMMED:
            return near_centre(0.0, seed)(msg, role, transform)
        free = at_centre(msg, role, transform).detach()
        with suppress(NotImplementedError):
            following = transform.inv(msg["fn"].mean.double()).expand_as(free)
            free = following if following.isfinite().all() else free
        return free + torch.full_like(free, msg["name"] in moved).requires_grad_()

    forms = prior.specification.forms
    variants = made_up.variants(prior.made_up, forms)
    names = dict.fromkeys([*prior.reported, *prior.shared.shapes])
    slopes: dict[str, list[Tensor]] = {name: [] for name in names}
    mixes = []
    for seed, bound in enumerate([*variants, *made_up.varied(variants[-1])]):
        sites = prior.program.run(bound, partial(at_mean, seed), partial=True)
        means = [
            site.log_prob() if is_factor(site) else mean_of(site)
            for name, site in with_role(sites, Role.OBSERVED).items()
            if name not in prior.specification.factors
        ]
        mixed = total(mean * uniforms(mean.shape, seed) for mean in means)
        mixes.append(mixed.detach())
        for name in slopes.keys() & sites.keys():
            slopes[name].append(gradient(mixed, sites[name].value, keep=True).flatten())
    joined = {name: torch.cat(own).nan_to_num(0.0, 0.0, 0.0) for name, own in slopes.items()}
    return torch.stack(mixes), joined
