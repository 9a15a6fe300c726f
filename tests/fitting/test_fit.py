"""How a fit starts, reports and ends."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import fit, logistic, logistic_data, split
from pyro.distributions import constraints

import pyrofed
from pyrofed import BayesADMM

CLIENTS = split(logistic_data(), (20, 60, 120))


def test_the_history_has_every_exchange():
    history = fit(logistic, CLIENTS).history
    assert list(history["stage"].unique()) == ["set-up", "round", "correction"]
    assert (history[["bytes_up", "bytes_down", "seconds"]] > 0).all(axis=None)


def test_the_same_seed_gives_the_same_result():
    first, again, other = (
        fit(logistic, CLIENTS, seed=seed).sample(5)["beta"] for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_budget_of_rounds_gives_an_honest_result():
    found = fit(logistic, CLIENTS, rounds=1)
    assert (found.rounds, found.converged, found.approximate) == (1, False, True)
    assert "Not converged" in repr(found)
    with pytest.raises(pyrofed.SettingsError, match="log evidence"):
        _ = found.log_evidence


def test_an_improper_posterior_raises_with_the_last_result():
    def model(y):
        mu = pyro.sample("mu", dist.ImproperUniform(constraints.real, (), ()))
        pyro.sample("untouched", dist.ImproperUniform(constraints.real, (), ()))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    with pytest.raises(pyrofed.ConvergenceError, match="'untouched'") as caught:
        fit(model, [{"y": torch.ones(3)}])
    assert not caught.value.result.converged


def test_a_penalty_that_breaks_down_is_named():
    clients = split(logistic_data(rows=200), (1, 1, 1, 1, 196))
    with pytest.raises(pyrofed.ConvergenceError, match="rho"):
        fit(logistic, clients, method=BayesADMM(rho=0.01, damping=2.5))


def test_ctrl_c_keeps_the_work_so_far():
    def interrupt(result):
        if result.rounds == 2:
            raise KeyboardInterrupt

    with pytest.warns(pyrofed.ConvergenceWarning, match="interrupted"):
        found = fit(logistic, CLIENTS, callback=interrupt)
    assert torch.equal(found.gaussian.loc, fit(logistic, CLIENTS, rounds=2).gaussian.loc)
    assert torch.get_default_dtype() == torch.float32


def test_a_callback_adds_to_the_history_under_the_users_defaults():
    found = fit(
        logistic, CLIENTS, callback=lambda r: {"bits": torch.finfo(torch.zeros(1).dtype).bits}
    )
    assert set(found.history.query("stage == 'round'")["bits"]) == {32}


def test_a_callback_cannot_overwrite_the_column_that_counts_the_rounds():
    with pytest.raises(pyrofed.SettingsError, match="named 'stage'"):
        fit(logistic, CLIENTS, rounds=2, callback=lambda result: {"stage": 1})


def test_the_progress_bar_shows_only_when_asked(capsys):
    fit(logistic, CLIENTS)
    assert capsys.readouterr().err == ""
    pyrofed.fit(logistic, CLIENTS)
    assert "exchange" in capsys.readouterr().err


@pytest.mark.parametrize("guide", ["diagonal", "isotropic"])
def test_a_summary_without_correlations_says_so(guide):
    found = fit(logistic, CLIENTS, method=BayesADMM(guide))
    for text in (
        repr(found),
        found._repr_html_(),
        str(found.summary()),
        str(found.summary().round(2)),
    ):
        assert "ignore correlation" in text
    assert "ignore correlation" not in repr(fit(logistic, CLIENTS))


def test_names_stay_text_in_a_notebook():
    def model(y):
        mu = pyro.sample("<b>mu", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    assert "&lt;b&gt;mu" in fit(model, [{"y": 1.0}])._repr_html_()


def test_draws_come_in_the_type_of_the_data():
    single = {name: {k: v.float() for k, v in data.items()} for name, data in CLIENTS.items()}
    assert fit(logistic, single).sample(2)["beta"].dtype == torch.float32
    assert fit(logistic, CLIENTS).sample(2)["beta"].dtype == torch.float64


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: BayesADMM(guide="ful"), "guide"),
        (lambda: BayesADMM(rho=0), "rho"),
        (lambda: BayesADMM(damping=0.5), "give `rho`"),
        (lambda: fit(logistic, CLIENTS, method=BayesADMM), "method"),
        (lambda: fit(logistic, CLIENTS, rounds=0), "rounds"),
        (lambda: fit(logistic, CLIENTS, seed=0.5), "seed"),
        (
            lambda: fit(logistic, [logistic_data(2, 6145)], method=BayesADMM("full")),
            "at most 6,144",
        ),
    ],
)
def test_bad_settings_are_named(call, cause):
    with pytest.raises(pyrofed.SettingsError, match=cause):
        call()
