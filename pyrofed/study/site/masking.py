"""A site's side of masked sums: its key, its checks of a request, and one reply for each mask.

A mask depends on the request's turn and on the site's salt. Under one salt a site works out one
reply for each turn, and a state that may be a copy takes a new salt before it works out another.
"""

from __future__ import annotations

import re
import secrets
from dataclasses import dataclass, field, replace

from pyrofed.disclosure.census import Questionnaire
from pyrofed.errors import SiteError
from pyrofed.federation.clients import Envelope
from pyrofed.federation.totals import Total
from pyrofed.io.records import encode, record
from pyrofed.study.protocol.fixed_point import MOST_TERMS
from pyrofed.study.protocol.invitation import Terms
from pyrofed.study.protocol.masks import MaskedReply, MaskedRequest, Masks, NewSalt
from pyrofed.study.protocol.pair_keys import PUBLIC_KEY, PrivateKey, fingerprint
from pyrofed.study.protocol.payloads import require_shape
from pyrofed.study.protocol.rules import Rules
from pyrofed.study.protocol.sealed_counts import CensusRequest, CountSeal
from pyrofed.study.protocol.sealing import sha256
from pyrofed.study.protocol.tallies import Tally
from pyrofed.support.logs import log


@record("HeldReply")
class HeldReply:
    """The last reply without its masks, in case it is asked for again with other salts."""

    #: The digest of its request, less the salts and the census.
    subject: str
    #: The site's when it was worked out. It leaves under no other.
    salt: str
    lineage: str
    reply: Total


@record("MaskState")
class MaskState:
    #: The site's private key.
    secret: str = field(repr=False)
    salt: str = ""
    #: All the sites' public keys, from the first masked request on.
    keys: tuple[str, ...] = ()
    #: That of the last masked request.
    turn: int = 0
    held: HeldReply | None = None
    #: By exchange, as the method's state is: the digest of the requests that led to that state.
    lineages: dict[str, str] = field(default_factory=dict)

    @classmethod
    def new(cls) -> MaskState:
        return cls(PrivateKey().secret)

    @property
    def key(self) -> PrivateKey:
        return PrivateKey(self.secret)

    def with_new_salt(self) -> MaskState:
        return replace(self, salt=secrets.token_hex(16))

    def lineage(self, envelope: Envelope) -> str:
        """Of the state that this request builds on. One from 0.1.0 is known by its number."""
        base = str(envelope.builds_on)
        return "" if envelope.builds_on is None else self.lineages.get(base, base)

    def after(self, envelope: Envelope) -> MaskState:
        """Once the site has worked out a reply to this request, masked or not."""
        if envelope.body.question is not None:
            return replace(self, held=None)
        base = self.lineage(envelope)
        own = sha256(base.encode() + encode(envelope))
        lineages = {str(envelope.builds_on): base, str(envelope.number): own}
        return replace(self, held=None, lineages=lineages)

    def holds_reply_to(self, request: MaskedRequest) -> bool:
        return self.held is not None and self.held.subject == _subject(request)

    def holding(self, request: MaskedRequest, lineage: str, reply: Total) -> MaskState:
        held = HeldReply(_subject(request), self.salt, lineage, reply)
        return replace(self, keys=request.keys, turn=request.turn, held=held)


@dataclass(frozen=True)
class Masker:
    site: int
    terms: Terms
    rules: Rules

    def check(self, state: MaskState, request: MaskedRequest) -> None:
        """Refuse a request whose masks might not hide this site's reply."""
        self.check_keys(state, request.keys)
        self.rules.allow_total(len(request.members), len(request.keys))
        if not state.holds_reply_to(request) and request.turn <= state.turn:
            raise SiteError("The request's turn has been used for another.", "state-changed")

    def check_keys(self, state: MaskState, keys: tuple[str, ...]) -> None:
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

    def count_seal(self, state: MaskState, request: CensusRequest) -> CountSeal:
        return CountSeal(state.key, self.site, self.terms.digest, request)

    def answer(
        self, state: MaskState, request: MaskedRequest, payload: bytes
    ) -> MaskedReply | NewSalt:
        """To the request whose reply the state holds."""
        held = state.held
        assert held is not None
        if request.salts.get(self.site, "") != held.salt:
            return NewSalt(held.salt)
        masks = Masks(state.key, self.site, self.terms.digest, request, payload)
        return masks.cover(held.reply, held.lineage)


def require_well_formed(request: MaskedRequest, site: int) -> None:
    _require_keys(request.keys, site)
    sites = range(1, len(request.keys) + 1)
    require_shape(
        type(request.turn) is int
        and type(request.members) is type(request.salts) is dict
        and site in request.members
        and all(type(member) is int and member in sites for member in request.members)
        and all(type(name) is str for name in request.common_arguments)
    )


def require_well_formed_census(request: CensusRequest, site: int) -> None:
    _require_keys(request.keys, site)
    asked = request.questions
    if isinstance(asked, Tally):
        require_shape(type(request.salts) is dict)
        return
    require_shape(
        isinstance(asked, Questionnaire)
        and type(request.salts) is dict
        and all(type(name) is str for name in (*asked.columns, *asked.outcomes))
        and all(type(classes) is int and classes >= 0 for classes in asked.outcomes.values())
        and sum(asked.outcomes.values()) <= MOST_TERMS
    )


def _require_keys(keys: tuple[str, ...], site: int) -> None:
    require_shape(type(keys) is tuple and site <= len(keys) <= MOST_TERMS)
    require_shape(all(re.fullmatch(PUBLIC_KEY, key) for key in keys))


def _subject(request: MaskedRequest) -> str:
    return sha256(encode(replace(request, salts={}, census=())))
