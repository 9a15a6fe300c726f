"""The fit of one of a study's models, by itself or as part of a plan."""

from __future__ import annotations

from dataclasses import fields
from functools import partial

import torch

from pyrofed.dictionary.coding import MissingValuesWarning
from pyrofed.errors import require, warn
from pyrofed.federation.plan import Plan
from pyrofed.fitting.ending import Ending
from pyrofed.fitting.run import Callback, Run
from pyrofed.formulas.model import Formula
from pyrofed.io.records import encode, map_tensors
from pyrofed.methods.bayes_admm.settings import BayesADMM
from pyrofed.model.inputs.data import Model
from pyrofed.model.runs.scope import isolated
from pyrofed.plans.findings import Finding
from pyrofed.results.estimate import Estimate
from pyrofed.results.posterior import Posterior
from pyrofed.study.coordinator.amending import last_progress
from pyrofed.study.coordinator.coordinator import Coordinator
from pyrofed.study.coordinator.matching import candidates
from pyrofed.study.coordinator.remote_clients import AgreedModel
from pyrofed.study.coordinator.study import Study


class StudyFit:
    """If `finish` is cut short to wait for the sites, another call goes on from there."""

    def __init__(
        self,
        study: Study,
        coordinator: Coordinator,
        place: int,
        model: Model,
        device: torch.device | str | None = None,
    ) -> None:
        self._study = study
        self._name = list(study.plan.fits)[place]
        sites = coordinator.sites(place)
        self._agreed = agreed = sites.model
        left_out = _note_on_rows(agreed)
        if isinstance(model, Formula):
            data = model.as_data()
            imputed = (
                data["impute"] and f"Missing values are imputed in {', '.join(data['impute'])}."
            )
            model = Formula.from_data(data, filter(None, [left_out, imputed]))
        if left_out:
            whose = f"In the fit {self._name!r}: " * (len(study.plan.fits) > 1)
            warn(whose + left_out, MissingValuesWarning)
        plan = agreed.fit.plan
        scope = partial(isolated, plan.seed, device)
        with scope():
            plan = map_tensors(lambda tensor: tensor.to(torch.get_default_device()), plan)
            earlier = last_progress(study.folder, place)
        self._run = Run(model, sites, plan, scope, study.folder.checkpoint(place), earlier)

    def finish(
        self, rounds: int | None, progress: bool = False, callback: Callback | None = None
    ) -> tuple[Posterior | Estimate, Ending]:
        agreed = self._agreed
        result, ending = self._run.finish(rounds or agreed.fit.rounds, progress, callback)
        if not ending.interrupted:
            self._study.stored.write(self.finding(result))
        return result, ending

    def finding(self, result: Posterior | Estimate) -> Finding:
        figures = self._agreed.server.rows, self._agreed.left_out, len(result.history)
        return Finding(self._name, "fit", result, None, *figures)


def fit_study(
    model: Model,
    study: Study,
    given: Plan,
    rounds: int | None,
    device: torch.device | str | None,
    progress: bool,
    callback: Callback | None,
) -> tuple[Posterior | Estimate, Ending]:
    fits = list(study.plan.fits.values())
    places = candidates(model, [fit.file.model for fit in fits])
    if len(places) == 1:  # so that no site is waited for in vain
        _require_repeated(given, fits[places[0]].plan)
    with study.opened() as coordinator:
        place = coordinator.place_of(model)
        _require_repeated(given, fits[place].plan)
        return StudyFit(study, coordinator, place, model, device).finish(rounds, progress, callback)


def _require_repeated(given: Plan, invited: Plan) -> None:
    """A call's own settings may repeat the invitations', but not change them."""
    defaults = Plan(BayesADMM(), (), {}, 0, False)
    for name in (field.name for field in fields(Plan)):
        asked, *allowed = (encode(getattr(plan, name)) for plan in (given, defaults, invited))
        require(
            asked in allowed,
            f"The study's invitations fix `{name}` as {getattr(invited, name)!r}. Leave it out, "
            "or create a new study.",
        )


def _note_on_rows(model: AgreedModel) -> str | None:
    """How many rows the sites have left out as incomplete, as far as the census tells."""
    least, most = model.left_out or (0, 0)
    if not most:
        return None
    if least == most:
        return f"Left out {least:,} of {least + model.server.rows:,} rows as incomplete."
    return (
        f"Left out {least:,} to {most:,} rows as incomplete. A site with fewer than its "
        "`min_cell` does not say how many."
    )
