"""Plots show the figures that they claim to."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from problems import fit
from stored_model import OPTIONS, clients, model

import pyrofed
from pyrofed import plots


@pytest.fixture(scope="module")
def posterior():
    return fit(model, clients(), **OPTIONS)


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.draw_without_rendering()


def test_convergence_and_traffic_show_the_history(posterior, ax):
    history = posterior.history
    np.testing.assert_allclose(
        plots.convergence(posterior, ax).lines[0].get_ydata(), history["remaining"].dropna()
    )
    heights = [bar.get_height() for bar in plots.traffic(posterior, ax).patches]
    assert sum(heights) * 1000 == pytest.approx(history[["bytes_up", "bytes_down"]].sum().sum())


def test_progress_shows_a_callbacks_figures_against_the_bytes_sent(ax):
    result = fit(model, clients(), **OPTIONS, callback=lambda r: {"twice": 2 * r.rounds})
    (line,) = plots.progress(result, "twice", "bytes", ax).lines
    assert list(line.get_ydata()) == list(range(2, 2 * result.rounds + 1, 2))
    before_correction = result.history.query("stage != 'correction'")
    assert line.get_xdata()[-1] == before_correction[["bytes_up", "bytes_down"]].sum().sum()
    with pytest.raises(pyrofed.SettingsError, match="'thrice'"):
        plots.progress(result, "thrice", ax=ax)


def test_a_forest_shows_the_medians(posterior, ax):
    plots.forest({"_one": posterior, "two": posterior}, ax=ax)
    row = [label.get_text() for label in ax.get_yticklabels()].index("tau")
    assert ax.lines[0].get_xdata()[row] == pytest.approx(posterior.summary(1e-9).loc["tau", "50%"])
    assert len(ax.get_legend().texts) == 2
    with pytest.raises(pyrofed.SettingsError, match="'tua'"):
        plots.forest(posterior, "tua", ax)


def test_a_forest_of_one_scalar_gives_each_posterior_or_set_of_draws_a_row(posterior, ax):
    plots.forest({"ours": posterior, r"$\bad$": {"tau": np.arange(101.0)}}, "tau", ax)
    assert ax.lines[0].get_xdata()[1] == 50
    assert [label.get_text() for label in ax.get_yticklabels()] == ["ours", r"\$\bad\$"]


def test_site_effects_are_in_order_and_names_stay_text(posterior, ax):
    named = {rf"$\bad{name}$": data for name, data in reversed(clients().items())}
    plots.site_effects(posterior, named, "effect", ax=ax)
    assert (np.diff(ax.lines[0].get_xdata()) > 0).all()
    assert "c3" in ax.get_yticklabels()[-1].get_text()


def test_a_band_follows_the_predictive_mean_in_the_order_of_x(posterior, ax):
    data = {"x": torch.tensor([1.0, -1.0, 0.0])}
    plots.predictive_band(posterior, data, "x", ax=ax)
    np.testing.assert_allclose(
        ax.lines[0].get_ydata(), posterior.predict(data)["y"].mean(0)[[1, 2, 0]]
    )


def test_calibration_shows_the_scores_table(posterior, ax):
    score = posterior.score(clients())
    np.testing.assert_allclose(
        plots.calibration(score, ax).lines[1].get_ydata().astype(float),
        score.calibration["observed"],
    )


def test_a_forest_of_ratios_has_the_coefficients_at_the_width_asked_for(posterior, ax):
    plots.forest(posterior, prob=0.95, exp=True, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["slope"]
    ends = posterior.summary(0.95, exp=True).loc["slope", ["2.5%", "97.5%"]]
    np.testing.assert_allclose(ax.collections[0].get_segments()[0][:, 0], ends, 1e-6)
    assert ax.get_xscale() == "log" and "50% and 95%" in ax.get_xlabel()
    (figures,) = ax.child_axes[0].get_yticklabels()
    assert figures.get_text().endswith("({:.2f} to {:.2f})".format(*ends))
    with pytest.raises(pyrofed.SettingsError, match="`prob`"):
        plots.forest(posterior, prob=95, ax=ax)


def test_a_forest_takes_single_rows(ax):
    draws = {"b": np.arange(303.0).reshape(101, 3)}
    plots.forest({"": draws}, ["b[2]", "b[0]"], ax)
    assert list(ax.lines[0].get_xdata()) == [152, 150]


def test_a_curve_has_its_median_and_bands_in_the_order_of_x(ax):
    draws = np.arange(101.0)[:, None] * [2, 1]
    plots.curve([7, 5], {"a": draws}, ax, prob=0.8)
    assert ax.lines[0].get_xydata().tolist() == [[5, 50], [7, 100]]
    assert set(ax.collections[1].get_paths()[0].vertices[:, 1].round()) == {10, 90, 20, 180}
