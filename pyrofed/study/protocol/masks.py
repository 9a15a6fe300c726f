"""Masked sums of any tree of tensors.

Each pair of sites derives one stream of random integers for each request. One of the two adds it
to its reply and the other subtracts it, so the masks cancel in the total of all the replies, and in
no smaller sum. Sites that differ in the request, or in what went before it, derive other streams.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import CipherContext

from pyrofed.errors import StudyError
from pyrofed.federation.clients import Envelope
from pyrofed.federation.totals import Total
from pyrofed.io.records import flatten, record, unflatten
from pyrofed.model.runs.scope import isolated
from pyrofed.study.protocol.bundles import MARK
from pyrofed.study.protocol.fixed_point import DIGIT, Width, carried, width_for
from pyrofed.study.protocol.pair_keys import PrivateKey
from pyrofed.study.protocol.payloads import unpack
from pyrofed.study.protocol.sealed_counts import SealedCounts
from pyrofed.study.protocol.sealing import sha256

#: The digits that are worked on at once, so that they stay in the processor's cache.
BLOCK_DIGITS = 2**16
#: In bytes, of a reply that is a `NewSalt`.
LONGEST_SALT = 256


@record("MaskedRequest")
class MaskedRequest:
    """A request for a masked reply. All of its members get the same bytes."""

    #: A site works out the replies of each turn once, and turns only rise.
    turn: int
    #: The public keys of all the study's sites, in the order of their places.
    keys: tuple[str, ...]
    #: The place of each site in the total → the exchange whose state it builds on.
    members: dict[int, int | None]
    #: The latest `NewSalt` of each site that has sent one.
    salts: dict[int, str]
    #: The model's arguments that have the same shape at every site, and so can be described.
    common_arguments: tuple[str, ...]
    envelope: Envelope
    #: In a model's first request after its census: its place → every site's answer to that.
    census: dict[int, tuple[SealedCounts, ...]] = field(default_factory=dict)

    def envelope_for(self, site: int) -> Envelope:
        return replace(self.envelope, builds_on=self.members[site])


@record("NewSalt")
class NewSalt:
    """A site's whole reply when it may have used a request's masks before. All are asked again."""

    salt: str


def new_salt_in(payload: bytes) -> str | None:
    """The salt, if that is all that a reply holds."""
    if len(payload) > LONGEST_SALT or payload.startswith(MARK):
        return None
    with isolated():
        answer = unpack(payload)
    return answer.salt if isinstance(answer, NewSalt) and type(answer.salt) is str else None


@record("PublicKey")
class PublicKey:
    """A site's key, in a study that 0.1.0 began and whose set-up so had none."""

    key: str


@record("TreeForm")
class TreeForm:
    """All of a tree but its tensors' values."""

    outline: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]

    @classmethod
    def of(cls, reply: Any) -> TreeForm:
        return _flat(Total(reply))[0]

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def length(self) -> int:
        """The bytes of its values as integers."""
        digits = (size * width.digits for size, width in zip(self.sizes, self.widths, strict=True))
        return DIGIT.itemsize * sum(digits)

    @property
    def widths(self) -> list[Width]:
        return list(map(width_for, self.sizes, self.dtypes))

    @property
    def order(self) -> list[int]:
        """The tensors' positions as they are sent, with those of one width together."""
        widths = self.widths
        return sorted(range(len(widths)), key=lambda position: widths[position].digits)

    def blocks(self) -> Iterator[tuple[Width, int]]:
        """The width and the number of the values in each block, as they are sent."""
        counts: dict[Width, int] = {}
        widths, sizes = self.widths, self.sizes
        for position in self.order:
            counts[widths[position]] = counts.get(widths[position], 0) + sizes[position]
        for width, count in counts.items():
            step = BLOCK_DIGITS // width.digits
            yield from ((width, min(step, count - start)) for start in range(0, count, step))


@record("MaskedReply")
class MaskedReply:
    form: TreeForm
    #: The digest of the requests behind the state that it builds on. All members have the same.
    lineage: str
    digits: bytes


