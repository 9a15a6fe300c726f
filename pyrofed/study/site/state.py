"""A site's memory of a study.

It is written before a reply is sent. So a site that is killed can give the same reply again.
"""

from __future__ import annotations

from dataclasses import field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyrofed.federation.clients import Envelope
from pyrofed.io.atomic import FilePath
from pyrofed.io.files import Format
from pyrofed.io.private import PRIVATE_FILE
from pyrofed.io.records import encode, record
from pyrofed.study.protocol.invitation import Invitation, stem
from pyrofed.study.protocol.sealing import Kind, Message, sha256
from pyrofed.study.site.cells import Safeguards
from pyrofed.study.site.cohorts import Cohort
from pyrofed.study.site.masking import MaskState
from pyrofed.study.site.origin import is_original, note_origin

SITE_STATE = Format("site state", version=3, mode=PRIVATE_FILE)
STATE_FILE = "state"


def usual_folder(path: FilePath, invitation: Invitation) -> Path:
    """Where a site keeps its state, unless it is told otherwise: beside the invitation's file."""
    return Path(path).with_name(f"{stem(invitation.terms.study, invitation.site.number)}.state")


@record("Answered")
class Answered:
    serial: int
    #: The request's link and digest.
    link: str
    request: str
    answer: bytes

    @cached_property
    def message(self) -> Message:
        return Message(Kind.ANSWER, self.serial, self.request, self.answer)


@record("ModelState")
class ModelState:
    #: Of the data and the model.
    identity: dict[str, str | Tensor]
    #: The totals that the rules limit.
    exchanges: int = 1
    evaluations: int = 0
    #: The method's own state, by exchange.
    clients: dict[str, Any] = field(default_factory=dict)
    #: By exchange too: the digest of the requests that led to that state.
    lineages: dict[str, str] = field(default_factory=dict)
    safeguards: Safeguards = field(default_factory=Safeguards)

    def lineage(self, envelope: Envelope) -> str:
        """Of the state that this request builds on. One from 0.1.0 is known by its number."""
        base = str(envelope.builds_on)
        return "" if envelope.builds_on is None else self.lineages.get(base, base)

    def after(self, envelope: Envelope, clients: dict[str, Any]) -> ModelState:
        if envelope.body.question is not None:
            return self
        base = self.lineage(envelope)
        own = sha256(base.encode() + encode(envelope))
        lineages = {str(envelope.builds_on): base, str(envelope.number): own}
        return replace(self, clients=clients, lineages=lineages)


@record("StudyState")
class SiteState:
    #: The digest of the terms that it last answered under.
    terms: str
    last: Answered
    masks: MaskState
    models: tuple[ModelState, ...]
    #: The digest of each of the study's terms → the rows that the site brought under them.
    cohorts: dict[str, Cohort]

    @property
    def is_built_on(self) -> bool:
        """Until then the set-up may be answered again, as from a corrected file."""
        return bool(self.masks.keys) or any(model.exchanges > 1 for model in self.models)

    def with_model(self, place: int, model: ModelState) -> SiteState:
        return replace(self, models=(*self.models[:place], model, *self.models[place + 1 :]))

    def with_safeguards(self, place: int, **changes: Any) -> SiteState:
        model = self.models[place]
        return self.with_model(
            place, replace(model, safeguards=replace(model.safeguards, **changes))
        )


@record("SiteState")
class _StateOfOneModel:
    """Formats 1 and 2, which knew no masks."""

    terms: str
    identity: dict[str, str | Tensor]
    last: Answered
    exchanges: int
    evaluations: int
    clients: dict[str, Any]

    def migrated(self) -> SiteState:
        safeguards = Safeguards(is_exempt=bool(self.clients))
        counts = self.exchanges, self.evaluations
        model = ModelState(self.identity, *counts, self.clients, safeguards=safeguards)
        return SiteState(self.terms, self.last, MaskState.new(), (model,), {})


def read_state(path: Path, device: torch.device | str | None) -> SiteState | None:
    """One that may be a copy has a new salt."""
    if not path.exists():
        return None
    with torch.device(device or "cpu"):
        state = SITE_STATE.read(path)
    if isinstance(state, _StateOfOneModel):
        return state.migrated()
    return state if is_original(path, device) else replace(state, masks=state.masks.with_new_salt())


def write_state(path: Path, device: torch.device | str | None, state: SiteState) -> None:
    SITE_STATE.write(path, state)
    note_origin(path, device)
