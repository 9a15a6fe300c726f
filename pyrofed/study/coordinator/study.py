"""`Study`: separate sites, to be passed wherever clients are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pyrofed.errors import ModelError, require, require_count
from pyrofed.federation.clients import Clients
from pyrofed.federation.plan import Plan
from pyrofed.formulas.model import Formula
from pyrofed.io.atomic import FilePath
from pyrofed.methods.bayes_admm.settings import BayesADMM
from pyrofed.methods.stages import Method
from pyrofed.model.inputs.data import Model
from pyrofed.model.inputs.remote import Remote
from pyrofed.model.priors.prior import Prior, check_constants
from pyrofed.model.runs.scope import isolated
from pyrofed.study.coordinator.coordinator import Coordinator
from pyrofed.study.coordinator.folder import StudyFolder, checked_names
from pyrofed.study.coordinator.status import Status, status_of
from pyrofed.study.protocol.terms import make_terms
from pyrofed.study.protocol.transport import Transport
from pyrofed.tables.model_file import ModelFile


class Study(Remote):
    """The coordinator's side of a study whose sites run as separate processes.

    Pass it in place of the clients to `fit`, `describe`, `table1`, `kaplan_meier`, or a
    posterior's `loo`, `average` and `site_effects`. Each of them can be stopped at any moment, and
    the same call takes it up again.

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
        self.folder = StudyFolder(folder)
        self.terms = self.folder.enrolment.terms
        self.transport = post or self.folder.transport(exchange, timeout)
        self.coordinator = Coordinator(self.folder, self.transport, timeout)

    @classmethod
    def create(
        cls,
        folder: FilePath,
        model: FilePath | Formula,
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
                Or a model file, of which each site needs a copy with the same content.
            sites: The sites' names.
            exchange: The folder, or the ``s3://`` or ``sftp://`` address, through which messages
                pass. The default is a folder beside ``folder``.
            method: As for `fit`. The default is the model file's, or else `BayesADMM`.
            local: As for `fit`. The default is the model file's.
            constants: As for `fit`. The default is the model file's.
            rounds: As for `fit`.
            seed: As for `fit`.
            coupled_rows: As for `fit`.
            exchanges: How many the invitation asks each site to allow. The default follows from
                the method and ``rounds``.
            masked: If False, the coordinator reads each site's own replies, which are then much
                shorter. Each site's rules must allow that.
            timeout: As for `Study`.
        """
        for name, count in (("rounds", rounds), ("exchanges", exchanges)):
            if count is not None:
                require_count(name, count)
        require(isinstance(seed, int), f"`seed` must be an integer, not {seed!r}.")
        names = checked_names(sites)
        file = ModelFile.of_formula(model) if isinstance(model, Formula) else _loaded(model)
        if isinstance(formula := file.model, Formula):
            require(
                formula.lacking is None,
                f"A study cannot look at its sites' rows: {formula.lacking}.",
            )
            require(
                not (local or constants or file.local or file.constants),
                "A formula knows its local sites, and takes no `local` or `constants`.",
            )
            local = formula.local
            coupled_rows = coupled_rows or formula.coupled_rows
        with isolated(seed):
            plan = Plan.checked(
                method or file.method or BayesADMM(),
                file.local if local is None else local,
                file.constants if constants is None else constants,
                seed,
                coupled_rows,
            )
            check_constants([file.model], plan.constants)
            terms = make_terms(file, plan, rounds, exchanges, names, masked)
        StudyFolder.create(folder, None if file.is_data else _standing_alone(file), exchange, terms)
        return cls(folder, timeout=timeout)

    @property
    def invitations(self) -> dict[str, Path]:
        """Site → its invitation. Each holds a key, so send it as you would a password."""
        return self.folder.invitations

    @property
    def model(self) -> Model:
        """The study's formula, or the model in its own copy of the model file."""
        return self.coordinator.model

    def status(self) -> Status:
        """Who has answered the present exchange, and who is awaited."""
        return status_of(self.folder, self.transport)

    def close(self) -> None:
        """Tell the sites that they may stop. A later request opens the study again."""
        with self.coordinator.exchanges() as exchanges:
            exchanges.close()

    def __repr__(self) -> str:
        return f"Study({str(self.folder.path)!r}) of {len(self.invitations)} sites"

    def reach(self, about: Prior | None = None) -> AbstractContextManager[Clients]:
        """The sites, ready for a question. `describe` and `Posterior.loo` call this."""
        return self.coordinator.sites(self.model if about is None else about.model, about)


def _loaded(path: FilePath) -> ModelFile:
    require(
        isinstance(path, str | PathLike),
        "A study's `model` must be a `formula`, or the path of a model file that sites can read.",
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
