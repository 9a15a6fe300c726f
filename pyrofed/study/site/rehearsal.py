"""What a study would ask of a site, worked out on its own rows without sending anything."""

from __future__ import annotations

from dataclasses import dataclass
from textwrap import fill, indent

from pyrofed.errors import SiteError
from pyrofed.study.site.cells import Counted
from pyrofed.study.site.comparing import Comparer
from pyrofed.study.site.compute import SiteComputation
from pyrofed.study.site.inspection import describe_tree
from pyrofed.study.site.models import SiteModels
from pyrofed.study.site.responder import Saved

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


def rehearse(models: SiteModels, saved: Saved) -> Rehearsal:
    comparer = Comparer(models, saved.state.cohorts if saved.state else {})
    computations = list(models)
    refusals = []
    try:
        models.consent(comparer.check_history())
    except SiteError as error:
        refusals.append(str(error))
    at_risk: list[str] = []
    leaving = []
    for place, computation in enumerate(computations):
        with computation.scope():
            own = comparer.own_census(place)
            columns, values = computation.cells.at_risk(own.questions, own.total)
            at_risk += columns or values
            try:
                if not computation.has_census:
                    with models.concerning(place):
                        computation.cells.allow_sums(own, is_pooled=False)
                        comparer.allow_sums(place, own)
            except SiteError as error:
                refusals.append(str(error))
            leaving += [f"== The fit {models.names[place]!r} =="] * (len(models) > 1)
            leaving.append(_leaving(computation, own, models.sends_checksums))
    later = "Later exchanges send figures of the same kinds."
    questions = models.rules.questions if models.document is None else models.document.questions
    if questions:
        later += f" If asked, the site also answers {', '.join(map(repr, questions))}."
    words = "\n\n".join([*leaving, fill(later, WIDTH)])
    return Rehearsal("\n".join(refusals) or None, tuple(dict.fromkeys(at_risk)), words)


def _leaving(computation: SiteComputation, own: Counted, with_checksums: bool) -> str:
    checksums = computation.checksums() if with_checksums else ()
    set_up = {"report": computation.sent_report, "checksums": checksums}
    parts = {"At set-up the coordinator would read this, and the site's public key:": set_up}
    if computation.has_census:
        heading = "In the census these counts would leave, masked, and sealed for the sites alone:"
        parts[heading] = {"counts": own.counts}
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
