"""One pooled fit by Bambi. It runs in Bambi's own environment, and reads and prints JSON."""

import json
import sys
import time

import arviz
import bambi
import pandas as pd

FAMILIES = {"negative_binomial": "negativebinomial", "ordinal": "cumulative"}


def main() -> None:
    job = json.load(sys.stdin)
    table = pd.read_csv(job["file"]).rename(columns={job["by"]: "client"})
    table = table.astype({n: pd.CategoricalDtype(own, True) for n, own in job["levels"].items()})
    table["client"] = table["client"].astype(str)
    family = FAMILIES.get(job["family"], job["family"])
    # A short fit first, so that the timed one finds its code compiled.
    for draws in (5, 1000):
        start = time.process_time()
        model = bambi.Model(job["formula"], table, family=family)
        fitted = model.fit(draws, draws, chains=4, cores=1, random_seed=0, progressbar=False)
        seconds = time.process_time() - start
    draws = fitted.posterior[job["covariates"]]
    figures = {
        "mean": [float(draws[name].mean()) for name in job["covariates"]],
        "ess": float(arviz.ess(draws).to_array().min()),
    }
    print(json.dumps({"seconds": seconds, "release": bambi.__version__, **figures}))


if __name__ == "__main__":
    main()
