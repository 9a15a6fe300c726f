"""A site's side of masked sums: its key, its checks of a request, and one reply for each mask.

A mask depends on the request's turn and on the site's salt. Under one salt a site works out a
turn's replies once, and a state that may be a copy takes a new salt before it works out others.
"""

from __future__ import annotations

import re
import secrets
from dataclasses import dataclass, field, replace
from typing import Any

from pyrofed.disclosure.census import Questionnaire
from pyrofed.errors import SiteError
from pyrofed.io.records import encode, record
from pyrofed.study.protocol.bundles import Part
from pyrofed.study.protocol.fixed_point import MOST_TERMS
from pyrofed.study.protocol.invitation import Terms
from pyrofed.study.protocol.masks import MaskedReply, MaskedRequest, Masks, NewSalt
from pyrofed.study.protocol.pair_keys import PUBLIC_KEY, PrivateKey, fingerprint
from pyrofed.study.protocol.payloads import require_shape
from pyrofed.study.protocol.rules import Rules
from pyrofed.study.protocol.sealed_counts import CensusRequest, CountSeal, SealedCounts
from pyrofed.study.protocol.sealing import sha256
from pyrofed.study.protocol.tallies import Tally
from pyrofed.support.logs import log

Masked = MaskedRequest | CensusRequest


@record("HeldReply")
class HeldReply:
    """A reply without its masks, in case it is asked for again with other salts."""

    #: The site's when it was worked out. It leaves under no other.
    salt: str
    lineage: str
    #: A `Total`, or for a census the arguments of `CountSeal.seal`.
    reply: Any


@record("MaskState")
class MaskState:
    #: The site's private key.
    secret: str = field(repr=False)
    salt: str = ""
    #: All the sites' public keys, from the first masked request on.
    keys: tuple[str, ...] = ()
    #: That of the last masked request.
    turn: int = 0
    #: The replies of that turn, by their `subject`.
    held: dict[str, HeldReply] = field(default_factory=dict)

    @classmethod
    def new(cls) -> MaskState:
        return cls(PrivateKey().secret)

    @property
    def key(self) -> PrivateKey:
        return PrivateKey(self.secret)

    def with_new_salt(self) -> MaskState:
        return replace(self, salt=secrets.token_hex(16))

    def holding(self, request: Masked, subject: str, lineage: str, reply: Any) -> MaskState:
        others = self.held if request.turn == self.turn else {}
        held = others | {subject: HeldReply(self.salt, lineage, reply)}
        return replace(self, keys=request.keys, turn=request.turn, held=held)


def subject_of(models: tuple[int, ...], request: Masked) -> str:
    """The digest of a request, less what may differ when it is asked again."""
    bare = replace(request, census={}) if isinstance(request, MaskedRequest) else request
    return sha256(encode((models, replace(bare, salts={}))))


@dataclass(frozen=True)
class Masker:
    #: This site's place.
    site: int
    terms: Terms
    rules: Rules

    def check(self, state: MaskState, request: Masked) -> None:
        """Refuse a request whose masks might not hide this site's reply."""
        self._check_keys(state, request.keys)
        if isinstance(request, MaskedRequest):
            self.rules.allow_total(len(request.members), len(request.keys))

    def _check_keys(self, state: MaskState, keys: tuple[str, ...]) -> None:
        if (
            keys[self.site - 1] != state.key.public
            or len(set(keys)) < len(keys)
            or len(keys) != len(self.terms.sites or keys)
            or keys != (state.keys or keys)
        ):
            raise SiteError(
                "The request does not list one key for each site, with this site's own among "
                "them, or it lists other keys than before.",
                "other-keys",
            )
        shown = fingerprint(self.terms.digest, keys)
        self.rules.allow_keys(shown)
        if not state.keys:
            log.info("The keys of all %d sites have the fingerprint %s", len(keys), shown)

    def count_seal(
        self, state: MaskState, models: tuple[int, ...], request: CensusRequest
    ) -> CountSeal:
        return CountSeal(state.key, self.site, self.terms.subject(models), request)

    def answer(
        self, state: MaskState, part: Part, request: Masked
    ) -> MaskedReply | SealedCounts | NewSalt:
        """To a request whose reply the state holds."""
        held = state.held[subject_of(part.models, request)]
        if request.salts.get(self.site, "") != held.salt:
            return NewSalt(held.salt)
        if isinstance(request, CensusRequest):
            return self.count_seal(state, part.models, request).seal(*held.reply)
        masks = Masks(state.key, self.site, self.terms.subject(part.models), request, part.payload)
        return masks.cover(held.reply, held.lineage)


def require_well_formed(request: Masked, site: int) -> None:
    _require_keys(request.keys, site)
    require_shape(type(request.turn) is int and type(request.salts) is dict)
    if isinstance(request, MaskedRequest):
        sites = range(1, len(request.keys) + 1)
        require_shape(
            type(request.members) is type(request.census) is dict
            and site in request.members
            and all(type(member) is int and member in sites for member in request.members)
            and all(type(name) is str for name in request.common_arguments)
        )
    elif not isinstance(request.questions, Tally):
        asked = request.questions.cells
        require_shape(
            isinstance(asked, Questionnaire)
            and all(type(name) is str for name in (*asked.columns, *asked.outcomes))
            and all(type(classes) is int and classes >= 0 for classes in asked.outcomes.values())
            and sum(asked.outcomes.values()) <= MOST_TERMS
        )


def _require_keys(keys: tuple[str, ...], site: int) -> None:
    require_shape(type(keys) is tuple and site <= len(keys) <= MOST_TERMS)
    require_shape(all(re.fullmatch(PUBLIC_KEY, key) for key in keys))
