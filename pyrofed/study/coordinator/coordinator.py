"""Opening a study for one call, such as a fit.

The coordinator checks that the call has the model and the plan to which the sites consented, and
that their reports agree. It then offers the sites as the call's clients.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace

import torch

from pyrofed.errors import DataError, ModelError, PyrofedError, require
from pyrofed.federation.plan import Plan
from pyrofed.formulas.model import Formula
from pyrofed.io.records import encode, map_tensors
from pyrofed.methods.bayes_admm.settings import BayesADMM
from pyrofed.methods.protocol import Server
from pyrofed.model.inputs.data import Model
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.scope import isolated
from pyrofed.model.validation.report import Report
from pyrofed.results.saved.storage import differing_site, fingerprint
from pyrofed.results.sensitivity.other_prior import stands_in_for
from pyrofed.study.coordinator.exchanges import Exchanges
from pyrofed.study.coordinator.folder import StudyFolder
from pyrofed.study.coordinator.remote_clients import RemoteClients
from pyrofed.study.protocol.checksums import SetUpReply, require_distinct_rows
from pyrofed.study.protocol.documents import sole_use
from pyrofed.study.protocol.terms import load_model, read_plan
from pyrofed.study.protocol.transport import Transport


class Coordinator:
    def __init__(self, folder: StudyFolder, transport: Transport, timeout: float | None) -> None:
        self.folder = folder
        self.transport = transport
        self.timeout = timeout
        self.model: Model = load_model(folder.model, folder.enrolment.terms).model
        # Later, another model file may have defined a compressor of the same name.
        self._plan = read_plan(folder.enrolment.terms)

    def plan(self, device: torch.device | str | None = None, given: Plan | None = None) -> Plan:
        """The invitations' plan. A call's own, ``given``, may repeat it but not change it."""
        with isolated(device=device):
            plan = map_tensors(lambda tensor: tensor.to(torch.get_default_device()), self._plan)
        if given is None:
            return plan
        defaults = Plan(BayesADMM(), (), {}, 0, False)
        for name in (field.name for field in fields(Plan)):
            asked, *allowed = (encode(getattr(p, name)) for p in (given, defaults, plan))
            require(
                asked in allowed,
                f"The study's invitations fix `{name}` as {getattr(plan, name)!r}. Leave it out, "
                "or create a new study.",
            )
        return plan

    @contextmanager
    def exchanges(self) -> Iterator[Exchanges]:
        with sole_use(self.folder.path):
            yield Exchanges(self.folder.path, self.folder.enrolment, self.transport, self.timeout)

    @contextmanager
    def sites(self, model: Model, fitted: Prior | None = None) -> Iterator[RemoteClients]:
        """The sites, once each has consented, and if they run ``model``, as it was ``fitted``."""
        _require_same_formula(model, self.model)
        plan = self.plan()
        with self.exchanges() as exchanges:
            sites = RemoteClients(exchanges, self.folder.enrolment.terms)
            with isolated(plan.seed):
                sites.server = self._agree(sites.set_up_replies, plan, exchanges)
                own = sites.server.prior
                try:
                    if model is not self.model:
                        _require_same_model(model, own)
                    if fitted is not None:
                        _require_same_terms(fitted, own)
                except ModelError:
                    # Sites compute only the likelihood, which a result of `with_prior` shares.
                    if fitted is None or not stands_in_for(fitted, own):
                        raise
                sites.take_census()
            yield sites

    def _agree(self, sites: dict[str, SetUpReply], plan: Plan, asked: Exchanges) -> Server:
        reports = {name: reply.report for name, reply in sites.items()}
        try:
            require_distinct_rows(sites)
            _require_same_arguments(reports)
            return plan.server(self.model, reports)
        except PyrofedError:
            # So that a site can mend its file without a new study.
            asked.ledger.reopen()
            raise


def _require_same_arguments(reports: dict[str, Report]) -> None:
    """Where a column is missing or misnamed, the model would use its argument's default."""
    holders = {key: name for name, report in reports.items() for key in report.forms}
    for name, report in reports.items():
        if missing := [key for key in holders if key not in report.forms]:
            raise DataError(
                f"Site {holders[missing[0]]!r} gives the model {missing[0]!r}, but site {name!r} "
                "does not. Once every site's file has the same columns, run the study again."
            )


def _require_same_formula(model: Model, own: Model) -> None:
    """Formulas of other columns can have the same sites. Priors are compared as for any model."""
    if model is own or not (isinstance(model, Formula) or isinstance(own, Formula)):
        return
    if not (isinstance(model, Formula) and isinstance(own, Formula)):
        raise ModelError("This is not the study's model. Use `study.model`.")
    given, invited = (Formula.from_data(f.as_data() | {"priors": {}}) for f in (model, own))
    if difference := invited.difference_from(given):
        raise ModelError(f"The study is of {own!r}, {difference}. Use `study.model`.")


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
