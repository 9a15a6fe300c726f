"""`prepare` may not choose or change a row by a site's other rows, however many that takes."""

import numpy as np
import pandas as pd
import pytest
from table_tools import listed, model_file, noted

from pyrofed.tables.messages import TableError

rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "site": np.repeat(["a", "b"], 600),
        "x": rng.lognormal(size=1200),
        "even": rng.uniform(size=1200),
        "drug": rng.choice(list("pqrs"), 1200, p=[0.6, 0.3, 0.09, 0.01]),
    }
)


def preparing(folder, rows, more=""):
    return model_file(folder, f"def model(x): ...\ndef prepare(t):\n    return {rows}\n{more}")


def readings(folder, file, table=TABLE):
    """As a lone site, as one file with --by, and as a file for each client."""
    table.to_csv(folder / "all.csv", index=False)
    for name, rows in table.groupby("site"):
        rows.to_csv(folder / f"{name}.csv", index=False)
    return [
        lambda: {"all": file.client(table)},
        lambda: file.read_clients([folder / "all.csv"], "site"),
        lambda: file.read_clients([folder / "a.csv", folder / "b.csv"]),
    ]


@pytest.mark.parametrize(
    "rows",
    [
        "t[~((t.x - t.x.mean()).abs() > 3 * t.x.std())]",
        "t[~((t.even - t.even.mean()).abs() > 5 * t.even.std())]",
        "t[t.x <= t.x.quantile(0.99)]",
        "t[t.x.rank(ascending=False) <= 500]",
        "t.head(100)",
        "t[t.groupby('drug').x.transform('size') >= 50]",
        "t.assign(x=t.x.clip(upper=t.x.mean() + 6 * t.x.std()))",
        "t.assign(x=t.drug.map(t.drug.value_counts()) < 100)",
        "t.assign(x=t.x - t.x.mean() if len(t) > 200 else t.x)",
        "t.assign(x=t.x - t.x.shift(300).fillna(0))",
    ],
)
def test_a_choice_or_a_value_that_rests_on_many_rows_is_refused(tmp_path, rows):
    for read in readings(tmp_path, preparing(tmp_path, rows)):
        with pytest.raises(TableError, match="'x' depends on the other rows"):
            read()
    assert "x" in noted(preparing(tmp_path, rows, "per_client = ['*']").client, TABLE)[0]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("t[t.x < 5]", TABLE.x[TABLE.x < 5]),
        ("t[t.drug == 's']", TABLE.x[TABLE.drug == "s"]),
        ("t.assign(x=np.log(t.x).clip(-2, 2))", np.log(TABLE.x).clip(-2, 2)),
        ("t.sort_values('even')", TABLE.x),
    ],
)
def test_a_filter_of_each_row_by_itself_passes(tmp_path, rows, expected):
    for read in readings(tmp_path, preparing(tmp_path, rows)):
        values = np.concatenate([client["x"] for client in noted(read)[0].values()])
        # Text loses a number's last digit.
        np.testing.assert_allclose(np.sort(values), np.sort(expected), rtol=1e-12)


def test_prepare_may_drop_rows_that_are_there_twice(tmp_path):
    pasted = pd.concat([TABLE, TABLE.tail(50)]).round(6)
    for read in readings(tmp_path, preparing(tmp_path, "t.drop_duplicates()"), pasted):
        values = np.concatenate([client["x"] for client in noted(read)[0].values()])
        assert listed(values) == listed(TABLE.x.round(6))
