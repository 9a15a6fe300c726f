"""`report`: the page of what a study found."""

from __future__ import annotations

from pyrofed.errors import require
from pyrofed.formulas.model import Formula
from pyrofed.io.atomic import FilePath
from pyrofed.plans.document import Consent
from pyrofed.plans.findings import Findings
from pyrofed.reports.blocks import Block, Caution, Facts, Paragraph, Section
from pyrofed.reports.fits import Estimates, doubts, estimates_of, fit_blocks, side_by_side
from pyrofed.reports.flow import flow_blocks
from pyrofed.reports.inquiries import KINDS, Asked
from pyrofed.reports.methods import methods_blocks
from pyrofed.reports.page import Page, check_name, render
from pyrofed.reports.provenance import provenance_blocks
from pyrofed.reports.record import StudyRecord
from pyrofed.reports.wording import counted, listed
from pyrofed.study.coordinator.study import Study


def report(
    study: Study | Findings,
    path: FilePath | None = None,
    *,
    exp: bool = False,
    prob: float | None = None,
) -> Page:
    """One HTML page of a study's findings, for a paper's supplement. It needs the extra `plot`.

    It has the flow of patients, each analysis with its figures and diagnostics, the methods, and
    what it takes to repeat them. No site is asked anything.

    Args:
        study: A `Study`, or what `run_plan` gave for rows at hand.
        path: Where to save it, if anywhere. The name must end in .html.
        exp: Whether to show every fit's coefficients as ratios, whatever the plan says.
        prob: That of the fits' intervals. The default is the plan's, or 0.95.
    """
    require(
        isinstance(study, Study | Findings),
        f"A report is of a `Study`, or of what `run_plan` gives, and not a {type(study).__name__}.",
    )
    if path is not None:
        check_name(path)
    record = StudyRecord.of(study, prob)
    require(bool(record.findings), "No analysis has finished yet. Run the study first.")
    title = record.plan.consent.title or f"A study of {counted(len(record.sites), 'site')}"
    opening: list[Block] = [Facts(consent_facts(record.plan.consent)), *_cautions(record)]
    page = Page(render("Study report", title, opening, _sections(record, exp)))
    if path is not None:
        page.save(path)
    return page


def consent_facts(consent: Consent) -> dict[str, str]:
    return {
        "Purpose": " ".join(consent.purpose.split()),
        "Investigator": consent.investigator,
        "Approval": consent.approval,
    }


def _cautions(record: StudyRecord) -> list[Caution]:
    """At the top, so that nobody takes a part for the whole."""
    details = record.findings.details
    troubles = {
        "Not finished": [name for name in record.plan.analyses if name not in details],
        "Failed": [name for name, finding in details.items() if finding.error is not None],
        "Read the cautions beside": [name for name, own in record.results.items() if doubts(own)],
    }
    return [
        Caution(f"{trouble}: {listed(f'“{record.titles[name]}”' for name in names)}.")
        for trouble, names in troubles.items()
        if names
    ]


def _sections(record: StudyRecord, exp: bool) -> list[Section]:
    plan = record.plan
    estimates = {
        name: estimates_of(result, record.prob, exp or plan.document.fits[name].exp)
        for name, result in record.results.items()
    }
    formulas = {
        record.titles[name]: (model, own)
        for name, own in estimates.items()
        if own is not None and isinstance(model := record.results[name].model, Formula)
    }
    inquiries = plan.document.inquiries
    tables = [name for name, inquiry in inquiries.items() if inquiry.kind == "table1"]
    descriptions = [n for n, own in inquiries.items() if not own.needs_results and n not in tables]
    questions = [name for name, inquiry in inquiries.items() if inquiry.needs_results]

    def analysis(name: str) -> Section:
        return Section(record.titles[name], _analysis(record, name, estimates.get(name)))

    sections = [
        Section("Flow of patients", flow_blocks(record)),
        *map(analysis, [*tables, *descriptions, *plan.fits]),
        Section("The fits side by side", side_by_side(formulas)),
        *map(analysis, questions),
        Section("Methods", methods_blocks(record)),
        Section("Provenance", provenance_blocks(record)),
    ]
    return [section for section in sections if section.blocks]


def _analysis(record: StudyRecord, name: str, estimates: Estimates | None) -> list[Block]:
    finding = record.findings.details.get(name)
    if finding is None:
        return [Paragraph("This analysis has not finished.")]
    if finding.error is not None:
        # Only a coordinator has no rows that an error could quote.
        return [Caution("This analysis failed. " + finding.error * (record.terms is not None))]
    if name in record.results:
        return fit_blocks(finding.result, estimates)
    inquiry = record.plan.document.inquiries[name]
    asked = Asked(
        inquiry, {fit: record.titles[fit] for fit in inquiry.of}, record.plan.document.prob
    )
    doubted = [
        Caution(f"This rests on “{title}”. {' '.join(notes)}")
        for fit, title in asked.fits.items()
        if inquiry.needs_results
        and fit in record.results
        and (notes := doubts(record.results[fit]))
    ]
    return [*doubted, *KINDS[inquiry.kind][1](finding.result, asked)]
