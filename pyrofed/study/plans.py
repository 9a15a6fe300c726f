"""Between a fit's `Plan` and the `Terms` that an invitation states."""

from __future__ import annotations

import base64
import json
import secrets

import safetensors.torch
import torch

from pyrofed.atomic import FilePath
from pyrofed.density.inputs.data import Model, without_data
from pyrofed.density.inputs.signature import Signature
from pyrofed.density.runs.layout import Layout
from pyrofed.density.runs.program import at_centre, free_values
from pyrofed.density.runs.scope import isolated
from pyrofed.density.runs.sites import Role
from pyrofed.density.vetting import made_up
from pyrofed.density.vetting.reading import check_spelling
from pyrofed.errors import FileError, SettingsError, SiteError
from pyrofed.methods import catalogue  # noqa: F401 (it declares what a study may have to decode)
from pyrofed.methods.bayes_admm import BayesADMM
from pyrofed.methods.correction import MAX_EXCHANGES
from pyrofed.methods.local_training import LocalTraining
from pyrofed.plan import Plan
from pyrofed.records import flatten, unflatten
from pyrofed.study import evaluations
from pyrofed.study.invitation import StudyNeeds, Terms
from pyrofed.study.rules import Rules
from pyrofed.tables.model_file import ModelFile, file_hash, has_hash

#: What a study asks for if its method has no budget, and takes more than a handful of rounds.
MANY_EXCHANGES = 5000
#: The exchanges of `describe` and `loo`.
QUESTIONS = 3


def draw_up(file: ModelFile, plan: Plan, rounds: int | None, exchanges: int | None) -> Terms:
    try:
        outline, tensors = flatten(plan)
    except TypeError as error:
        raise SettingsError(
            "An invitation can state only pyrofed's own settings, numbers, text and tensors, but "
            f"the method or `constants` holds something else. {error}."
        ) from None
    exchanges, dim = exchanges or _exchanges(plan, rounds), _least_parameters(file.model, plan)
    points = evaluations.of_study(plan, dim, exchanges)
    return Terms(
        study=secrets.token_hex(16),
        model_sha256=file.sha256,
        needs=StudyNeeds(exchanges=exchanges, parameters=dim, evaluations=points),
        rounds=rounds,
        plan=json.loads(outline),
        tensors=base64.b64encode(safetensors.torch.save(tensors)).decode() if tensors else "",
    )


def load_model(path: FilePath, terms: Terms) -> ModelFile:
    """Run a model file, but only if it is the study's."""
    if not has_hash(path, terms.model_sha256):
        raise SiteError(
            f"{str(path)!r} is not the study's model file: its SHA-256 is {file_hash(path)}, and "
            f"the invitation's is {terms.model_sha256}.",
            "other-model",
        )
    return ModelFile.load(path, terms.model_sha256)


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
    method, usual = plan.method, Rules().max_exchanges
    if rounds is not None:
        closing = isinstance(method, LocalTraining) + (MAX_EXCHANGES if plan.correction else 0)
        return 1 + rounds + closing + QUESTIONS
    is_quick = type(method) is BayesADMM and method.rho is None and method.guide in ("auto", "full")
    return usual if is_quick else MANY_EXCHANGES


def _least_parameters(model: Model, plan: Plan) -> int:
    """Of the shared sites that the model reaches when each of its arguments is one column."""
    server, program = without_data(model, plan.constants), plan.set_up.program
    # An outcome that kept its default of None would be taken for a parameter.
    optional = [name for name in Signature.of(model).unset if name not in plan.constants]
    columns = dict.fromkeys(optional, made_up.Form("float", (None,)))
    stand_in = made_up.stand_ins(server, made_up.forms_for(server, columns))[0]
    sites = program.run(stand_in, at_centre, partial=True)
    # Sites would find this out too, but only after the invitations had gone out.
    check_spelling(program, sites)
    return Layout.of(free_values(sites, Role.SHARED)).dim
