import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from table_tools import CLEAN, CSV, SEMICOLONS, listed, model_file, noted, save

import pyrofed
from pyrofed.tables.messages import TableError

COLUMNS = """
from pyrofed import Binary, Labels, Levels, Number
columns = {
    "sex": Binary(yes="male", no="female"),
    "hospital": Levels("Oslo", "NA", "Lyon", "Tromsø"),
    "age": Number(18, 110, unit="years", missing=999),
    "blood_pressure": Number(60, 260),
}
"""
MODEL = COLUMNS + "def model(sex, hospital, age, blood_pressure, y=None): ...\n"
CODED = {
    "sex": [1, 0, 0, 1, 1, 0],
    "hospital": [0, 3, 0, 2, 3, 2],
    "age": list(CLEAN["age"]),
    "blood_pressure": list(CLEAN["blood_pressure"]),
    "y": list(CLEAN["y"]),
}


def read(tmp_path, text, model=MODEL):
    data = model_file(tmp_path, model).read(save(tmp_path, text))
    return {name: listed(values) for name, values in data.items()}


@pytest.mark.parametrize(
    "text", [CSV, SEMICOLONS, CSV.upper(), CSV.replace("blood_pressure", "Blood Pressure")]
)
def test_a_dictionary_codes_a_file_without_prepare(tmp_path, text):
    assert read(tmp_path, text) == CODED


def test_a_declared_level_is_no_mark_of_a_gap(tmp_path):
    assert read(tmp_path, CSV.replace("Lyon", "NA"))["hospital"] == [0, 3, 0, 1, 3, 1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Lyon,35", "Lyon,420", r"'age' must be a number from 18 to 110 years.*Row 5 has '420'"),
        ("Lyon,35", "Lyon,<18", r"'age' has '<18' in row 5, which is not a number"),
        ("Lyon,35", "Lyon,999", r"'age' has no value in row 5\. Write missing = \"drop\""),
        ("Lyon,35", "Nice,35", r"'hospital' must be one of 'Oslo'.*Row 5 has 'Nice'"),
        ("male,0\nTromsø", "M,0\nTromsø", r"'sex' must be 'male' or 'female'.*Row 2 has 'M'"),
        (",female,1\n", ",female,\n", r"'y' has no value in row 3"),
        ("age,", "years,", r"has no column 'age'.*impute"),
    ],
)
def test_a_refusal_names_the_column_the_row_and_the_cell(tmp_path, old, new, message):
    with pytest.raises(TableError, match=message):
        read(tmp_path, CSV.replace(old, new, 1))


def test_age_in_months_at_one_client_is_refused(tmp_path):
    months = CLEAN.assign(age=CLEAN["age"] * np.where(CLEAN["hospital"] == "Lyon", 12, 1))
    path = save(tmp_path, months.to_csv(index=False))
    with pytest.raises(TableError, match=r"'age' of 'Lyon' .* row 5 and 1 more.*another unit"):
        model_file(tmp_path, MODEL).read_clients([path], by="hospital")


def test_years_inside_a_range_of_months_are_noted_at_a_lone_site(tmp_path):
    model = MODEL.replace('18, 110, unit="years"', '0, 1320, unit="months"')
    assert "'age' never reaches a tenth" in noted(read, tmp_path, CSV, model)[1]


def test_only_the_models_columns_decide_which_rows_are_complete(tmp_path):
    text = CSV.replace("Lyon,35", "Lyon,").replace("120.5", "")
    model = COLUMNS + "missing = 'drop'\ndef model(age, y): ...\n"
    data, notes = noted(read, tmp_path, text, model)
    assert data == {"age": [61, 47, 70, 58, 66], "y": [0, 1, 1, 0, 1]}
    assert "Left out 1 of 6 rows" in notes


def test_gaps_and_an_absent_column_reach_a_model_that_imputes(tmp_path):
    text = CLEAN.drop(columns="age").to_csv(index=False).replace("Lyon", "", 1)
    data, notes = noted(read, tmp_path, text, MODEL + "missing = 'impute'")
    assert_array_equal(data["hospital"], [0, 3, 0, np.nan, 3, 2])
    assert np.isnan(data["age"]).all()
    assert "has no column 'age'" in notes


