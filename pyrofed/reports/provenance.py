"""What it takes to repeat a study: its software, terms, dictionary, plan and model files."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import tomli_w

from pyrofed.dictionary.documents import columns_from_data
from pyrofed.dictionary.entries import Binary, Entry, Levels, Number
from pyrofed.formulas.model import Formula
from pyrofed.reports.blocks import Block, Code, Facts, Listing, Row, Table
from pyrofed.reports.record import StudyRecord
from pyrofed.reports.wording import listed
from pyrofed.study.protocol.invitation import Terms


def provenance_blocks(record: StudyRecord) -> list[Block]:
    blocks: list[Block] = [Facts(_facts(record))]
    if record.terms is not None and record.terms.amendments:
        blocks.append(_amendments(record.terms))
    if columns := columns_from_data(record.plan.document.columns):
        rows = [Row(name, _entry(entry)) for name, entry in columns.items()]
        caption = "The data dictionary, against which each site checked its rows."
        blocks.append(Table(caption, ["Column", "Kind", "Values"], rows, worded=2))
    return [*blocks, *_sources(record)]


def _facts(record: StudyRecord) -> dict[str, str]:
    results, terms = record.results.values(), record.terms
    origins = [result.provenance for result in results]
    software = (
        ", ".join(f"{n} {v}" for n, v in ({"pyrofed": origin.release} | origin.libraries).items())
        for origin in origins
    )
    facts = {
        "Sites": listed(record.sites),
        "Software": _each(software),
        "Method": Code(_each(result._record.method for result in results)),
        "Seed": str(record.plan.document.seed),
        "Last fit": max((origin.date or "" for origin in origins), default=""),
    }
    if record.plan.is_one_model:  # these can have come from its command, and are then in no file
        (fit,) = record.plan.fits.values()
        own = {"Local sites": fit.plan.local, "Constants": fit.plan.constants}
        facts |= {
            name: Code(value) for name, value in own.items() if value and not fit.file.is_data
        }
    if terms is None:
        return facts
    since = ", since the last amendment" * bool(terms.amendments)
    return facts | {
        "Exchanges": f"{record.exchanges:,}{since}",
        "Study": Code(terms.study),
        "SHA-256 of its terms": Code(terms.digest),
    }


def _each(texts: Iterable[str]) -> str:
    return "\n".join(dict.fromkeys(texts))


def _amendments(terms: Terms) -> Table:
    """Each amendment states the terms before it, so those after it are in the next."""
    fits = tuple(model.fit_digest for model in terms.models)
    names = tuple(name for name, _ in (terms.analyses or {}).get("analyses", ()))
    later = [(a.sites, a.fits, a.analyses) for a in terms.amendments[1:]]
    rows: list[Row] = []
    for before, (sites, digests, analyses) in zip(
        terms.amendments, [*later, (terms.sites, fits, names)], strict=True
    ):
        lists = {
            "Joined": [n for n in sites if n not in before.sites or n in before.rejoining],
            "Left": [name for name in before.sites if name not in sites],
            "Analyses added": [name for name in analyses if name not in before.analyses],
            "Analyses dropped": [
                name for name in before.analyses if analyses and name not in analyses
            ],
        }
        changes = [f"{what}: {listed(own)}." for what, own in lists.items() if own]
        if not lists["Analyses added"] and set(digests) - set(before.fits):
            changes.append("A model was changed.")
        changes += ["Sites could bring new rows."] * before.new_rows
        rows.append(Row(str(len(rows) + 1), [" ".join(changes) or "Other terms were changed."]))
    note = "The results are those of the sites, rows and analyses after the last amendment."
    return Table("The study's amendments.", ["Amendment", "Changes"], rows, [note], worded=1)


def _entry(entry: Entry) -> list[str]:
    if isinstance(entry, Binary):
        return ["binary", f"{entry.no} (reference), {entry.yes}"]
    if isinstance(entry, Levels):
        first, *others = map(str, entry.levels)
        return ["category", ", ".join([f"{first} (reference)", *others])]
    if isinstance(entry, Number):
        ends = {"from": entry.low, "to": entry.high}
        words = [f"{side} {end:,.12g}" for side, end in ends.items() if math.isfinite(end)]
        values = " ".join([*words, entry.unit or ""]).strip()
        return ["whole number" if entry.whole else "number", values]
    return ["labels", "each site's own"]


def _sources(record: StudyRecord) -> Iterator[Listing]:
    yield Listing("The plan, as a file for repeating these analyses", _plan(record))
    files = {
        record.plan.document.fits[name].model: fit.file
        for name, fit in record.plan.fits.items()
        if not fit.file.is_data
    }
    for name, file in files.items():
        source = file.path.expanduser().read_bytes().decode("utf-8-sig", "replace")
        yield Listing(f"{name}, with the SHA-256 {file.sha256}", source)


def _plan(record: StudyRecord) -> str:
    plan = record.plan
    data = plan.document.model_dump(exclude_defaults=True, exclude_none=True)
    for name, fit in plan.fits.items() if plan.is_one_model else ():
        own = {"rounds": fit.rounds, "coupled_rows": fit.plan.coupled_rows and not fit.file.is_data}
        if isinstance(model := fit.file.model, Formula):
            own |= {key: model.as_data()[key] for key in ("priors", "missing", "impute")}
        data["analyses"][name] |= {key: value for key, value in own.items() if value}
    return tomli_w.dumps(data)
