"""What a study asks of its sites, and each site's copy of that with its key."""

from __future__ import annotations

import json
from typing import Annotated, Any, ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt

from pyrofed.study.protocol.documents import Document, Strict
from pyrofed.study.protocol.sealing import Seal, sha256

Hex128 = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
Hex256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class StudyNeeds(Strict):
    """A site whose rules allow less than this declines before the first round."""

    exchanges: PositiveInt
    #: Shared parameters. It is a least number, since a model may take its sizes from the columns.
    parameters: NonNegativeInt
    #: Of the likelihood, for this many parameters.
    evaluations: PositiveInt


class Terms(Strict):
    """They are the same for every site, and never change."""

    study: Hex128
    #: Of the model file, or of the formula.
    model_sha256: Hex256
    needs: StudyNeeds
    #: The budget of rounds. None runs to convergence.
    rounds: PositiveInt | None
    #: The outline of a `Plan`, and the tensors that it names as base64 safetensors.
    plan: dict[str, Any]
    tensors: str
    #: The names of all the sites, in the order of their numbers. A study of 0.1.0 lists none.
    sites: tuple[str, ...] = ()
    #: False if the coordinator is to read each site's own replies.
    masked: bool = True
    #: A formula and its dictionary, as data. Such a study has no model file.
    formula: dict[str, Any] | None = None

    @property
    def digest(self) -> str:
        """Defaults are left out, so that the terms of 0.1.0 keep their digest."""
        return sha256(json.dumps(self.model_dump(exclude_defaults=True), sort_keys=True).encode())


class InvitedSite(Strict):
    name: str
    #: Files are named after this number, and never after the name.
    number: Annotated[int, Field(gt=0, lt=2**32)]
    key: Hex256 = Field(repr=False)

    def seal(self, terms: Terms) -> Seal:
        return Seal(terms.study, self.number, bytes.fromhex(self.key))


class Invitation(Document):
    kind: ClassVar[str] = "invitation"

    site: InvitedSite
    #: The folder or URL through which messages pass.
    exchange: str
    terms: Terms

    @property
    def seal(self) -> Seal:
        return self.site.seal(self.terms)


class Enrolment(Document):
    """The coordinator's copy of all the invitations."""

    kind: ClassVar[str] = "study"

    sites: tuple[InvitedSite, ...]
    exchange: str
    terms: Terms


def stem(study: str, site: int) -> str:
    """How the names of one site's files begin."""
    return f"{study[:8]}-site-{site}"
