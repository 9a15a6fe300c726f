"""How the census travels: masked like any reply, and sealed so that only the sites can add it up.

The coordinator passes every site's counts on with its next request. It can neither read nor alter
them, so it never learns a cell's count, and each site can apply its own rule to the true total.
The coordinator learns only the totals of the rows and of those left out.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from pyrofed.errors import SiteError
from pyrofed.io.records import encode, flatten, record, unflatten
from pyrofed.study.protocol.differences import CensusCounts, CensusQuestions
from pyrofed.study.protocol.pair_keys import PrivateKey
from pyrofed.study.protocol.sealing import sha256
from pyrofed.study.protocol.tallies import Tally

#: Counts and their masks wrap around in this type.
COUNT = np.dtype("<u4")
_WRAP = 2 ** (8 * COUNT.itemsize)
KEY_BYTES = 64


@record("CensusRequest")
class CensusRequest:
    #: These three are as in a `MaskedRequest`.
    turn: int
    keys: tuple[str, ...]
    salts: dict[int, str]
    questions: CensusQuestions | Tally


@record("SealedCounts")
class SealedCounts:
    #: One site's masked counts, under a key of their own.
    counts: bytes
    #: That key, sealed for each site in turn.
    keys: tuple[bytes, ...]
    #: The site's number of rows, masked but not sealed.
    rows: int
    #: The same for the least and the most that it may have left out as incomplete.
    left_out: tuple[int, ...]


def total_rows(answers: Sequence[SealedCounts]) -> int:
    return sum(answer.rows for answer in answers) % _WRAP


def total_left_out(answers: Sequence[SealedCounts]) -> tuple[int, int]:
    least, most = (sum(answer.left_out[end] for answer in answers) % _WRAP for end in (0, 1))
    return least, most


@dataclass(frozen=True)
class CountSeal:
    """One site's. AES-SIV needs no nonce, so a site that is asked again gives the same bytes."""

    key: PrivateKey
    site: int
    #: As `Terms.subject` gives it.
    terms: str
    request: CensusRequest

    def seal(self, own: Any, left_out: tuple[int, int] = (0, 0)) -> SealedCounts:
        """``own`` has the form that the request's questions give, as do the totals."""
        counts = np.concatenate([t.numpy().ravel() for t in flatten(own)[1].values()]).astype(COUNT)
        secret = self._secret(self.site, "counts", KEY_BYTES)
        sealed = AESSIV(secret).encrypt(
            (counts + self._mask("counts", len(counts))).tobytes(), None
        )
        keys = (self._cipher(o).encrypt(secret, _bound_to(self.site, sealed)) for o in self._sites)
        rows = np.array([int(own.cells.rows) if isinstance(own, CensusCounts) else 0], COUNT)
        rows += self._mask("rows", 1)
        bounds = np.array(left_out, COUNT) + self._mask("rows left out", 2)
        return SealedCounts(sealed, tuple(keys), int(rows[0]), tuple(bounds.tolist()))

    def total(self, answers: Sequence[SealedCounts]) -> Any:
        try:
            masked = [self._opened(*pair) for pair in zip(self._sites, answers, strict=True)]
            return _in_form(np.stack(masked).sum(0, COUNT), self.request.questions)
        except (InvalidTag, LookupError, TypeError, ValueError, AttributeError):
            raise SiteError(
                "The counts that the coordinator has passed on are not those that the sites sent.",
                "other-counts",
            ) from None

    def own(self, answer: SealedCounts) -> Any:
        """This site's counts, from the bytes that leave."""
        masked = self._opened(self.site, answer)
        return _in_form(masked - self._mask("counts", len(masked)), self.request.questions)

    @property
    def _sites(self) -> range:
        return range(1, len(self.request.keys) + 1)

    def _opened(self, sender: int, answer: SealedCounts) -> np.ndarray:
        sealed_key = answer.keys[self.site - 1]
        secret = self._cipher(sender).decrypt(sealed_key, _bound_to(sender, answer.counts))
        return np.frombuffer(AESSIV(secret).decrypt(answer.counts, None), COUNT)

    def _mask(self, subject: str, length: int) -> np.ndarray:
        mask = np.zeros(length, COUNT)
        for other in set(self._sites) - {self.site}:
            secret = self._secret(other, f"mask of {subject}", COUNT.itemsize * length)
            stream = np.frombuffer(secret, COUNT)
            mask += stream if self.site < other else -stream
        return mask

    def _cipher(self, other: int) -> AESSIV:
        return AESSIV(self._secret(other, "key", KEY_BYTES))

    def _secret(self, other: int, purpose: str, length: int) -> bytes:
        context = ["census", purpose, self.terms, sha256(encode(self.request))]
        return self.key.stream(self.request.keys[other - 1], context).update(bytes(length))


def _bound_to(sender: int, counts: bytes) -> list[bytes]:
    """The other sites learn the key of these counts, and must not be able to forge others."""
    return [f"{sender} {sha256(counts)}".encode()]


def _in_form(counts: np.ndarray, questions: CensusQuestions | Tally) -> Any:
    outline, tensors = flatten(questions.form())
    sizes = [tensor.numel() for tensor in tensors.values()]
    if sum(sizes) != len(counts):
        raise ValueError("These are the answers to other questions.")
    parts = zip(tensors.items(), torch.from_numpy(counts.astype(int)).split(sizes), strict=True)
    return unflatten(outline, {k: part.view(like.shape) for (k, like), part in parts})
