"""SFTP servers that the user has vouched for. On its own, fsspec trusts any that answers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import paramiko

from pyrofed.errors import StudyError


class KnownHosts(paramiko.MissingHostKeyPolicy):
    def missing_host_key(self, client: Any, hostname: str, key: Any) -> None:
        path = Path("~/.ssh/known_hosts").expanduser()
        if not (path.exists() and paramiko.HostKeys(str(path)).check(hostname, key)):
            raise StudyError(
                f"{path} does not hold the key of the SFTP server {hostname}, which is "
                f"{key.get_name()} {key.fingerprint}. Check that with its owner, and add it."
            )
