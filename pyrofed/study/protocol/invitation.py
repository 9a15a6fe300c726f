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


class ModelTerms(Strict):
    """One model, and how it is fitted."""

    #: Of the model file, or of the formula.
    model_sha256: Hex256
    needs: StudyNeeds
    #: The budget of rounds. None runs to convergence.
    rounds: PositiveInt | None
    #: The outline of a `Plan`, and the tensors that it names as base64 safetensors.
    plan: dict[str, Any]
    tensors: str
    #: A formula and its dictionary, as data. There is then no model file.
    formula: dict[str, Any] | None = None
    #: The entries of the columns that a Table 1 shows beside the formula's.
    described: dict[str, Any] = Field(default_factory=dict)

    @property
    def fit_digest(self) -> str:
        """It is the same wherever the same rows would give the same fit."""
        return _digest(self.model_dump(include={"model_sha256", "plan", "tensors"}))


class Amendment(Strict):
    """A change of a study's terms. It states those that it replaces."""

    #: Their digest.
    replaces: Hex256
    sites: tuple[str, ...]
    #: The `fit_digest` of each of their models, and the names of their analyses.
    fits: tuple[Hex256, ...]
    analyses: tuple[str, ...]
    #: Whether the sites were asked for sums under them.
    had_sums: bool
    #: Whether the sites may now bring other rows.
    new_rows: bool
    #: The sites that were in the study before, and now start as new ones.
    rejoining: tuple[str, ...]
    #: That of the new set-up, which is above all earlier ones.
    serial: PositiveInt
    #: Whether the coordinator knows all keys and models, and asks for the census with the set-up.
    counts_at_once: bool


class Terms(ModelTerms):
    """They are the same for every site. The first model's are among them, as in release 0.1.0."""

    study: Hex128
    #: The names of all the sites. A study of 0.1.0 lists none.
    sites: tuple[str, ...] = ()
    #: False if the coordinator is to read each site's own replies.
    masked: bool = True
    #: The models after the first, in the order of the plan's fits.
    further: tuple[ModelTerms, ...] = ()
    #: A `PlanDocument` as data. None if the study was created from one model.
    analyses: dict[str, Any] | None = None
    amendments: tuple[Amendment, ...] = ()

    @property
    def digest(self) -> str:
        """Defaults are left out, so that the terms of 0.1.0 keep their digest."""
        return _digest(self.model_dump(exclude_defaults=True))

    @property
    def models(self) -> tuple[ModelTerms, ...]:
        return (self, *self.further)

    @property
    def set_up_serial(self) -> int:
        """The set-up needs no message: the invitation stands for it."""
        return self.amendments[-1].serial if self.amendments else 1

    @property
    def counts_at_once(self) -> bool:
        return bool(self.amendments) and self.amendments[-1].counts_at_once

    def place_of(self, site: InvitedSite) -> int:
        """From 1, among the present sites. Its number stays the same when others come and go."""
        return self.sites.index(site.name) + 1 if self.sites else site.number

    def subject(self, models: tuple[int, ...]) -> str:
        """What masks depend on beside their request, which may be the same for two models."""
        return f"{self.digest} {list(models)}"


def _digest(data: Any) -> str:
    return sha256(json.dumps(data, sort_keys=True).encode())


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
    #: The numbers of the sites that have been dropped. No other site gets them.
    dropped: tuple[int, ...] = ()


def stem(study: str, site: int) -> str:
    """How the names of one site's files begin."""
    return f"{study[:8]}-site-{site}"
