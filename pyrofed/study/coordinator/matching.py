"""Whether a call's model, or a result's, is one to which the sites have consented."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pyrofed.errors import ModelError
from pyrofed.formulas.model import Formula
from pyrofed.model.inputs.data import Model
from pyrofed.model.priors.prior import Prior
from pyrofed.results.saved.storage import differing_site, fingerprint
from pyrofed.results.sensitivity.other_prior import stands_in_for


def candidates(model: Model, invited: Sequence[Model]) -> list[int]:
    """The places of the study's models that this may be, as far as that shows without the sites."""
    if same := [place for place, own in enumerate(invited) if own is model]:
        return same
    differences = [_difference(model, own) for own in invited]
    if all(differences):
        remedy = "`study.model`" if len(invited) == 1 else "one of `study.plan.models`"
        raise ModelError(f"{differences[0]} Use {remedy}.")
    return [place for place, difference in enumerate(differences) if difference is None]


def _difference(model: Model, own: Model) -> str | None:
    """Formulas of other columns can have the same sites. Priors are compared as for any model."""
    if not (isinstance(model, Formula) or isinstance(own, Formula)):
        return None
    if not (isinstance(model, Formula) and isinstance(own, Formula)):
        return "This is not the study's model."
    given, invited = (Formula.from_data(f.as_data() | {"priors": {}}) for f in (model, own))
    difference = invited.difference_from(given)
    return difference and f"The study is of {own!r}, {difference}."


def matching(model: Model, fitted: Prior | None, invited: dict[int, Prior]) -> int:
    """The place of the one among ``invited`` that is ``model``, as it was ``fitted``."""
    errors = []
    for place, own in invited.items():
        try:
            if model is not own.model:
                _require_same_model(model, own)
            if fitted is not None:
                _require_same_terms(fitted, own)
        except ModelError as error:
            errors.append(error)
        else:
            return place
    for place, own in invited.items():
        # Sites compute only the likelihood, which a result of `with_prior` shares.
        if fitted is not None and stands_in_for(fitted, own):
            return place
    raise errors[0]


def _require_same_model(model: Model, own: Prior) -> None:
    """Sites run the study's file. With another model the result would predict wrongly."""
    problem = "This is not the model in the study's model file or invitations. Use `study.model`."
    try:
        given = Prior(model, own.specification)
    except ModelError as error:
        raise ModelError(problem) from error
    if site := differing_site(fingerprint(given), fingerprint(own)):
        raise ModelError(f"Site {site!r} differs. {problem}")


def _require_same_terms(fitted: Prior, own: Prior) -> None:
    """Sites would score the result's draws under the study's constants and local sites."""
    specification = replace(own.specification, constants=fitted.specification.constants)
    if list(fitted.shared.shapes.items()) != list(own.shared.shapes.items()) or differing_site(
        fingerprint(Prior(own.model, specification)), fingerprint(own)
    ):
        raise ModelError("This result has other `constants` or shared sites than the study.")
