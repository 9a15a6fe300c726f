"""A site's own limits. Nothing that a coordinator sends can relax them."""

from __future__ import annotations

import json
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_DOWN, Context
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from pyrofed.errors import FileError, SettingsError, SiteError
from pyrofed.io.atomic import FilePath
from pyrofed.plans.document import QuestionName
from pyrofed.study.protocol.documents import Strict, first_fault
from pyrofed.study.protocol.error_codes import (
    RARE_CELL_ADVICE,
    FarPointsError,
    RareCellError,
    listed,
)
from pyrofed.support.limits import MOST_CELL

Unmasked = Literal["compressed", "all"]
#: The questions whose answers are totals over all the sites.
POOLED_QUESTIONS = tuple(
    name
    for name in get_args(QuestionName)
    if name not in ("table1_by_site", "site_effects", "influence")
)


@dataclass(frozen=True)
class Exposure:
    """How well a site's replies are hidden among those of the others."""

    #: The fewest in a total. None if that is not known yet.
    sites: int | None
    #: Whether a total leaves out some of the study's sites.
    subsets: bool = False
    #: The replies that leave without a mask.
    unmasked: Unmasked | None = None

    @classmethod
    def greatest(cls, exposures: Sequence[Exposure]) -> Exposure:
        sites = min((e.sites for e in exposures if e.sites is not None), default=None)
        # "all" sorts before "compressed".
        unmasked = min((e.unmasked for e in exposures if e.unmasked), default=None)
        return cls(sites, any(e.subsets for e in exposures), unmasked)


@dataclass(frozen=True)
class Shortfall:
    """A rule that does not allow what a study needs."""

    code: str
    #: The line of TOML that would.
    line: str
    reason: str = ""


@dataclass(frozen=True)
class Demand:
    """What one model asks of one site."""

    rows: int
    #: The fewest that are summed at once: a minibatch, or else all.
    rows_in_sum: int
    parameters: int
    exchanges: int
    evaluations: int
    exposure: Exposure


