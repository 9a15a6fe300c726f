"""An invitation in words, for those who must approve it.

The coordinator wrote its texts. Quoting keeps them from steering a terminal or faking a line.
"""

from __future__ import annotations

from textwrap import wrap
from typing import Any

from pyrofed.dictionary.entries import Entry
from pyrofed.formulas.model import Formula
from pyrofed.plans.document import Inquiry, PlanDocument
from pyrofed.study.protocol.invitation import Invitation, ModelTerms, Terms
from pyrofed.study.protocol.rules import POOLED_QUESTIONS
from pyrofed.study.protocol.terms import document_of, fit_names, load_model

NAME_WIDTH, WIDTH = 19, 100
#: Name → its text, or its lines.
Facts = dict[str, Any]

FIT_SUMS = "sums over the site's rows: how badly given values fit them, with slopes and curvatures"
LEAVING = {
    "describe": "each column's count, sum and sum of squares",
    "table1": "counts, sums and sums of squares in each group. Small cells are withheld",
    "kaplan_meier": "the events and the rows at risk in intervals that have enough events",
    "average": "for each draw, the sum of the rows' expected outcomes",
    "loo": "five sums of how well the rows are predicted",
    "compare": "sums of how well each model, and fixed mixtures of them, predict the rows",
    "check": "sums of the outcome, real and simulated",
    "score": "sums of how well the rows are predicted, and counts in bins that have enough rows",
    "table1_by_site": "counts, sums and sums of squares. Small cells are withheld",
    "site_effects": "its effect, with an interval",
    "influence": "its number of rows, its share of the information, and its pull on the answer",
}


def describe_invitation(invitation: Invitation) -> str:
    """Everything but the key."""
    terms = invitation.terms
    site = invitation.site
    document = document_of(terms)
    about = {
        **(_consent(document) if document else {}),
        "Study": terms.study,
        "Site": f"{site.name!r}, number {site.number}",
        "All sites": ", ".join(map(repr, terms.sites)) or "not stated",
        "Exchange folder": repr(invitation.exchange),
    }
    sections = {"": about}
    if terms.amendments:
        sections[f"Amendment {len(terms.amendments)}"] = _changes(terms, document)
    sections["Columns used"] = _columns(terms)
    sections["What leaves the site"] = _leaving(terms, document)
    first = _fit(terms)
    for place, (name, model) in enumerate(zip(fit_names(terms), terms.models, strict=True)):
        title = document.fits[name].title if document else ""
        facts = _fit(model)
        if place:  # so that what differs stands out
            facts = {key: text for key, text in facts.items() if text != first.get(key)}
            facts["All else"] = f"as in {fit_names(terms)[0]!r}"
        sections[f"Fit {name!r}" + (f": {title!r}" if title else "") if document else "Fit"] = facts
    if document and document.inquiries:
        sections["Other analyses"] = {n: _inquiry(i) for n, i in document.inquiries.items()}
    return "\n\n".join(_section(*section) for section in sections.items())


def _section(heading: str, facts: Facts) -> str:
    lines = [f"== {heading} =="] if heading else []
    for name, value in facts.items():
        rows = value if isinstance(value, list) else [str(value)]
        lines.append(f"{name + ': ':<{NAME_WIDTH}}" + f"\n{'':<{NAME_WIDTH}}".join(rows))
    return "\n".join(lines)


def _wrapped(text: str) -> list[str]:
    return wrap(text, WIDTH - NAME_WIDTH, break_long_words=False, break_on_hyphens=False)


def _consent(document: PlanDocument) -> Facts:
    texts = document.consent.model_dump(exclude={"expires"})
    facts = {
        name.capitalize(): _wrapped(repr(" ".join(text.split()))) if text else "not stated"
        for name, text in texts.items()
    }
    return facts | {"Expires": f"after {document.expires}" if document.expires else "never"}


