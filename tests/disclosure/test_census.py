"""Each way of singling out a row is found, and what is rare only at each site is not."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from census_tools import rare_names

from pyrofed.disclosure import census

ROWS = 120


def slopes(count):
    return pyro.sample("b", dist.Normal(0.0, 10.0).expand([count]).to_event(1))


def linear(mean, y):
    sigma = pyro.sample("sigma", dist.HalfNormal(10.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, sigma), obs=y)


def logistic(mean, y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=mean), obs=y)


def poisson(mean, y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Poisson((mean / 100).exp()), obs=y)


def multilevel(mean, y):
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    logistic(mean + spread * pyro.sample("hospital", dist.Normal(0.0, 1.0)), y)


def summed(mean, y):
    pyro.factor("y", -((y - mean) ** 2).sum())


def mixed(mean, y):
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(mean + 2 * z, 1.0), obs=y)


LOCAL = {multilevel: "hospital", mixed: "z"}


def trait(age, x):
    b = slopes(3)
    return b[0] + b[1] * age + b[2] * x


def dummies(age, x):
    b = slopes(2 + x.shape[1])
    return b[0] + b[1] * age + x @ b[2:]


def indexed(age, x):
    b = slopes(5)
    return b[4] * age + b[x.long()]


def indexed_from_reference(age, x):
    b = slopes(5)
    return b[0] + b[1] * age + torch.cat([torch.zeros(1), b[2:]])[x.long()]


def summing_to_zero(age, x):
    b = slopes(6)
    return b[0] + b[1] * age + (b[2:] - b[2:].mean())[x.long()]


def interacting(age, x):
    b = slopes(5)
    return b[0] + b[1] * age + b[2] * x[:, 0] + b[3] * x[:, 1] + b[4] * x[:, 0] * x[:, 1]


def curved(age, x):
    b = slopes(4)
    return b[0] + b[1] * age + b[2] * x + b[3] * x**2


def with_own_slope(age, x):
    b = slopes(4)
    return b[0] + b[1] * age + x * (b[2] + b[3] * age)


def above_threshold(age, x):
    return trait(age, x > 90)


def levels(rare, rng):
    """Level 0 in the rare rows, and 1 to 3 in the rest."""
    return np.where(rare, 0, rng.integers(1, 4, len(rare)))


def one_hot(rare, rng):
    return np.eye(4)[levels(rare, rng)][:, 1:]


def cell(which):
    def column(rare, rng):
        pairs = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])
        return pairs[(which + levels(rare, rng)) % 4]

    return column


#: Name → the predictor, and its column ``x`` given which rows are the rare ones.
WAYS = {
    "trait": (trait, lambda rare, rng: 1.0 * rare),
    "complement": (trait, lambda rare, rng: 1.0 - rare),
    "coded 1 and 2": (trait, lambda rare, rng: 1.0 + rare),
    "standardised": (trait, lambda rare, rng: (rare - 0.003) / 0.04),
    "tiny": (trait, lambda rare, rng: 1e-9 * rare),
    "huge": (trait, lambda rare, rng: 1e7 + 1e6 * rare),
    "dose": (trait, lambda rare, rng: rare * rng.uniform(1, 50, len(rare))),
    "third dose": (curved, lambda rare, rng: np.where(rare, 35.0, rng.choice([10, 20], len(rare)))),
    "trait with a slope": (with_own_slope, lambda rare, rng: 1.0 * rare),
    "threshold": (above_threshold, lambda rare, rng: rng.uniform(0, 80, len(rare)) + 95 * rare),
    "reference level": (dummies, one_hot),
    "scaled dummies": (dummies, lambda rare, rng: (one_hot(rare, rng) - 0.3) / [0.4, 50, 1e-3]),
    "level of an index": (indexed, levels),
    "reference of an index": (indexed_from_reference, levels),
    "level summing to zero": (summing_to_zero, levels),
    **{f"cell {which} of an interaction": (interacting, cell(which)) for which in range(4)},
    "interaction coded 1 and 2": (interacting, lambda rare, rng: 1 + cell(3)(rare, rng)),
}


def sites_with(column, counts, rows=ROWS):
    sites = {}
    for seed, count in enumerate(counts):
        rng = np.random.default_rng(seed)
        rare = rng.permutation(rows) < count
        age, y = rng.uniform(30, 90, rows), rng.integers(2, size=rows).astype(float)
        sites[str(seed)] = {"age": age, "x": column(rare, rng), "y": y}
    return sites


def named(predictor, sites, family=linear, **options):
    def model(age, x, y):
        family(predictor(age, x), y)

    return rare_names(model, sites, LOCAL.get(family, ()), **options)


def assert_every_site_names_x(names):
    assert names is not None
    assert all(own and all(name.startswith("x") for name in own) for own in names), names


@pytest.mark.parametrize("counts", [(0, 1, 0), (2, 1, 1)])
@pytest.mark.parametrize("way", WAYS)
def test_fewer_than_five_rows_in_all_are_found_and_their_column_is_named(way, counts):
    predictor, column = WAYS[way]
    assert_every_site_names_x(named(predictor, sites_with(column, counts)))


@pytest.mark.parametrize("counts", [(2, 2, 1), (1, 1, 1, 1, 1), (1, 0, 40), (0, 0, 0)])
@pytest.mark.parametrize("way", WAYS)
def test_five_rows_in_all_pass_and_so_do_none(way, counts):
    predictor, column = WAYS[way]
    assert named(predictor, sites_with(column, counts)) is None


@pytest.mark.parametrize("family", [logistic, poisson, multilevel, summed, mixed])
@pytest.mark.parametrize(
    "way", ["reference level", "level of an index", "cell 1 of an interaction"]
)
def test_the_kind_of_likelihood_makes_no_difference(way, family):
    predictor, column = WAYS[way]
    assert_every_site_names_x(named(predictor, sites_with(column, (0, 1, 0), 40), family))
    assert named(predictor, sites_with(column, (2, 2, 2), 40), family) is None


@pytest.mark.parametrize("others", [1, census.ENOUGH - 1, census.ENOUGH, 3 * census.ENOUGH])
def test_unusual_rows_are_counted_alike_at_the_top_of_a_table_and_at_its_end(others):
    column = torch.cat([torch.zeros(others), torch.ones(5 * census.ENOUGH)])
    counted = census.Unusual.among([column, column.flip(0)])
    assert counted.rows.tolist() == [min(others, census.ENOUGH)] * 2
    assert counted.sites.tolist() == [int(others < census.ENOUGH)] * 2
    assert counted.bits[0].equal(counted.bits[1])


def test_the_rule_sets_the_count():
    sites = sites_with(one_hot, (3, 3, 3))
    assert named(dummies, sites, min_cell=9) is None
    assert_every_site_names_x(named(dummies, sites, min_cell=10))


def test_a_predictor_that_saturates_the_link_hides_nothing():
    sites = sites_with(one_hot, (0, 1, 0))
    for site in sites.values():
        site["age"] *= 1e5
    assert_every_site_names_x(named(dummies, sites, logistic))


def test_rows_taken_in_stretches_give_the_same_verdict(monkeypatch):
    monkeypatch.setattr(census, "STRETCH", 1)
    assert_every_site_names_x(named(dummies, sites_with(one_hot, (0, 4, 0), 700)))
    assert named(dummies, sites_with(one_hot, (0, 5, 0), 700)) is None


def test_sites_that_lack_levels_agree_with_the_pooled_table():
    """The truth is the count of each level over all sites."""
    rng = np.random.default_rng(0)
    verdicts = []
    for _ in range(60):
        table = rng.choice([0, 1, 2, 25], (3, 4), p=[0.35, 0.15, 0.1, 0.4])
        table[range(3), rng.integers(4, size=3)] = 25
        sites = {}
        for number, counts in enumerate(table):
            x = np.eye(4)[np.repeat(range(4), counts)][:, 1:]
            age, y = rng.normal(size=(2, len(x)))
            sites[str(number)] = {"age": age, "x": x, "y": y}
        pooled = table.sum(0)
        is_rare = bool(((pooled > 0) & (pooled < 5)).any())
        assert (named(dummies, sites) is not None) == is_rare, table
        verdicts.append(is_rare)
    assert 15 < sum(verdicts) < 45


def test_a_column_that_is_constant_within_sites_passes_with_a_stray_row():
    sites = sites_with(lambda rare, rng: 1.0 * rare, (1, ROWS, 0))
    assert named(trait, sites) is None


def test_a_trait_counts_only_in_rows_that_no_mask_hides():
    def model(age, x, y):
        mean = trait(age, x)
        with pyro.poutine.mask(mask=~y.isnan()):
            logistic(mean, y.nan_to_num())

    sites = sites_with(lambda rare, rng: 1.0 * rare, (0, 40, 0))
    sites["0"]["y"][:2] = np.nan
    assert rare_names(model, sites) is None
    sites["1"]["y"][sites["1"]["x"].nonzero()[0][1:]] = np.nan
    assert_every_site_names_x(rare_names(model, sites))


def test_a_rare_column_that_the_model_ignores_passes():
    sites = sites_with(lambda rare, rng: np.c_[rng.normal(size=ROWS), rare], (0, 1, 0))
    assert named(lambda age, x: trait(age, x[:, 0]), sites) is None


@pytest.mark.parametrize("use", ["exposure", "offset", "weight", "known error"])
def test_a_few_unusual_rows_pass_where_no_coefficient_sets_them_apart(use):
    def model(age, x, y):
        b = slopes(2)
        mean = b[0] + b[1] * age / 100
        fn = {
            "exposure": dist.Poisson(x * mean.exp()),
            "offset": dist.Bernoulli(logits=mean + x.log()),
            "weight": dist.Normal(mean, 1.0),
            "known error": dist.Normal(mean, x),
        }[use]
        with pyro.plate("rows", len(y)), pyro.poutine.scale(scale=x if use == "weight" else 1.0):
            pyro.sample("y", fn, obs=y)

    assert rare_names(model, sites_with(lambda rare, rng: 1.0 + rare, (0, 1, 1))) is None


def test_a_column_of_a_matrix_goes_by_its_own_name():
    def column(rare, rng):
        return pd.DataFrame({"weight": rng.normal(size=ROWS), "dialysis": 1.0 * rare})

    assert named(dummies, sites_with(column, (0, 1, 0))) == [["dialysis"]] * 3


def test_a_trait_is_found_through_a_local_slope():
    def model(age, x, y):
        b = slopes(3)
        own = pyro.sample("own", dist.Normal(b[2], 1.0))
        linear(b[0] + b[1] * age + own * (x > 90), y)

    column = WAYS["threshold"][1]
    assert_every_site_names_x(rare_names(model, sites_with(column, (0, 1, 0)), "own"))
    assert rare_names(model, sites_with(column, (2, 2, 2)), "own") is None


def event(age, x, y):
    logistic(slopes(1)[0] * age, x)


def event_from_threshold(age, x, y):
    logistic(slopes(1)[0] * age, (x > 90).double())


def ordinal(age, x, y):
    cuts = slopes(3).exp().cumsum(0)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.OrderedLogistic(age / 100, cuts), obs=x)


def hazard(age, x, y):
    log_rate = slopes(1)[0] * age / 100
    with pyro.plate("rows", len(x)):
        pyro.factor("y", x * log_rate - log_rate.exp())


def censored(age, x, y):
    rate = (slopes(1)[0] * age / 100).exp()
    with pyro.plate("rows", len(x)):
        with pyro.poutine.mask(mask=x > 90):
            pyro.sample("y", dist.Exponential(rate), obs=x)
        with pyro.poutine.mask(mask=x <= 90):
            pyro.factor("survived", -rate * x)


def picked(age, x, y):
    b = slopes(2)
    pyro.sample("others", dist.Normal(b[0] + b[1] * age[x <= 90], 1.0).to_event(1), obs=y[x <= 90])
    pyro.sample("y", dist.Normal(b[0] + b[1] * age[x > 90], 2.0).to_event(1), obs=y[x > 90])


@pytest.mark.parametrize(
    ("model", "way", "name"),
    [
        (event, "trait", "x"),
        (event, "complement", "x"),
        (event_from_threshold, "threshold", "y"),
        (ordinal, "level of an index", "y"),
        (hazard, "trait", "x"),
        (censored, "threshold", "y"),
        (picked, "threshold", "y"),
    ],
)
def test_a_rare_outcome_is_found(model, way, name):
    column = WAYS[way][1]
    assert all(name in own for own in rare_names(model, sites_with(column, (1, 1, 1))))
    assert rare_names(model, sites_with(column, (2, 2, 2))) is None


def test_the_counts_are_the_same_whatever_else_is_true_of_the_rare_patient(monkeypatch):
    totals = []
    monkeypatch.setattr(census.Questionnaire, "rare_cells", lambda _, t, m: totals.append(t))
    for age, dose, y in ((31.0, 2.0, 0.0), (88.0, 70.0, 1.0)):
        sites = sites_with(lambda rare, rng, dose=dose: dose * rare, (0, 1, 0))
        own = sites["1"]
        own["age"][own["x"] > 0], own["y"][own["x"] > 0] = age, y
        named(with_own_slope, sites, logistic)
    assert repr(totals[0]) == repr(totals[1])
