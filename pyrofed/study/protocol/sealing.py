"""Messages that only one site and its coordinator can read or write."""

from __future__ import annotations

import hashlib
import secrets
import struct
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from pyrofed.errors import MessageError
from pyrofed.support.limits import MAX_MESSAGE_BYTES

MAGIC = b"pyrofed"
VERSION = 1
#: In the clear, but authenticated: magic, version, study, site, direction, serial, length, nonce.
HEADER = struct.Struct(">7sB16sIBQQ12s")
#: At the start of the encrypted part: a message's kind and link.
PREFACE = struct.Struct(">B32s")
TAG_BYTES = 16
#: What sealing adds to a payload.
OVERHEAD = HEADER.size + PREFACE.size + TAG_BYTES
#: Reading this much of a message is enough to open it, or to see that it is too long.
MOST_READ = OVERHEAD + MAX_MESSAGE_BYTES + 1
#: That of a site's withdrawal, which answers every request.
LAST_SERIAL = 2**64 - 1


class Direction(IntEnum):
    REQUEST = 0
    REPLY = 1


class Kind(IntEnum):
    ASK = 0
    #: There is nothing more to ask for now.
    CLOSE = 1
    ANSWER = 2
    #: The payload is one of the codes in `error_codes.py`.
    FAILURE = 3

    @property
    def direction(self) -> Direction:
        return Direction.REQUEST if self in (Kind.ASK, Kind.CLOSE) else Direction.REPLY


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def stated_serial(message: bytes) -> int:
    """Unverified, and so good only for deciding to ignore a message."""
    return HEADER.unpack_from(message)[5] if len(message) >= HEADER.size else -1


@dataclass(frozen=True)
class Message:
    kind: Kind
    #: It rises with every request of a study. A reply carries that of its request.
    serial: int
    #: The digest of the last answer that the coordinator accepted from the site or, in a reply,
    #: of the request. So each side notices if the other's state has changed.
    link: str
    payload: bytes = b""

    @cached_property
    def digest(self) -> str:
        return sha256(bytes.fromhex(self.link) + self.payload)


@dataclass(frozen=True)
class Seal:
    """AES-256-GCM under one site's key."""

    study: str
    site: int
    key: bytes = field(repr=False)

    def encrypt(self, content: Message) -> bytes:
        plaintext = PREFACE.pack(content.kind, bytes.fromhex(content.link)) + content.payload
        nonce = secrets.token_bytes(12)
        length = OVERHEAD + len(content.payload)
        place = bytes.fromhex(self.study), self.site, content.kind.direction, content.serial
        header = HEADER.pack(MAGIC, VERSION, *place, length, nonce)
        return header + AESGCM(self.key).encrypt(nonce, plaintext, header)

    def decrypt(
        self,
        message: bytes,
        direction: Direction | None,
        most: int = MAX_MESSAGE_BYTES,
        since: int = 0,
    ) -> Message:
        """The message, or a `MessageError`.

        ``most`` is the longest payload to accept, and ``since`` the lowest serial.
        """
        if len(message) < HEADER.size:
            raise MessageError("truncated", f"it has only {len(message)} bytes")
        header = message[: HEADER.size]
        magic, version, study, site, way, serial, length, nonce = HEADER.unpack(header)
        if magic != MAGIC:
            raise MessageError("forged", "it is not a pyrofed message")
        if version != VERSION:
            raise MessageError("unreadable", f"its format is version {version}, not {VERSION}")
        self._check_address(study.hex(), site, way, direction)
        if serial < since:
            raise MessageError("replayed", "it belongs to an earlier exchange")
        if max(length, len(message)) > OVERHEAD + most:
            raise MessageError("oversized", f"it may hold at most {most:,} bytes")
        if len(message) < length:
            raise MessageError("truncated", f"it has {len(message):,} of its {length:,} bytes")
        try:
            plaintext = AESGCM(self.key).decrypt(nonce, message[HEADER.size :], header)
        except InvalidTag:
            raise MessageError("forged", "its seal is broken, by an accident or a forger") from None
        if len(plaintext) < PREFACE.size or plaintext[0] not in [
            k for k in Kind if k.direction == way
        ]:
            raise MessageError("wrongly shaped", "it is of no known kind")
        kind, link = PREFACE.unpack_from(plaintext)
        return Message(Kind(kind), serial, link.hex(), plaintext[PREFACE.size :])

    def _check_address(self, study: str, site: int, way: int, direction: Direction | None) -> None:
        if study != self.study:
            raise MessageError("misdirected", "it belongs to another study")
        if site != self.site:
            raise MessageError("misdirected", f"it belongs to site {site}, not {self.site}")
        if direction is not None and way != direction:
            raise MessageError("misdirected", f"it is not a {direction.name.lower()}")