@dataclass(frozen=True)
class Masks:
    """One site's masks for one request."""

    key: PrivateKey
    site: int
    #: As `Terms.subject` gives it.
    terms: str
    request: MaskedRequest
    #: The request as it came.
    payload: bytes

    def cover(self, reply: Total, lineage: str) -> MaskedReply:
        form, tensors = _flat(reply)
        values = np.concatenate([tensors[p].double().numpy().ravel() for p in form.order])
        context = self._context(form, lineage)
        streams = self._streams(context)
        own_stream = self.key.stream(self.key.public, context)
        blocks = []
        start = 0
        for width, count in form.blocks():
            digits = width.integers(values[start : start + count], len(self.request.members))
            start += count
            # Beside an overflow, the sum of the other sites' values could be that of one site.
            if (overflows := digits[0] > 0).any():
                digits[1:] += _draw(own_stream, digits[1:].shape) * overflows
            for operation, stream in streams:
                operation(digits, _draw(stream, digits.shape), out=digits)
            blocks.append(carried(digits).tobytes())
        return MaskedReply(form, lineage, b"".join(blocks))

    def uncover(self, reply: MaskedReply) -> Total:
        """What this site's own reply adds to the total, from the bytes that leave."""
        streams = self._streams(self._context(reply.form, reply.lineage))

        def blocks() -> Iterator[np.ndarray]:
            for masked in _blocks(reply):
                masks = np.zeros(masked.shape, np.int64)
                for operation, stream in streams:
                    operation(masks, _draw(stream, masks.shape), out=masks)
                yield masked - masks

        return _total(reply.form, blocks())

    def _context(self, form: TreeForm, lineage: str) -> list[Any]:
        return [self.terms, sha256(self.payload), lineage, sha256(flatten(form)[0].encode())]

    def _streams(self, context: list[Any]) -> list[tuple[np.ufunc, CipherContext]]:
        keys = self.request.keys
        return [
            (np.add if self.site < o else np.subtract, self.key.stream(keys[o - 1], context))
            for o in self.request.members
            if o != self.site
        ]


def add_masked(replies: Sequence[MaskedReply]) -> Total:
    """The total of all the members' replies."""
    form = replies[0].form
    if any(reply.form != form for reply in replies):
        raise StudyError("The sites' replies differ in their form, so they cannot be added.")

    def blocks() -> Iterator[np.ndarray]:
        for first, *others in zip(*map(_blocks, replies), strict=True):
            digits = first.astype(np.int64)
            for other in others:
                digits += other
            yield digits

    return _total(form, blocks())


def _flat(reply: Total) -> tuple[TreeForm, list[torch.Tensor]]:
    """The zero that is added shows whether the masks have cancelled."""
    outline, named = flatten((reply.value, torch.tensor([reply.length, 0], dtype=torch.int64)))
    tensors = list(named.values())
    shapes = tuple(tuple(tensor.shape) for tensor in tensors)
    dtypes = tuple(str(tensor.dtype).removeprefix("torch.") for tensor in tensors)
    return TreeForm(outline, shapes, dtypes), tensors


def _total(form: TreeForm, blocks: Iterator[np.ndarray]) -> Total:
    parts = [width.values(digits) for (width, _), digits in zip(form.blocks(), blocks, strict=True)]
    sizes = form.sizes
    split = torch.from_numpy(np.concatenate(parts)).split([sizes[p] for p in form.order])
    values = dict(zip(form.order, split, strict=True))
    if values[len(sizes) - 1][1] != 0:
        raise StudyError(
            "The masks did not cancel, so the total is noise. The sites were not asked the same, "
            "or do not all run the same release."
        )
    tensors = {
        str(position): values[position].view(shape).to(getattr(torch, dtype))
        for position, (shape, dtype) in enumerate(zip(form.shapes, form.dtypes, strict=True))
    }
    value, (length, _) = unflatten(form.outline, tensors)
    return Total(value, int(length))


def _blocks(reply: MaskedReply) -> Iterator[np.ndarray]:
    digits = np.frombuffer(reply.digits, DIGIT)
    for width, count in reply.form.blocks():
        block, digits = np.split(digits, [width.digits * count])
        yield block.reshape(width.digits, count)


def _draw(stream: CipherContext, shape: tuple[int, ...]) -> np.ndarray:
    zeros = bytes(DIGIT.itemsize * math.prod(shape))
    return np.frombuffer(stream.update(zeros), DIGIT).reshape(shape)
