"""A site's own limits. Nothing that a coordinator sends can relax them."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from decimal import ROUND_DOWN, Context
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, ValidationError

from pyrofed.errors import FileError, SettingsError, SiteError
from pyrofed.io.atomic import FilePath
from pyrofed.study.protocol.documents import Strict, first_fault


@dataclass(frozen=True)
class Demand:
    """What a study asks of one site."""

    rows: int
    #: The fewest that are summed at once: a minibatch, or else all.
    rows_in_sum: int
    parameters: int
    exchanges: int
    evaluations: int


class Rules(Strict):
    """What a site allows in one study.

    Args:
        min_rows: The fewest rows with which it takes part, trains on a minibatch or describes a
            column. A row that the model masks does not count.
        rows_per_parameter: The fewest rows for each shared parameter.
        max_exchanges: The most requests that it answers, the set-up and questions included.
        max_evaluations: The most values of the shared parameters, over all requests, at which the
            coordinator may have its likelihood evaluated.
        questions: What it answers beside the fit.
    """

    min_rows: NonNegativeInt = 10
    rows_per_parameter: NonNegativeFloat = 3.0
    max_exchanges: NonNegativeInt = 30
    max_evaluations: NonNegativeInt = 200_000
    questions: tuple[Literal["describe", "loo"], ...] = ("describe", "loo")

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

    def consent(self, demand: Demand) -> None:
        """Decline a study that needs more than these rules allow, naming all that it lacks."""
        rows = demand.rows
        parameters = demand.parameters
        # Rounded down, so that the line which the error offers is enough.
        ratio = Context(prec=3, rounding=ROUND_DOWN).divide(rows, parameters)
        lines = {}
        if demand.rows_in_sum < self.min_rows:
            lines["too-few-rows"] = f"min_rows = {demand.rows_in_sum}"
        if rows / parameters < self.rows_per_parameter:
            lines["too-many-parameters"] = f"rows_per_parameter = {ratio:f}"
        if demand.exchanges > self.max_exchanges:
            lines["too-many-exchanges"] = f"max_exchanges = {demand.exchanges}"
        if demand.evaluations > self.max_evaluations:
            lines["too-many-evaluations"] = f"max_evaluations = {demand.evaluations}"
        if lines:
            batches = f", {demand.rows_in_sum:,} at a time" if demand.rows_in_sum < rows else ""
            raise SiteError(
                f"This site declines. The model uses {rows:,} of its rows{batches}, and the study "
                f"has {parameters:,} shared parameters and needs up to {demand.exchanges:,} "
                "exchanges. To consent, put this in the site's rules:\n"
                + "\n".join(lines.values()),
                next(iter(lines)),
            )

    def allow(self, exchanges: int, evaluations: int) -> None:
        """Refuse a request that would bring the study's totals to these."""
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
                "this site's rules.",
                "question-not-allowed",
            )
