"""A missing value stays missing on its way through `prepare`, unless that says what it means."""

import numpy as np
import pandas as pd
import pytest
from table_tools import model_file, noted

from pyrofed.tables.messages import TableError

NAN = np.nan
TABLE = pd.DataFrame(
    {
        "site": list("aabb"),
        "smoker": ["yes", "no", None, "yes"],
        "age": [70.0, 40.0, NAN, 66.0],
        "bmi": [NAN, 31.5, 22.0, 27.0],
        "seen": pd.to_datetime(["2024-03-01", "2023-01-01", None, "2024-05-01"]),
        "y": [0, 1, 1, 0],
    }
)


def preparing(folder, x, before="pass"):
    text = f"def model(x): ...\ndef prepare(t):\n    {before}\n    return {{'x': {x}}}\n"
    return model_file(folder, "import math\n" + text)


RECODED = [
    ("smoker", "t.smoker == 'yes'"),
    ("smoker", "t.smoker != 'no'"),
    ("smoker", "t.smoker.isin(['yes'])"),
    ("smoker", "np.where(t.smoker == 'yes', 1.0, 0.0)"),
    ("smoker", "pd.get_dummies(pd.Categorical(t.smoker, ['no', 'yes']))"),
    ("smoker", "pd.Categorical(t.smoker, ['no', 'yes']).codes.astype(int)"),
    ("smoker", "t.smoker.map(lambda v: v == 'yes')"),
    ("smoker", "t.smoker.map({'no': 0, 'yes': 1}) > 0"),
    ("smoker", "t.smoker.astype(str).str.contains('ye') == True"),
    ("smoker", "[v == 'yes' for v in t.smoker]"),
    ("smoker", "t.y[t.smoker != 'yes']"),
    ("smoker", "(t.smoker == 'yes').sum()"),
    ("smoker", "np.column_stack([t.smoker == 'yes', t.fillna({'bmi': 25}).bmi])"),
    ("age", "t.age > 65"),
    ("age", "t.age.to_numpy() <= 65"),
    ("age", "t.age.between(45, 55)"),
    ("age", "t.age.astype(bool)"),
    ("age", "pd.get_dummies(pd.cut(t.age, [0, 65, 120]))"),
    ("age", "np.digitize(t.age, [50, 65])"),
    ("age", "t[['age', 'y']].sum(axis=1)"),
    ("age", "t.age.where(t.age < 90, 90)"),
    ("age", "np.column_stack([t.age > 65, t.bmi.fillna(25), t.bmi.isna()])"),
    ("age", "np.column_stack([t.age > 65, np.isnan(t.bmi.to_numpy())])"),
    ("age", "t.dropna(subset=['bmi']).age > 65"),
    ("smoker", "t[t.isna().mean(axis=1) < 0.9].smoker == 'yes'"),
    ("seen", "t.seen > '2024-01-01'"),
]


@pytest.mark.parametrize(("name", "x"), RECODED)
def test_a_gap_that_would_become_a_value_is_refused_by_column_and_row(tmp_path, name, x):
    file = preparing(tmp_path, x)
    with pytest.raises(TableError, match=f"'{name}' has no value in row 3,"):
        file.client(TABLE)
    TABLE.to_csv(tmp_path / "all.csv", index=False)
    with pytest.raises(TableError, match=f"'{name}' has no value in row 4,"):
        file.read_clients([tmp_path / "all.csv"], "site")


@pytest.mark.parametrize(("name", "x"), [case for case in RECODED if "bmi" not in case[1]])
def test_a_column_that_a_site_never_recorded_is_refused(tmp_path, name, x):
    TABLE.assign(**{name: None}).to_csv(tmp_path / "site.csv", index=False)
    with pytest.raises(TableError, match=f"'{name}' has no value in row 2 and 3 more"):
        noted(preparing(tmp_path, x).read, tmp_path / "site.csv")


