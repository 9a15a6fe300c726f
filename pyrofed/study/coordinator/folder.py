"""The coordinator's private folder."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pyrofed.errors import FileError, StudyError, require
from pyrofed.io.atomic import FilePath, write_atomically, writing
from pyrofed.io.private import PRIVATE_FOLDER, make_private
from pyrofed.study.coordinator.ledger import Ledger
from pyrofed.study.protocol.documents import sole_use
from pyrofed.study.protocol.invitation import Enrolment, Invitation, InvitedSite, Terms, stem
from pyrofed.study.protocol.sealing import Direction
from pyrofed.study.protocol.transport import FolderTransport
from pyrofed.study.storage.addresses import check_public, protocol_of


class StudyFolder:
    """Each amendment has a folder of its own inside, so all that went before stays as it was."""

    def __init__(self, path: FilePath) -> None:
        self.path = Path(path).expanduser()
        self.enrolment = Enrolment.read(self.path / "study.json")
        #: Where the present terms' ledger, checkpoints and results are.
        self.work = work_folder(self.path, len(self.enrolment.terms.amendments))
        self.result = self.work / "result.safetensors"
        self.results = self.work / "results"

    @classmethod
    def create(
        cls, path: FilePath, models: Iterable[bytes], exchange: FilePath | None, terms: Terms
    ) -> None:
        folder = Path(path).expanduser().resolve()
        shared = _exchange(folder, exchange)
        sites = tuple(invited(name, number) for number, name in enumerate(terms.sites, 1))
        _make(folder, shared)
        prepare(folder, models, terms, {})
        enrol(folder, Enrolment(sites=sites, exchange=shared, terms=terms))

    @property
    def outcome(self) -> Path:
        """The one model's result, or the folder of a plan's findings."""
        return self.result if self.enrolment.terms.analyses is None else self.results

    @property
    def model_files(self) -> list[Path]:
        return sorted(self.path.glob("model*.py"))

    @property
    def invitations(self) -> dict[str, Path]:
        terms = self.enrolment.terms
        return {site.name: _invitation(self.path, terms, site) for site in self.enrolment.sites}

    def checkpoint(self, model: int, amendments: int | None = None) -> Path:
        """Of the model at this place, under the terms after so many amendments."""
        work = self.work if amendments is None else work_folder(self.path, amendments)
        return work / (f"checkpoint-{model}" if model else "checkpoint")

    def forecast(self, amendments: int | None = None) -> Path:
        """Of the `CensusForecast` for the terms after so many amendments."""
        return (
            self.work if amendments is None else work_folder(self.path, amendments)
        ) / "forecast"

    @contextmanager
    def sole_use(self) -> Iterator[None]:
        with sole_use(self.path):
            if Enrolment.read(self.path / "study.json") != self.enrolment:
                raise StudyError(
                    f"The study in {str(self.path)!r} has been amended. Open it again."
                )
            yield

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


def invited(name: str, number: int) -> InvitedSite:
    return InvitedSite(name=name, number=number, key=secrets.token_hex(32))


def work_folder(folder: Path, amendments: int) -> Path:
    return folder / f"amendment-{amendments}" if amendments else folder


def prepare(folder: Path, models: Iterable[bytes], terms: Terms, salts: dict[int, str]) -> None:
    """Make the folders and files that these terms need before their first exchange."""
    work = work_folder(folder, len(terms.amendments))
    with writing(work, "study's folder"):
        for name in ("invitations", "answers"):
            (work / name).mkdir(PRIVATE_FOLDER, parents=True)
    for content in models:
        copies = list(folder.glob("model*.py"))
        if content not in [copy.read_bytes() for copy in copies]:
            name = f"model-{len(copies) + 1}.py" if copies else "model.py"
            write_atomically(folder / name, content, "model file")
    Ledger.create(work, terms, salts)


def enrol(folder: Path, enrolment: Enrolment) -> None:
    """Write the invitations. Nothing counts until the last file, `study.json`, is written."""
    for site in enrolment.sites:
        invitation = Invitation(site=site, exchange=enrolment.exchange, terms=enrolment.terms)
        invitation.write(_invitation(folder, enrolment.terms, site))
    enrolment.write(folder / "study.json")


def _invitation(folder: Path, terms: Terms, site: InvitedSite) -> Path:
    count = len(terms.amendments)
    name = stem(terms.study, site.number) + (f"-amendment-{count}" if count else "")
    return work_folder(folder, count) / "invitations" / f"{name}.invitation"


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
    except OSError as error:
        raise FileError(f"Cannot make {str(error.filename)!r}: {error.strerror}.") from error
