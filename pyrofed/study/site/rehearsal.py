"""What a study would ask of a site, worked out on its own rows without sending anything."""

from __future__ import annotations

from dataclasses import dataclass
from textwrap import fill, indent

from pyrofed.errors import SiteError
from pyrofed.study.protocol.error_codes import listed
from pyrofed.study.protocol.exposure import has_census
from pyrofed.study.protocol.rules import Rules
from pyrofed.study.site.compute import SiteComputation
from pyrofed.study.site.inspection import describe_tree

WIDTH = 100


@dataclass(frozen=True)
class Rehearsal:
    """What `Site.rehearse` found. Print it to read all of it."""

    #: Why the site would decline, with the rules that would let it take part. None if it would.
    refusal: str | None
    #: The columns in which some value rests on fewer of the site's own rows than ``min_cell``.
    at_risk: tuple[str, ...]
    #: What would leave, in words.
    leaving: str

    def __repr__(self) -> str:
        verdict = self.refusal or "This site would take part."
        if not self.at_risk:
            risk = "No column is at risk."
        else:
            risk = (
                f"At risk: {', '.join(map(repr, self.at_risk))}. Too few of this site's own rows "
                "have some value there."
            )
            if self.refusal is None:
                risk += " The study stops unless the other sites have enough more."
        return "\n\n".join([self.leaving, verdict, fill(risk, WIDTH), "Nothing has been sent."])


def rehearse(computation: SiteComputation, rules: Rules, with_checksums: bool) -> Rehearsal:
    cells = computation.cells
    is_pooled = has_census(computation.terms, computation.plan.method)
    refusals = []
    try:
        rules.consent(computation.demand(counting=True))
    except SiteError as error:
        refusals.append(str(error))
    with computation.scope():
        columns, values = cells.at_risk(cells.own)
        if not is_pooled:
            try:
                cells.allow_sums(None)
            except SiteError as error:
                refusals.append(str(error))
        leaving = _leaving(computation, is_pooled, with_checksums)
    later = "Later exchanges send figures of the same kinds."
    if rules.questions:
        later += f" If asked, the site also answers {listed(rules.questions)}."
    return Rehearsal("\n".join(refusals) or None, tuple(columns or values), f"{leaving}\n\n{later}")


def _leaving(computation: SiteComputation, is_pooled: bool, with_checksums: bool) -> str:
    checksums = computation.checksums() if with_checksums else ()
    set_up = {"report": computation.sent_report, "checksums": checksums}
    parts = {"At set-up the coordinator would read this, and the site's public key:": set_up}
    if is_pooled:
        heading = "In the census these counts would leave, masked, and sealed for the sites alone:"
        parts[heading] = {"counts": computation.cells.own.total}
        heading = "With them, masked, would go the least and the most rows left out as incomplete:"
        parts[heading] = {"left_out": computation.sent_left_out}
    envelope = computation.first_envelope()
    reader = "masked" if computation.is_masked(envelope) else "for the coordinator to read"
    reply = computation.reply(envelope)[1].value
    parts[f"In the first round, sums like these would leave, {reader}:"] = {"reply": reply}
    return "\n\n".join(
        "\n".join([heading, *(indent(describe_tree(*field), "  ") for field in fields.items())])
        for heading, fields in parts.items()
    )
