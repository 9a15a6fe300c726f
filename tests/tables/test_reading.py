"""A file as people save it gives the clean table, or a message that names the cause."""

import random

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from table_tools import CLEAN, CSV, SEMICOLONS, listed, noted, save

from pyrofed.tables.messages import TableError
from pyrofed.tables.options import TableOptions
from pyrofed.tables.reading import read_table

HEADER, *ROWS = CSV.splitlines()
NAMES = list(CLEAN)
TOTAL = "Total,337,791,29091,,3\n"


def lines(*rows):
    return "\n".join(rows) + "\n"


def read(path, wanted=NAMES, **options):
    return read_table(path, TableOptions(**options), wanted)


SAME = {
    "clean": CSV,
    "decimal commas": SEMICOLONS,
    "semicolons and points": CSV.replace(",", ";"),
    "tabs": CSV.replace(",", "\t"),
    "bars": CSV.replace(",", "|"),
    "byte-order mark": "\ufeff" + CLEAN.to_csv(index=False, quoting=1),
    "windows": CSV.replace("\n", "\r\n") + "\x1a",
    "old mac": CSV.replace("\n", "\r"),
    "header case": lines("Hospital, AGE ,Blood Pressure,Cost,Sex,Y", *ROWS),
    "spaces": CSV.replace(",", " , "),
    "blank rows": lines("", HEADER, "", *ROWS[:2], ",,,,,", "  ", *ROWS[2:], ",,,,,", ""),
    "trailing separator": CSV.replace("\n", ",\n"),
    "trailing separator in rows": lines(HEADER, *(row + "," for row in ROWS)),
    "row names": CLEAN.to_csv(),
    "decomposed accents": CSV.replace("Tromsø", "Tromsø\u200b"),
    "quoted decimal commas": CLEAN.to_csv(index=False, decimal=","),
    "thousands commas": CSV.replace("1234.5", '"1,234.5"').replace("4000.0", '"4,000"'),
    "thousands points": SEMICOLONS.replace("1234,5", "1.234,5").replace("4000,0", "4.000"),
    "thousands gaps": SEMICOLONS.replace("22100,25", "22\u00a0100,25"),
    "whole numbers with a point": CLEAN.astype({"age": float}).to_csv(index=False),
    "a messy column that nobody wants": lines(HEADER + ",n,n", *(r + ',<5,"a\nb"' for r in ROWS)),
    "one column twice": lines(HEADER + ",age", *(f"{r},{r.split(',')[1]}" for r in ROWS)),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_a_variant_gives_the_clean_table_without_a_word(tmp_path, text):
    assert_frame_equal(read(save(tmp_path, text)), CLEAN)


NOTED = {
    "title": ("Trial, all sites\n\n" + CSV, "header is in row 3"),
    "details": ("hospital;all\nRows;6\n" + SEMICOLONS, "header is in row 3"),
    "groups": ("Site,Patient,Patient,Bill,Patient,Outcome\n" + CSV, "header is in row 2"),
    "separator line": ("sep=;\n" + SEMICOLONS, "header is in row 2"),
    "footer": (CSV + "\n(6 rows affected)\n", "row 9 as a footer"),
    "total": (CSV + TOTAL, "row 8 as a total"),
    "total on top": (lines(HEADER, TOTAL.strip(), *ROWS), "row 2 as a total"),
    "total and footer": (CSV + TOTAL + "Source: registry\n", "row 8 as a total"),
    "joined exports": (lines(HEADER, *ROWS[:3], HEADER, *ROWS[3:]), "row 5 as a repeat"),
    "look-alike column": (lines(HEADER + ",Y", *(r + ",9" for r in ROWS)), "'y', and not 'Y'"),
}


@pytest.mark.parametrize(("text", "note"), NOTED.values(), ids=NOTED)
def test_what_is_left_out_is_named(tmp_path, text, note):
    table, notes = noted(read, save(tmp_path, text))
    assert_frame_equal(table, CLEAN)
    assert note in notes and "data.csv" in notes


REFUSED = {
    "empty": ("", "is empty"),
    "no rows": (HEADER, "no rows of data"),
    "no header": (lines(*ROWS), "no header"),
    "missing column": (CSV.replace("age", "years"), "no column 'age'.*'years'"),
    "word": (CSV.replace("47", "about 47"), "'age' has 'about 47' in row 3"),
    "censored": (CSV.replace("15.5", "<16"), "'cost' has '<16' in row 5"),
    "dash": (CSV.replace("15.5", "-"), "'cost' has '-' in row 5"),
    "infinite": (CSV.replace("15.5", "inf"), "'cost' is infinite in row 5"),
    "two marks": (SEMICOLONS.replace("15,5", "15.5"), "'cost' mixes.*row 5"),
    "units": (lines(HEADER, ",years,mmHg,EUR,,", *ROWS), "'age' has 'years' in row 2"),
    "long row": (CSV.replace("15.5", "15,5"), "7 fields where 6 are expected, in row 5"),
    "long first row": (CSV.replace("1234.5", "1,234.5"), "7 fields where 6 .* row 2"),
    "long rows": (SEMICOLONS.replace(";", ","), "8 fields where 6 .* row 2 and 5 more"),
    "short row": (CSV.replace("Lyon,35,", "Lyon,"), "5 fields where 6 are expected, in row 5"),
    "cut short": (CSV[:-12], "4 fields where 6 are expected, in row 7"),
    "open quote": (CSV.replace("Lyon,35", '"Lyon,35'), "quote"),
    "stray quotes": (CSV.replace("Lyon,35", '"Lyon,35').replace("Lyon,66", 'L",66'), "row 5"),
    "twice": (lines(HEADER + ",age", *(r + ",1" for r in ROWS)), "'age' appears twice"),
    "two spellings": (CSV.replace("age", "Age").replace("cost", "AGE "), "no column 'cost'"),
    "label case": (CSV.replace("15.5,male", "15.5,Male"), "'sex' has 'Male' in row 5"),
    "sums without a label": (CSV + TOTAL.replace("Total", "All"), "total of other rows in row 8"),
    "means": (CSV + "Mean,56.2,131.8,4848.5,,0.5\n", "total of other rows in row 8"),
    "subtotals": (
        lines(HEADER, *ROWS[:3], "Oslo Total,178,394.75,24314.75,,2", *ROWS[3:]),
        "total of other rows in row 5",
    ),
    "data above the header": (lines(ROWS[0], HEADER, *ROWS[1:]), "data in row 1"),
}


@pytest.mark.parametrize(("text", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_fault_is_refused_by_file_and_cause(tmp_path, text, cause):
    with pytest.raises(TableError, match=f"data.csv.*{cause}"):
        read(save(tmp_path, text))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (REFUSED["units"][0], {"skip_rows": (2,)}),
        (REFUSED["means"][0], {"skip_rows": (-1,)}),
        (CSV + "a,b,c,d,e,f,g,h\n", {"skip_rows": (-1,)}),
        (
            REFUSED["data above the header"][0].replace(HEADER, lines(HEADER, ROWS[0])),
            {"header_row": 2},
        ),
        (CSV.replace(",", ":"), {"separator": ":"}),
    ],
)
def test_the_option_that_a_message_offers_works(tmp_path, text, options):
    assert_frame_equal(read(save(tmp_path, text), **options), CLEAN)


def test_a_category_called_total_is_data(tmp_path):
    text = lines("knee,y", "Total,1", "Partial,0", "Partial,1", "Total,1", "Total,0")
    assert len(read(save(tmp_path, text), ["y"])) == 5
    assert len(read(save(tmp_path, CSV + TOTAL), all_rows=True)) == 7


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x,z\n1.234,1\n5.678,2", [1.234, 5.678]),
        ("x;z\n1.234;0,5\n5.678;2", [1234, 5678]),
        ("x;z\n1,234;0,5\n5,678;2", [1.234, 5.678]),
        ("x;z\n1.234;0.5\n5.678;2", [1.234, 5.678]),
        ('x,z\n"1,234",0.5\n56,2', [1234, 56]),
        ("x\n1,5\n2,25", [1.5, 2.25]),
        ("x;z\n1.234;1\n5.678;2", None),
        ("x;z\n1,234;1\n56;2", None),
        ("x;z\n1,234;250.01\n56;2", None),
        ('x,z\n"1,234",1\n56,2', None),
    ],
)
def test_three_digits_after_a_mark_need_the_file_or_the_user_to_settle_them(
    tmp_path, text, expected
):
    path = save(tmp_path, text)
    if expected:
        assert listed(read(path, ["x"]).x) == expected
        return
    with pytest.raises(TableError, match=r"'x' has '1.234' in row 2.*--decimal"):
        read(path, ["x"])
    assert {read(path, ["x"], decimal=mark).x[0] for mark in ".,"} == {1.234, 1234}


