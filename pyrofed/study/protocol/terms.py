"""Between a fit's `Plan` and the `Terms` that an invitation states."""

from __future__ import annotations

import base64
import json
import secrets

import safetensors.torch
import torch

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
from pyrofed.results.posterior import LOO_DRAWS
from pyrofed.study.protocol.invitation import StudyNeeds, Terms
from pyrofed.study.protocol.rules import Rules
from pyrofed.tables.model_file import ModelFile, file_hash, has_hash

#: What a study asks for if its method has no budget, and takes more than a handful of rounds.
MANY_EXCHANGES = 5000
#: The exchanges of `describe` and `loo`.
QUESTIONS = 3


def make_terms(
    file: ModelFile,
    plan: Plan,
    rounds: int | None,
    exchanges: int | None,
    sites: tuple[str, ...],
    masked: bool,
) -> Terms:
    try:
        outline, tensors = flatten(plan)
    except TypeError as error:
        raise SettingsError(
            "An invitation can state only pyrofed's own settings, numbers, text and tensors, but "
            f"the method or `constants` holds something else. {error}."
        ) from None
    exchanges = exchanges or _exchanges(plan, rounds)
    dim = _least_parameters(file.model, plan)
    points = evaluations_needed(plan, dim, exchanges)
    return Terms(
        study=secrets.token_hex(16),
        model_sha256=file.sha256,
        needs=StudyNeeds(exchanges=exchanges, parameters=dim, evaluations=points),
        rounds=rounds,
        plan=json.loads(outline),
        tensors=base64.b64encode(safetensors.torch.save(tensors)).decode() if tensors else "",
        sites=sites,
        masked=masked,
        formula=file.model.as_data() if file.is_data and isinstance(file.model, Formula) else None,
    )


def require_model_choice(path: FilePath | None, terms: Terms) -> None:
    if terms.formula is None:
        require(path is not None, "This study needs its model file, before the file of rows.")
    else:
        require(path is None, "This study's invitation holds its formula: name no model file.")


def load_model(path: FilePath | None, terms: Terms) -> ModelFile:
    """The invitation's formula. Or else run the model file, but only if it is the study's."""
    if terms.formula is not None:
        return _formula(terms)
    assert path is not None
    if not has_hash(path, terms.model_sha256):
        raise SiteError(
            f"{str(path)!r} is not the study's model file: its SHA-256 is {file_hash(path)}, and "
            f"the invitation's is {terms.model_sha256}.",
            "other-model",
        )
    return ModelFile.load(path, terms.model_sha256)


def _formula(terms: Terms) -> ModelFile:
    try:
        model = Formula.from_data(terms.formula)
        require(model.lacking is None, f"The coordinator must {model.lacking}.")
    except SettingsError as error:
        raise SiteError(f"The invitation's formula cannot be used. {error}", "bad-model") from None
    return ModelFile.of_formula(model, 'Ask the coordinator for a study with missing="{}"')


def read_plan(terms: Terms, device: torch.device | str | None = None) -> Plan:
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


def _exchanges(plan: Plan, rounds: int | None) -> int:
    if rounds is None:
        return Rules().max_exchanges if plan.method.takes_few_rounds else MANY_EXCHANGES
    closing = sum(stage.most_exchanges() for stage in plan.method.stages(rounds))
    return 1 + rounds + closing + QUESTIONS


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
