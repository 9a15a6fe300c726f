"""A start that sites must search for passes their checks, within their default rules."""

import numpy as np
import pandas as pd
from study_tools import NAMES, Trial, assert_same_posterior

CENSORED = """\
import pyro
import pyro.distributions as dist
import torch


def model(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0).mask(False))
    score = dist.Normal(mean, pyro.sample("noise", dist.LogNormal(0.0, 2.0)))
    with pyro.plate("rows", len(y)):
        pyro.factor("y", torch.where(y < 58, score.log_prob(y), (1 - score.cdf(y)).log()))
"""


def test_a_study_in_which_only_some_sites_need_a_start_ends_where_one_process_does(tmp_path):
    scores = np.array([[10], [50], [55]]) + 8 * np.random.default_rng(0).normal(size=(3, 40))
    tables = [pd.DataFrame({"y": np.minimum(own, 58)}) for own in scores]
    trial = Trial.create(tmp_path, CENSORED, dict(zip(NAMES, tables, strict=True)))
    assert_same_posterior(trial.fit(trial.direct()), trial.in_process())
