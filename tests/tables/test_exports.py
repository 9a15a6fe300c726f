"""What statistics packages, Excel and compressors write gives the clean table."""

import gzip
import zipfile

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from pandas.testing import assert_frame_equal
from table_tools import CLEAN, CSV, listed, model_file, noted, save

from pyrofed.tables.messages import TableError
from pyrofed.tables.options import TableOptions
from pyrofed.tables.reading import read_table

WRITERS = {
    "sav": pyreadstat.write_sav,
    "zsav": lambda table, path: pyreadstat.write_sav(table, path, compress=True),
    "por": pyreadstat.write_por,
    "dta": pyreadstat.write_dta,
    "sas7bdat": pyreadstat.write_sas7bdat,
    "xpt": pyreadstat.write_xport,
}
#: Portable files allow only short names, and ASCII.
SHORT = CLEAN.drop(columns=["blood_pressure", "hospital"])


def preparing(folder, x):
    text = f"def model(x, y): ...\ndef prepare(t):\n    return {{'x': {x}, 'y': t.y}}\n"
    return model_file(folder, text)


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_packages_file_gives_the_clean_table(tmp_path, suffix):
    seen = pd.to_datetime(["2024-02-01", "1959-12-31", None] * 2)
    stored = SHORT.assign(sex=SHORT.sex.str.ljust(8), seen=seen.date).rename(columns=str.upper)
    WRITERS[suffix](stored, path := tmp_path / f"data.{suffix}")
    table = read_table(path, wanted=[*SHORT, "seen"])
    assert_frame_equal(table[list(SHORT)], SHORT)
    assert list(table.seen[:2]) == list(seen[:2]) and pd.isna(table.seen[2])


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_packages_file_that_is_cut_short_or_misnamed_is_refused(tmp_path, suffix):
    WRITERS[suffix](pd.concat([SHORT] * 40), path := tmp_path / f"data.{suffix}")
    path.write_bytes(path.read_bytes()[:-190])
    with pytest.raises(TableError, match=r"damaged|cut short"):
        read_table(path)
    with pytest.raises(TableError, match="another kind than its name says"):
        read_table(save(tmp_path, CSV, path.name))


def test_values_declared_missing_are_missing(tmp_path):
    table = pd.DataFrame({"x": [1.0, 99.0, -5.0], "y": [0.0, 1.0, 1.0]})
    ranges = {"x": [{"lo": -9, "hi": -1}, 99]}
    pyreadstat.write_sav(table, tmp_path / "a.sav", missing_ranges=ranges)
    special = table.assign(x=pd.Series([1.0, "a", "b"], dtype=object))
    pyreadstat.write_dta(special, tmp_path / "a.dta", missing_user_values={"x": ["a", "b"]})
    for name in ("a.sav", "a.dta"):
        np.testing.assert_array_equal(read_table(tmp_path / name).x, [1, np.nan, np.nan])


def test_statas_short_floats_are_the_numbers_that_were_typed(tmp_path):
    pd.DataFrame({"bmi": np.float32([25.1, 18.3])}).to_stata(tmp_path / "a.dta", write_index=False)
    assert listed(read_table(tmp_path / "a.dta").bmi) == [25.1, 18.3]


def labelled(path, sex=("male", "female")):
    table = pd.DataFrame({"sex": [1, 2, 2, 1], "stage": [1, 3, 2, 1], "y": [0, 1, 0, 1]})
    labels = {
        "sex": dict(enumerate(sex, 1)),
        "stage": {1: "I", 2: "II", 3: "III"},
        "y": {0: "no", 1: "yes"},
        "site": {1: "Oslo", 2: "Lyon"},
    }
    table = table.assign(site=[1, 1, 2, 2], smoker=table.y[::-1].to_numpy())
    WRITERS[path.suffix[1:]](table, path, variable_value_labels=labels | {"smoker": labels["y"]})
    return path


@pytest.mark.parametrize("suffix", ["sav", "dta"])
@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ("t.sex == 'male'", [1, 0, 0, 1]),
        ("t.sex == 2", [0, 1, 1, 0]),
        ("t.sex - 1", [0, 1, 1, 0]),
        ("t.sex.str.startswith('f')", [0, 1, 1, 0]),
        ("t.sex.map({'male': 5, 'female': 7})", [5, 7, 7, 5]),
        ("t.smoker == 'yes'", [1, 0, 1, 0]),
        ("(t.filter(like='smok') == 'yes').sum(axis=1)", [1, 0, 1, 0]),
        ("pd.Categorical(t.stage, ['I', 'II', 'III']).codes + 10 * t.sex", [10, 22, 21, 10]),
        ("np.column_stack([t.sex == 'male', t.stage]).sum(1)", [2, 3, 2, 2]),
    ],
)
def test_prepare_gets_labels_where_it_looks_for_them_and_else_codes(tmp_path, suffix, x, expected):
    data, _ = noted(preparing(tmp_path, x).read, labelled(tmp_path / f"a.{suffix}"))
    assert listed(data["x"]) == expected and listed(data["y"]) == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("labels", "cause"), [(("Male", "Female"), "model file has 'male'"), ("MF", "looks for 'male'")]
)
def test_labels_that_prepare_would_miss_are_refused(tmp_path, labels, cause):
    with pytest.raises(TableError, match=cause):
        preparing(tmp_path, "t.sex == 'male'").read(labelled(tmp_path / "a.sav", labels))