PREPARED = """
columns["ward"] = Labels()
missing = "drop"
def prepare(table):
    x = np.column_stack([table["age"] / 10, table["sex"] == "male", pd.get_dummies(table.hospital)])
    return {"x": x, "place": table["hospital"], "ward": table["ward"]}
def model(x, place, ward): ...
"""


def test_prepare_gets_every_level_at_a_client_that_lacks_some(tmp_path):
    table = CLEAN.assign(ward=list("bxaxyx"), sex=CLEAN["sex"].str.title())
    table.loc[4, "age"] = 999
    path = save(tmp_path, table.to_csv(index=False))
    file = model_file(tmp_path, COLUMNS + PREPARED)
    clients, notes = noted(file.read_clients, [path], by="hospital")
    assert listed(clients["Oslo"]["x"]) == [[6.1, 1, 1, 0, 0, 0], [7, 0, 1, 0, 0, 0]]
    assert listed(clients["Oslo"]["ward"]) == [1, 0]
    assert listed(clients["Tromsø"]["place"]) == [3]
    assert "Left out 1 of 6 rows (Tromsø 1)" in notes


@pytest.mark.parametrize(
    ("result", "message"),
    [("table.age - table.age.mean()", "depends on the other rows"), ("table.cost", "declares")],
)
def test_prepare_is_held_to_its_own_row_and_the_declared_columns(tmp_path, result, message):
    model = COLUMNS + f"def prepare(table): return {{'x': {result}}}\ndef model(x): ...\n"
    with pytest.raises(TableError, match=message):
        read(tmp_path, CSV, model)


@pytest.mark.parametrize("entry", ["Binary(yes='male', no='female')", "Binary(yes=1, no=2)"])
def test_the_dictionary_chooses_between_codes_and_labels(tmp_path, entry):
    readstat = pytest.importorskip("pyreadstat")
    labels = {"sex": {1: "Male", 2: "Female"}}
    path = tmp_path / "data.sav"
    readstat.write_sav(pd.DataFrame({"sex": [2, 1, 1]}), path, variable_value_labels=labels)
    text = f"from pyrofed import Binary\ncolumns = {{'sex': {entry}}}\ndef model(sex): ..."
    assert listed(model_file(tmp_path, text).read(path)["sex"]) == [0, 1, 1]


def test_a_file_may_use_the_names_for_something_else(tmp_path):
    model = "columns = {'age': 'years'}\nmissing = [9]\ndef model(age): ..."
    assert read(tmp_path, CSV, model) == {"age": CODED["age"]}


def test_dataframes_are_coded_without_a_model_file():
    columns = {"sex": pyrofed.Levels("female", "male", "other"), "y": pyrofed.Binary()}
    clients = pyrofed.apply_dictionary(CLEAN.groupby("hospital"), columns)
    expected = pd.DataFrame({"sex": [1, 0], "y": [0.0, 1.0]}, index=[3, 5])
    pd.testing.assert_frame_equal(clients["Lyon"], expected)
    pd.testing.assert_frame_equal(pyrofed.apply_dictionary(CLEAN.loc[[3, 5]], columns), expected)


def test_a_mark_of_a_gap_is_not_taken_for_a_level_in_another_case(tmp_path):
    with pytest.raises(TableError, match="'hospital' has no value in row 5"):
        read(tmp_path, CSV.replace("Lyon", "NA"), MODEL.replace('"NA"', '"Na"'))


def test_two_spellings_of_a_group_are_refused(tmp_path):
    model = "import pyrofed\ncolumns = {'hospital': pyrofed.Labels()}\ndef model(hospital): ..."
    with pytest.raises(TableError, match="'OSLO' in row 2 and 'Oslo' in row 4"):
        read(tmp_path, CSV.replace("Oslo", "OSLO", 1), model)


def test_another_unit_is_noted_without_a_dictionary(tmp_path):
    ages = np.random.default_rng(0).uniform(30, 90, (3, 40)) * [[1], [12], [1]]
    table = pd.DataFrame({"hospital": np.repeat(["Kobe", "Lyon", "Oslo"], 40), "age": ages.ravel()})
    path = save(tmp_path, table.to_csv(index=False))
    notes = noted(model_file(tmp_path, "def model(age): ...").read_clients, [path], "hospital")[1]
    assert "times larger at 'Lyon'" in notes