def _changes(terms: Terms, document: PlanDocument | None) -> Facts:
    last = terms.amendments[-1]
    fits = dict(zip(fit_names(terms), terms.models, strict=True))
    analyses = [*fits, *(document.inquiries if document else ())]
    new = [
        name
        for name in analyses
        if (fits[name].fit_digest not in last.fits if name in fits else name not in last.analyses)
    ]
    lists = {
        "Sites that join": [n for n in terms.sites if n not in last.sites or n in last.rejoining],
        "Sites that leave": [name for name in last.sites if name not in terms.sites],
        "New analyses": new,
        "Analyses dropped": [name for name in last.analyses if name not in analyses],
    }
    facts = {key: ", ".join(map(repr, names)) for key, names in lists.items() if names}
    return facts | {"Rows": "may be new" if last.new_rows else "must be the same as before"}


def _columns(terms: Terms) -> Facts:
    entries: dict[tuple[str, str], Entry] = {}
    for model in terms.models:
        if model.formula is not None:
            file = load_model((), model)
            assert isinstance(file.model, Formula)
            used = {**file.model.columns, **file.described}
            entries |= {(name, repr(entry)): entry for name, entry in used.items()}
    facts: Facts = {"Columns": [f"{name!r}: {entry}" for name, entry in entries]} if entries else {}
    if any(model.formula is None for model in terms.models):
        facts["Model files"] = "read their own columns. Read each file before you run it"
    return facts


def _leaving(terms: Terms, document: PlanDocument | None) -> Facts:
    facts = {
        "Rows": "none",
        "Masks": "on all but the set-up and compressed rounds, so the coordinator reads only totals"
        if terms.masked
        else "none, so the coordinator reads this site's own figures",
        "At set-up": "the columns' names and types, checksums of the whole table, and a public key",
        "In the census": "counts that only the sites can add up, and the number of rows",
        "For each fit": FIT_SUMS,
    }
    if not terms.masked:  # there is then no census
        del facts["In the census"]
        facts["At set-up"] += ". Also the number of rows"
    if document is None:
        facts["Questions"] = "whichever the site's rule `questions` allows"
    for question in document.questions if document else ():
        own = "" if question in POOLED_QUESTIONS else "THIS SITE'S OWN FIGURES: "
        facts[f"For {question}"] = own + LEAVING[question]
    return {name: _wrapped(text) for name, text in facts.items()}


def _fit(terms: ModelTerms) -> Facts:
    needs = terms.needs
    parameters = f"at least {needs.parameters:,}" if needs.parameters else "set by the columns"
    plan = terms.plan.get("Plan", {})
    return {
        **_model(terms),
        **{name.replace("_", " ").capitalize(): _call(value) for name, value in plan.items()},
        "Rounds": terms.rounds or "until it converges",
        "Exchanges needed": f"up to {needs.exchanges:,}",
        "Shared parameters": parameters,
        "Evaluations": f"up to {needs.evaluations:,}, or more with more parameters",
    }


def _model(terms: ModelTerms) -> Facts:
    """A formula as the site would run it."""
    if terms.formula is None:
        return {"Model's SHA-256": terms.model_sha256}
    model = load_model((), terms).model
    assert isinstance(model, Formula)
    data = model.as_data()
    imputed = f", in {', '.join(map(repr, data['impute']))}" if data["impute"] else ""
    return {
        "Formula": repr(model.text),
        "Family": model.family,
        "Missing values": model.missing + imputed,
        "Priors": repr(data["priors"]) if data["priors"] else "the defaults",
    }


def _inquiry(inquiry: Inquiry) -> list[str]:
    settings = inquiry.model_dump(mode="json", exclude={"kind", "of"}, exclude_defaults=True)
    words = [f"{inquiry.kind} of {', '.join(map(repr, inquiry.of))}"]
    return _wrapped(", ".join([*words, *(f"{key} = {value!r}" for key, value in settings.items())]))


def _call(outline: Any) -> str:
    """An outline as the Python that would build it. It needs none of the classes that it names."""
    if isinstance(outline, list):
        return f"[{', '.join(map(_call, outline))}]"
    if not isinstance(outline, dict):
        return repr(outline)
    ((kind, body),) = outline.items()
    if kind == "dict":
        return "{" + ", ".join(f"{_call(key)}: {_call(value)}" for key, value in body) + "}"
    if kind in ("list", "tensor"):
        return _call(body) if kind == "list" else "a tensor"
    return f"{kind}({', '.join(f'{name}={_call(value)}' for name, value in body.items())})"
