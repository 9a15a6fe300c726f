"""A study gives what the same clients give in one process."""

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from study_tools import COMPRESSED, LASSO, NAMES, Trial, assert_same_posterior, by_hand, tables

import pyrofed
from pyrofed import baselines
from pyrofed.cli.app import main
from pyrofed.study.protocol.rules import Rules

GENEROUS = Rules(max_exchanges=100, min_sites=1, subsets=True, unmasked=["compressed"])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    trial = Trial.create(tmp_path_factory.mktemp("finished"))
    return trial, by_hand(trial.fit, trial.sites())


def test_a_multilevel_model_by_hand_matches_one_process(finished):
    trial, posterior = finished
    assert posterior.converged and not posterior.approximate
    assert_same_posterior(posterior, trial.in_process())
    assert list(posterior.evaluators) == list(NAMES)


def test_every_exchange_is_in_each_log_and_all_but_the_census_in_the_history(finished):
    trial, posterior = finished
    for number in range(3):
        sent = [entry for entry in trial.log(number) if entry["event"] == "sent"]
        assert len(sent) == len(posterior.history) + 1 <= 15
        assert all((trial.state(number) / e["file"]).stat().st_size == e["bytes"] for e in sent)


def test_a_finished_study_gives_its_result_again_without_any_site(finished):
    trial, posterior = finished
    assert trial.fit().summary().equals(posterior.summary())
    saved = pyrofed.load(trial.study.status().result, trial.study.model)
    assert saved.summary().equals(posterior.summary())


def test_loo_and_describe_match_those_of_the_same_rows_at_hand(tmp_path):
    trial = Trial.create(tmp_path)
    study, sites = pyrofed.Study(tmp_path / "study", timeout=0), trial.sites()
    described = by_hand(lambda: pyrofed.describe(study), sites)
    pooled = pd.concat(tables().values())[["treated", "risk", "y"]]
    assert list(described.index) == list(pooled), "only the model's columns"
    assert described["mean"].to_numpy() == pytest.approx(pooled.mean().to_numpy(), abs=1e-12)
    assert described["sd"].to_numpy() == pytest.approx(pooled.std().to_numpy(), abs=1e-12)
    posterior = trial.fit(trial.direct(sites))
    loo, expected = by_hand(lambda: posterior.loo(study), sites), posterior.loo(tables())
    # The draws are the same. A site alone may choose another rule for its integral.
    assert (loo.elpd, loo.se) == pytest.approx((expected.elpd, expected.se), abs=0.05)
    assert loo.observations == 185


def test_a_question_may_interrupt_a_round_that_some_sites_have_answered(tmp_path, finished):
    trial = Trial.create(tmp_path)
    study, sites = pyrofed.Study(tmp_path / "study", timeout=0), trial.sites()
    for answering in (sites, sites, sites[:2]):
        with pytest.raises(pyrofed.AwaitingSites):
            trial.fit()
        for site in answering:
            site.run(once=True)
    by_hand(lambda: pyrofed.describe(study), sites)
    assert by_hand(trial.fit, sites).summary().equals(finished[1].summary())


MINIBATCH = {"epochs": 2, "batch_size": 16}
METHODS = [
    pyrofed.BayesADMM("diagonal"),
    pyrofed.BayesADMM("isotropic", rho=1.0),
    baselines.PVI(0.5),
    baselines.BregmanADMM(5.0),
    baselines.ADMM(),
    pyrofed.IVONADMM(**MINIBATCH),
    pyrofed.IVONADMM(**MINIBATCH, rho=1.0),
    pyrofed.IVONADMM(**MINIBATCH, participation=0.34),
    baselines.FedAvg(**MINIBATCH),
    baselines.FedProx(**MINIBATCH),
    baselines.FedDyn(**MINIBATCH, participation=0.67),
    # Its first steps blow up, so rounds are undone.
    baselines.FedDyn(**MINIBATCH, participation=0.67, lr=60.0, optimiser="sgd"),
    baselines.FedLap(**MINIBATCH),
    baselines.FedLapCov(**MINIBATCH),
    pyrofed.FedCEF(pyrofed.RandomK(0.5), penalties={"beta": pyrofed.GroupLasso(2.0)}),
    pyrofed.FedCEF(pyrofed.Quantise(), batch_size=16, downlink="dense"),
    pyrofed.FedCEF(pyrofed.Sign(), lr=0.1),
    baselines.UncompressedFedCEF(),
    baselines.FedDA(),
    baselines.FedCanon(),
]


