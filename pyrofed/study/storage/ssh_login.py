"""Logging in to an SFTP server that the user has vouched for."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import asyncssh

from pyrofed.errors import StudyError

#: Seconds between signs of life, so that a firewall keeps an idle connection.
KEEPALIVE = 30


class _Witness(asyncssh.SSHClient):
    """Notes a key that known_hosts lacks, so that the error can show it."""

    unknown: asyncssh.SSHKey | None = None

    def validate_host_public_key(self, host: str, addr: str, port: int, key: Any) -> bool:
        self.unknown = key
        return False


async def log_in(settings: Mapping[str, Any]) -> asyncssh.SSHClientConnection:
    """``settings`` have the names that fsspec gives them."""
    host, port = settings["host"], int(settings.get("port", 22))
    server = f"the SFTP server {host}" + ("" if port == 22 else f" on port {port}")
    path = Path("~/.ssh/known_hosts").expanduser()
    witness = _Witness()
    try:
        return await asyncssh.connect(
            host,
            port,
            username=settings.get("username", ()),
            password=_text(settings.get("password")),
            passphrase=_text(settings.get("passphrase")),
            client_keys=settings.get("key_filename", ()),
            known_hosts=_known_hosts(path),
            client_factory=lambda: witness,
            # The host's name comes from an invitation, and ~/.ssh/config can put it in a command.
            config=None,
            # Sealed messages do not compress.
            compression_algs=["none", "zlib@openssh.com", "zlib"],
            keepalive_interval=KEEPALIVE,
        )
    except asyncssh.HostKeyNotVerifiable as error:
        key = witness.unknown
        shown = f", which is {key.get_algorithm()} {key.get_fingerprint()}" if key else ""
        raise StudyError(
            f"{path} does not hold the key of {server}{shown}. Check that with its owner, and "
            "add it."
        ) from error
    except (asyncssh.PermissionDenied, asyncssh.KeyImportError) as error:
        # Trying again could get the account locked.
        raise StudyError(
            f"Cannot log in to {server}: {error}. Check the user's name, and the key in the SSH "
            "agent or in ~/.ssh."
        ) from error


def _text(value: Any) -> str | None:
    """fsspec reads a password of digits from the environment as a number."""
    return None if value is None else str(value)


def _known_hosts(path: Path) -> asyncssh.SSHKnownHosts:
    try:
        return asyncssh.import_known_hosts(path.read_text("utf-8-sig") if path.exists() else "")
    except UnicodeError:
        raise StudyError(f"{path} is not UTF-8 text. Save it again as that.") from None
    except ValueError as error:
        raise StudyError(f"Mend or remove this line of {path}. {error}") from None
