"""Saved results: a `FitRecord` and the fingerprint of the model, but no code and no rows."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions.transforms import Transform

from pyrofed.errors import FileError, ModelError, SettingsError
from pyrofed.formulas.model import Formula
from pyrofed.io.atomic import FilePath
from pyrofed.io.files import Format
from pyrofed.io.model_source import imported_tree, loaded_source, prepare_digest
from pyrofed.io.records import flatten, record
from pyrofed.model.inputs.data import Bound, Model, accepts
from pyrofed.model.inputs.signature import layers
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.handlers import Message
from pyrofed.model.runs.initial import networks_of
from pyrofed.model.runs.program import at_centre
from pyrofed.model.runs.sites import ModelSite, Role
from pyrofed.model.validation import made_up
from pyrofed.results.fit_record import FitRecord
from pyrofed.results.provenance import Provenance

RESULT = Format("result", version=2, mode=0o666)
#: Each argument takes this many values in turn, in runs of at most this many numbers.
SWEPT_VALUES = 512
SWEPT_NUMBERS = 2**16


@record("SavedResult", renamed={"fitted": "findings"}, added=["formula"])
class SavedResult:
    fitted: FitRecord
    #: Site → its log densities on made-up arguments, at a few fixed points.
    fingerprint: dict[str, Tensor]
    #: The same while one argument at a time runs over a wide range. Format 1 has none.
    sweeps: dict[str, Tensor] | None = None
    #: A formula as JSON, with the levels and scales of the fit, and its notes.
    formula: str | None = None


def write_result(path: FilePath, prior: Prior, fitted: FitRecord) -> None:
    for name, value in fitted.specification.constants.items():
        try:
            flatten(value)
        except TypeError:
            raise SettingsError(
                f"Constant {name!r} is a {type(value).__name__}, which only pickle could save. "
                "Use numbers, text and tensors, or bind it to the model with `functools.partial`."
            ) from None
    model = prior.model
    formula = json.dumps([model.as_data(), model.notes]) if isinstance(model, Formula) else None
    RESULT.write(path, SavedResult(fitted, fingerprint(prior), sweeps(prior), formula))


def read_result(path: FilePath, model: Model | None) -> tuple[Prior, FitRecord]:
    saved: SavedResult = RESULT.read(path)
    specification = saved.fitted.specification
    other = f"{str(path)!r} was fitted with another model"
    if saved.formula is not None:
        model = _saved_formula(saved.formula, model, other)
    if model is None:
        raise SettingsError(f"{str(path)!r} was not fitted with a formula, so pass its model too.")
    if odd := [key for key in specification.forms if not key.isdigit() and not accepts(model, key)]:
        raise FileError(f"{other}: this one has no argument {odd[0]!r}.")
    try:
        prior = Prior(model, specification)
    except ModelError as error:
        raise FileError(f"{other}. {error}") from error
    site = differing_site(fingerprint(prior), saved.fingerprint)
    if site is None and saved.sweeps is not None:
        site = differing_site(sweeps(prior), saved.sweeps)
    if site is not None:
        raise FileError(f"{other}: site {site!r} differs.")
    if has_other_prepare(model, saved.fitted.provenance):
        origin = saved.fitted.provenance
        raise FileError(
            f"{other} file: its `prepare` differs, so the same table would mean something else. "
            f"Use the {origin.model_file} of {origin.date}, whose SHA-256 is {origin.model_sha256}."
        )
    return prior, saved.fitted


def _saved_formula(stored: str, model: Model | None, other: str) -> Model:
    """The formula as it was fitted. One that the user gives must agree with it."""
    fitted = Formula.from_data(*json.loads(stored))
    if model is not None and (difference := fitted.difference_from(model)):
        raise FileError(f"{other}: {fitted!r}, {difference}.")
    return fitted


def has_other_prepare(model: Model, fitted: Provenance) -> bool:
    """A model that comes without a file has no `prepare` to compare."""
    source = loaded_source(layers(model))
    tree = source.tree if source else imported_tree(layers(model))
    if tree is None or fitted.model_file is None:
        return False
    return prepare_digest(tree) != fitted.prepare_sha256


def differing_site(current: dict[str, Tensor], saved: dict[str, Tensor]) -> str | None:
    """The first site at which two fingerprints differ."""
    for site in saved | current:
        old = saved.get(site)
        new = current.get(site)
        # The slack allows for a float32 constant that another machine rounds otherwise.
        if (
            old is None
            or new is None
            or old.shape != new.shape
            or not torch.allclose(old, new, 1e-6, 1e-9, equal_nan=True)
        ):
            return site
    return None


def fingerprint(prior: Prior) -> dict[str, Tensor]:
    """Every site's log density, the likelihood's too. Files depend on these exact points."""
    bounds = list(made_up.varied(made_up.variants(prior.made_up, prior.specification.forms)[-1]))
    return _weighted_sums(prior, {0.01: bounds, 0.5: bounds})


def sweeps(prior: Prior) -> dict[str, Tensor]:
    """Like `fingerprint`, over values wide and dense enough to tell `age > 65` from `age > 66`."""
    forms = prior.specification.forms
    # A large model is costly to run, and its weights leave no room for hand-written thresholds.
    if prior.shared.dim * len(forms) > SWEPT_NUMBERS:
        return {}
    bounds = made_up.swept(prior.made_up, forms, SWEPT_VALUES, SWEPT_NUMBERS)
    # Large values must not drown the others.
    return _weighted_sums(prior, {0.01: bounds}, torch.asinh)


def _weighted_sums(
    prior: Prior,
    runs: Mapping[float, Iterable[Bound]],
    squash: Callable[[Tensor], Tensor] = lambda terms: terms,
) -> dict[str, Tensor]:
    """Site → a sum of its terms for each run: a distance from the prior's centre, and data."""
    sums: dict[str, list[Tensor]] = {}
    # A network's sites are large, and every run uses the same fixed weights.
    weights = cache(lambda count: _sines(count, 2.4, 0).mul_(0.49).add_(1.5))
    sines = cache(lambda count, shift: _sines(count, 1, 1 + shift))
    # No data changes a network's prior, so its values and its sums are made once for each distance.
    networks = networks_of(prior.sites)
    kept_values: dict[str, Tensor] = {}
    kept_sums: dict[Any, Tensor] = {}

    def moved(size: float, message: Message, role: Role, transform: Transform) -> Tensor:
        name = message["name"]
        if name in kept_values:
            return kept_values[name]
        centre = at_centre(message, role, transform)
        if role is Role.SUMMED:
            return centre
        values = centre.add(sines(centre.numel(), len(name)).view(centre.shape), alpha=size)
        return kept_values.setdefault(name, values) if name in networks else values

    def weighted_sum(site: ModelSite) -> Tensor:
        scale = site.message["scale"]
        is_fixed = site.name in networks and not isinstance(scale, Tensor)
        if not (is_fixed and (site.name, scale) in kept_sums):
            terms = site.log_density().detach().flatten().nan_to_num(0.0, 0.0, 0.0)
            kept_sums[site.name, scale] = squash(terms) @ weights(len(terms))
        return kept_sums[site.name, scale]

    for size, bounds in runs.items():
        kept_values.clear()
        kept_sums.clear()
        for bound in bounds:
            for name, site in prior.program.run(bound, partial(moved, size), partial=True).items():
                with suppress(Exception):  # a made-up outcome may lie outside its support
                    if site.role is not Role.DERIVED:
                        sums.setdefault(name, []).append(weighted_sum(site))
    return {name: torch.stack(values) for name, values in sums.items() if values}


def _sines(count: int, step: float, first: float) -> Tensor:
    """sin(first + step i) for each i, as the sine of a sum, which takes far fewer sines."""
    width = math.isqrt(count) + 1
    fine = step * torch.arange(width) + first
    coarse = step * width * torch.arange(width)
    return coarse.sin().outer(fine.cos()).addr_(coarse.cos(), fine.sin()).flatten()[:count]
