"""Between a plan of analyses and the `Terms` that an invitation states."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import date

import safetensors.torch
import torch

from pyrofed.dictionary.documents import columns_as_data, columns_from_data
from pyrofed.errors import FileError, SettingsError, SiteError, require
from pyrofed.federation.plan import Plan
from pyrofed.formulas.model import Formula
from pyrofed.io.atomic import FilePath
from pyrofed.io.records import flatten, unflatten
from pyrofed.methods import catalogue  # noqa: F401 (it declares what a study may have to decode)
from pyrofed.model.inputs.data import Model, without_data
from pyrofed.model.inputs.signature import Signature
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import at_centre, free_values
from pyrofed.model.runs.scope import isolated
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation import made_up
from pyrofed.model.validation.first_runs import check_spelling
from pyrofed.plans.analysis_plan import ONLY_FIT, AnalysisPlan
from pyrofed.plans.document import Average, Inquiry, PlanDocument
from pyrofed.plans.planned_fit import PlannedFit
from pyrofed.results.asking import LOO_DRAWS
from pyrofed.study.protocol.invitation import Amendment, ModelTerms, StudyNeeds, Terms
from pyrofed.study.protocol.rules import Rules
from pyrofed.tables.model_file import ModelFile, file_hash, has_hash

#: What a study asks for if its method has no budget, and takes more than a handful of rounds.
MANY_EXCHANGES = 5000
#: The exchanges of `describe` and `loo`.
QUESTIONS = 3


def make_terms(
    plan: AnalysisPlan,
    study: str,
    sites: tuple[str, ...],
    masked: bool,
    exchanges: int | None,
    amendments: tuple[Amendment, ...] = (),
) -> Terms:
    last_day = plan.consent.expires
    require(last_day is None or date.today() <= last_day, f"The plan expired on {last_day}.")
    first, *further = (_model_terms(name, plan, exchanges) for name in plan.fits)
    return Terms(
        **dict(first),
        study=study,
        sites=sites,
        masked=masked,
        further=tuple(further),
        analyses=None if plan.is_one_model else plan.document.as_data(),
        amendments=amendments,
    )


def _model_terms(name: str, whole: AnalysisPlan, exchanges: int | None) -> ModelTerms:
    fit = whole.fits[name]
    file = fit.file
    try:
        outline, tensors = flatten(fit.plan)
    except TypeError as error:
        raise SettingsError(
            "An invitation can state only pyrofed's own settings, numbers, text and tensors, but "
            f"the method or `constants` holds something else. {error}."
        ) from None
    inquiries = [inquiry for inquiry in whole.document.inquiries.values() if name in inquiry.of]
    exchanges = exchanges or _exchanges(fit.plan, fit.rounds, len(inquiries))
    dim = _least_parameters(file.model, fit.plan)
    points = evaluations_needed(fit.plan, dim, exchanges) + sum(map(_evaluations_of, inquiries))
    return ModelTerms(
        model_sha256=file.sha256,
        needs=StudyNeeds(exchanges=exchanges, parameters=dim, evaluations=points),
        rounds=fit.rounds,
        plan=json.loads(outline),
        tensors=base64.b64encode(safetensors.torch.save(tensors)).decode() if tensors else "",
        formula=file.model.as_data() if file.is_data and isinstance(file.model, Formula) else None,
        described=columns_as_data(file.described),
    )


def document_of(terms: Terms) -> PlanDocument | None:
    if terms.analyses is None:
        return None
    try:
        document = PlanDocument.from_data(terms.analyses)
        require(len(document.fits) == len(terms.models), "Its fits are not the invitation's.")
    except SettingsError as error:
        raise SiteError(f"The invitation's plan cannot be used. {error}", "bad-model") from None
    return document


def fit_names(terms: Terms) -> list[str]:
    document = document_of(terms)
    return [ONLY_FIT] if document is None else list(document.fits)


def load_plan(paths: Sequence[FilePath], terms: Terms) -> AnalysisPlan:
    """The inverse of `make_terms`. ``paths`` must hold each of its model files."""
    fits = [load_fit(paths, model) for model in terms.models]
    if (document := document_of(terms)) is None:
        return AnalysisPlan.of_one(fits[0])
    return AnalysisPlan(document, dict(zip(document.fits, fits, strict=True)))


def load_fit(
    paths: Sequence[FilePath], terms: ModelTerms, device: torch.device | str | None = None
) -> PlannedFit:
    file = load_model(paths, terms)
    # At once, since another model file may later define a compressor of the same name.
    plan = fit_plan(terms, device)
    return PlannedFit(replace(file, constants=plan.constants), plan, terms.rounds)


def require_model_choice(paths: Sequence[FilePath], terms: Terms) -> None:
    if any(model.formula is None for model in terms.models):
        require(bool(paths), "This study needs its model file, before the file of rows.")
    else:
        require(not paths, "This study's invitation holds its formula: name no model file.")


def load_model(paths: Sequence[FilePath], terms: ModelTerms) -> ModelFile:
    """The invitation's formula. Or else run the one of these files that is the study's."""
    if terms.formula is not None:
        return _formula(terms)
    for path in paths:
        if has_hash(path, terms.model_sha256):
            return ModelFile.load(path, terms.model_sha256)
    given = "; ".join(f"{str(path)!r} has {file_hash(path)}" for path in paths)
    raise SiteError(
        f"This is not the study's model file, whose SHA-256 is {terms.model_sha256}: {given}.",
        "other-model",
    )


def _formula(terms: ModelTerms) -> ModelFile:
    try:
        model = Formula.from_data(terms.formula)
        require(model.lacking is None, f"The coordinator must {model.lacking}.")
        described = columns_from_data(terms.described)
    except SettingsError as error:
        raise SiteError(f"The invitation's formula cannot be used. {error}", "bad-model") from None
    file = ModelFile.of_formula(model, 'Ask the coordinator for a study with missing="{}"')
    return replace(file, described=described)


def fit_plan(terms: ModelTerms, device: torch.device | str | None = None) -> Plan:
    """Run the model file just before, since it may define a compressor of its own."""
    try:
        tensors = safetensors.torch.load(base64.b64decode(terms.tensors)) if terms.tensors else {}
        with isolated(device=device):
            plan = unflatten(json.dumps(terms.plan), tensors)
    except Exception as error:
        raise FileError(
            "The study's plan has settings that neither this pyrofed nor the model file defines. "
            "Both sides need the same release."
        ) from error
    return plan


def _exchanges(plan: Plan, rounds: int | None, inquiries: int) -> int:
    if rounds is None:
        return Rules().max_exchanges if plan.method.takes_few_rounds else MANY_EXCHANGES
    closing = sum(stage.most_exchanges() for stage in plan.method.stages(rounds))
    return 1 + rounds + closing + QUESTIONS + inquiries


def _evaluations_of(inquiry: Inquiry) -> int:
    values = inquiry.at.values() if isinstance(inquiry, Average) else ()
    settings = math.prod(len(value) for value in values if isinstance(value, list))
    return inquiry.needs_results * settings * LOO_DRAWS


def evaluations_needed(plan: Plan, dim: int, exchanges: int) -> int:
    """Of a site's likelihood in so many exchanges, with one leave-one-out score."""
    closing = sum(stage.most_evaluations(dim) for stage in plan.method.stages(None))
    return exchanges * plan.method.evaluations_per_round(dim) + closing + LOO_DRAWS


def _least_parameters(model: Model, plan: Plan) -> int:
    """Of the shared sites that the model reaches when each of its arguments is one column."""
    server = without_data(model, plan.constants)
    program = plan.set_up.program
    # An outcome that kept its default of None would be taken for a parameter.
    optional = [name for name in Signature.of(model).unset if name not in plan.constants]
    columns = dict.fromkeys(optional, made_up.Form("float", (None,)))
    stand_in = made_up.variants(server, made_up.forms_for(server, columns))[0]
    sites = program.run(stand_in, at_centre, partial=True)
    if not isinstance(model, Formula):
        # Sites would find this out too, but only after the invitations had gone out.
        check_spelling(program, sites)
    return Layout.of(free_values(sites, Role.SHARED)).dim
