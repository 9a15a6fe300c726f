"""Shared effects: a curve over age, as a random walk whose smoothness the data decide.

How does the use of doctors change through life? Every site has people of every age, so the 63
levels of the curve are shared, and none is `local`. The data are those of doctor_visits.py.

Only two people are 62, so a study would stop at that rare cell until the oldest ages are merged.

    python models/visits_by_age.py
    pyrofed fit models/visits_by_age.py models/data/doctor_visits.csv --by site
"""

from pathlib import Path

import pandas as pd
import pyro
import pyro.distributions as dist
from torch import Tensor

import pyrofed

DATA = Path(__file__).parent / "data" / "doctor_visits.csv"

#: Ages run from 0 to one less than this.
AGES = 63


def model(age: Tensor, years: Tensor, visits: Tensor | None = None) -> None:
    """One site's people. ``curve`` is the log of the yearly visits at each age."""
    start = pyro.sample("start", dist.Normal(0.0, 2.5))
    roughness = pyro.sample("roughness", dist.HalfNormal(0.5))
    steps = pyro.sample("steps", dist.Normal(0.0, 1.0).expand([AGES]).to_event(1))
    curve = pyro.deterministic("curve", start + roughness * steps.cumsum(-1))
    shape = pyro.sample("shape", dist.LogNormal(0.0, 1.0))
    with pyro.plate("people", len(age)):
        counts = dist.NegativeBinomial(shape, logits=years.log() + curve[age] - shape.log())
        pyro.sample("visits", counts, obs=visits)


def main() -> None:
    posterior = pyrofed.fit(model, pd.read_csv(DATA).groupby("site"))
    print(posterior.summary().loc[["roughness", "shape"]].round(3))
    print("\nVisits a year, with a 90% interval:")
    rates = posterior.sample(4_000)["curve"].exp()
    for age in range(0, AGES, 10):
        low, middle, high = (rates[:, age].quantile(level) for level in (0.05, 0.5, 0.95))
        print(f"at {age:2}: {middle:.2f} ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
