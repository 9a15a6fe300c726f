"""The rules count the rows that the model uses, on whatever scale their columns are."""

import numpy as np
import pandas as pd
import pytest
from study_tools import NAMES, Trial

RAW_SCALE = """\
import pyro
import pyro.distributions as dist


def prepare(table):
    return {"x": table.filter(like="x").sort_index(axis=1), "used": table.used, "y": table.y}


def model(x, used, y):
    beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([40]).to_event(1))
    with pyro.plate("patients", len(y)), pyro.poutine.mask(mask=used > 0):
        pyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)
"""


@pytest.mark.parametrize("used", [200, 119])
def test_a_row_counts_though_its_log_density_rounds_to_zero(tmp_path, used):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(0, 1e5, (200, 40))).add_prefix("x")
    table = table.assign(used=(np.arange(200) < used) * 1, y=rng.integers(2, size=200))
    trial = Trial.create(tmp_path, RAW_SCALE, dict.fromkeys(NAMES, table))
    refusal = trial.site(0).rehearse().refusal
    # The default rule asks for three rows for each of the 40 values.
    assert refusal is None if used == 200 else "uses 119 of its rows" in refusal
