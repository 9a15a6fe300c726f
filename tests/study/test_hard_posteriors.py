"""A study finds a hard posterior as one process does, under the default rules."""

import hierarchies
import pandas as pd
from hierarchies import INDEPENDENT, Exact, assert_matches, weak_groups
from study_tools import NAMES, Trial

FUNNEL = f"""
import pyro, pyro.distributions as dist

def model(group, y=None):
    tau = pyro.sample("tau", dist.HalfNormal(1.0))
    raw = pyro.sample("raw", dist.Normal(0.0, 1.0).expand([{hierarchies.GROUPS}]).to_event(1))
    with pyro.plate("rows", len(group)):
        pyro.sample("y", dist.Normal(tau * raw[group], 1.0), obs=y)
"""


def test_a_study_samples_a_funnel(tmp_path):
    data = weak_groups(rows_each=12)
    table = pd.DataFrame(data)
    trial = Trial.create(tmp_path, FUNNEL, {n: table[96 * k :][:96] for k, n in enumerate(NAMES)})
    posterior = trial.fit(trial.direct())
    assert_matches(posterior.sample(20_000)["tau"], *Exact.of(data, INDEPENDENT).tau)
    assert not posterior.approximate
    assert len(posterior.history) == len(trial.in_process().history)
