"""Time formulas against hand-written models, and against Bambi on the pooled rows.

    OMP_NUM_THREADS=1 python -m inference.formulas --bambi PYTHON

PYTHON is that of an environment with Bambi. Times are CPU seconds, and pyrofed's are medians.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd

import pyrofed
from inference.formulas.problems import DATA, PROBLEMS, Problem
from inference.output import markdown


def compare(problem: Problem, repeats: int, bambi: str | None) -> dict[str, Any]:
    tables = dict(list(problem.table().groupby(problem.by)))
    clients, constants = problem.prepared()
    by_formula, by_hand = [], []
    # The two alternate, so that a busy machine slows both. The first pair is not counted.
    for seed in range(repeats + 1):
        start = time.process_time()
        model = pyrofed.formula(problem.formula, problem.family)
        posterior = pyrofed.fit(model, tables, seed=seed, progress=False)
        middle = time.process_time()
        options: dict[str, Any] = {"local": problem.local, "constants": constants, "seed": seed}
        pyrofed.fit(problem.by_hand, clients, progress=False, **options)
        by_formula.append(middle - start)
        by_hand.append(time.process_time() - middle)
    own = posterior.summary().loc[problem.covariates]
    seconds = median(by_formula[1:])
    row = {
        "formula s": seconds,
        "by hand s": median(by_hand[1:]),
        "formula / hand": seconds / median(by_hand[1:]),
        "least ess": int(own["ess"].min()),
    }
    if bambi is None:
        return row
    pooled = fit_with_bambi(problem, bambi)
    return row | {
        "Bambi s": pooled["seconds"],
        "Bambi / formula": pooled["seconds"] / seconds,
        "Bambi's ess": round(pooled["ess"]),
        "largest gap, sds": float(((own["mean"] - pooled["mean"]) / own["sd"]).abs().max()),
    }


def fit_with_bambi(problem: Problem, python: str) -> dict[str, Any]:
    job = {
        key: getattr(problem, key) for key in ("by", "formula", "family", "covariates", "levels")
    }
    job["file"] = str(DATA / problem.file)
    command = [python, "-I", str(Path(__file__).with_name("with_bambi.py"))]
    done = subprocess.run(
        command, input=json.dumps(job), stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bambi", metavar="PYTHON")
    parser.add_argument("--repeats", type=int, default=11)
    options = parser.parse_args()
    rows = [
        {"model": name, **compare(problem, options.repeats, options.bambi)}
        for name, problem in PROBLEMS.items()
    ]
    print(markdown(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