@pytest.mark.parametrize("code", [999, -1])
def test_a_labelled_code_among_measurements_is_no_measurement(tmp_path, code):
    table = pd.DataFrame({"age": [61, code, 47, 70, 35], "y": [1, 2, 3, 4, 5]})
    labels = {"age": {code: "unknown"}, "y": {1: "poor", 5: "good"}}
    pyreadstat.write_sav(table, path := tmp_path / "a.sav", variable_value_labels=labels)
    for file in (preparing(tmp_path, "t.age"), model_file(tmp_path, "def model(age, y): ...")):
        with pytest.raises(TableError, match=f"{code} for 'unknown' in row 2"):
            file.read(path)
        for mark in ("unknown", str(code)):
            ages, y = noted(file.read, path, TableOptions(missing=(mark,)))[0].values()
            np.testing.assert_array_equal(ages, [61, np.nan, 47, 70, 35])
            assert listed(y) == [1, 2, 3, 4, 5]


def test_codes_are_named_and_must_mean_the_same_in_every_file(tmp_path):
    file, path = model_file(tmp_path, "def model(sex): ..."), labelled(tmp_path / "a.sav")
    clients, notes = noted(file.read_clients, [path], "site")
    assert {name: listed(c["sex"]) for name, c in clients.items()} == {
        "Lyon": [2, 1],
        "Oslo": [1, 2],
    }
    assert "'sex' is read as its codes: 1 for 'male', 2 for 'female'" in notes
    with pytest.raises(TableError, match=r"a\.sav, but . in .*b\.dta"):
        file.read_clients([path, labelled(tmp_path / "b.dta", ("female", "male"))])


@pytest.mark.parametrize("suffix", ["csv.gz", "CSV.GZ", "tsv.gz", "csv.bz2", "csv.xz", "zip"])
def test_compressed_text_is_read_and_named_without_its_suffixes(tmp_path, suffix):
    path = tmp_path / f"Oslo.{suffix}"
    CLEAN.to_csv(path, index=False, sep="\t" if "tsv" in suffix else ",")
    assert_frame_equal(read_table(path), CLEAN)
    assert list(model_file(tmp_path, "def model(age): ...").read_clients([path])) == ["Oslo"]
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(TableError, match="cannot be unpacked"):
        read_table(path)


def test_an_archive_of_two_tables_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "both.zip", "w") as archive:
        archive.writestr("a.csv", CSV)
        archive.writestr("b.csv", CSV)
    with pytest.raises(TableError, match="holds one table"):
        read_table(tmp_path / "both.zip")


@pytest.mark.parametrize("kind", ["gz", "xlsx", "parquet", *sorted(WRITERS.keys() - {"por"})])
def test_another_format_under_the_name_of_text_is_called_that(tmp_path, kind):
    writers = WRITERS | {
        "gz": lambda _, path: path.write_bytes(gzip.compress(CSV.encode())),
        "xlsx": pd.DataFrame.to_excel,
        "parquet": pd.DataFrame.to_parquet,
    }
    writers[kind](SHORT, path := tmp_path / f"data.{kind}")
    with pytest.raises(TableError, match="give it its own suffix"):
        read_table(path.rename(tmp_path / "data.csv"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("label", ["é", "µg", "Tromsø", "37 °C", "5 €", "Müller"])
def test_excels_encodings_keep_every_letter(tmp_path, encoding, label):
    text = "\ufeff" * encoding.endswith("be") + f"name\ty\r\n{label}\t1\r\n"
    assert listed(read_table(save(tmp_path, text, "data.txt", encoding)).name) == [label]


@pytest.mark.parametrize(("label", "encoding"), [("Łódź", "cp1250"), ("Tromsø", "mac-roman")])
def test_another_code_page_is_refused_where_it_spoils_a_label(tmp_path, label, encoding):
    file = preparing(tmp_path, f"t.city.isin(['Oslo', '{label}'])")
    path = save(tmp_path, f"city,y\n{label},1\nOslo,0\nLyon,0\n", encoding=encoding)
    with pytest.raises(TableError, match=r"row 2 if it is read as Windows-1252.*--encoding"):
        file.read(path)
    assert listed(file.read(path, TableOptions(encoding=encoding))["x"]) == [True, True, False]
