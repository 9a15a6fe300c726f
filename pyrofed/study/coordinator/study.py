"""`Study`: separate sites, to be passed wherever clients are."""

from __future__ import annotations

import copy
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pyrofed.errors import ModelError, require, require_count
from pyrofed.federation.clients import Clients
from pyrofed.formulas.model import Formula
from pyrofed.io.atomic import FilePath
from pyrofed.methods.stages import Method
from pyrofed.model.inputs.data import Model
from pyrofed.model.inputs.remote import Remote
from pyrofed.model.priors.prior import Prior
from pyrofed.plans.analysis_plan import AnalysisPlan, is_plan_file, read_plan
from pyrofed.plans.findings import Findings
from pyrofed.plans.planned_fit import PlannedFit
from pyrofed.study.coordinator.amending import Changes, amend
from pyrofed.study.coordinator.coordinator import Coordinator
from pyrofed.study.coordinator.exchanges import Exchanges
from pyrofed.study.coordinator.folder import StudyFolder, checked_names
from pyrofed.study.coordinator.status import Status, status_of
from pyrofed.study.coordinator.stored_findings import StoredFindings
from pyrofed.study.protocol.terms import load_plan, make_terms
from pyrofed.study.protocol.transport import Transport
from pyrofed.tables.model_file import ModelFile


class Study(Remote):
    """The coordinator's side of a study whose sites run as separate processes.

    Pass it in place of the clients to `fit`, to `run_plan`, and to any other call that takes
    clients. Each of them can be stopped at any moment, and the same call takes it up again.

    Args:
        folder: What `create` made.
        timeout: The most seconds to wait for one exchange, after which a call raises
            `AwaitingSites`. None waits for ever. Zero does one step, for files carried by hand.
        exchange: The exchange folder as this machine sees it, if not as the invitations do.
        post: Another way to carry messages, such as Flower's.
    """

    def __init__(
        self,
        folder: FilePath,
        *,
        timeout: float | None = None,
        exchange: FilePath | None = None,
        post: Transport | None = None,
    ) -> None:
        require(timeout is None or timeout >= 0, f"`timeout` must be seconds, not {timeout!r}.")
        self._timeout = timeout
        #: The place of the model whose rows `describe`, `table1` and `kaplan_meier` are of.
        self._usual = 0
        self._read(folder)
        self.transport = post or self.folder.transport(exchange, timeout)

    def _read(self, folder: FilePath) -> None:
        self.folder = StudyFolder(folder)
        self.terms = self.folder.enrolment.terms
        self._plan = load_plan(self.folder.model_files, self.terms)
        self.stored = StoredFindings(self.folder, self._plan)

    @classmethod
    def create(
        cls,
        folder: FilePath,
        model: FilePath | Formula | AnalysisPlan,
        sites: Iterable[str],
        *,
        exchange: FilePath | None = None,
        method: Method | None = None,
        local: Iterable[str] | str | None = None,
        constants: Mapping[str, Any] | None = None,
        rounds: int | None = None,
        seed: int = 0,
        coupled_rows: bool = False,
        exchanges: int | None = None,
        masked: bool = True,
        timeout: float | None = None,
    ) -> Study:
        """Fix a study's terms, and write one invitation for each site.

        Args:
            folder: A new folder, for the coordinator alone. It holds every site's key.
            model: A `formula` whose columns are all declared, which the invitations then carry.
                Or a model file, of which each site needs a copy with the same content. Or a
                plan of several analyses, or its TOML file, which then says how each is fitted.
            sites: The sites' names.
            exchange: The folder, or the ``s3://`` or ``sftp://`` address, through which messages
                pass. The default is a folder beside ``folder``.
            method: As for `fit`. The default is the model file's, or else `BayesADMM`.
            local: As for `fit`. The default is the model file's.
            constants: As for `fit`. The default is the model file's.
            rounds: As for `fit`.
            seed: As for `fit`.
            coupled_rows: As for `fit`.
            exchanges: How many the invitation asks each site to allow for each model. The default
                follows from the method and ``rounds``.
            masked: If False, the coordinator reads each site's own replies, which are then much
                shorter. Each site's rules must allow that.
            timeout: As for `Study`.
        """
        for name, count in (("rounds", rounds), ("exchanges", exchanges)):
            if count is not None:
                require_count(name, count)
        require(isinstance(seed, int), f"`seed` must be an integer, not {seed!r}.")
        names = checked_names(sites)
        options: dict[str, Any] = {
            "method": method,
            "local": local,
            "constants": constants,
            "rounds": rounds,
            "seed": seed,
            "coupled_rows": coupled_rows,
        }
        plan = _as_plan(model, options)
        terms = make_terms(plan, secrets.token_hex(16), names, masked, exchanges)
        StudyFolder.create(folder, _model_files(plan), exchange, terms)
        return cls(folder, timeout=timeout)

    def amend(
        self,
        plan: FilePath | Formula | AnalysisPlan | None = None,
        *,
        add: Iterable[str] | str = (),
        drop: Iterable[str] | str = (),
        new_rows: bool = False,
        reinvite: Iterable[str] | str = (),
    ) -> dict[str, Path]:
        """Change the study. A site consents by running with its new invitation.

        Fits then start from their last answer, and what has not changed is not asked again.

        Args:
            plan: As ``model`` for `create`: all the analyses from now on. A single model gets
                the default settings, or its file's.
            add: The names of sites that join.
            drop: The names of sites that leave.
            new_rows: Whether sites may now bring other rows, such as those of a further year.
            reinvite: The sites whose invitations went astray. Each gets a new key.

        Returns:
            Site → its invitation, for each site that must be sent one.
        """
        changes = Changes.of(add, drop, new_rows, reinvite)
        new = None if plan is None else _as_plan(plan, {})
        with self.opened() as coordinator:
            names = amend(coordinator, self.stored, new, _model_files(new) if new else [], changes)
        self._usual = 0
        self._read(self.folder.path)
        return {name: self.invitations[name] for name in names}

    @property
    def invitations(self) -> dict[str, Path]:
        """Site → its invitation. Each holds a key, so send it as you would a password."""
        return self.folder.invitations

    @property
    def names(self) -> tuple[str, ...]:
        """Those of its present sites."""
        return tuple(self.invitations)

    @property
    def plan(self) -> AnalysisPlan:
        """Its analyses. A study that was created from one model has one, named "fit"."""
        return self._plan

    @property
    def model(self) -> Model:
        """Its formula, or the model in its own copy of the model file. Of a plan, the first."""
        return list(self._plan.models.values())[self._usual]

    def of(self, fit: str) -> Study:
        """This study, with `model` and the rows that it describes being those of another fit."""
        names = list(self._plan.fits)
        require(fit in names, f"The study's fits are {names}, and not {fit!r}.")
        view = copy.copy(self)
        view._usual = names.index(fit)
        return view

    def findings(self) -> Findings:
        """What the plan's analyses have found so far. No site is asked anything."""
        return self.stored.findings()

    def status(self) -> Status:
        """Who has answered the present exchange, and who is awaited."""
        return status_of(self.folder, self.transport)

    def close(self) -> None:
        """Tell the sites that they may stop. A later request opens the study again."""
        with self.opened() as coordinator:
            coordinator.exchanges.close()

    def __repr__(self) -> str:
        return f"Study({str(self.folder.path)!r}) of {len(self.invitations)} sites"

    @contextmanager
    def opened(self) -> Iterator[Coordinator]:
        folder = self.folder
        with folder.sole_use():
            exchanges = Exchanges(folder.work, folder.enrolment, self.transport, self._timeout)
            yield Coordinator(folder, self._plan, exchanges)

    @contextmanager
    def reach(self, *about: Prior) -> Iterator[Clients]:
        with self.opened() as coordinator:
            yield coordinator.sites_about(about, self._usual)


