"""A model file runs as it was hashed, and its `prepare` treats a row alike at every site."""

import pytest
from table_tools import CLEAN, CSV, listed, model_file, noted, save

from pyrofed import ModelError, SettingsError
from pyrofed.tables.messages import TableError
from pyrofed.tables.model_file import ModelFile, file_hash
from pyrofed.tables.options import TableOptions

PLAIN = "def model(age, y=None): ...\n"


def preparing(folder, x, more=""):
    text = f"def model(x, y): ...\ndef prepare(t):\n    return {{'x': {x}, 'y': t.y}}\n{more}"
    return model_file(folder, text)


def test_the_hash_ignores_line_ends_and_runs_nothing(tmp_path):
    text = f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{PLAIN}"
    unix, windows = save(tmp_path, text, "a.py"), save(tmp_path, text.replace("\n", "\r\n"), "b.py")
    assert file_hash(unix) == file_hash(windows) != file_hash(save(tmp_path, PLAIN, "c.py"))
    with pytest.raises(ModelError, match="hash"):
        ModelFile.load(unix, sha256="0" * 64)
    assert not (tmp_path / "ran").exists()
    assert ModelFile.load(windows).sha256 == file_hash(unix)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x = 1", "must define a function named `model`"),
        ("def model(:", "SyntaxError"),
        ("1 / 0", "line 2: ZeroDivisionError"),
        (PLAIN + "constants = 3", "`constants` .* must be a dict"),
    ],
)
def test_a_broken_model_file_is_refused(tmp_path, text, cause):
    with pytest.raises(ModelError, match=cause):
        model_file(tmp_path, text)


def test_client_names_are_text(tmp_path):
    path = save(tmp_path, "Site,age,y\n007,1,0\nNA,2,1\n Oslo ,3,0\nOslo,4,1\n1e3,5,0\n")
    clients, notes = noted(model_file(tmp_path, PLAIN).read_clients, [path], "site")
    ages = {name: listed(data["age"]) for name, data in clients.items()}
    assert ages == {"007": [1], "NA": [2], "Oslo": [3, 4], "1e3": [5]}
    assert "'NA' in column 'site' is taken for a client's name" in notes


@pytest.mark.parametrize(("one", "other"), [("Oslo", "oslo"), ("007", "7"), ("7", "7.0")])
def test_names_that_may_be_one_client_are_refused(tmp_path, one, other):
    file, path = model_file(tmp_path, PLAIN), save(tmp_path, f"s,age,y\n{one},1,0\n{other},2,1\n")
    with pytest.raises(TableError, match="one client or two"):
        file.read_clients([path], "s")
    assert set(file.read_clients([path], "s", TableOptions(text=("s",)))) == {one, other}


def test_a_row_without_a_client_and_a_file_given_twice_are_refused(tmp_path):
    file, path = model_file(tmp_path, PLAIN), save(tmp_path, CSV.replace("Lyon,35", ",35"))
    with pytest.raises(TableError, match="'hospital' names no client in row 5"):
        file.read_clients([path], "hospital")
    with pytest.raises(TableError, match="'Oslo total' in row 5, which looks like a total"):
        file.read_clients([save(tmp_path, CSV.replace("Lyon,35", "Oslo total,35"))], "hospital")
    with pytest.raises(SettingsError, match="twice"):
        file.read_clients([path, tmp_path / ".." / tmp_path.name / path.name])


def test_text_is_never_coded_and_a_default_is_never_silent(tmp_path):
    with pytest.raises(TableError, match=r"'sex' has 'male' in row 2.*prepare"):
        model_file(tmp_path, "def model(sex, y): ...").read(save(tmp_path, CSV))
    file = model_file(tmp_path, "def model(y, offset=0.0): ...")
    assert "'offset', so it has its default" in noted(file.client, CLEAN)[1]


@pytest.mark.parametrize(
    "x",
    [
        "pd.factorize(t.sex)[0]",
        "t.sex.astype('category').cat.codes",
        "np.unique(t.sex, return_inverse=True)[1]",
        "pd.get_dummies(t.sex)",
        "pd.get_dummies(t.sex, drop_first=True)",
        "t.age - t.age.mean()",
        "t.age / t.age.max()",
        "(t.age - 50) / t.age.std()",
        "t.age > t.age.median()",
        "t.age.rank()",
        "pd.qcut(t.age, 2, labels=False)",
        "t.age.where(t.age < 70).fillna(t.age.mean())",
        "t.age.mean()",
    ],
)
@pytest.mark.parametrize("sexes", [CLEAN.sex, "male"], ids=["mixed", "all alike"])
def test_codes_and_scales_from_a_sites_own_rows_are_refused(tmp_path, x, sexes):
    with pytest.raises(TableError, match=r"here.*'x' depends on the other rows"):
        preparing(tmp_path, x).client(CLEAN.assign(sex=sexes), "here")
    assert "x" in preparing(tmp_path, x, "per_client = ['x']").client(CLEAN)


@pytest.mark.parametrize(
    "x",
    [
        "t.sex.map({'female': 0, 'male': 1})",
        "pd.Categorical(t.sex, ['female', 'male']).codes",
        "pd.get_dummies(pd.Categorical(t.sex, ['female', 'male']))",
        "np.column_stack([np.ones(len(t)), (t.age - 50) / 10, np.log(t['cost'])])",
        "t[['age', 'cost']].astype('float32').to_numpy().T",
        "pd.cut(t.age, [0, 50, 120], labels=False)",
        "{'a': t.age, 'n': len(t), 'k': 2}",
        "t.age.sort_values()",
    ],
)
def test_a_prepare_that_treats_each_row_alone_passes(tmp_path, x):
    data = preparing(tmp_path, x).read(save(tmp_path, CSV))
    assert listed(data["y"]) == listed(CLEAN.y)


