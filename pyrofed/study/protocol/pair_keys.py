"""The keys that sites agree in pairs, and the streams of random bytes that come from them."""

from __future__ import annotations

import json
from collections.abc import Sequence

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from pyrofed.study.protocol.sealing import sha256

#: Hexadecimal digits. Two lists of keys with one fingerprint would take 2⁸⁰ tries to find.
FINGERPRINT_DIGITS = 40
PUBLIC_KEY = "[0-9a-f]{64}"


class PrivateKey:
    """One site's. It is made at the site and never leaves."""

    def __init__(self, secret: str | None = None) -> None:
        if secret is None:
            self._key = X25519PrivateKey.generate()
        else:
            self._key = X25519PrivateKey.from_private_bytes(bytes.fromhex(secret))

    @property
    def secret(self) -> str:
        return self._key.private_bytes_raw().hex()

    @property
    def public(self) -> str:
        return self._key.public_key().public_bytes_raw().hex()

    def stream(self, other: str, context: Sequence[object]) -> CipherContext:
        """AES-256-CTR under a key that only this site and the holder of ``other`` can derive.

        Each ``context`` has a key of its own, so the counter can start at zero.
        """
        shared = self._key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(other)))
        info = json.dumps(["pyrofed mask", *sorted([self.public, other]), *context]).encode()
        key = HKDF(SHA256(), length=32, salt=None, info=info).derive(shared)
        return Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()


def fingerprint(terms: str, keys: Sequence[str]) -> str:
    """Of the digest of a study's terms and all of its sites' public keys, to be read aloud."""
    digits = sha256(json.dumps([terms, *keys]).encode())
    return " ".join(digits[start : start + 5] for start in range(0, FINGERPRINT_DIGITS, 5))