class Rules(Strict):
    """What a site allows in one study.

    Args:
        min_rows: The fewest rows with which it takes part, trains on a minibatch or describes a
            column. A row that the model masks does not count.
        rows_per_parameter: The fewest rows for each shared parameter.
        max_models: The most fits in a plan.
        max_exchanges: The most requests that it answers for each model, the set-up and questions
            included.
        max_evaluations: The most values of a model's shared parameters, over all requests, at
            which the coordinator may have its likelihood evaluated.
        questions: What it answers beside the fits. "table1_by_site", "site_effects" and
            "influence" give the site's own figures, and so are not in the default.
        min_cell: The fewest rows, in the whole study, on which a trait, a level, an interaction or
            an outcome may rest. It can be up to 30, and 0 allows any.
        max_misfit: It gives no losses at a set of points that typically fit its rows worse than
            the prior's centre does by this many nats a row.
        min_sites: The fewest sites, itself included, in a total to which it adds.
        subsets: Whether it adds to a total over only some of the study's sites. The difference
            between two such totals can be one site's reply.
        differences: Whether it goes on after an amendment by which fewer than ``min_sites`` sites
            leave, join or change their rows. The totals before and after then show their figures.
        unmasked: What it lets the coordinator read apart from the other sites' replies:
            ``"compressed"`` rounds, such as Top-k's, or ``"all"`` of its own figures.
        fingerprint: That of all the sites' keys. If it is given, no other keys are accepted.
    """

    min_rows: NonNegativeInt = 10
    rows_per_parameter: NonNegativeFloat = 3.0
    max_models: NonNegativeInt = 10
    max_exchanges: NonNegativeInt = 30
    max_evaluations: NonNegativeInt = 200_000
    questions: tuple[QuestionName, ...] = POOLED_QUESTIONS
    min_cell: int = Field(default=5, ge=0, le=MOST_CELL)
    max_misfit: NonNegativeFloat = 10.0
    min_sites: PositiveInt = 3
    subsets: bool = False
    differences: bool = False
    unmasked: tuple[Unmasked, ...] = ()
    fingerprint: str | None = None

    def __init__(self, **limits: Any) -> None:
        try:
            super().__init__(**limits)
        except ValidationError as error:
            known = ", ".join(type(self).model_fields)
            raise SettingsError(f"{first_fault(error)}. The rules are {known}.") from None

    @classmethod
    def read(cls, path: FilePath) -> Rules:
        """From a TOML file. A rule that it leaves out keeps its default."""
        try:
            return cls(**tomllib.loads(Path(path).expanduser().read_text("utf-8-sig")))
        except (OSError, ValueError) as error:
            raise FileError(f"Cannot read the rules {str(path)!r}: {error}") from error

    def consent(
        self, demands: Sequence[Demand], questions: Sequence[str] = (), differing: int = 0
    ) -> None:
        """Decline a study that needs more than these rules allow, naming all that it lacks.

        ``differing`` is as for `allow_differing_sites`.
        """
        tightest = min(demands, key=lambda demand: demand.rows / demand.parameters)
        rows = tightest.rows
        parameters = tightest.parameters
        rows_in_sum = min(demand.rows_in_sum for demand in demands)
        exchanges = max(demand.exchanges for demand in demands)
        evaluations = max(demand.evaluations for demand in demands)
        # Rounded down, so that the line which the error offers is enough.
        ratio = Context(prec=3, rounding=ROUND_DOWN).divide(rows, parameters)
        lines = {}
        if rows_in_sum < self.min_rows:
            lines["too-few-rows"] = f"min_rows = {rows_in_sum}"
        if rows / parameters < self.rows_per_parameter:
            lines["too-many-parameters"] = f"rows_per_parameter = {ratio:f}"
        if len(demands) > self.max_models:
            lines["too-many-models"] = f"max_models = {len(demands)}"
        if exchanges > self.max_exchanges:
            lines["too-many-exchanges"] = f"max_exchanges = {exchanges}"
        if evaluations > self.max_evaluations:
            lines["too-many-evaluations"] = f"max_evaluations = {evaluations}"
        if not set(questions) <= set(self.questions):
            lines["question-not-allowed"] = self._wider(questions)
        exposure = Exposure.greatest([demand.exposure for demand in demands])
        batches = f", {tightest.rows_in_sum:,} at a time" if tightest.rows_in_sum < rows else ""
        _decline(
            [
                *(Shortfall(*item) for item in lines.items()),
                *self._shortfalls(exposure),
                *self._differing(differing),
            ],
            f"The model uses {rows:,} of its rows{batches}, and the study has {parameters:,} "
            f"shared parameters and needs up to {exchanges:,} exchanges.",
        )

    def allow_differing_sites(self, count: int) -> None:
        """Refuse totals that differ from earlier ones by the figures of so many sites."""
        _decline(self._differing(count))

    def _differing(self, count: int) -> list[Shortfall]:
        if self.differences or not 0 < count < self.min_sites:
            return []
        whose = "one site" if count == 1 else f"{count} sites"
        reason = (
            f"The new totals would differ from earlier ones by the figures of only {whose}, which "
            "the coordinator could then read. Consent only if all concerned agree to that."
        )
        return [Shortfall("few-sites-differ", "differences = true", reason)]

    def allow_total(self, members: int, sites: int) -> None:
        """Refuse to add to a masked total over so many of the study's ``sites``."""
        _decline(self._shortfalls(Exposure(members, members < sites)))

    def allow_cells(self, columns: list[str], values: list[str], is_pooled: bool) -> None:
        """Refuse to send sums, if any columns or shared values rest on too few rows."""
        if not columns and not values:
            return
        whose = "in the whole study" if is_pooled else "at this site"
        what = f"have some value of {listed(columns)}" if columns else f"bear on {listed(values)}"
        message = [
            f"This site declines. Fewer than {self.min_cell} rows {whose} {what}, so the study's "
            "sums could show those patients."
        ]
        if columns and values:
            message.append(f"It concerns the model's {listed(values)}.")
        if not is_pooled:
            message.append(
                "Other sites' rows do not count here, since this reply would not be masked among "
                "all of them, or the study has no census."
            )
        raise RareCellError(" ".join([*message, RARE_CELL_ADVICE]), columns or values)

    def allow_no_census(self) -> None:
        """A verdict on the site's own rows would tell the coordinator what is rare at this site."""
        if self.min_cell > 1:
            raise SiteError(
                "The coordinator asks for sums, but has not passed on the sites' counts.",
                "other-counts",
            )

    def allow_misfit(self, misfit: float) -> None:
        if misfit > self.max_misfit:
            raise FarPointsError(
                "This site declines. It was asked for losses at points that fit its rows too badly "
                "to carry any weight, unless the model is far wrong for this site. Such losses can "
                "give rows back. To consent, put this in the site's rules:\n"
                f"max_misfit = {2 * misfit:.2g}",
                misfit,
            )

    def allow_keys(self, fingerprint: str) -> None:
        pinned = fingerprint if self.fingerprint is None else self.fingerprint
        if pinned.lower().replace(" ", "") != fingerprint.replace(" ", ""):
            raise SiteError(
                "The sites' keys do not have the fingerprint in this site's rules. Ask every other "
                "site for the one that it sees, and not through the coordinator. If all see this "
                f'one, put it in the rules:\nfingerprint = "{fingerprint}"',
                "other-keys",
            )

    def _shortfalls(self, exposure: Exposure) -> list[Shortfall]:
        shortfalls = []
        if exposure.sites is not None and exposure.sites < self.min_sites:
            sites = "this site alone" if exposure.sites == 1 else f"{exposure.sites} sites"
            reason = f"A total would be over {sites}."
            shortfalls.append(Shortfall("too-few-sites", f"min_sites = {exposure.sites}", reason))
        if exposure.subsets and not self.subsets:
            reason = "Totals would be over changing sets of sites, whose differences can show one."
            shortfalls.append(Shortfall("subsets-not-allowed", "subsets = true", reason))
        if exposure.unmasked and not {exposure.unmasked, "all"} & set(self.unmasked):
            replies = "compressed rounds" if exposure.unmasked == "compressed" else "replies"
            reason = f"The coordinator would read this site's own {replies}, without a mask."
            line = f"unmasked = {json.dumps([exposure.unmasked])}"
            shortfalls.append(Shortfall("unmasked-not-allowed", line, reason))
        return shortfalls

    def allow(self, exchanges: int, evaluations: int) -> None:
        """Refuse a request that would bring a model's totals to these."""
        for what, count, most in (
            ("exchanges", exchanges, self.max_exchanges),
            ("evaluations", evaluations, self.max_evaluations),
        ):
            if count > most:
                raise SiteError(
                    f"This request would make {count:,} {what}, and the site's rules allow "
                    f"{most:,}. To go on, raise max_{what} in them.",
                    f"too-many-{what}",
                )

    def allow_question(self, question: str) -> None:
        if question not in self.questions:
            raise SiteError(
                f"The coordinator asks for {question!r}, which is not among the `questions` in "
                f"this site's rules. To consent, put this in them:\n{self._wider([question])}",
                "question-not-allowed",
            )

    def _wider(self, questions: Sequence[str]) -> str:
        return f"questions = {json.dumps(list(dict.fromkeys([*self.questions, *questions])))}"


def _decline(shortfalls: list[Shortfall], *facts: str) -> None:
    if shortfalls:
        reasons = filter(None, (shortfall.reason for shortfall in shortfalls))
        raise SiteError(
            " ".join(["This site declines.", *facts, *reasons])
            + " To consent, put this in the site's rules:\n"
            + "\n".join(shortfall.line for shortfall in shortfalls),
            shortfalls[0].code,
        )