@pytest.mark.parametrize(
    ("before", "x", "expected"),
    [
        ("pass", "t.y", [0, 1, 1, 0]),
        ("pass", "t.age / 2", [35, 20, NAN, 33]),
        ("pass", "t.smoker.map({'no': 0, 'yes': 1})", [1, 0, NAN, 1]),
        ("pass", "(t.age > 65).where(t.age.notna())", [1, 0, NAN, 1]),
        ("t = t.dropna(subset=['age'])", "t.age > 65", [1, 0, 1]),
        ("t = t.dropna()", "(t.smoker == 'yes').sum()", 1),
        ("t = t[t.age > 50]", "t.smoker == 'yes'", [1, 1]),
        ("pass", "t.smoker.fillna('no') == 'yes'", [1, 0, 0, 1]),
        ("t.fillna({'age': 0}, inplace=True)", "t.age > 65", [1, 0, 0, 1]),
        ("fill = lambda cells: cells.fillna(0)", "fill(t.age)", [70, 40, 0, 66]),
        ("pass", "t.age.replace(np.nan, 1)", [70, 40, 1, 66]),
        ("pass", "(t.age > 65) + 2 * t.age.isna()", [1, 0, 2, 1]),
        ("pass", "np.where(np.isnan(t.age), 0, t.age > 65)", [1, 0, 0, 1]),
        ("a = t.age.to_numpy()", "np.where(np.isnan(a), 60, a)", [70, 40, 60, 66]),
        ("pass", "[2 if math.isnan(v) else v > 65 for v in t.age]", [1, 0, 2, 1]),
        ("pass", "np.nan_to_num(t.age) > 65", [1, 0, 0, 1]),
        ("pass", "t.age.to_numpy(na_value=0)", [70, 40, 0, 66]),
        ("pass", "t.smoker.map(lambda v: pd.notna(v) and v == 'yes')", [1, 0, 0, 1]),
        ("pass", "t.smoker.map({'no': 0, 'yes': 1, np.nan: 0})", [1, 0, 0, 1]),
        ("pass", "t.smoker.str.contains('ye', na=False)", [1, 0, 0, 1]),
        (
            "s = pd.Categorical(t.smoker, ['no', 'yes'])",
            "pd.get_dummies(s, dummy_na=True).iloc[:, 2]",
            [0, 0, 1, 0],
        ),
        ("pass", "(t.age > 65) + 2 * t.isna().age", [1, 0, 2, 1]),
        ("t = t[t.notna().all(axis=1)]", "t.age > 65", [0, 1]),
        ("pass", "np.where(t.y == 0, t.age, 0)", [70, 0, 0, 66]),
    ],
)
def test_a_gap_that_is_handled_or_does_not_matter_passes(tmp_path, before, x, expected):
    data, _ = noted(preparing(tmp_path, x, before).client, TABLE)
    np.testing.assert_array_equal(np.asarray(data["x"], float), expected)


def test_the_row_that_is_named_is_one_whose_gap_matters(tmp_path):
    table = pd.DataFrame({"packs": [NAN, 30, NAN, NAN], "smoker": [0, 1, 0, 1]})
    with pytest.raises(TableError, match="'packs' has no value in row 4,"):
        preparing(tmp_path, "t.smoker * (t.packs > 20)").client(table)


@pytest.mark.parametrize("dtype", ["category", "string", object])
def test_the_type_of_a_frames_column_hides_no_gap(tmp_path, dtype):
    with pytest.raises(TableError, match="'smoker'"):
        preparing(tmp_path, "t.smoker.isin(['yes'])").client(TABLE.astype({"smoker": dtype}))


@pytest.mark.parametrize("levels", ["pd.cut(t.age, [0, 50, 68])", "t.smoker.map({'yes': 'a'})"])
def test_dummies_of_gaps_that_prepare_made_itself_are_refused(tmp_path, levels):
    file = preparing(tmp_path, f"pd.get_dummies({levels})")
    with pytest.raises(TableError, match="gives some values no level"):
        file.client(TABLE.dropna(subset=["age"]))


def test_values_beyond_the_bins_may_be_dropped(tmp_path):
    file = preparing(tmp_path, "pd.get_dummies(pd.cut(t.age, [0, 50, 68]).dropna())")
    data, _ = noted(file.client, TABLE)
    np.testing.assert_array_equal(np.asarray(data["x"], float), [[1, 0], [0, 1]])
