import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from pyrofed import Binary, DataError, Labels, Levels, Number, PyrofedWarning, SettingsError
from pyrofed.dictionary.coding import code_columns, note_gaps
from pyrofed.dictionary.documents import columns_as_data, columns_from_data
from pyrofed.dictionary.inference import complete_columns
from pyrofed.io.records import decode, encode

ROOT = Path(__file__).parents[2]
NAN = np.nan
COLUMNS = {
    "died": Binary(yes="Y", no="N"),
    "arm": Levels("control", "treated", "placebo", missing="unknown"),
    "age": Number(18, 110, unit="years", missing=[999]),
    "ward": Labels(),
}


def table(**changes):
    columns = {
        "died": ["Y", "N", "n", "Y"],
        "arm": ["placebo", " Control", "control", "placebo"],
        "age": [18, 40.5, 110, 70],
        "ward": ["b", "a", "c", "b"],
    }
    return pd.DataFrame(columns | changes, index=[2, 3, 4, 5])


def test_codes_follow_the_dictionary_where_a_client_lacks_a_level():
    coded = code_columns(table(), COLUMNS)
    assert {name: list(values) for name, values in coded.values.items()} == {
        "died": [1, 0, 0, 1],
        "arm": [2, 0, 0, 2],
        "age": [18, 40.5, 110, 70],
        "ward": [1, 0, 2, 1],
    }
    assert coded.labels == {"ward": ("a", "b", "c")}


@pytest.mark.parametrize(
    ("entry", "cells", "codes"),
    [
        (Binary(), [True, False], [1, 0]),
        (Binary(), pd.array([True, None], dtype="boolean"), [1, NAN]),
        (Binary(), ["1.0", "FALSE", " "], [1, 0, NAN]),
        (Binary(yes=2, no=1), [1.0, 2.0, NAN], [0, 1, NAN]),
        (Levels(3, 1, 2), ["1", "2", "3"], [1, 2, 0]),
        (Levels("1", "2"), pd.Categorical([2, 1], categories=[2, 1]), [1, 0]),
        (Levels("aa", "Aa", "AA"), ["AA", "aa", "Aa"], [2, 0, 1]),
        (Number(0, 9), pd.array([1, None], dtype="Int64"), [1, NAN]),
        (Number(0, 9, missing="n.d."), ["1.5", "n.d.", None], [1.5, NAN, NAN]),
        (Number(0, 0.3), np.float32([0.3]), np.float32([0.3])),
    ],
)
def test_a_value_has_one_code_whatever_its_type(entry, cells, codes):
    coded = code_columns(pd.DataFrame({"x": cells}), {"x": entry}, "impute")
    assert_array_equal(coded.values["x"], codes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"age": [216, 486, 777, 840]}, r"'age'.*18 to 110 years.*row 2 and 3 more.*another unit"),
        ({"age": [20, 30, "<777", 40]}, r"'age'.*row 4\.$"),
        ({"age": [20, np.inf, 30, 40]}, r"'age'.*row 3\.$"),
        ({"age": pd.to_datetime(["2020-01-01"] * 4)}, r"'age'.*row 2 and 3 more"),
        ({"arm": ["control", "777", "control", "control"]}, r"'arm'.*one of 'control'.*row 3"),
        ({"died": [1, 0, 0, 1]}, r"'died'.*'Y' or 'N'.*row 2"),
        ({"died": ["Y", "N", None, "Y"]}, r"'died'.*no value in row 4.*drop.*impute"),
        ({"age": [20, 999, 30, 40]}, r"'age'.*no value in row 3"),
    ],
)
def test_a_refusal_names_the_column_and_the_row_but_not_the_cell(changes, message):
    with pytest.raises(DataError, match=message) as caught:
        code_columns(table(**changes), COLUMNS, owner="client 'Oslo'")
    assert "Oslo" in str(caught.value)
    assert "777" not in str(caught.value)


def test_complete_cases_are_counted():
    gappy = table(age=[20, 999, 30, 40], arm=["control", "unknown", "treated", None])
    coded = code_columns(gappy, COLUMNS, "drop")
    assert list(coded.values["age"]) == [20, 30]
    assert list(coded.values["ward"]) == [0, 1]
    assert (coded.dropped, coded.gaps) == (2, {"arm": 2, "age": 1})
    with pytest.warns(PyrofedWarning, match=r"Left out 2 of 8 rows \(Oslo 2\).*arm 2, age 1"):
        note_gaps({"Oslo": coded, "Lyon": code_columns(table(), COLUMNS)})


