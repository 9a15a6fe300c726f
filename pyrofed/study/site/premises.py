"""The two folders that a site works in: its own, and the one through which messages pass."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pyrofed.errors import StudyError
from pyrofed.io.atomic import FilePath
from pyrofed.io.private import PRIVATE_FOLDER
from pyrofed.study.protocol.documents import sole_use
from pyrofed.study.protocol.invitation import Invitation
from pyrofed.study.protocol.sealing import Direction
from pyrofed.study.protocol.transport import FolderTransport
from pyrofed.study.storage.addresses import check_public, protocol_of


def site_transport(invitation: Invitation, exchange: FilePath | None) -> FolderTransport:
    if exchange is None:
        check_public(exchange := invitation.exchange)
        if protocol_of(exchange) == "file" and not Path(exchange).is_dir():
            raise StudyError(
                f"The invitation's exchange folder {exchange!r} is not on this machine. "
                "Name the folder that this site sees as its `exchange`."
            )
    return FolderTransport(str(exchange), invitation.terms.study, Direction.REPLY)


@contextmanager
def working_in(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    except OSError as error:
        raise StudyError(f"Cannot make {str(folder)!r}: {error.strerror}.") from error
    with sole_use(folder):
        yield
