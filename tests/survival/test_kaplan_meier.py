"""`kaplan_meier` in one process gives what statsmodels gives on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.duration.survfunc import SurvfuncRight, survdiff
from survival_tools import pregnancies, stays

import pyrofed


@pytest.mark.parametrize("entry", [None, "entry"])
def test_curves_and_their_test_are_those_of_the_pooled_rows(entry):
    table = stays().assign(kind=lambda t: t["urgent"] + 2 * t["emergency"])
    curves = pyrofed.kaplan_meier(table.groupby("hospital"), "days", "died", "kind", entry=entry)
    for kind, rows in table.groupby("kind"):
        expected = SurvfuncRight(rows["days"], rows["died"], entry=entry and rows[entry])
        actual = curves.table.loc[kind].query("events > 0")
        # Whole days lie on the grid, so only rounding error is left.
        np.testing.assert_allclose(actual.index, expected.surv_times)
        np.testing.assert_allclose(actual["survival"], expected.surv_prob, atol=1e-12)
        np.testing.assert_array_equal(actual["at_risk"], expected.n_risk)
        assert curves.groups.loc[kind, "median"] == expected.quantile(0.5)
    late = {"entry": table[entry]} if entry else {}
    statistic, p = survdiff(table["days"], table["died"], table["kind"], **late)
    assert curves.log_rank == pytest.approx((statistic, 2, p), rel=1e-6)


def test_the_band_is_scipys_on_the_log_log_scale():
    table = pregnancies()
    curve = pyrofed.kaplan_meier(table.groupby("hospital"), "days", "ended", prob=0.9)
    pooled = stats.ecdf(stats.CensoredData.right_censored(table["days"], table["ended"] == 0)).sf
    days = [150, 200, 240.5, 259]
    band = pooled.confidence_interval(0.9, method="log-log")
    expected = [part.evaluate(days) for part in (pooled, band.low, band.high)]
    np.testing.assert_allclose(curve.at(days).T, expected, rtol=1e-9)
    assert curve.log_rank is None
    assert curve.at([0, 260])["survival"].tolist() == pytest.approx([1, np.nan], nan_ok=True)


@pytest.mark.parametrize("unit", [1e-3, 1e4])
def test_times_off_the_grid_in_any_unit_move_the_curve_by_under_two_events(unit):
    rng = np.random.default_rng(0)
    event, censoring = unit * rng.exponential(size=(2, 900))
    table = pd.DataFrame({"t": np.minimum(event, censoring), "d": event < censoring})
    curve = pyrofed.kaplan_meier([table[:200], table[200:]], "t", "d").table.loc["all"]
    expected = SurvfuncRight(table["t"], table["d"])
    on_grid = np.r_[1, expected.surv_prob][np.searchsorted(expected.surv_times, curve.index)]
    np.testing.assert_allclose(curve["survival"], on_grid, atol=2 / 900)


def test_on_given_times_a_censored_row_counts_for_the_share_that_it_was_followed():
    rows = {"t": [1, 2.5, 10, 12, 20, 30], "d": [1, 0, 0, 1, 0, 1]}
    curve = pyrofed.kaplan_meier([rows], "t", "d", times=[0, 10, 20]).table.loc["all"]
    first = 1 - 1 / 5.25
    assert curve["survival"].tolist() == pytest.approx([first, first * (1 - 1 / 3)])
    assert curve["at_risk"].tolist() == [6, 3]


def test_groups_follow_the_dictionary_or_a_categorical_and_a_client_may_lack_one():
    table = pregnancies().query("hospital != 'NY' or treated == 1")
    plain = pyrofed.kaplan_meier(table.groupby("hospital"), "days", "ended", "treated")
    worded = table.assign(
        arm=table["treated"].map({0: "usual", 1: "scaling"}),
        ended=table["ended"].map({0: "N", 1: "Y"}),
    )
    columns = {"arm": pyrofed.Levels("usual", "scaling"), "ended": pyrofed.Binary("Y", "N")}
    ordered = table.assign(arm=pd.Categorical(worded["arm"], ["usual", "scaling"]))
    for rows, dictionary in ((worded, columns), (ordered, None)):
        clients = rows.groupby("hospital")
        curves = pyrofed.kaplan_meier(clients, "days", "ended", "arm", columns=dictionary)
        assert list(curves.groups.index) == ["usual", "scaling"]
        np.testing.assert_allclose(curves.table, plain.table)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"d": [1, 2, 1]}, "1 for an event"),
        ({"d": ["Y", "N", "Y"]}, "'d' of client 'A' must hold numbers"),
        ({"t": [1, -1, 2]}, "negative"),
        ({"t": [1, None, 2]}, "'t' of client 'A' has missing values"),
        ({"g": ["a", None, "b"]}, "'g' of client 'A' has missing values"),
        ({"e": [0, 2, 0]}, "'e' is not before 't'"),
        ({"g": [1, 2]}, "differ in length"),
    ],
)
def test_bad_rows_are_refused_by_their_column(change, message):
    rows = {"t": [1, 2, 3], "d": [1, 0, 1], "g": [0, 1, 1], "e": [0, 0, 0]} | change
    with pytest.raises(pyrofed.DataError, match=message):
        pyrofed.kaplan_meier({"A": rows}, "t", "d", "g", entry="e")


def test_the_figure_has_the_numbers_at_risk_below_its_ticks():
    table = pregnancies()
    curves = pyrofed.kaplan_meier(table.groupby("hospital"), "days", "ended", "treated")
    label = curves.plot().child_axes[0].xaxis.get_major_formatter()
    for day in (0, 150, 250):
        expected = (table["days"] >= day).groupby(table["treated"]).sum()
        assert label(day).split() == list(map(str, expected))


def test_the_figure_draws_each_group_in_steps_from_one():
    curves = pyrofed.kaplan_meier(pregnancies().groupby("hospital"), "days", "ended", "treated")
    for line, group in zip(curves.plot().lines, (0, 1), strict=True):
        assert line.get_drawstyle() == "steps-post"
        np.testing.assert_allclose(line.get_ydata(), [1, *curves.table.loc[group, "survival"]])
