"""Real tables as clients, and fits of formulas to them."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import pyrofed

DATA = Path(__file__).parents[2] / "models" / "data"


@cache
def _read(name):
    return pd.read_csv(DATA / f"{name}.csv")


def table(name):
    return _read(name).copy()


def split(rows, by):
    return {str(name): own for name, own in rows.groupby(by)}


def fit(text, clients, family="gaussian", **options):
    return pyrofed.fit(pyrofed.formula(text, family, **options), clients, progress=False)


def design(text, rows, **options):
    model = pyrofed.formula(text, **options).for_clients([rows])
    matrix = model.arguments(rows)["design"].numpy()
    return pd.DataFrame(matrix, columns=model.column_names["design"])


def same_span(a, b):
    ranks = {np.linalg.matrix_rank(m) for m in (a, b, np.column_stack([a, b]))}
    return len(ranks) == 1
