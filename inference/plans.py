"""The exchanges and the CPU time of a six-fit plan, alone and after each kind of amendment.

One process plays every part, through a folder. Run `python -m inference.plans`.
"""

import logging
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

import pyrofed
from inference.output import markdown

PLAN = """
family = "{family}"

[columns]
outcome = {outcome}
arm = {{levels = ["usual", "new"]}}
age = {{low = 18, high = 110}}
sex = {{levels = ["F", "M"]}}

[analyses]
primary = {{formula = "outcome ~ arm + age"}}
sceptical = {{like = "primary", priors = {{arm = "Normal(0, 0.2)"}}}}
hopeful = {{like = "primary", priors = {{arm = "Normal(-0.5, 0.3)"}}}}
crude = {{formula = "outcome ~ arm"}}
by_sex = {{formula = "outcome ~ arm * sex + age"}}
last = {{formula = "outcome ~ arm + age + {term}"}}
baseline = {{kind = "table1", by = "arm", variables = ["age", "sex"]}}
risk = {{kind = "average", at = {{arm = ["usual", "new"]}}}}
ranking = {{kind = "compare", of = ["primary", "crude", "by_sex", "last"]}}
"""
OUTCOMES = {"bernoulli": "{yes = 1, no = 0}", "gaussian": "{low = -10, high = 10}"}
#: The family, the last variant's further term, and each site's rows.
CASES = [("bernoulli", "(1 | client)", 200), ("gaussian", "I(age^2)", 200)]
RULES = pyrofed.Rules(differences=True)
Sites = dict[str, pd.DataFrame]


def patients(family: str, site: int, rows: int) -> pd.DataFrame:
    rng = np.random.default_rng([site, rows])
    arm, age = rng.integers(2, size=rows), rng.uniform(30, 90, rows)
    mean = np.random.default_rng(site).normal(0, 0.3) - 0.6 * arm + 0.04 * (age - 60)
    outcome = rng.normal(mean) if family == "gaussian" else rng.binomial(1, expit(mean))
    columns = {"arm": np.where(arm, "new", "usual"), "sex": rng.choice(["F", "M"], rows)}
    return pd.DataFrame({"outcome": outcome, "age": age, **columns})


def carry(study: pyrofed.Study, data: Sites, most: int = 99) -> int:
    """The exchanges until the plan ends, or until ``most`` are over."""
    root = study.folder.path.parent
    sites = [
        pyrofed.Site(invitation, data[name], rules=RULES, folder=root / name)
        for name, invitation in study.invitations.items()
    ]
    for done in range(most + 1):
        try:
            pyrofed.run_plan(study.plan, study, progress=False)
            break
        except pyrofed.AwaitingSites:
            for site in sites * (done < most):
                site.run(once=True)
    return study.status().exchanges


def exchanges(plan: Path, data: Sites, before: Sites | None = None, **changes: Any) -> int:
    """Of a fresh study, or of one that began with the sites ``before``."""
    with TemporaryDirectory() as root:
        study = pyrofed.Study.create(Path(root, "study"), plan, before or data, timeout=0)
        if before:
            carry(study, before, changes.pop("after", 99))
            study.amend(**changes)
        return carry(study, data)


def seconds(call: Callable[[], Any]) -> tuple[Any, str]:
    start = time.process_time()
    return call(), f"{time.process_time() - start:.1f} s"


def measure(plan: Path, family: str, term: str, rows: int) -> dict[str, Any]:
    plan.write_text(PLAN.format(family=family, outcome=OUTCOMES[family], term=term))
    four = {name: patients(family, site, rows) for site, name in enumerate("ABCD")}
    three = {name: four[name] for name in "ABC"}
    grown = {
        name: pd.concat([table, patients(family, site, rows // 4)], ignore_index=True)
        for site, (name, table) in enumerate(three.items())
    }
    found, alone = seconds(lambda: pyrofed.run_plan(plan, three, progress=False))
    fresh, apart = seconds(lambda: exchanges(plan, three))
    return {
        "Slowest fit": max(finding.exchanges or 0 for finding in found.details.values()),
        "Plan": fresh,
        "One process": alone,
        "Study": apart,
        "Withdraws": f"{exchanges(plan, three, four, after=4, drop='D')} of {fresh}",
        "Joins": f"{exchanges(plan, four, three, add='D')} of {exchanges(plan, four)}",
        "New rows": f"{exchanges(plan, grown, three, new_rows=True)} of {exchanges(plan, grown)}",
    }


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", pyrofed.PyrofedWarning)
    rows = {}
    with TemporaryDirectory() as root:
        for case in CASES:
            rows["{}, {}, {:,} rows".format(*case)] = measure(Path(root, "plan.toml"), *case)
    print(markdown(pd.DataFrame.from_dict(rows, orient="index")))


if __name__ == "__main__":
    main()
