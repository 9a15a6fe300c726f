"""Rows that are given twice are refused, and rows that agree by chance or by design are not."""

import itertools

import numpy as np
import pandas as pd
import pytest
from table_tools import model_file

from pyrofed.tables.copies.surprise import Coded, sorted_surprise, surprise
from pyrofed.tables.messages import TableError
from pyrofed.tables.options import TableOptions


def precise(rng, rows=80):
    return pd.DataFrame({"x": rng.normal(size=rows).round(3), "y": rng.integers(2, size=rows)})


def binary(rng, rows=300):
    return pd.DataFrame({"x": rng.integers(2, size=rows), "y": rng.integers(2, size=rows)})


def identified(rng):
    """The model's columns are coarse, but the file has others."""
    return binary(rng, 80).assign(age=rng.integers(20, 90, 80), weight=rng.integers(50, 120, 80))


def ages(rng, rows=200):
    return pd.DataFrame({"x": rng.integers(20, 90, rows), "y": rng.binomial(1, 0.2, rows)})


def shuffled(table):
    return table.sample(frac=1, random_state=0).iloc[:, ::-1]


def read(folder, tables, by=False, **options):
    file = model_file(folder, "def model(x, y): ...")
    if by:
        tables = {"all": pd.concat(table.assign(site=name) for name, table in tables.items())}
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    paths = [folder / f"{name}.csv" for name in tables]
    clients = file.read_clients(paths, "site" if by else None, TableOptions(**options))
    return sum(len(client["y"]) for client in clients.values())


COPIES = {
    "plain": (precise, lambda table, more: table),
    "ten rows": (lambda rng: precise(rng, 10), lambda table, more: shuffled(table)),
    "binary": (binary, lambda table, more: table),
    "ages": (ages, lambda table, more: table),
    "ages in another order": (ages, lambda table, more: shuffled(table)),
    "another order": (precise, lambda table, more: shuffled(table)),
    "told by other columns": (identified, lambda table, more: shuffled(table)),
    "told by a name": (
        lambda rng: binary(rng, 150).assign(name=[f"P{k}" for k in rng.permutation(150)]),
        lambda table, more: shuffled(table),
    ),
    "new row numbers": (precise, lambda table, more: shuffled(table).assign(n=range(80))),
    "contained": (precise, lambda table, more: shuffled(pd.concat([table, more]))),
    "binary and contained": (binary, lambda table, more: pd.concat([more, table])),
    "overlapping": (precise, lambda table, more: shuffled(pd.concat([table[40:], more]))),
    "corrected": (precise, lambda table, more: table.assign(y=table.y ^ (table.index % 40 == 0))),
}


@pytest.mark.parametrize("by", [False, True])
@pytest.mark.parametrize(("make", "copy"), COPIES.values(), ids=COPIES)
def test_a_copy_is_refused_under_both_names(tmp_path, make, copy, by):
    rng = np.random.default_rng(0)
    tables = {"Oslo": make(rng), "Lyon": make(rng)}
    tables["Twin"] = copy(tables["Lyon"], make(rng))
    with pytest.raises(TableError, match=r"count twice.*(Lyon.*Twin|Twin.*Lyon)"):
        read(tmp_path, tables, by)
    assert read(tmp_path, tables, by, repeated_rows=True) == sum(map(len, tables.values()))


def test_a_copy_in_another_format_is_refused(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=["x", "y"])
    table.to_csv(tmp_path / "a.csv", sep=";", decimal=",")
    shuffled(table).rename(columns=str.upper).to_excel(tmp_path / "b.xlsx", index=False)
    with pytest.raises(TableError, match=r"20 rows would count twice.*a\.csv.*b\.xlsx"):
        model_file(tmp_path, "def model(x, y): ...").read_clients(sorted(tmp_path.glob("[ab].*")))


