"""A regression with one mode is not searched for more, which would cost a study days."""

import numpy as np
import pandas as pd
import pytest

import pyrofed
from pyrofed.methods.bayes_admm import multi_start


class Verdict(BaseException):
    pass


def clients():
    rng = np.random.default_rng(0)
    rows = 60

    def table():
        numbers = {f"x{j}": rng.uniform(18, 90, rows) for j in range(4)}
        levels = {"stage": rng.choice(list("abcd"), rows), "died": rng.integers(2, size=rows)}
        return pd.DataFrame(numbers | levels | {"days": rng.integers(1, 30, rows)})

    return [table(), table()]


@pytest.mark.parametrize(
    "terms", ["x0", "x0 + x1 + stage", "ns(x0, df=3) + x1", "x0 * x1 + x2 + x3"]
)
@pytest.mark.parametrize(
    ("text", "family"),
    [
        ("days ~ {}", "poisson"),
        ("days ~ {} + (1 | stage)", "gamma"),
        ("days ~ {}", "negative_binomial"),
        ("Surv(days, died) ~ {} + strata(client)", "cox"),
        ("Surv(days, died) ~ {}", "cox"),
    ],
)
def test_a_convex_likelihood_is_taken_for_one(text, family, terms, monkeypatch):
    needs_search = multi_start.needs_search

    def stop(prior):
        raise Verdict(needs_search(prior))

    monkeypatch.setattr(multi_start, "needs_search", stop)
    with pytest.raises(Verdict) as verdict:
        pyrofed.fit(pyrofed.formula(text.format(terms), family), clients(), progress=False)
    assert verdict.value.args == (False,)
