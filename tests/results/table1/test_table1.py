"""`table1` is the table of the pooled rows."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch

import pyrofed
from pyrofed import Binary, Levels, Number, SettingsError, table1
from pyrofed.results.table1.discretion import hidden_levels

ROWS = pd.DataFrame(
    {
        "arm": ["b", "a", "a", "b", "a", "b", "b", None],
        "age": [50, 61, np.nan, 47, 70, 58, 66, 52],
        "smoker": [True, False, False, True, True, False, True, False],
        "stage": ["II", "I", "I", "III", None, "II", "I", "I"],
        "seen": pd.date_range("2020-01-01", periods=8),
    }
)
CLIENTS = {"Oslo": ROWS[:3], "Lyon": ROWS[3:]}


def test_the_text_is_what_a_paper_prints():
    table = table1(CLIENTS, by="arm")
    assert list(table) == ["Overall", "a", "b", "(missing)"]
    assert table.reset_index().to_numpy().tolist() == [
        ["N", "", "8", "3", "4", "1"],
        ["age, mean (SD)", "", "57.7 (8.5)", "65.5 (6.4)", "55.2 (8.5)", "52.0"],
        ["age, mean (SD)", "(missing)", "1", "1", "0", "0"],
        ["smoker, n (%)", "", "4 (50.0)", "1 (33.3)", "3 (75.0)", "0 (0.0)"],
        ["stage, n (%)", "I", "4 (57.1)", "2 (100.0)", "1 (25.0)", "1 (100.0)"],
        ["stage, n (%)", "II", "2 (28.6)", "0 (0.0)", "2 (50.0)", "0 (0.0)"],
        ["stage, n (%)", "III", "1 (14.3)", "0 (0.0)", "1 (25.0)", "0 (0.0)"],
        ["stage, n (%)", "(missing)", "1", "1", "0", "0"],
    ]
    assert "Not described: seen." in table.to_string()


def test_a_real_trial_matches_pandas_by_arm_and_by_hospital():
    rows = pd.read_csv("models/data/birthweight.csv")
    for by, column in (("treated", "treated"), ("client", "hospital")):
        table = table1(rows.groupby("hospital"), by, ["grams", "smoked"], numbers=True)
        groups = rows.groupby(column)
        np.testing.assert_allclose(table.loc["grams", "mean"][1:], groups["grams"].mean(), 1e-12)
        np.testing.assert_allclose(table.loc["grams", "sd"][1:], groups["grams"].std(), 1e-12)
        assert table.loc["smoked", "1"].tolist() == [rows["smoked"].sum(), *groups["smoked"].sum()]


def test_a_dictionary_gives_the_variables_their_order_and_their_units():
    columns = {"stage": Levels("IV", "III", "II", "I"), "age": Number(18, 110, unit="years")}
    table = table1(CLIENTS | {"Kobe": ROWS[["stage"]][:2]}, columns=columns)["Overall"]
    assert table["stage, n (%)"].index.tolist() == ["IV", "III", "II", "I", "(missing)"]
    assert table["age (years), mean (SD)"].tolist() == ["57.7 (8.5)", "3"]
    with pytest.raises(pyrofed.DataError, match="'stage' of client 'Oslo'"):
        table1(CLIENTS, columns={"stage": Binary("I", "III")})


def test_standardised_differences_follow_the_textbook_formulas():
    smd = table1(CLIENTS, "arm", smd=True)["SMD"]
    age = (65.5 - 55.25) / np.sqrt((40.5 + np.var([50, 47, 58, 66], ddof=1)) / 2)
    smoker = (3 / 4 - 1 / 3) / np.sqrt((3 / 16 + 2 / 9) / 2)
    assert [smd["age, mean (SD)", ""], smd["smoker, n (%)", ""]] == [f"{age:.2f}", f"{smoker:.2f}"]


def test_tensors_and_matrices_are_described_too():
    x = torch.tensor([[0.001, 1.0], [0.002, 0.0], [0.006, 1.0]])
    table = table1([{"x": x[:1], "size": 3}, {"x": x[1:], "size": 3}], variables=["x[0]", "x[1]"])
    assert table["Overall"].tolist() == ["3", "0.0030 (0.0026)", "2 (66.7)"]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"by": "amr"}, "No client has a column 'amr'"),
        ({"by": "age", "columns": {"age": Number(), "arm": Levels("a", "b")}}, "of categories"),
        ({"by": "stage", "smd": True}, "two groups"),
        ({"variables": []}, "no column to describe"),
    ],
)
def test_wrong_arguments_are_refused(options, problem):
    with pytest.raises(SettingsError, match=problem):
        table1(CLIENTS, **options)


def test_neither_a_shown_count_nor_what_the_margins_leave_of_the_hidden_is_small():
    for counts in itertools.product((0, 1, 4, 5), repeat=6):
        cells = torch.tensor(counts).view(3, 2)
        if all(total >= 5 for total in cells.sum(0)):
            hidden = hidden_levels(cells, 5)
            known = torch.cat([cells[~hidden].flatten(), cells[hidden].sum(0)])
            assert not ((known > 0) & (known < 5)).any()
            assert hidden.any() == (1 in counts or 4 in counts)
