"""All of a study's models at one site. Each reads the site's file when it is first needed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import date
from functools import cached_property

import pandas as pd
import torch

from pyrofed.errors import SiteError
from pyrofed.io.atomic import FilePath
from pyrofed.model.validation.report import Report
from pyrofed.plans.document import PlanDocument
from pyrofed.study.protocol.checksums import SetUpReply
from pyrofed.study.protocol.error_codes import concerning
from pyrofed.study.protocol.invitation import Invitation
from pyrofed.study.protocol.rules import Rules
from pyrofed.study.protocol.terms import document_of, fit_names, load_fit
from pyrofed.study.site.compute import SiteComputation
from pyrofed.tables.options import TableOptions


class SiteModels:
    def __init__(
        self,
        invitation: Invitation,
        files: Sequence[FilePath],
        data: FilePath | pd.DataFrame,
        options: TableOptions,
        rules: Rules,
        device: torch.device | str | None,
    ) -> None:
        self.invitation = invitation
        self.terms = invitation.terms
        self.rules = rules
        self.device = device
        self.sends_checksums = not options.repeated_rows
        self._files = files
        self._data = data
        self._options = options
        self._built: dict[int, SiteComputation] = {}

    def __len__(self) -> int:
        return len(self.terms.models)

    def __iter__(self) -> Iterator[SiteComputation]:
        return (self[place] for place in range(len(self)))

    def __getitem__(self, place: int) -> SiteComputation:
        if place not in self._built:
            with self.concerning(place):
                fit = load_fit(self._files, self.terms.models[place], self.device)
                source = f"site {self.invitation.site.name!r}"
                rows, left_out = fit.file.at_site(self._data, source, self._options)
                self._built[place] = SiteComputation(
                    self.invitation, place, fit, rows, left_out, self.rules, self.device
                )
        return self._built[place]

    @cached_property
    def document(self) -> PlanDocument | None:
        return document_of(self.terms)

    @cached_property
    def names(self) -> list[str]:
        return fit_names(self.terms)

    def concerning(self, place: int) -> AbstractContextManager[None]:
        return concerning(place, self.names)

    def consent(self, differing: int) -> None:
        """Decline a study that needs more than the rules allow."""
        self.require_current()
        questions = () if self.document is None else self.document.questions
        self.rules.consent([model.demand(counting=True) for model in self], questions, differing)

    def set_up_reply(self, key: str, with_checksums: bool) -> SetUpReply | Report:
        first, *further = (
            SetUpReply(model.sent_report, model.checksums() if with_checksums else ())
            for model in self
        )
        if self.terms.sites:
            return replace(first, key=key, further=tuple(further))
        # A study that 0.1.0 began asks for the keys apart, since some reports may be in already.
        return first if first.checksums else first.report

    def require_current(self) -> None:
        last_day = None if self.document is None else self.document.expires
        if last_day is not None and date.today() > last_day:
            raise SiteError(f"The study's plan expired on {last_day}.", "expired")

    def allow_question(self, *either: str) -> None:
        """Refuse unless the plan and the rules both have one of these."""
        planned = [q for q in either if self.document is None or q in self.document.questions]
        if not planned:
            raise SiteError(
                f"The coordinator asks for {either[0]!r}, which the invitation's plan does not "
                "list. That needs an amendment.",
                "question-not-allowed",
            )
        if not set(planned) & set(self.rules.questions):
            self.rules.allow_question(planned[0])
