"""One small table, and ways to save and read it."""

import textwrap
import warnings

import numpy as np
import pandas as pd

from pyrofed.tables.model_file import ModelFile

CLEAN = pd.DataFrame(
    {
        "hospital": ["Oslo", "Tromsø", "Oslo", "Lyon", "Tromsø", "Lyon"],
        "age": [61, 47, 70, 35, 58, 66],
        "blood_pressure": [120.5, 133.25, 141.0, 118.75, 127.5, 150.0],
        "cost": [1234.5, 980.0, 22100.25, 15.5, 4000.0, 760.75],
        "sex": ["male", "female", "female", "male", "male", "female"],
        "y": [0, 1, 1, 0, 0, 1],
    }
)
CSV = CLEAN.to_csv(index=False, lineterminator="\n")
SEMICOLONS = CLEAN.to_csv(index=False, lineterminator="\n", sep=";", decimal=",")


def save(folder, text, name="data.csv", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


def model_file(folder, text):
    header = "import numpy as np, pandas as pd\n"
    return ModelFile.load(save(folder, header + textwrap.dedent(text), "model.py"))


def noted(call, *arguments, **keywords):
    """The call's result, and its notes as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call(*arguments, **keywords)
    return result, "\n".join(str(warning.message) for warning in caught)


def listed(values):
    return np.asarray(values).tolist()
