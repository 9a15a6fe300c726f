"""Jobs through files: the command line, and a study's exchange folder."""

import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

import pyrofed
from inference.speed.jobs import Job, seconds_of
from inference.speed.workloads import regression_rows
from pyrofed.tables.model_file import ModelFile

PREDICTORS = 8
MODEL = f"""
import pyro
import pyro.distributions as dist


def prepare(table):
    return {{"x": table[[f"x{{j}}" for j in range({PREDICTORS})]], "y": table["y"]}}


def model(x, y=None):
    beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([{PREDICTORS}]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Poisson((x @ beta).exp()), obs=y)
"""
BARE = "import sys, pandas, pyro; [pandas.read_csv(path) for path in sys.argv[1:]]"
COMMAND = "from pyrofed.cli.app import main; main()"


class Files:
    """A model file, and a table for each client."""

    def __init__(self, clients: int, rows: int) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self.root = Path(self._folder.name)
        self.model = self.root / "model.py"
        self.model.write_text(MODEL)
        self.tables = {f"site{k}": self.root / f"site{k}.csv" for k in range(clients)}
        for path in self.tables.values():
            x, y = regression_rows("poisson", rows, PREDICTORS).values()
            table = pd.DataFrame(x.numpy().round(4)).add_prefix("x").assign(y=y.long().numpy())
            table.to_csv(path, index=False)


def python(code: str, *arguments: Any) -> str:
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def command_line(clients: int, rows: int) -> Job:
    files = Files(clients, rows)
    return Job(
        lambda: python(COMMAND, "fit", files.model, *files.tables.values()),
        "floor: import Pyro, read_csv",
        seconds_of(lambda: python(BARE, *files.tables.values())),
    )


def _serve(invitation: Path, given: tuple[Any, ...], folder: Path) -> None:
    pyrofed.Site(invitation, *given, folder=folder).run()


def with_sites(model: Any, given: dict[str, tuple[Any, ...]], use: Callable[[Any], Any]) -> None:
    """Each site is a process, forked so that the time is not that of importing torch."""
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as root:
        study = pyrofed.Study.create(Path(root, "study"), model, list(given))
        sites = [
            fork.Process(target=_serve, args=(study.invitations[name], own, Path(root, name)))
            for name, own in given.items()
        ]
        for site in sites:
            site.start()
        try:
            use(study)
        finally:
            for site in sites:
                site.kill()
                site.join()


def exchange_folder(clients: int, rows: int) -> Job:
    files = Files(clients, rows)

    def run() -> None:
        given = {name: (files.model, table) for name, table in files.tables.items()}
        with_sites(
            files.model, given, lambda study: pyrofed.fit(study.model, study, progress=False)
        )

    def in_process() -> None:
        file = ModelFile.load(files.model)
        data = {name: file.read(table) for name, table in files.tables.items()}
        pyrofed.fit(file.model, data, progress=False)

    return Job(run, "the same files in one process", seconds_of(in_process))


FEATURES: dict[str, tuple[Callable[..., Job], tuple[Any, ...], tuple[Any, ...]]] = {
    "command-line": (command_line, (4, 200), (4, 250_000)),
    "exchange-folder": (exchange_folder, (4, 200), (4, 250_000)),
}