@pytest.mark.filterwarnings("ignore::pyrofed.ConvergenceWarning")
@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
def test_every_method_takes_the_same_steps_as_in_one_process(method, tmp_path):
    trial = Trial.create(tmp_path, LASSO.replace("Laplace", "Normal"), method=method, rounds=7)
    actual = trial.fit(trial.direct(trial.sites(rules=GENEROUS)))
    expected = trial.in_process(method=method, rounds=7)
    assert type(actual) is type(expected) and actual.rounds == expected.rounds
    # Only the order of additions differs, but inner solvers stop on tolerances.
    torch.testing.assert_close(
        actual._record.gaussian.loc, expected._record.gaussian.loc, atol=1e-6, rtol=0
    )
    assert actual.history["bytes_up"][1:].tolist() == expected.history["bytes_up"][1:].tolist()


def test_fit_takes_the_same_model_written_elsewhere_and_refuses_another(finished):
    def written(slope):
        def model(treated, risk, y=None):
            beta = pyro.sample("beta", dist.Normal(torch.zeros(3), 2.5).to_event(1))
            tau = pyro.sample("tau", dist.LogNormal(-1.0, 0.5))
            hospital = pyro.sample("hospital", dist.Normal(beta[0], tau))
            with pyro.plate("patients", len(risk)):
                logits = slope * beta[2] * risk + beta[1] * treated + hospital
                pyro.sample("y", dist.Bernoulli(logits=logits), obs=y)

        return model

    trial, posterior = finished
    again = pyrofed.fit(written(1), trial.study, local=["hospital"], progress=False)
    assert again.summary().equals(posterior.summary())
    with pytest.raises(pyrofed.ModelError, match="Site 'y' differs"):
        pyrofed.fit(written(2), trial.study)


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"method": pyrofed.BayesADMM("diagonal")}, {"local": "tau"}]
)
def test_fit_cannot_change_what_the_sites_consented_to(finished, change):
    with pytest.raises(pyrofed.SettingsError, match=f"fix `{next(iter(change))}`"):
        finished[0].fit(**change)


def test_calls_that_need_rows_at_hand_say_so(finished):
    trial, posterior = finished
    with pytest.raises(pyrofed.SettingsError, match="a figure for each row"):
        posterior.to_arviz(clients=trial.study)


OWN_COMPRESSOR = LASSO + (
    "import pyrofed\n"
    "class Halved(pyrofed.Compressor):\n"
    "    def compress(self, vector, seed):\n"
    "        return vector / 2\n"
    "method = pyrofed.FedCEF(Halved())\n"
)


def test_a_compressor_that_the_model_file_defines_travels(tmp_path):
    trial = Trial.create(tmp_path, OWN_COMPRESSOR, rules=COMPRESSED, rounds=6)
    expected = trial.in_process(method=trial.study.plan.fits["fit"].plan.method, rounds=6)
    torch.testing.assert_close(trial.fit(trial.direct()).values, expected.values)


def test_the_command_takes_a_compressor_that_the_model_file_defines(tmp_path):
    (tmp_path / "model.py").write_text(OWN_COMPRESSOR)
    with pytest.raises(SystemExit, match="0"):
        main(["study", "init", str(tmp_path / "study"), str(tmp_path / "model.py"), "Oslo"])
    assert (
        repr(pyrofed.Study(tmp_path / "study").plan.fits["fit"].plan.method.compressor)
        == "Halved()"
    )


def test_a_study_keeps_its_compressor_when_another_defines_one_of_that_name(tmp_path):
    first = Trial.create(tmp_path / "first", OWN_COMPRESSOR).study
    Trial.create(tmp_path / "second", OWN_COMPRESSOR.replace("/ 2", "/ 4"))
    assert first.plan.fits["fit"].plan.method.compressor.compress(8, 0) == 4


def test_constants_given_to_the_study_need_no_column_and_bind_its_questions(tmp_path):
    source = LASSO.replace("risk, y=", "risk, unit, y=").replace("* risk", "* risk * unit")
    trial = Trial.create(tmp_path, source, constants={"unit": 2.0})
    study = trial.direct()
    own, other = (
        pyrofed.fit(study.model, tables(), constants={"unit": unit}, progress=False)
        for unit in (2.0, 3.0)
    )
    assert own.loo(study).elpd == pytest.approx(own.loo(tables()).elpd)
    with pytest.raises(pyrofed.ModelError, match="other `constants`"):
        other.loo(study)