@pytest.mark.parametrize(
    ("make", "paste"),
    [
        (precise, lambda table: pd.concat([table, table[20:35]])),
        (precise, lambda table: pd.concat([table] * 3)),
        (precise, lambda table: pd.concat([table, table]).sort_values("x")),
        (identified, lambda table: shuffled(pd.concat([table, table]))),
        (binary, lambda table: pd.concat([table, table])),
    ],
)
def test_rows_pasted_twice_into_one_file_are_refused(tmp_path, make, paste):
    with pytest.raises(TableError, match="count twice"):
        read(tmp_path, {"Oslo": paste(make(np.random.default_rng(0)))})


def design(rng, doses, replicates, outcome):
    x = np.repeat(doses, replicates)
    return pd.DataFrame({"id": np.arange(len(x)), "x": x, "y": outcome(rng, x)})


def visits(rng):
    """One row for each period until the event, so that two like patients share many."""
    spans = [(rng.integers(40, 80), rng.integers(1, 40)) for _ in range(15)]
    rows = [(age, visit, int(visit == span - 1)) for age, span in spans for visit in range(span)]
    return pd.DataFrame(rows, columns=["x", "visit", "y"])


SCHEDULE = np.geomspace(0.25, 96, 30).round(2)
HONEST = {
    "binary": binary,
    "sorted": lambda rng: binary(rng).sort_values(["x", "y"]).assign(id=range(300)),
    "ages": ages,
    "sorted ages": lambda rng: ages(rng, 600).sort_values(["x", "y"]),
    "rounded": lambda rng: precise(rng, 500).round(1),
    "two decimals": lambda rng: precise(rng, 12).round(2),
    "counts": lambda rng: pd.DataFrame({"x": [0, 1], "n": 20, "y": rng.binomial(20, 0.1, 2)}),
    "one table of counts": lambda rng: pd.DataFrame({"x": [10, 20, 30, 40], "y": [1, 4, 9, 12]}),
    "numbered": lambda rng: design(rng, [0, 1], 100, lambda r, x: r.binomial(1, 0.3 + 0 * x)),
    "rare events": lambda rng: design(rng, [0, 1], 100, lambda r, x: r.random(len(x)) < 0.005),
    "steep doses": lambda rng: design(rng, SCHEDULE, 1, lambda r, x: x > r.lognormal(1, 1, 30)),
    "replicates": lambda rng: design(rng, SCHEDULE, 3, lambda r, x: r.poisson(x))[["x", "y"]],
    "schedule": lambda rng: pd.DataFrame({"x": np.tile(SCHEDULE, 6), "y": rng.random(180) < 0.02}),
    "factorial": lambda rng: pd.DataFrame(
        [(*cell, 0) for cell in itertools.product(range(3), range(4), [1, 2, 5, 10])] * 2,
        columns=["x", "a", "b", "y"],
    ),
    "randomised factorial": lambda rng: HONEST["factorial"](rng).sample(frac=1, random_state=rng),
    "same covariates": lambda rng: precise(np.random.default_rng(1), 200).assign(y=binary(rng).y),
    "periods": visits,
    "like patients": lambda rng: precise(rng, 40).loc[np.repeat(range(40), rng.integers(1, 9, 40))],
}


@pytest.mark.parametrize("make", HONEST.values(), ids=HONEST)
def test_rows_that_agree_by_chance_or_design_pass(tmp_path, make):
    rng = np.random.default_rng(0)
    for sites in (2, 2, 3, 25):
        tables = {f"site{k}": make(rng) for k in range(sites)}
        assert read(tmp_path, tables, by=True) == sum(map(len, tables.values()))


def test_the_surprise_without_order_is_that_of_the_table_as_pandas_sorts_it():
    table = identified(np.random.default_rng(0)).drop(columns="x").astype(float)
    table.loc[::9, "age"] = np.nan
    rows = np.arange(len(table))
    ordered = table.sort_values(list(table.nunique().sort_values().index))
    given, expected = ([Coded.of(frame[name]) for name in frame] for frame in (table, ordered))
    assert sorted_surprise(given, rows) == pytest.approx(surprise(expected, rows), rel=1e-12)
