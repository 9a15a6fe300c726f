"""Three hospitals' files as people keep them, and a study of a formula over them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from study_tools import NAMES, Trial

import pyrofed
from pyrofed import Binary, Levels, Number

COLUMNS = {
    "died": Binary(yes="Y", no="N"),
    "arm": Levels("usual", "new", "both"),
    "age": Number(18, 110, unit="years"),
}
TOML = """\
died = {yes = "Y", no = "N"}
arm = {levels = ["usual", "new", "both"]}
age = {low = 18, high = 110, unit = "years"}
"""


def hospitals(rows=150):
    """The last one has no patient in one arm."""
    rng = np.random.default_rng(0)
    tables = {}
    for name, arms in zip(NAMES, (3, 3, 2), strict=True):
        arm = rng.integers(arms, size=rows)
        age = rng.uniform(30, 90, rows).round(1)
        died = rng.random(rows) < 1 / (1 + np.exp(0.6 * arm - 0.04 * (age - 60)))
        tables[name] = pd.DataFrame(
            {
                "patient": 9_000_000 + rng.permutation(rows),
                "died": np.where(died, "Y", "N"),
                "arm": np.array(COLUMNS["arm"].levels)[arm],
                "age": age,
            }
        )
    return tables


def model(text="died ~ arm + age", **options):
    return pyrofed.formula(text, "bernoulli", COLUMNS, **options)


@dataclass
class FormulaTrial(Trial):
    @classmethod
    def of(cls, root, formula, data=None, rules="", **terms):
        root.mkdir(exist_ok=True)
        (root / "rules.toml").write_text(rules)
        for number, table in enumerate((data or hospitals()).values()):
            table.to_csv(root / f"{number}.csv", index=False)
        return cls(root, pyrofed.Study.create(root / "study", formula, NAMES, **terms))

    def files(self, number):
        return self.study.invitations[NAMES[number]], self.root / f"{number}.csv"
