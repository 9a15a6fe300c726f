"""Jobs of a paper's analysis, on a simulated trial: in one process, in a study and by command."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import pyrofed
from inference.speed.interfaces import BARE, COMMAND, python, with_sites
from inference.speed.jobs import Job, seconds_of

TERMS = "arm + age + stage"
COLUMNS: dict[str, Any] = {
    "died": pyrofed.Binary(),
    "days": pyrofed.Number(0, 1000),
    "arm": pyrofed.Levels("control", "treated"),
    "age": pyrofed.Number(18, 90),
    "stage": pyrofed.Levels("I", "II", "III", "IV"),
}
LOGISTIC = f"died ~ {TERMS}"
MULTILEVEL = f"{LOGISTIC} + (1 | client)"
SPLINE = "died ~ arm + bs(age, df=6) + stage"
SMOOTH = "died ~ arm + s(age) + stage"
COX = f"Surv(days, died) ~ {TERMS} + strata(client)"
DRAWS = 1000
CHANCES = "floor: each row's chance at each draw"

Tables = dict[str, pd.DataFrame]


def trial(clients: int, rows: int) -> Tables:
    rng = np.random.default_rng(0)

    def table() -> pd.DataFrame:
        arm, stage = rng.integers(2, size=rows), rng.integers(4, size=rows)
        age = rng.uniform(18, 90, rows).round()
        death = rng.exponential(900 * np.exp(0.3 * arm - 0.3 * stage - (age - 50) / 50))
        end = rng.uniform(100, 1000, rows)
        return pd.DataFrame(
            {
                "died": (death < end).astype(int),
                "days": np.ceil(np.minimum(death, end)),
                "arm": np.array(["control", "treated"])[arm],
                "age": age,
                "stage": np.array(["I", "II", "III", "IV"])[stage],
            }
        )

    return {f"site{number}": table() for number in range(clients)}


def pooled(tables: Tables) -> pd.DataFrame:
    return pd.concat(tables, names=["client", "row"]).reset_index("client")


def _fit(text: str, family: str, clients: Any, **options: Any) -> Any:
    return pyrofed.fit(pyrofed.formula(text, family, COLUMNS, **options), clients, progress=False)


def dictionary(clients: int, rows: int) -> Job:
    tables = trial(clients, rows)

    def peer() -> None:
        for table in tables.values():
            for name in ("arm", "stage"):
                pd.Categorical(table[name], COLUMNS[name].levels)
            table[["died", "days", "age"]].agg(["min", "max"])

    run = partial(pyrofed.apply_dictionary, tables, COLUMNS)
    return Job(run, "pandas: codes and ranges", seconds_of(peer))


def logistic(text: str, clients: int, rows: int, theirs: str | None = None) -> Job:
    from statsmodels.formula.api import logit

    tables = trial(clients, rows)
    peer = seconds_of(lambda: logit(theirs or text, pooled(tables)).fit(disp=False))
    return Job(partial(_fit, text, "bernoulli", tables), "statsmodels, pooled", peer)


def imputation(clients: int, rows: int) -> Job:
    """A tenth of the ages are missing."""
    tables = trial(clients, rows)
    for table in tables.values():
        table.loc[::10, "age"] = np.nan
    fit = partial(_fit, LOGISTIC, "bernoulli", tables)
    complete = seconds_of(partial(fit, missing="drop"))
    return Job(partial(fit, missing="impute"), "a fit of the complete rows", complete)


def site_effects(clients: int, rows: int) -> Job:
    tables = trial(clients, rows)
    posterior = _fit(MULTILEVEL, "bernoulli", {n: t[:200] for n, t in tables.items()})
    run = partial(posterior.site_effects, tables, "Intercept", draws=DRAWS)
    return Job(run, CHANCES, _chances(clients * rows))


def cox(clients: int, rows: int) -> Job:
    from statsmodels.formula.api import phreg

    tables = trial(clients, rows)
    rows_in_all = pooled(tables).reset_index(drop=True)
    options = {"status": "died", "strata": "client", "ties": "efron"}
    peer = seconds_of(lambda: phreg(f"days ~ {TERMS}", rows_in_all, **options).fit())
    return Job(partial(_fit, COX, "cox", tables), "statsmodels, pooled", peer)


def kaplan_meier(clients: int, rows: int) -> Job:
    from statsmodels.duration.survfunc import SurvfuncRight, survdiff

    tables = trial(clients, rows)

    def peer() -> None:
        table = pooled(tables)
        survdiff(table["days"], table["died"], table["arm"])
        for _, arm in table.groupby("arm"):
            SurvfuncRight(arm["days"], arm["died"])

    run = partial(pyrofed.kaplan_meier, tables, "days", "died", by="arm")
    return Job(run, "statsmodels, pooled", seconds_of(peer))


def table1(clients: int, rows: int) -> Job:
    tables = trial(clients, rows)

    def peer() -> None:
        arms = pooled(tables).groupby("arm")
        arms[["age", "days"]].agg(["mean", "std"])
        for name in ("died", "stage"):
            arms[name].value_counts()

    run = partial(pyrofed.table1, tables, by="arm", columns=COLUMNS)
    return Job(run, "pandas, pooled", seconds_of(peer))


def _chances(rows: int) -> Callable[[Any], float]:
    theta = torch.randn(DRAWS, 6, dtype=torch.float64)
    design = torch.randn(rows, 6, dtype=torch.float64)
    return seconds_of(lambda: [(theta @ some.T).sigmoid().sum(1) for some in design.split(256)])


def average(clients: int, rows: int) -> Job:
    tables = trial(clients, rows)
    posterior = _fit(LOGISTIC, "bernoulli", tables)
    run = partial(posterior.average, tables, at={"arm": "treated"}, draws=DRAWS)
    return Job(run, CHANCES, _chances(clients * rows))


def survival(clients: int, rows: int) -> Job:
    """Two patients' curves at one client."""
    tables = trial(clients, rows)
    posterior = _fit(COX, "cox", {n: t[:2000] for n, t in tables.items()})
    patients = {"arm": ["control", "treated"], "age": [60, 60], "stage": ["II", "II"]}
    run = partial(posterior.survival, patients, given=tables["site0"], draws=DRAWS)
    return Job(run, CHANCES, _chances(rows))


