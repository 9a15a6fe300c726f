"""A horseshoe: logistic regression on 127 proteins, of which only a few are expected to matter.

The question and the data are those of alzheimers.py. Where the lasso gives one sparse estimate,
this gives a posterior, with an interval for every protein. The prior is the regularised horseshoe
of Piironen and Vehtari (2017).

A site has about 55 rows for 256 shared values, so in a study each must relax its rule on that.

    python models/horseshoe.py
    pyrofed fit models/horseshoe.py models/data/alzheimers.csv --by site
"""

from pathlib import Path
from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
from torch import Tensor

import pyrofed

DATA = Path(__file__).parent / "data" / "alzheimers.csv"

#: The prior sd of a weight that escapes the shrinkage.
SLAB = 1.0


def prepare(table: pd.DataFrame) -> dict[str, Any]:
    proteins = table.drop(columns=["site", "impaired"], errors="ignore")
    return {"proteins": proteins.sort_index(axis=1), "impaired": table.get("impaired")}


def model(proteins: Tensor, impaired: Tensor | None = None) -> None:
    """One site's people. ``overall`` shrinks all the weights, and ``own`` lets a few escape."""
    intercept = pyro.sample("intercept", dist.Normal(0.0, 5.0))
    overall = pyro.sample("overall", dist.HalfCauchy(0.01))
    with pyro.plate("proteins", proteins.shape[1]):
        scale = overall * pyro.sample("own", dist.HalfCauchy(1.0))
        raw = pyro.sample("raw", dist.Normal(0.0, 1.0))
    weights = pyro.deterministic("weights", raw * (scale**-2 + SLAB**-2).rsqrt())
    with pyro.plate("people", len(proteins)):
        pyro.sample("impaired", dist.Bernoulli(logits=intercept + proteins @ weights), obs=impaired)


def main() -> None:
    table = pd.read_csv(DATA)
    posterior = pyrofed.fit(model, {name: prepare(rows) for name, rows in table.groupby("site")})
    draws = posterior.sample(4_000)["weights"].numpy()
    weights = pd.DataFrame(draws, columns=prepare(table)["proteins"].columns)
    intervals = weights.quantile([0.05, 0.5, 0.95]).T
    print("The proteins with the largest weights, and 90% intervals:")
    print(intervals.sort_values(0.5, key=abs, ascending=False).head(8).round(2))


if __name__ == "__main__":
    main()
