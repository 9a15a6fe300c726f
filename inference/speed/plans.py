"""Jobs on a plan of six analyses: in one process, by command and as a study, and its reports."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

import pyrofed
from inference.speed.interfaces import BARE, COMMAND, python
from inference.speed.jobs import Job, seconds_of
from inference.speed.paper import COLUMNS, LOGISTIC, SIZES, trial

UNADJUSTED = "died ~ arm"
PLAN = f"""
family = "bernoulli"

[columns]
died = {{yes = 1, no = 0}}
arm = {{levels = ["control", "treated"]}}
age = {{low = 18, high = 90}}
stage = {{levels = ["I", "II", "III", "IV"]}}

[analyses]
baseline = {{kind = "table1", by = "arm"}}
primary = {{formula = "{LOGISTIC}", exp = true}}
sceptical = {{like = "primary", priors = {{arm = "Normal(0, 0.2)"}}}}
unadjusted = {{formula = "{UNADJUSTED}"}}
risks = {{kind = "average", at = {{arm = ["control", "treated"]}}}}
fit_check = {{kind = "check"}}
"""


class Trial:
    """The plan's file, and each site's rows as a table and as a file."""

    def __init__(self, clients: int, rows: int) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self.root = Path(self._folder.name)
        self.plan = self.root / "plan.toml"
        self.plan.write_text(PLAN)
        self.tables = trial(clients, rows)
        self.files = {name: self.root / f"{name}.csv" for name in self.tables}
        for name, table in self.tables.items():
            table.to_csv(self.files[name], index=False)

    def at_hand(self) -> Any:
        return pyrofed.run_plan(self.plan, self.tables, progress=False)

    def study(self) -> tuple[Any, list[Any]]:
        root = Path(tempfile.mkdtemp(dir=self.root))
        study = pyrofed.Study.create(root / "study", self.plan, list(self.files), timeout=0)
        return study, [pyrofed.Site(study.invitations[n], file) for n, file in self.files.items()]

    def as_a_study(self) -> Any:
        """The parties take turns in one process, so the time is the work of them all."""
        study, sites = self.study()
        while True:
            for site in sites:
                site.run(once=True)
            with suppress(pyrofed.AwaitingSites):
                pyrofed.run_plan(study.plan, study, progress=False)
                return study


def at_hand(clients: int, rows: int) -> Job:
    made = Trial(clients, rows)

    def calls() -> None:
        def fit(text: str, **priors: str) -> Any:
            model = pyrofed.formula(text, "bernoulli", COLUMNS, priors)
            return pyrofed.fit(model, made.tables, progress=False)

        primary = fit(LOGISTIC)
        fit(LOGISTIC, arm="Normal(0, 0.2)")
        fit(UNADJUSTED)
        pyrofed.table1(made.tables, by="arm", columns=COLUMNS)
        primary.average(made.tables, {"arm": ["control", "treated"]})
        primary.check(made.tables)

    return Job(made.at_hand, "its calls, one by one", seconds_of(calls))


def command(clients: int, rows: int) -> Job:
    made = Trial(clients, rows)
    files = made.files.values()
    return Job(
        lambda: python(COMMAND, "fit", made.plan, *files),
        "import Pyro, read_csv, the plan in one process",
        seconds_of(lambda: (python(BARE, *files), made.at_hand())),
    )


def as_a_study(clients: int, rows: int) -> Job:
    made = Trial(clients, rows)
    return Job(made.as_a_study, "the plan in one process", seconds_of(made.at_hand))


def rehearse(clients: int, rows: int) -> Job:
    made = Trial(clients, rows)
    site = made.study()[1][0]

    def alone() -> None:
        own = [pd.read_csv(made.files["site0"])]
        for model in pyrofed.read_plan(made.plan).models.values():
            pyrofed.fit(model, own, progress=False)

    return Job(site.rehearse, "the plan's fits of the site's own file", seconds_of(alone))


def report(clients: int, rows: int) -> Job:
    made = Trial(clients, rows)
    findings = made.at_hand()
    pyrofed.report(findings)  # it imports matplotlib
    return Job(lambda: pyrofed.report(findings, made.root / "report.html"), note=_length)


def site_report(clients: int, rows: int) -> Job:
    made = Trial(clients, rows)
    invitation = made.as_a_study().invitations["site0"]
    return Job(lambda: pyrofed.site_report(invitation, made.root / "sent.html"), note=_length)


def _length(page: Any) -> str:
    return f"{len(page.html) / 1000:.0f} kB"


SMALL, LARGE = SIZES[0], (4, 25_000)
#: A report's work grows with the sites and the analyses, and not with the rows.
MANY_SITES = 12, 200
FEATURES: dict[str, tuple[Callable[..., Job], tuple[Any, ...], tuple[Any, ...]]] = {
    "plan": (at_hand, SMALL, LARGE),
    "plan-command": (command, SMALL, LARGE),
    "plan-study": (as_a_study, SMALL, LARGE),
    "rehearse": (rehearse, SMALL, SIZES[1]),
    "report": (report, SMALL, MANY_SITES),
    "site-report": (site_report, SMALL, MANY_SITES),
}