def test_a_mark_that_first_appears_far_down_is_seen(tmp_path):
    path = save(tmp_path, "x;z\n" + "1;2\n" * 500 + "1.500;0,5\n")
    assert read(path, ["z"]).z.iloc[-1] == 0.5
    with pytest.raises(TableError, match="row 502"):
        read(path, ["x"])


@pytest.mark.parametrize("mark", ["", "NA", "n/a", "NaN", "NULL", ".", "?", "#N/A", "-99", "unk"])
def test_a_missing_value_keeps_its_row(tmp_path, mark):
    table = read(save(tmp_path, CSV.replace("15.5", mark)), missing=("-99", "unk"))
    assert_frame_equal(table, CLEAN.assign(cost=CLEAN.cost.mask(CLEAN.cost == 15.5)))


def test_a_row_of_missing_values_is_not_a_blank_row(tmp_path):
    assert len(read(save(tmp_path, "x,z\n1,2\nNA,NA\n\n3,4\n"), ["x"])) == 3


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y"])
def test_dates_in_one_order_are_read(tmp_path, form):
    dates = pd.Series(pd.to_datetime(["2024-02-01", "2024-01-31"]))
    path = save(tmp_path, lines("seen", *dates.dt.strftime(form)))
    assert list(read(path, ["seen"]).seen) == list(dates)


