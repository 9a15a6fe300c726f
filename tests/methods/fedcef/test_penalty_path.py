"""`penalty_path` against scikit-learn on the same folds, and against plain fits."""

import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from sklearn.linear_model import LassoCV, LogisticRegressionCV, lasso_path
from sklearn.model_selection import PredefinedSplit
from sparse_tools import Regression, dealt, estimate, randn

import pyrofed
from pyrofed.methods.fedcef.path import descent

SIZES = (60, 39, 21)
ROWS = sum(SIZES)
LABELS = torch.arange(ROWS) % 3
FOLDS = list(LABELS.split(SIZES))
#: Fits are this many standard errors from their modes, and standard errors here are below 1.
EXACT = 1e-6


def path_of(model, clients, **options):
    return pyrofed.penalty_path(model, clients, progress=False, **options)


def lasso_cv(problem, strengths, labels):
    alphas = np.array(strengths) / ROWS
    split = PredefinedSplit(labels.tolist())
    return LassoCV(alphas=alphas, cv=split, tol=1e-13, max_iter=10**5).fit(problem.x, problem.y)


@pytest.fixture(scope="module")
def lasso():
    problem = Regression(dim=12, sizes=SIZES, weight=1.0)
    return problem, path_of(
        problem.model, problem.clients, strengths=12, folds=FOLDS, tolerance=EXACT
    )


def test_the_path_is_scikit_learns_and_starts_where_the_first_entry_would_move(lasso):
    problem, path = lasso
    x, y = (t.numpy() - t.numpy().mean(0) for t in (problem.x, problem.y))
    strengths = path.table.index.to_numpy()
    assert strengths[0] == pytest.approx(1.01 * abs(x.T @ y).max(), rel=1e-5)
    _, expected, _ = lasso_path(x, y, alphas=strengths / ROWS, tol=1e-13, max_iter=10**5)
    np.testing.assert_allclose(path.values["beta"], expected.T, atol=10 * EXACT)
    assert path.table["nonzero"].tolist() == (abs(expected) > 10 * EXACT).sum(0).tolist()


def test_losses_errors_and_choices_are_those_of_lasso_cv(lasso):
    problem, path = lasso
    table = path.table
    peer = lasso_cv(problem, table.index, LABELS)
    losses = (peer.mse_path_ + math.log(2 * math.pi)) / 2
    mean, error = losses.mean(1), losses.std(1, ddof=1) / math.sqrt(3)
    np.testing.assert_allclose(table[["loss", "se"]].T, [mean, error], atol=10 * EXACT)
    assert path.best == pytest.approx(peer.alpha_ * ROWS)
    assert path.one_se == table.index[mean <= mean.min() + error[mean.argmin()]][0] > path.best
    np.testing.assert_allclose(path.estimate.values["beta"], peer.coef_, atol=10 * EXACT)
    assert path.at(float(f"{path.one_se:.3g}")) is path.at(path.one_se)
    with pytest.raises(pyrofed.SettingsError, match="no strength 1000"):
        path.at(1000)


def test_fits_share_their_exchanges(lasso):
    problem, path = lasso
    alone = len(problem.fit(pyrofed.FedCEF(None, tolerance=EXACT)).history)
    fits = 4 * len(path.table)
    assert len(path.history) < alone * fits / 5


