"""Changing a study: new terms that name the old, and a new invitation for each site.

Masks depend on the terms' digest, so none is used both before and after.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pyrofed.errors import require
from pyrofed.federation.checkpoint import CHECKPOINT
from pyrofed.methods.protocol import Progress
from pyrofed.plans.analysis_plan import AnalysisPlan
from pyrofed.study.coordinator.coordinator import FORECAST, Coordinator
from pyrofed.study.coordinator.folder import (
    StudyFolder,
    checked_names,
    enrol,
    invited,
    prepare,
    work_folder,
)
from pyrofed.study.coordinator.ledger import SET_UP_TITLE, Ledger
from pyrofed.study.coordinator.stored_findings import StoredFindings
from pyrofed.study.protocol.invitation import Amendment, Enrolment, Terms
from pyrofed.study.protocol.terms import make_terms


@dataclass(frozen=True)
class Changes:
    add: tuple[str, ...]
    drop: tuple[str, ...]
    new_rows: bool
    reinvite: tuple[str, ...]

    @classmethod
    def of(cls, add: Any, drop: Any, new_rows: bool, reinvite: Any) -> Changes:
        return cls(_names(add), _names(drop), bool(new_rows), _names(reinvite))

    @property
    def alter_rows(self) -> bool:
        return bool(self.add or self.drop or self.new_rows)


def _names(given: Iterable[str] | str) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(map(str, given))


def amend(
    coordinator: Coordinator,
    stored: StoredFindings,
    plan: AnalysisPlan | None,
    models: list[bytes],
    changes: Changes,
) -> list[str]:
    """The names of the sites that need new invitations. ``models`` are the new plan's files."""
    folder = stored.folder
    old = folder.enrolment
    require(bool(old.terms.sites), "A study that release 0.1.0 began cannot be amended.")
    require(bool(plan or changes.alter_rows or changes.reinvite), "There is nothing to amend.")
    new = _with_sites(old, changes)
    ledger = coordinator.exchanges.ledger
    if plan is None and not changes.alter_rows and ledger.title == SET_UP_TITLE:
        # No other site has seen anything that came from the invitations which went astray.
        for name in changes.reinvite:
            ledger.forget(old.terms.sites.index(name) + 1)
        enrol(folder.path, new)
        return list(changes.reinvite)

    names = checked_names(site.name for site in new.sites)
    amendments = (*old.terms.amendments, _amendment(stored, ledger, changes))
    if plan is None:
        terms = old.terms.model_copy(update={"sites": names, "amendments": amendments})
    else:
        terms = make_terms(plan, old.terms.study, names, old.terms.masked, None, amendments)
    if forecast := coordinator.forecast(terms):
        last = amendments[-1].model_copy(update={"counts_at_once": True})
        terms = terms.model_copy(update={"amendments": (*amendments[:-1], last)})
    work = work_folder(folder.path, len(amendments))
    shutil.rmtree(work, ignore_errors=True)  # an amendment that was cut short never counted
    salts = {old.sites[place - 1].number: salt for place, salt in ledger.entries.salts.items()}
    kept = {p: salts[site.number] for p, site in enumerate(new.sites, 1) if site.number in salts}
    prepare(folder.path, models, terms, kept)
    if forecast:
        FORECAST.write(folder.forecast(len(amendments)), forecast)
    if not changes.alter_rows:
        _keep_findings(stored, StoredFindings(folder, plan or stored.plan), terms)
    enrol(folder.path, new.model_copy(update={"terms": terms}))
    return list(names)


def _with_sites(old: Enrolment, changes: Changes) -> Enrolment:
    known = list(old.terms.sites)
    for name in (*changes.drop, *changes.reinvite):
        require(name in known, f"The study's sites are {known}, and not {name!r}.")
    staying = [
        invited(site.name, site.number) if site.name in changes.reinvite else site
        for site in old.sites
        if site.name not in changes.drop
    ]
    last = max([*old.dropped, *(site.number for site in old.sites)])
    joining = [invited(name, number) for number, name in enumerate(changes.add, last + 1)]
    dropped = [site.number for site in old.sites if site.name in changes.drop]
    return old.model_copy(
        update={"sites": (*staying, *joining), "dropped": (*old.dropped, *dropped)}
    )


def _amendment(stored: StoredFindings, ledger: Ledger, changes: Changes) -> Amendment:
    terms = stored.folder.enrolment.terms
    former = {*terms.sites, *(name for earlier in terms.amendments for name in earlier.sites)}
    return Amendment(
        replaces=terms.digest,
        sites=terms.sites,
        fits=tuple(model.fit_digest for model in terms.models),
        analyses=tuple(stored.plan.analyses),
        had_sums=ledger.entries.has_sums,
        new_rows=changes.new_rows,
        rejoining=tuple(name for name in changes.add if name in former),
        serial=ledger.entries.serial + 1,
        counts_at_once=False,
    )


def _keep_findings(old: StoredFindings, new: StoredFindings, terms: Terms) -> None:
    """Those of the analyses that would find the same again, whatever their names are now."""
    work = work_folder(old.folder.path, len(terms.amendments))
    earlier = _essences(old.plan, old.folder.enrolment.terms)
    names = {essence: name for name, essence in earlier.items()}
    for name, essence in _essences(new.plan, terms).items():
        if essence in names:
            old.copy(names[essence], new, name, work)


def _essences(plan: AnalysisPlan, terms: Terms) -> dict[str, str]:
    """Name → all that an analysis's result depends on, apart from the rows."""
    models = dict(zip(plan.fits, terms.models, strict=True))
    essences = {name: f"{model.fit_digest} {model.rounds}" for name, model in models.items()}
    for name, inquiry in plan.document.inquiries.items():
        shown = [] if inquiry.needs_results else [models[fit].described for fit in inquiry.of]
        settings = inquiry.model_dump(exclude={"title"})
        essences[name] = repr([settings, plan.document.prob, shown, *map(essences.get, inquiry.of)])
    return essences


def last_progress(folder: StudyFolder, place: int) -> Progress | None:
    """How far the rounds of this model came under the latest earlier terms that had any."""
    terms = folder.enrolment.terms
    digest = terms.models[place].fit_digest
    for count, amendment in reversed(list(enumerate(terms.amendments))):
        if digest in amendment.fits:
            path = folder.checkpoint(amendment.fits.index(digest), count)
            if path.exists() and len((snapshot := CHECKPOINT.read(path)).history) > 1:
                return snapshot.server.rounds
    return None
