"""The coordinator's private folder."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from pyrofed.errors import FileError, require
from pyrofed.io.atomic import FilePath, write_atomically
from pyrofed.io.private import PRIVATE_FOLDER, make_private
from pyrofed.study.coordinator.ledger import Ledger
from pyrofed.study.protocol.invitation import Enrolment, Invitation, InvitedSite, Terms, stem
from pyrofed.study.protocol.sealing import Direction
from pyrofed.study.protocol.transport import FolderTransport
from pyrofed.study.storage.addresses import check_public, protocol_of


class StudyFolder:
    def __init__(self, path: FilePath) -> None:
        self.path = Path(path).expanduser()
        self.enrolment = Enrolment.read(self.path / "study.json")
        self.model, self.checkpoint = self.path / "model.py", self.path / "checkpoint"
        self.result = self.path / "result.safetensors"

    @classmethod
    def create(
        cls,
        path: FilePath,
        model: bytes | None,
        exchange: FilePath | None,
        terms: Terms,
    ) -> None:
        folder = Path(path).expanduser().resolve()
        shared = _exchange(folder, exchange)
        sites = [
            InvitedSite(name=n, number=i, key=secrets.token_hex(32))
            for i, n in enumerate(terms.sites, 1)
        ]
        _make(folder, shared)
        if model is not None:
            write_atomically(folder / "model.py", model, "model file")
        Ledger.create(folder, [site.number for site in sites], terms.digest)
        for site in sites:
            invitation = Invitation(site=site, exchange=shared, terms=terms)
            invitation.write(_invitation(folder, terms, site))
        Enrolment(sites=tuple(sites), exchange=shared, terms=terms).write(folder / "study.json")

    @property
    def invitations(self) -> dict[str, Path]:
        terms = self.enrolment.terms
        return {site.name: _invitation(self.path, terms, site) for site in self.enrolment.sites}

    def requests(self, exchange: FilePath | None = None) -> dict[str, str]:
        """Site → where its request lies."""
        transport = self.transport(exchange)
        return {
            site.name: transport.place(site.number, Direction.REQUEST)
            for site in self.enrolment.sites
        }

    def transport(
        self, exchange: FilePath | None = None, timeout: float | None = None
    ) -> FolderTransport:
        place = str(exchange or self.enrolment.exchange)
        return FolderTransport(place, self.enrolment.terms.study, Direction.REQUEST, timeout)


def _invitation(folder: Path, terms: Terms, site: InvitedSite) -> Path:
    return folder / "invitations" / f"{stem(terms.study, site.number)}.invitation"


def checked_names(sites: Iterable[str]) -> tuple[str, ...]:
    names = [] if isinstance(sites, str) else [str(name) for name in sites]
    require(bool(names) and all(map(str.strip, names)), "`sites` must list the sites' names.")
    name, count = Counter(names).most_common(1)[0]
    require(count == 1, f"Two sites are named {name!r}.")
    return tuple(names)


def _exchange(folder: Path, exchange: FilePath | None) -> str:
    address = str(exchange or folder.with_name(f"{folder.name}-exchange"))
    check_public(address)
    if protocol_of(address) != "file":
        return address
    shared = Path(address.removeprefix("file://")).expanduser().resolve()
    require(
        not folder.is_relative_to(shared) and not shared.is_relative_to(folder),
        "The study's folder holds every site's key, so it and the exchange folder, which sites "
        "can read, must not lie one inside the other.",
    )
    return str(shared)


def _make(folder: Path, exchange: str) -> None:
    try:
        if folder.exists() and any(folder.iterdir()):
            raise FileError(f"{str(folder)!r} is not empty. A new study needs a folder of its own.")
        if protocol_of(exchange) == "file":
            Path(exchange).mkdir(parents=True, exist_ok=True)
        folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        make_private(folder)
        (folder / "invitations").mkdir(PRIVATE_FOLDER)
    except OSError as error:
        raise FileError(f"Cannot make {str(error.filename)!r}: {error.strerror}.") from error