def _as_plan(model: FilePath | Formula | AnalysisPlan, options: dict[str, Any]) -> AnalysisPlan:
    if isinstance(model, str | PathLike) and is_plan_file(model):
        model = read_plan(model)
    if not isinstance(model, AnalysisPlan):
        file = ModelFile.of_formula(model) if isinstance(model, Formula) else _loaded(model)
        return AnalysisPlan.of_one(PlannedFit.of(file, **options))
    for name, value in options.items():
        require(not value, f"A plan says how its models are fitted, so leave out `{name}`.")
    return model


def _model_files(plan: AnalysisPlan) -> list[bytes]:
    return [_standing_alone(fit.file) for fit in plan.fits.values() if not fit.file.is_data]


def _loaded(path: FilePath) -> ModelFile:
    require(
        isinstance(path, str | PathLike),
        "A study's `model` must be a `formula`, a plan, or the path of a model file for the sites.",
    )
    return ModelFile.load(path)


def _standing_alone(file: ModelFile) -> bytes:
    """The file's content. Sites get no other file, so it must load in an empty folder."""
    content = file.path.expanduser().read_bytes()
    with TemporaryDirectory() as folder:
        (copy := Path(folder, file.path.name)).write_bytes(content)
        try:
            ModelFile.load(copy, file.sha256)
        except ModelError as error:
            raise ModelError(
                f"{file.path} needs something beside it, which sites will not have and its hash "
                f"does not cover. Put that in the file itself. {error}"
            ) from error
    return content
