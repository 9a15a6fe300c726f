"""A methods section that can go into a paper. Each sentence follows from what was run."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from pyrofed.formulas.model import Formula
from pyrofed.methods.bayes_admm.settings import BayesADMM
from pyrofed.reports.blocks import Block, Paragraph
from pyrofed.reports.record import StudyRecord
from pyrofed.reports.wording import counted, handling_of_gaps, listed, percent, regression, sentence
from pyrofed.results.posterior import Posterior
from pyrofed.results.result import Result
from pyrofed.study.protocol.exposure import exposure_of
from pyrofed.study.protocol.rules import POOLED_QUESTIONS

#: A question → how it was answered.
QUESTIONS = {
    "table1": "Patients were described by pooled counts, means and standard deviations.",
    "kaplan_meier": "Survival was estimated by the Kaplan–Meier method, from pooled counts.",
    "average": "Marginal expectations and their contrasts were found by averaging each posterior "
    "draw's predictions over all rows (g-computation).",
    "compare": "Models were compared by Pareto-smoothed leave-one-out cross-validation.",
    "loo": "Predictive accuracy was estimated by Pareto-smoothed leave-one-out cross-validation.",
    "check": "The outcome was compared with replicates from the posterior predictive distribution.",
}


def methods_blocks(record: StudyRecord) -> list[Block]:
    if not record.results:
        return []
    parts = _setting(record), _models(record), _computation(record), _questions(record)
    return [Paragraph(text) for sentences in parts if (text := " ".join(sentences))]


def _setting(record: StudyRecord) -> Iterator[str]:
    sites = counted(len(record.sites), "site")
    releases = dict.fromkeys(result.provenance.release for result in record.results.values())
    yield f"Data from {sites} were analysed with pyrofed {listed(releases)}."
    if (terms := record.terms) is None:
        return
    yield "Each site kept its rows, and sent the coordinator only aggregates of them."
    exposures = [exposure_of(terms, fit.plan.method) for fit in record.plan.fits.values()]
    if any(own.unmasked or (own.sites or 1) < 2 for own in exposures):
        yield "The coordinator could read each site's own aggregates."
    else:
        yield "Sums were masked, so that the coordinator could read only their totals over sites."
        if set(record.plan.document.questions) - set(POOLED_QUESTIONS):
            yield "The sites also agreed to release some figures site by site."
    if terms.amendments:
        yield f"The study had {counted(len(terms.amendments), 'amendment')}, as listed below."


def _models(record: StudyRecord) -> Iterator[str]:
    yield from _for_each(record, _model)
    formulas = [own.model for own in record.results.values() if isinstance(own.model, Formula)]
    if any(re.search(r"\bclient\b", model.text) for model in formulas):
        yield "In a formula, “client” stands for the site."
    yield from _for_each(record, _gaps)
    if formulas:
        yield "The priors are listed with each fit."


def _questions(record: StudyRecord) -> Iterator[str]:
    kinds = {record.plan.analyses[name].kind for name in record.findings}
    yield from (words for kind, words in QUESTIONS.items() if kind in kinds)


def _computation(record: StudyRecord) -> Iterator[str]:
    yield from _for_each(record, lambda name, result: _method(record, name, result))
    yield from _for_each(record, _verdict)
    if any(isinstance(result, Posterior) for result in record.results.values()):
        yield f"Parameters are given with central {percent(record.prob)} credible intervals."


def _for_each(record: StudyRecord, say: Callable[[str, Result], str]) -> Iterator[str]:
    """What holds for several fits is said once."""
    fits = defaultdict(list)
    for name, result in record.results.items():
        fits[say(name, result)].append(f"“{record.titles[name]}”")
    for clause, titles in fits.items():
        if not clause:
            continue
        if len(record.results) == 1:
            yield sentence(clause)
        else:
            yield f"In {'each fit' if len(fits) == 1 else listed(titles)}, {clause}."


def _model(_: str, result: Result) -> str:
    model = result.model
    if not isinstance(model, Formula):
        return f"the model was the Pyro program in {result.provenance.model_file}"
    return f"the model was the {regression(model)} {model.text}"


def _gaps(_: str, result: Result) -> str:
    return handling_of_gaps(result.model) if isinstance(result.model, Formula) else ""


def _method(record: StudyRecord, name: str, result: Result) -> str:
    method = record.plan.fits[name].plan.method
    title = "Bayesian ADMM" if type(method) is BayesADMM else type(method).__name__
    if not isinstance(result, Posterior):
        return f"a point estimate was found by {title}"
    clause = f"a Gaussian approximation to the posterior of the pooled rows was found by {title}"
    if result._record.corrected is None:
        return clause
    return f"{clause}, and then checked and where necessary corrected by importance sampling"


def _verdict(_: str, result: Result) -> str:
    if not result.converged:
        return "the method did not converge"
    if not isinstance(result, Posterior):
        return ""
    return (
        "the result is only approximate"
        if result.approximate
        else "the result passed the diagnostics of its weights"
    )