def test_a_clients_own_number_passes_but_its_own_codes_do_not(tmp_path):
    path = save(tmp_path, CLEAN.assign(beds=CLEAN.hospital.str.len()).to_csv(index=False))
    clients = preparing(tmp_path, "t.beds.iloc[0]").read_clients([path], "hospital")
    assert {name: data["x"] for name, data in clients.items()} == {
        "Lyon": 4,
        "Oslo": 4,
        "Tromsø": 6,
    }
    with pytest.raises(TableError, match="other rows"):
        preparing(tmp_path, "pd.factorize(t.beds)[0]").read_clients([path], "hospital")


def test_rows_that_prepare_drops_are_counted(tmp_path):
    file = model_file(tmp_path, PLAIN + "def prepare(t): return t.dropna(subset=['age'])")
    clients, notes = noted(file.read_clients, [save(tmp_path, CSV.replace("47", ""))], "hospital")
    assert "turned 6 rows into 5" in notes and "'age' has no value in row 3" in notes
    assert listed(clients["Tromsø"]["age"]) == [58]


@pytest.mark.parametrize(
    "x", ["t['Age']", "t.Age", "t[['Age']].Age", "t['A' + 'ge']", "t.get('Age')"]
)
def test_prepare_gets_a_column_in_the_spelling_that_it_asks_for(tmp_path, x):
    data = preparing(tmp_path, x).read(save(tmp_path, CSV.replace("age", " AGE")))
    assert listed(data["x"]) == listed(CLEAN.age)


@pytest.mark.parametrize(
    ("x", "text", "cause"),
    [
        ("t.age == 47", CSV.replace("61", "61y"), "'age' has '61y' in row 2"),
        ("t.select_dtypes('number').sum(axis=1)", CSV.replace("61", "61y"), "'61y' in row 2"),
        ("t.sex == 'male'", CSV.replace(",male", ",Male"), "'Male' .* model file has 'male'"),
        ("pd.Categorical(t.sex, ['male']).codes", CSV, "categor"),
        ("t.sex == 'M'", CSV, "'male', 'female', which `prepare` treats all alike.*'M'"),
        ("t.sex == 1", CSV, "treats all alike: it looks for 1"),
        ("t.s == 'male'", "s,y\n1,0\n2,1\n", "treats all alike: it looks for 'male'"),
        ("t.sex", CSV, "returns 'male' for 'x'"),
        ("t.weight", CSV, r"(?s)columns are 'hospital'.*line 4: AttributeError"),
        ("pd.to_datetime(t.d).dt.month", "d,y\n45292,0\n45400,1\n", "'d' holds numbers"),
        ("t.drop(columns=['y', 'sex', 'hospital']).to_numpy()", CSV, "order of the columns"),
    ],
)
def test_what_prepare_would_misread_is_refused(tmp_path, x, text, cause):
    with pytest.raises(TableError, match=cause):
        preparing(tmp_path, x).read(save(tmp_path, text))


@pytest.mark.parametrize(
    ("x", "cells", "expected"),
    [
        ("t.s.str.lower() == 'male'", ["Male", "MALE", "female"], [True, True, False]),
        ("t.s.map({'1': 0, '2': 1, '2b': 2})", ["1", "2", "2b"], [0, 1, 2]),
        ("t.s.map({'EU': 0, 'NA': 1})", ["EU", "NA", "EU"], [0, 1, 0]),
        ("t.s == '007'", ["007", "120", "7"], [True, False, False]),
        ("t.s.map({'AA': 0, 'Aa': 1, 'aa': 2})", ["AA", "Aa", "aa"], [0, 1, 2]),
        ("t.s.isin([1, 2])", ["1", "2", "1"], [True, True, True]),
        ("t.s == 'male'", ["female"] * 3, [False, False, False]),
        ("t.y + 1", ["1", "<5", "2"], [1, 1, 1]),
        ("t.drop(columns='s').y", ["1", "<5", "2"], [0, 0, 0]),
    ],
)
def test_text_that_prepare_expects_or_ignores_is_no_fault(tmp_path, x, cells, expected):
    path = save(tmp_path, "s,y\n" + "".join(f"{cell},0\n" for cell in cells))
    assert listed(preparing(tmp_path, x).read(path)["x"]) == expected


def test_a_site_can_vouch_for_labels_of_which_none_matches(tmp_path):
    data = preparing(tmp_path, "t.sex == 'other'").read(
        save(tmp_path, CSV), TableOptions(text=("sex",))
    )
    assert not data["x"].any()


def test_stored_categories_and_lists(tmp_path):
    stored = CLEAN.astype({"sex": "category"}).assign(doses=[[k, 1.0] for k in range(6)])
    stored.to_parquet(path := tmp_path / "data.parquet")
    assert listed(preparing(tmp_path, "np.stack(t.doses)").read(path)["x"]) == list(stored.doses)
    file = preparing(tmp_path, "t.sex.cat.codes")
    for read in (lambda: file.read(path), lambda: file.client(stored)):
        with pytest.raises(TableError, match="category"):
            read()


def test_files_with_their_columns_in_other_orders_are_aligned(tmp_path):
    table = CLEAN[["age", "cost", "y"]]
    paths = [
        save(tmp_path, t.to_csv(index=False), n)
        for n, t in [("a.csv", table), ("b.csv", table.iloc[:, ::-1])]
    ]
    file = preparing(tmp_path, "t.drop(columns='y').to_numpy()")
    clients = file.read_clients(paths, options=TableOptions(repeated_rows=True))
    assert listed(clients["a"]["x"]) == listed(clients["b"]["x"]) == listed(table[["age", "cost"]])
