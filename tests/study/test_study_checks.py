"""`compare`, `stack`, `check`, `score` and `influence` take a study, under its rules."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from plan_tools import HEAD, PlanTrial, hospitals
from problems import fit

import pyrofed
from pyrofed import Rules, SiteError
from pyrofed.model.runs.scope import isolated
from pyrofed.results.checks.leave_one_out import ClientScores
from pyrofed.results.checks.requests import _bin_ends
from pyrofed.results.checks.stacking import MixtureFigures, best_weights, trial_weights

PLAN = 'follow_up = ["compare", "check", "score", "influence"]\n' + HEAD.replace(
    "[columns]", "[columns]\nvisits = {low = 0, high = 50, whole = true}"
)
PLAN += """
[analyses.levels]
formula = "died ~ arm + sex + (1 | client)"

[analyses.counts]
formula = "visits ~ age"
family = "poisson"
"""
ALL = {"questions": [*Rules().questions, "influence"]}


def with_visits():
    """Two patients in all have none."""
    data = hospitals()
    for seed, rows in enumerate(data.values()):
        rows["visits"] = 1 + np.random.default_rng(seed).poisson(3, len(rows))
    data["Lyon"].loc[:1, "visits"] = 0
    return data


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    return PlanTrial.create(tmp_path_factory.mktemp("checks"), PLAN, with_visits(), **ALL)


@pytest.fixture(scope="module")
def study(trial):
    return trial.direct()


@pytest.fixture(scope="module")
def fits(trial):
    """They were fitted elsewhere, so the study has only to recognise their models."""
    return {name: fit(model, trial.data) for name, model in trial.study.plan.models.items()}


def test_a_comparison_takes_one_exchange_and_is_that_of_one_process(trial, study, fits):
    narrow = fits["primary"].with_prior({"age": "Normal(0.03, 0.01)"})
    posteriors = {"primary": fits["primary"], "levels": fits["levels"], "narrow": narrow}
    actual, expected = (pyrofed.compare(posteriors, c) for c in (study, trial.data))
    assert trial.exchanges == 3
    # Integrals over local sites may err by 0.05 nats in all, and each site picks its own rule.
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("models", [2, 3, 6])
@pytest.mark.parametrize("spread", [0.05, 0.3, 1.0])
def test_weights_from_the_fixed_trials_are_nearly_the_best(models, spread):
    with isolated(seed=models):
        scores = spread * (torch.randn(models, 600) + 0.1 * torch.randn(models, 1))
        table = torch.stack([scores, scores, 0 * scores, 1 + 0 * scores], 2)
        rows = ClientScores("", list(table))
        best = best_weights(lambda weights: rows.mixture(weights)[1:], models)
        figures = zip(*map(rows.mixture, trial_weights(models)), strict=True)
        near = MixtureFigures(*map(torch.stack, figures)).best_weights()
    # The sampling error of a weight is 0.05 or more here, and that of a score several nats.
    assert (near - best).abs().max() < 0.03
    assert rows.mixture(best)[0] - rows.mixture(near)[0] < 0.2


def test_a_check_has_the_real_figures_and_the_sites_own_noise(trial, study, fits, tmp_path):
    actual, expected = (fits["levels"].check(c) for c in (study, trial.data))
    assert actual["observed"].tolist() == pytest.approx(expected["observed"].tolist())
    # Each is a share of 1,000 replicates, with a standard error of 0.016.
    assert (actual["p_value"] - expected["p_value"]).abs().max() < 0.1
    assert fits["levels"].check(study).equals(actual)
    other = PlanTrial.create(tmp_path, PLAN, with_visits(), **ALL).direct()
    assert not fits["levels"].check(other).equals(actual)


def test_a_check_withholds_a_small_count_of_zeros(trial, study, fits):
    actual, expected = (fits["counts"].check(c) for c in (study, trial.data))
    assert actual.loc["zeros", ["observed", "p_value"]].isna().all()
    assert actual.loc["sd", "observed"] == pytest.approx(expected.loc["sd", "observed"])
    with pytest.raises(pyrofed.SettingsError, match="no Python"):
        fits["counts"].check(study, {"high": lambda y: y > 5})


def test_a_score_joins_the_bins_that_have_few_rows(fits, tmp_path):
    trial = PlanTrial.create(tmp_path, 'follow_up = ["score"]\n' + HEAD, min_cell=15)
    actual, expected = (fits["primary"].score(c) for c in (trial.direct(), trial.data))
    for name in ("log_density", "se", "observations", "accuracy"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name))

    def cells(score):
        deaths = (score.calibration["observed"] * score.calibration["count"]).round()
        return np.r_[deaths, score.calibration["count"] - deaths]

    assert cells(expected).min() < 15 <= cells(actual).min() and cells(actual).sum() == 450
    assert 3 < len(actual.calibration) < len(expected.calibration)


def test_a_stack_and_a_count_are_scored_as_in_one_process(trial, study, fits):
    stacked = pyrofed.Stack(
        {n: fits[n] for n in ("primary", "levels")}, {"primary": 1, "levels": 2}
    )
    for result in (stacked, fits["counts"]):
        actual, expected = (result.score(c, given=c) for c in (study, trial.data))
        # The sites draw their own effects and break their own ties.
        assert actual.log_density == pytest.approx(expected.log_density, abs=0.003)
        assert actual.calibration_error == pytest.approx(expected.calibration_error, abs=0.03)
    assert set(pyrofed.stack(stacked.posteriors, study).weights) == {"primary", "levels"}


@pytest.mark.parametrize("seed", range(20))
def test_no_run_of_bins_has_a_small_count_whatever_two_rules_are(seed):
    cells = torch.tensor(np.random.default_rng(seed).poisson(3, (10, 2)))
    ends = _bin_ends(cells, 5) & _bin_ends(cells, 8)
    runs = cells.cumsum(0)[ends].diff(dim=0, prepend=0 * cells[:1])
    assert ends[-1] and ((runs == 0) | (runs >= 8)).all()


def test_influence_leaves_only_with_each_sites_consent(trial, study, fits, tmp_path):
    pd.testing.assert_frame_equal(*(fits["primary"].influence(c) for c in (study, trial.data)))
    model = trial.study.plan.models["primary"]
    data = hospitals()
    one = pyrofed.Study.create(tmp_path / "study", model, data, timeout=0)
    with pytest.raises(SiteError, match="question-not-allowed"):
        fits["primary"].influence(PlanTrial(tmp_path, one, data).direct())


def test_draws_that_do_not_fit_the_rows_are_refused(fits, tmp_path):
    fitted = fits["primary"]._record
    steep = replace(fitted.gaussian, loc=1e4 * fitted.gaussian.loc)
    absurd = pyrofed.Posterior(
        fits["primary"]._prior, replace(fitted, gaussian=steep, corrected=None)
    )
    study = PlanTrial.create(tmp_path, PLAN, with_visits(), **ALL).direct()
    with pytest.raises(SiteError, match="far-points"):
        absurd.score(study, draws=10)