def test_imputation_keeps_gaps_and_an_absent_column():
    gappy = table(died=["Y", None, "N", "N"], arm=["control", "control", None, "treated"])
    coded = code_columns(gappy.drop(columns="age"), COLUMNS, "impute", complete=["died"])
    assert_array_equal(coded.values["arm"], [0, NAN, 1])
    assert_array_equal(coded.values["age"], [NAN] * 3)
    assert (coded.absent, coded.dropped) == (("age",), 1)
    with pytest.raises(DataError, match=r"'age'.*not there.*impute"):
        code_columns(gappy.drop(columns="age"), COLUMNS, "drop")


def test_a_dictionary_survives_as_data():
    columns = COLUMNS | {"n": Number(0, whole=True), "b": Binary(), "x": Number()}
    text = json.dumps(columns_as_data(columns), allow_nan=False)
    assert columns_from_data(json.loads(text)) == columns
    assert decode(encode(columns)) == columns
    assert {name: eval(repr(entry)) for name, entry in columns.items()} == columns


@pytest.mark.parametrize(
    "fields",
    [{}, 3, {"low": 5, "high": 1}, {"low": "a"}, {"levels": [1, "1"]}, {"yes": "Y", "high": 2}],
)
def test_a_wrong_entry_is_refused_by_name(fields):
    with pytest.raises(SettingsError, match="Column 'age'"):
        columns_from_data({"age": fields})


def test_undeclared_entries_cover_all_clients():
    stage = pd.CategoricalDtype(["low", "mid", "high"])
    a = pd.DataFrame({"y": [0, 1], "x": [2.5, 7], "g": ["b", "c"], "k": [10, 2]})
    b = pd.DataFrame({"y": [True, True], "x": [-1, NAN], "g": ["a", None], "k": [2.0, NAN]})
    a["s"] = pd.Series(["high", "mid"], dtype=stage)
    b["s"] = pd.Series(["low", "mid"], dtype=stage)
    assert complete_columns({"a": a, "b": b}, a.columns, factors=["k"]) == {
        "y": Binary(),
        "x": Number(-1, 7),
        "g": Levels("a", "b", "c"),
        "k": Levels(2, 10),
        "s": Levels("low", "mid", "high"),
    }


def ages(*factors, first=(30, 90)):
    rng = np.random.default_rng(0)
    spans = [first, *[(30, 90)] * len(factors)]
    return {
        f"h{k}": pd.DataFrame({"age": rng.uniform(*spans[k], 60) * factor})
        for k, factor in enumerate(factors)
    }


@pytest.mark.parametrize("factors", [(12, 1, 1), (12, 1), (1 / 12, 1, 1), (365, 365, 1, 1, 1)])
def test_age_in_another_unit_is_found_without_a_dictionary(factors):
    with pytest.raises(DataError, match=r"'age' is about .*'h0'.*another unit"):
        complete_columns(ages(*factors), ["age"])


@pytest.mark.parametrize("factors", [(2.2, 1, 1), (1, 1, 2.2), (1, 1 / 2.2, 1)])
def test_pounds_beside_kilograms_are_warned_of_at_any_client(factors):
    weights = np.linspace(60, 90, 200)
    tables = {f"h{k}": pd.DataFrame({"weight": f * weights}) for k, f in enumerate(factors)}
    with pytest.warns(PyrofedWarning, match="about 2.2 times"):
        complete_columns(tables, ["weight"])


def test_another_unit_inside_a_declared_range_is_warned_of():
    with pytest.warns(PyrofedWarning, match="smaller at 'h0'"):
        complete_columns(ages(1, 12, 12), ["age"], {"age": Number(0, 1320, unit="months")})


@pytest.mark.parametrize("span", [(20, 45), (80, 100)])
def test_a_client_of_younger_or_older_patients_is_not_taken_for_another_unit(span):
    assert isinstance(complete_columns(ages(1, 1, 1, first=span), ["age"])["age"], Number)


def test_a_childrens_hospital_is_not_refused():
    with pytest.warns(PyrofedWarning, match="smaller at 'h0'"):
        complete_columns(ages(1, 1, 1, first=(0, 18)), ["age"])


def test_clients_of_very_different_sizes_are_not_taken_for_another_unit():
    clinics = dict(list(pd.read_csv(ROOT / "models/data/covid_clinics.csv").groupby("clinic")))
    assert set(complete_columns(clinics, ["tests", "positive"])) == {"tests", "positive"}


@pytest.mark.parametrize("spelled", ["{} kg", "{},5", "${}", "{}"])
def test_measurements_as_text_do_not_become_levels(spelled):
    texts = pd.DataFrame({"x": [spelled.format(k) for k in range(50, 80)]})
    with pytest.raises(DataError, match="looks like measurements"):
        complete_columns({"a": texts}, ["x"])
    assert len(complete_columns({"a": texts.head(3)}, ["x"])["x"].levels) == 3