def test_an_estimate_saves_and_the_plots_show_the_table(lasso, tmp_path):
    problem, path = lasso
    path.estimate.save(tmp_path / "best")
    loaded = pyrofed.load(tmp_path / "best", problem.model)
    assert loaded.values["beta"].equal(path.estimate.values["beta"])
    pyplot = pytest.importorskip("matplotlib.pyplot")
    dots = pyrofed.plots.cross_validation(path).lines[0].get_xydata()
    np.testing.assert_array_equal(dots, path.table["loss"].reset_index())
    lines = {line.get_label(): line for line in pyrofed.plots.coefficient_paths(path).lines}
    np.testing.assert_array_equal(lines["beta[1]"].get_ydata(), path.values["beta"][:, 1])
    assert lines["best"].get_xdata()[0] == path.best
    assert f"{path.best:.4g}" in repr(path) and "<table" in path._repr_html_()
    pyplot.close("all")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_compressed_logistic_path_scores_as_logistic_regression_cv():
    problem = Regression("bernoulli", dim=40, sizes=SIZES, weight=1.0)
    strengths = np.array([12.0, 6.0, 3.0, 1.5])
    options = {"folds": FOLDS, "compressor": pyrofed.TopK(0.1), "tolerance": EXACT}
    path = path_of(problem.model, problem.clients, strengths=strengths, **options)
    # Its C is not scaled to a fold's rows. A large intercept column is all but unpenalised.
    peer = LogisticRegressionCV(
        Cs=1 / (strengths * 2 / 3),
        cv=PredefinedSplit(LABELS.tolist()),
        l1_ratios=(1,),
        solver="liblinear",
        intercept_scaling=1e4,
        scoring="neg_log_loss",
        tol=1e-9,
        max_iter=10**4,
    ).fit(problem.x, problem.y)
    expected = -np.squeeze(peer.scores_[1]).mean(0)
    np.testing.assert_allclose(path.table["loss"], expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore:This fit may need")
@pytest.mark.parametrize("memory", [None, "1e-7"])
def test_whole_clients_are_held_out_in_one_group_or_several(memory, monkeypatch):
    if memory:
        monkeypatch.setenv("PYROFED_MEMORY_GB", memory)
    problem = Regression(dim=6, sizes=SIZES, weight=1.0)
    path = path_of(problem.model, problem.clients, strengths=[9], folds="clients", tolerance=EXACT)
    peer = lasso_cv(problem, [9], np.repeat(range(3), SIZES))
    expected = (np.average(peer.mse_path_, weights=SIZES) + math.log(2 * math.pi)) / 2
    assert path.table["loss"].item() == pytest.approx(expected, abs=10 * EXACT)


@pytest.mark.parametrize("prior", [dist.HalfNormal(1e8), dist.Uniform(0.0, 1e4)])
def test_a_noise_scale_leaves_the_lasso_path_as_it_is_and_is_then_estimated(prior):
    """With more predictors than rows, the joint density has no mode at the weaker strengths."""
    problem = Regression(dim=130, sizes=SIZES)
    problem.y = 1000 * problem.y

    def model(x, y):
        level = pyro.param("level", torch.zeros(()))
        sigma = pyro.sample("sigma", prior)
        beta = pyro.sample("beta", dist.Laplace(0.0, 1.0).expand([130]).to_event())
        pyro.sample("y", dist.Normal(level + x @ beta, sigma).to_event(), obs=y)

    clients = dealt(SIZES, x=problem.x, y=problem.y)
    path = path_of(model, clients, strengths=8, folds=FOLDS, tolerance=EXACT)
    peer = lasso_cv(problem, path.table.index, LABELS)
    assert path.best == pytest.approx(peer.alpha_ * ROWS)
    values = path.estimate.values
    np.testing.assert_allclose(values["beta"], peer.coef_, atol=1000 * 10 * EXACT)
    residuals = problem.y.numpy() - peer.predict(problem.x)
    # The search for it ends on a grid with steps of 2e-5.
    assert float(values["sigma"]) == pytest.approx(np.sqrt(np.mean(residuals**2)), rel=2e-5)


@pytest.mark.parametrize(
    "penalty",
    [
        lambda weight: pyrofed.GroupLasso(weight, torch.arange(6).view(2, 3) // 2),
        lambda weight: [pyrofed.ElasticNet(weight, weight / 2), pyrofed.Box(-0.1, 0.4)],
        pyrofed.NuclearNorm,
    ],
)
def test_other_penalties_give_what_a_plain_fit_does(penalty):
    problem = Regression(dim=6, sizes=SIZES)

    def model(x, y):
        beta = pyro.param("beta", torch.zeros(2, 3)).flatten(-2)
        level = pyro.sample("level", dist.Normal(0.0, 3.0))
        pyro.sample("y", dist.Normal(level + x @ beta, 1.0).to_event(), obs=y)

    def plain(strength):
        method = pyrofed.FedCEF(None, penalties={"beta": penalty(strength)})
        return estimate(model, problem.clients, method).values["beta"]

    options = {"penalties": {"beta": penalty(1.0)}, "tolerance": EXACT}
    path = path_of(model, problem.clients, strengths=4, folds=2, **options)
    first, *_, last = path.table.index
    assert not plain(0.991 * first).any() and plain(0.989 * first).any()
    torch.testing.assert_close(path.values["beta"][-1], plain(last), atol=10 * EXACT, rtol=0)


def test_held_out_rows_are_scored_given_their_clients_own_effect():
    problem = Regression(dim=3, sizes=SIZES)

    def model(x, y):
        beta = pyro.sample("beta", dist.Laplace(0.0, 1.0).expand([3]).to_event())
        effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(effect + x @ beta, 1.0), obs=y)

    path = path_of(model, problem.clients, strengths=[1e6], folds=FOLDS, local="effect")

    def log_density(y):
        covariance = torch.eye(len(y), dtype=y.dtype) + 1
        return dist.MultivariateNormal(torch.zeros_like(y), covariance).log_prob(y)

    pairs = zip(problem.y.split(SIZES), FOLDS, strict=True)
    total = sum(log_density(y[own != f]) - log_density(y) for y, own in pairs for f in range(3))
    # The integrals are Gaussian, and so are exact.
    assert path.table["loss"].item() == pytest.approx(float(total) / ROWS, abs=1e-8)


def test_a_formula_gets_a_lasso_that_no_unit_changes():
    x = randn(ROWS, 3, seed=0).numpy()
    table = pd.DataFrame(x, columns=[*"abc"]).assign(client=np.repeat(range(3), SIZES))
    table["y"] = 5 + 2 * table["a"] + randn(ROWS, seed=1).numpy()
    paths = [
        path_of(pyrofed.formula("y ~ a + b + c"), rows.groupby("client"), strengths=4, folds=2)
        for rows in (table, table.assign(a=table["a"] * 1000))
    ]
    assert paths[0].penalised == [*"abc"] and paths[0].values["a"][0] == 0
    assert paths[0].table["nonzero"].tolist()[:2] == [0, 1]
    # Within the default tolerance, of a standard error of 0.1.
    torch.testing.assert_close(paths[0].values["a"], 1000 * paths[1].values["a"], atol=1e-3, rtol=0)


def test_the_seed_sets_the_folds():
    problem = Regression(dim=4, sizes=(30, 20, 1))
    losses = [
        path_of(problem.model, problem.clients, strengths=[1], folds=2, seed=seed)
        .table["loss"]
        .item()
        for seed in (0, 0, 1)
    ]
    assert losses[0] == losses[1] != losses[2]


def test_a_fit_that_fails_ends_the_path_and_says_so(monkeypatch):
    problem = Regression(dim=6, sizes=SIZES, weight=1.0)
    fails = property(lambda lane: "it broke" if lane.place == 2 else None)
    monkeypatch.setattr(descent.Lane, "failure", fails)
    with pytest.warns(pyrofed.ConvergenceWarning, match="strength 10: it broke"):
        path = path_of(problem.model, problem.clients, strengths=[80, 40, 10, 5], folds=2)
    assert path.table.index.tolist() == [80, 40]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "from 2 to 100 folds"),
        ({"folds": 100}, "has no rows"),
        ({"folds": "rows"}, "must be a number"),
        ({"folds": [0, 1]}, "must be a number"),
        ({"folds": [0, 0.5, 1]}, "client '1' are not"),
        ({"folds": [0, 1, [0, 1]]}, "2 entries for client '2'"),
        ({"strengths": [1, -1]}, "positive numbers"),
        ({"strengths": 0.5}, "positive numbers"),
        ({"coupled_rows": True}, "cannot be dealt at random"),
        ({"penalties": None}, "Nothing is penalised"),
        ({"penalties": {"beta": pyrofed.ElasticNet(0, 1)}}, "Give the `strengths`"),
    ],
)
def test_bad_settings_are_refused_by_name(options, message):
    def model(x, y):
        beta = pyro.param("beta", torch.zeros(2))
        pyro.sample("y", dist.Normal(x @ beta, 1.0).to_event(), obs=y)

    clients = Regression(dim=2, sizes=(5, 4, 3)).clients
    with pytest.raises(ValueError, match=message):
        path_of(model, clients, **{"penalties": {"beta": pyrofed.L1(1)}, "folds": 2} | options)


def test_a_study_is_refused_before_anything_is_sent(tmp_path):
    columns = {"y": pyrofed.Binary(yes="Y", no="N"), "a": pyrofed.Number(0, 1)}
    model = pyrofed.formula("y ~ a", family="bernoulli", columns=columns)
    study = pyrofed.Study.create(tmp_path / "study", model, [*"abc"], timeout=0)
    with pytest.raises(pyrofed.SettingsError, match="each fold's own sums"):
        path_of(study.model, study)
