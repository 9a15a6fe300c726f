"""Another model's prior over a fit's shared sites, and the check that nothing else differs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyrofed.errors import ModelError, require
from pyrofed.formulas.model import Formula
from pyrofed.gaussians.noise import normals
from pyrofed.model.inputs.data import Arguments, Bound, Model, accepts
from pyrofed.model.inputs.tabular import tabular
from pyrofed.model.priors.prior import Prior, check_constants
from pyrofed.model.priors.specification import DryRun
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import at, free_values, near_centre, with_role
from pyrofed.model.runs.sites import Role, with_trailing
from pyrofed.model.runs.supports import base_support, declared_support
from pyrofed.model.validation import made_up
from pyrofed.model.validation.fingerprint import Fingerprinter, agree
from pyrofed.results.saved.storage import SWEPT_NUMBERS, SWEPT_VALUES

NEEDS_FIT = "It needs a fit of its own."
#: The likelihoods are compared at this many values of the shared sites.
COMPARED_POINTS = 3


def other_prior(old: Prior, given: Model | Mapping[str, Any], constants: Arguments) -> Prior:
    """The prior of ``model``, laid out as the old one is."""
    fitted = old.specification
    model = _completed(given, old.model)
    check_constants([model], constants)
    if odd := [key for key in fitted.forms if not key.isdigit() and not accepts(model, key)]:
        raise ModelError(f"The new model has no argument {odd[0]!r}. {NEEDS_FIT}")
    draft = replace(fitted, constants=fitted.constants | constants, factors=())
    try:
        run = DryRun.of(model, draft)
    except ModelError as error:
        raise ModelError(
            "The new model must run on the fit's arguments, and have its shared sites "
            f"{list(old.shared.shapes)} in the same shapes. {NEEDS_FIT}"
        ) from error
    if added := [n for n in free_values(run.sites, Role.SHARED) if n not in old.shared.shapes]:
        raise ModelError(f"The new model has the further shared site {added[0]!r}. {NEEDS_FIT}")
    _require_free_of_data(run)
    counted_by_clients = with_role(old.sites, Role.OBSERVED).keys() - set(fitted.factors)
    factors = tuple(name for name in run.data_free if name not in counted_by_clients)
    return Prior(model, replace(draft, factors=factors, fingerprint=run.fingerprint(factors)))


def _completed(given: Any, fitted: Model) -> Model:
    """A formula takes its levels and scales from the fitted one."""
    if isinstance(fitted, Formula) and isinstance(given, Mapping):
        return fitted.with_priors(given)
    require(callable(given), f"`model` must be callable, not a {type(given).__name__}.")
    if not isinstance(fitted, Formula):
        return given
    if difference := fitted.difference_from(given, priors=False):
        raise ModelError(f"The posterior is of {fitted!r}, {difference}. {NEEDS_FIT}")
    model = given.like(fitted)
    if not _reads_alike(model, fitted):
        raise ModelError(f"The new formula has its scales from other rows. {NEEDS_FIT}")
    return model


def _reads_alike(one: Model, other: Model) -> bool:
    """Formulas make their own arguments, so the same run on made-up ones proves too little."""
    if not (isinstance(one, Formula) and isinstance(other, Formula)):
        return tabular(one) is tabular(other)
    is_scaled_alike = one.as_data()["pooled"] == other.as_data()["pooled"]
    return is_scaled_alike and other.difference_from(one, priors=False) is None


def _require_free_of_data(run: DryRun) -> None:
    specification = run.specification
    for bound in made_up.variants(run.made_up, specification.forms):
        try:
            own = Fingerprinter.of(specification.program, bound, specification.shared).prior
        except Exception:  # the model cannot run on this variant
            continue
        for name, values in run.fingerprinter.prior.items():
            if not agree(own[name], values):
                raise ModelError(
                    f"The new prior of site {name!r} depends on the data. Give it numbers, or "
                    "`constants`."
                )


def unconstrained(prior: Prior, values: dict[str, Tensor]) -> Tensor:
    """Draws of the shared latents as (draws, dim). A value outside its support becomes NaN."""
    layout = Layout.of({name: draws[0] for name, draws in values.items()})

    def one(vector: Tensor) -> Tensor:
        given = layout.unpack(vector)
        free = {}

        def choose(name: str, fn: Any, transform: Any) -> Tensor:
            inside = base_support(declared_support(fn)).check(given[name])
            value = transform.inv(given[name])
            inside = with_trailing(inside, value.dim() - inside.dim())
            free[name] = torch.where(inside, value, torch.nan)
            return value.nan_to_num(0.0, 0.0, 0.0)

        prior.log_density_choosing(prior.centre, choose)
        return prior.shared.pack(free)

    flat = torch.cat([draws.reshape(len(draws), -1) for draws in values.values()], 1)
    with torch.no_grad():
        return torch.cat([*map(prior.map_draws(one), flat.split(1024))])


def differing_term(old: Prior, new: Prior, old_theta: Tensor, new_theta: Tensor) -> str | None:
    """The first outcome or local site whose density differs, at the same values of the latents.

    The arguments are made up, and as varied as those by which `load` knows a model.
    """
    scored = set()
    pairs = zip(_terms(old, old_theta), _terms(new, new_theta), strict=True)
    for before, after in pairs:
        for name in before | after:
            if name in before and name in after and agree(before[name], after[name]):
                scored |= {name} if before[name].isfinite().any() else set()
            else:
                return name
    outcomes = scored - with_role(old.sites, Role.LOCAL, Role.SUMMED).keys()
    if not outcomes:
        raise ModelError(
            "The model's likelihood cannot be computed on made-up arguments, so it cannot be "
            f"compared with the new model's. {NEEDS_FIT}"
        )
    return None


def stands_in_for(other: Prior, own: Prior) -> bool:
    """Whether clients that run ``own`` can take the other's unconstrained draws as they are."""
    if list(other.shared.shapes.items()) != list(own.shared.shapes.items()):
        return False
    if other.specification.factors != own.specification.factors:
        return False
    if not _reads_alike(other.model, own.model):
        return False
    theta = own.centre + 0.1 * normals((COMPARED_POINTS, own.shared.dim), seed=0)
    ours, theirs = (prior.change_variables(theta)[0] for prior in (own, other))
    with suppress(ModelError):
        has_same_supports = all(agree(theirs[name], values) for name, values in ours.items())
        return has_same_supports and differing_term(own, other, theta, theta) is None
    return False


def _terms(prior: Prior, theta: Tensor) -> Iterator[dict[str, Tensor]]:
    """For each set of made-up arguments, the terms that clients compute."""
    for number, bound in enumerate(_arguments(prior)):
        point = at(prior.shared.unpack(theta[number % len(theta)]), near_centre(0.5, number))
        sites = prior.program.run(bound, point, partial=True)
        terms = {}
        for name, site in with_role(sites, Role.OBSERVED, Role.LOCAL, Role.SUMMED).items():
            if name not in prior.specification.factors:
                with suppress(Exception):  # a made-up outcome may lie outside its support
                    terms[name] = site.log_density().detach()
        yield terms


def _arguments(prior: Prior) -> Iterator[Bound]:
    forms = prior.specification.forms
    variants = made_up.variants(prior.made_up, forms)
    yield from variants
    yield from made_up.varied(variants[-1])
    yield from made_up.swept(prior.made_up, forms, SWEPT_VALUES, SWEPT_NUMBERS)