def to_arviz(clients: int, rows: int) -> Job:
    """With each row's log likelihood and replicate."""
    tables = trial(clients, rows)
    posterior = _fit(LOGISTIC, "bernoulli", tables)
    posterior.to_arviz(10)  # it imports ArviZ
    run = partial(posterior.to_arviz, DRAWS, clients=tables)
    return Job(run, CHANCES, _chances(clients * rows))


def with_prior(clients: int, rows: int) -> Job:
    tables = trial(clients, rows)
    fit = partial(_fit, LOGISTIC, "bernoulli", tables)
    return Job(partial(fit().with_prior, {"arm": "Normal(0, 0.5)"}), "a new fit", seconds_of(fit))


def command(clients: int, rows: int) -> Job:
    folder = tempfile.TemporaryDirectory()
    pooled(trial(clients, rows)).to_csv(Path(folder.name, "all.csv"), index=False)
    options = ("--by", "client", "--family", "bernoulli")
    return Job(
        lambda: python(COMMAND, "fit", LOGISTIC, Path(folder.name, "all.csv"), *options),
        "floor: import Pyro, read_csv",
        seconds_of(lambda: python(BARE, Path(folder.name, "all.csv"))),
    )


def in_a_study(clients: int, rows: int) -> Job:
    """A fit, Table 1 and a risk difference."""
    tables = trial(clients, rows)
    model = pyrofed.formula(LOGISTIC, "bernoulli", COLUMNS)

    def analyse(clients: Any) -> None:
        posterior = pyrofed.fit(model, clients, progress=False)
        pyrofed.table1(clients, by="arm")
        posterior.average(clients, at={"arm": ["control", "treated"]}, draws=DRAWS)

    run = partial(with_sites, model, {name: (table,) for name, table in tables.items()}, analyse)
    return Job(run, "the same in one process", seconds_of(partial(analyse, tables)))


SIZES = (3, 200), (4, 50_000)
FEATURES: dict[str, tuple[Callable[..., Job], tuple[Any, ...], tuple[Any, ...]]] = {
    "dictionary": (dictionary, *SIZES),
    "formula": (partial(logistic, LOGISTIC), *SIZES),
    "spline": (partial(logistic, SPLINE), *SIZES),
    "smooth": (partial(logistic, SMOOTH, theirs=SPLINE), *SIZES),
    "imputation": (imputation, (3, 200), (4, 2000)),
    "cox": (cox, *SIZES),
    "kaplan-meier": (kaplan_meier, *SIZES),
    "table1": (table1, *SIZES),
    "average": (average, *SIZES),
    "site-effects": (site_effects, (3, 200), (4, 5000)),
    "survival": (survival, *SIZES),
    "to-arviz": (to_arviz, (3, 200), (4, 5000)),
    "with-prior": (with_prior, *SIZES),
    "formula-command": (command, *SIZES),
    "formula-study": (in_a_study, *SIZES),
}