def test_dates_in_either_order_are_refused(tmp_path):
    path = save(tmp_path, "seen\n01/02/2024\n03/04/2024\n")
    with pytest.raises(TableError, match=r"'01/02/2024' in row 2.*--dates"):
        read(path, ["seen"])
    assert [read(path, ["seen"], dates=order).seen[0].month for order in ("dmy", "mdy")] == [2, 1]
    with pytest.raises(TableError, match="one order"):
        read(save(tmp_path, "seen\n13/02/2024\n02/13/2024\n"), ["seen"])


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_habits_gives_the_clean_table(tmp_path, seed):
    rng = random.Random(seed)
    separator = rng.choice(",;\t")
    table = CLEAN[rng.sample(NAMES, len(NAMES))].rename(columns=rng.choice([str.upper, str.title]))
    text = table.to_csv(
        index=False, sep=separator, decimal=rng.choice(".,"), quoting=rng.choice([0, 1])
    )
    rows = text.splitlines()
    rows.insert(rng.randrange(len(rows)), separator * rng.choice([0, 5]))
    rows = rng.choice([[], ["Export of 3 May, ward 7"]]) + rows + rng.choice([[], ["End"]])
    path = save(tmp_path, rng.choice(["\n", "\r\n"]).join(rows), encoding="utf-8-sig")
    assert_frame_equal(noted(read, path)[0], CLEAN)


def workbook(folder, **sheets):
    with pd.ExcelWriter(folder / "data.XLSX", engine="openpyxl") as writer:
        for name, rows in sheets.items():
            pd.DataFrame(dict(enumerate(row)) for row in rows).to_excel(
                writer, sheet_name=name, header=False, index=False, startcol=1
            )
    return folder / "data.XLSX"


GRID = [NAMES, *CLEAN.to_numpy().tolist()]


def test_a_workbook_with_notes_a_title_a_total_and_numbers_as_text(tmp_path):
    rows = [
        ["Report"],
        [],
        *map(list, GRID[:3]),
        [],
        *GRID[3:],
        ["Total", 337, 791, 29091, None, 3],
    ]
    rows[3][2], rows[4][1] = "120,5", " 47"
    table, notes = noted(read, workbook(tmp_path, About=[["age", "in years"]], Data=rows))
    assert_frame_equal(table, CLEAN)
    assert "not 'About'" in notes and "row 11 as a total" in notes


def test_two_sheets_of_data_need_a_choice(tmp_path):
    path = workbook(tmp_path, Early=GRID[:3], Late=GRID)
    with pytest.raises(TableError, match=r"'Early', 'Late'.*--sheet"):
        read(path)
    with pytest.raises(TableError, match="no sheet 'Other'"):
        read(path, sheet="Other")
    assert_frame_equal(read(path, sheet="late"), CLEAN)


def test_a_number_that_a_spreadsheet_turned_into_a_date_is_refused(tmp_path):
    rows = list(map(list, GRID))
    rows[2][3] = pd.Timestamp("2024-05-01")
    with pytest.raises(TableError, match=r"'cost' has '2024-05-01.*row 3"):
        read(workbook(tmp_path, Data=rows))


def test_parquet_gives_plain_columns(tmp_path):
    stored = CLEAN.astype({"sex": "category", "age": "Int32", "cost": "Float64"})
    stored.rename(columns=str.upper).set_index("HOSPITAL").to_parquet(tmp_path / "data.parquet")
    assert_frame_equal(read(tmp_path / "data.parquet"), CLEAN)


@pytest.mark.parametrize("name", ["data.xlsx", "data.parquet", "absent.csv", "absent.xlsx", "."])
def test_a_file_that_cannot_be_opened_is_a_plain_error(tmp_path, name):
    if name.startswith("data"):
        save(tmp_path, CSV, name)
    with pytest.raises(TableError, match=tmp_path.name):
        read(tmp_path / name)
