"""Real times to an event from several hospitals, and statsmodels' answers on the pooled rows."""

from pathlib import Path

import numpy as np
import pandas as pd
from statsmodels.duration.hazard_regression import PHReg

DATA = Path(__file__).parents[2] / "models" / "data"


def stays():
    """1,495 stays at 54 hospitals, with 513 deaths on few distinct days. Entry is made up."""
    table = pd.read_csv(DATA / "hospital_deaths.csv")
    rng = np.random.default_rng(0)
    # Between whole days, since statsmodels counts a row as at risk on the day of its entry.
    late = (rng.integers(table["days"]) + 0.5) * (rng.random(len(table)) < 0.3)
    return table.assign(entry=late)


def pregnancies():
    """823 pregnancies at four hospitals. Most are censored on day 259."""
    return pd.read_csv(DATA / "preterm.csv")


def pooled_cox(table, covariates, time="days", event="died", **options):
    return PHReg(table[time], table[covariates], table[event], ties="efron", **options)


def assert_near_maximum(summary, fitted, shift=0.15):
    """With hundreds of events and a weak prior, a posterior is the likelihood's own Gaussian.

    Its skew moves the mean by about 1 / (2 √events) sd, which is 0.1 for a trait with 25 events,
    and the draws by 0.02 sd. Either changes the sd by under 5%.
    """
    assert (np.abs(summary["mean"].to_numpy() - fitted.params) < shift * fitted.bse).all()
    np.testing.assert_allclose(summary["sd"], fitted.bse, rtol=0.06)
