"""How many rows the sites brought, and how many of them each fit used."""

from __future__ import annotations

from collections import defaultdict

from pyrofed.formulas.model import Formula
from pyrofed.plans.findings import Finding
from pyrofed.reports.blocks import Block, Branch, Flow
from pyrofed.reports.record import StudyRecord
from pyrofed.reports.wording import between, counted, listed

#: More sites are only counted here, and named under the provenance.
MOST_NAMED = 12
#: The least and the most.
Range = tuple[int, int]


def flow_blocks(record: StudyRecord) -> list[Block]:
    fits = [record.findings.details[name] for name in record.results]
    if not fits:
        return []
    are_formulas = all(isinstance(fit.result.model, Formula) for fit in fits)
    common = _common([_given(fit) for fit in fits]) if are_formulas else None
    titles: dict[tuple[int, Range | None], list[str]] = defaultdict(list)
    for fit in fits:
        titles[fit.rows or 0, common or _given(fit)].append(record.titles[fit.name])
    caption = (
        "The rows in the sites' files, and those that each fit used. Patients whom a site did "
        "not put in its file are not counted."
    )
    if not are_formulas:
        caption += " Nor are rows that a model file's own code removes."
    if any(given and given[0] != given[1] for _, given in titles):
        caption += " A count is a range where some site left out too few rows to say how many."
    if any(given is None for _, given in titles):
        caption += " Where no rows are shown as left out, the sites did not count them."
    sites = counted(len(record.sites), "site")
    sites += f": {listed(record.sites)}" * (len(record.sites) <= MOST_NAMED)
    branches = [
        Branch(
            f"{between(*given)} rows" if given and not common else "",
            f"{between(given[0] - rows, given[1] - rows)} left out as incomplete" if given else "",
            f"{counted(rows, 'row')} analysed",
            own,
        )
        for (rows, given), own in titles.items()
    ]
    return [Flow(caption, f"{between(*common)} rows at {sites}" if common else sites, branches)]


def _given(fit: Finding) -> Range | None:
    if fit.rows is None or fit.left_out is None:
        return None
    return fit.rows + fit.left_out[0], fit.rows + fit.left_out[1]


def _common(ranges: list[Range | None]) -> Range | None:
    """All formulas read the same files, so the rows of those lie within every fit's range."""
    known = [own for own in ranges if own is not None]
    if len(known) < len(ranges):
        return None
    least, most = max(own[0] for own in known), min(own[1] for own in known)
    return (least, most) if least <= most else None
