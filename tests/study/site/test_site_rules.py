"""The site is in charge, and tells the coordinator no more than a code."""

import shutil
import stat
from dataclasses import replace

import pytest
import torch
from study_tools import (
    COMPRESSED,
    LASSO,
    MULTILEVEL,
    NAMES,
    Trial,
    assert_same_posterior,
    by_hand,
    tables,
)

import pyrofed
from pyrofed import Rules, SiteError
from pyrofed.federation.clients import Envelope
from pyrofed.gaussians.families import DiagonalGaussian, FullGaussian
from pyrofed.io.records import encode
from pyrofed.methods.bayes_admm.modes.weighing import Weigh
from pyrofed.methods.bayes_admm.rounds import Round
from pyrofed.methods.correction.requests import Draws
from pyrofed.study.protocol.payloads import pack
from pyrofed.study.protocol.sealing import Direction, Kind, Message
from pyrofed.study.site.inspection import describe_message


def declined(trial, site):
    """The error at the site, and the one at the coordinator."""
    with pytest.raises(pyrofed.PyrofedError) as local:
        site.run(once=True)
    with pytest.raises(SiteError) as remote:
        trial.fit()
    assert remote.value.site == site.invitation.site.name
    return local.value, remote.value


def advance(trial, sites, exchanges):
    for _ in range(exchanges):
        for site in sites:
            site.run(once=True)
        with pytest.raises(pyrofed.AwaitingSites):
            trial.fit()


@pytest.mark.parametrize(
    ("rows", "terms", "code"),
    [
        (9, {}, "too-few-rows"),
        (11, {}, "too-many-parameters"),
        (60, {"rounds": 30}, "too-many-exchanges"),
        (60, {"rounds": 3, "method": pyrofed.FedCEF(batch_size=1)}, "too-few-rows"),
        (60, {"method": pyrofed.BayesADMM("diagonal")}, "too-many-exchanges"),
        (60, {"rounds": 3, "method": pyrofed.FedCEF()}, "unmasked-not-allowed"),
        (60, {"masked": False}, "unmasked-not-allowed"),
        (60, {"rounds": 3, "method": pyrofed.IVONADMM(participation=0.67)}, "too-few-sites"),
    ],
)
def test_a_site_declines_before_round_one_and_says_how_to_consent(rows, terms, code, tmp_path):
    source = LASSO if "method" in terms else MULTILEVEL
    trial = Trial.create(tmp_path, source, tables((rows, 45, 80)), **terms)
    local, remote = declined(trial, trial.site(0))
    assert local.code == remote.code == code
    assert trial.study.status().awaited == list(NAMES)
    (tmp_path / "rules.toml").write_text(str(local).split("rules:\n")[1])
    advance(trial, trial.sites(rules=tmp_path / "rules.toml"), 1)
    assert trial.study.status().exchange in ("the census", "exchange 1")


def test_rows_that_the_model_hides_do_not_count(tmp_path):
    source = LASSO.replace("len(risk)):", "len(risk)), pyro.poutine.mask(mask=risk > 1.7):")
    trial = Trial.create(tmp_path, source)
    local, remote = declined(trial, trial.site(0))
    assert remote.code == "too-few-rows"
    assert f"min_rows = {(tables()['Oslo']['risk'] > 1.7).sum()}" in str(local)


def test_a_limit_stops_a_study_midway_until_the_site_raises_it(tmp_path):
    trial = Trial.create(tmp_path, LASSO, exchanges=3)
    with pytest.raises(SiteError, match="too-many-exchanges"):
        trial.fit(trial.direct(trial.sites(rules=Rules(max_exchanges=3))))
    assert trial.fit(trial.direct()).converged


def test_a_site_that_began_with_the_wrong_file_can_mend_that(tmp_path):
    trial = Trial.create(tmp_path, LASSO)
    wrong = pyrofed.Site(*trial.files(0)[:2], tmp_path / "2.csv", folder=trial.state(0))
    wrong.run(once=True)
    advance(trial, trial.sites(), 1)
    # Once more, after the coordinator has taken the right report but before its request has come.
    wrong.run(once=True, exchange=tmp_path)
    assert "185 rows" in repr(by_hand(trial.fit, trial.sites()))


@pytest.mark.filterwarnings("ignore:.*treated")
def test_a_misnamed_optional_column_stops_the_set_up_until_it_is_mended(tmp_path):
    trial = Trial.create(tmp_path, LASSO.replace("treated, risk, y=None", "risk, y, treated=0"))
    sound = (tmp_path / "1.csv").read_text()
    (tmp_path / "1.csv").write_text(sound.replace("treated", "arm"))
    with pytest.raises(pyrofed.DataError, match=r"'treated', but site '\.\./Lyon/Sud'"):
        trial.fit(trial.direct())
    (tmp_path / "1.csv").write_text(sound)
    assert_same_posterior(trial.fit(trial.direct()), trial.in_process())


def test_a_site_may_refuse_questions_and_still_fit(tmp_path):
    trial = Trial.create(tmp_path, LASSO)
    sites, study = (
        trial.sites(rules=Rules(questions=[])),
        pyrofed.Study(tmp_path / "study", timeout=0),
    )
    with pytest.raises(SiteError, match="question-not-allowed"):
        by_hand(lambda: pyrofed.describe(study), sites)
    assert by_hand(trial.fit, sites).converged


@pytest.mark.filterwarnings("ignore:.*missing values")
def test_describe_gives_no_sum_of_few_values_or_across_one_row(tmp_path):
    source = LASSO.replace("risk, y=None", "risk, rare, across, y=None") + (
        "def prepare(table):\n"
        "    rare = table['risk'].where(table['patient'] < 9_000_002)\n"
        "    return {'rare': rare, 'across': table['risk'].to_numpy()[None].repeat(12, 0),\n"
        "            'treated': table['treated'], 'risk': table['risk'], 'y': table['y']}\n"
        "per_client = ['across']\n"
    )
    described = pyrofed.describe(Trial.create(tmp_path, source).direct())
    assert sorted(described.index) == ["rare", "risk", "treated", "y"]
    assert described.loc["rare", "count"] == 6
    assert described.loc["rare", ["mean", "sd"]].isna().all()


@pytest.mark.parametrize("text", ["min_row = 3", "min_rows = -1", "min_rows = 'few'", "min_rows"])
def test_a_mistyped_rule_is_refused(text, tmp_path):
    (tmp_path / "rules.toml").write_text(text)
    with pytest.raises(pyrofed.FileError, match=r"rules\.toml"):
        Rules.read(tmp_path / "rules.toml")


def test_another_model_file_is_never_run(tmp_path):
    trial = Trial.create(tmp_path)
    (tmp_path / "model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{MULTILEVEL}")
    assert declined(trial, trial.site(0))[1].code == "other-model"
    assert not (tmp_path / "ran").exists()


def test_an_edited_invitation_is_noticed(tmp_path):
    trial = Trial.create(tmp_path)
    invitation = trial.files(0)[0]
    invitation.write_text(invitation.read_text().replace('"temperature": 1.0', '"temperature": 9'))
    with pytest.raises(pyrofed.AwaitingSites):
        trial.fit()
    assert declined(trial, trial.site(0))[1].code == "other-terms"


def test_error_text_stays_at_the_site(tmp_path):
    source = LASSO + "def prepare(table):\n    raise KeyError(table['patient'].max())\n"
    trial = Trial.create(tmp_path, source)
    site = trial.site(0)
    local, remote = declined(trial, site)
    assert "9000059" in str(local) and "9000059" in trial.log(0)[0]["error"]
    reply = site.invitation.seal.decrypt(
        trial.message_file(0, "reply").read_bytes(), Direction.REPLY
    )
    assert reply.payload.decode() == remote.code


def test_names_of_sites_that_come_from_rows_stay_at_the_site(tmp_path):
    source = LASSO.split("    with")[0].replace("treated,", "patient,") + (
        "    for i, (who, x) in enumerate(zip(patient, risk)):\n"
        "        pyro.sample(f'y{i}_{int(who)}', dist.Bernoulli(logits=beta[0] * x), obs=y[i])\n"
    )
    site = Trial.create(tmp_path, source, tables((12, 12, 12))).site(0)
    site.run(once=True)
    (copy,) = (site.folder / "sent").glob("*.reply")
    assert b"_90000" not in site.invitation.seal.decrypt(copy.read_bytes(), None).payload


def test_changed_data_is_detected_and_the_old_data_goes_on(tmp_path):
    trial = Trial.create(tmp_path, LASSO)
    advance(trial, trial.sites(), 2)
    shutil.copy(tmp_path / "1.csv", tmp_path / "kept")
    tables((60, 46, 80))[NAMES[1]].to_csv(tmp_path / "1.csv", index=False)
    assert declined(trial, trial.site(1))[1].code == "data-changed"
    shutil.copy(tmp_path / "kept", tmp_path / "1.csv")
    assert by_hand(trial.fit, trial.sites()).converged


@pytest.mark.parametrize("harm", ["lost", "older", "damaged"])
def test_a_changed_state_is_detected_and_the_true_one_goes_on(harm, tmp_path):
    trial = Trial.create(tmp_path, LASSO)
    sites, path = trial.sites(), trial.state(0) / "state"
    advance(trial, sites, 2)
    older = path.read_bytes()
    advance(trial, sites, 1)
    true = path.read_bytes()
    path.unlink()
    if harm != "lost":
        path.write_bytes(older if harm == "older" else true[:-1] + bytes([true[-1] ^ 1]))
    assert declined(trial, trial.site(0))[1].code == "state-changed"
    path.write_bytes(true)
    assert by_hand(trial.fit, sites).converged


def test_a_repeated_request_gets_the_stored_reply_and_is_not_counted(tmp_path):
    trial = Trial.create(tmp_path, LASSO, exchanges=2)
    advance(trial, trial.sites(), 1)
    request = trial.message_file(0, "request").read_bytes()
    reply = trial.site(0).answer(request)
    assert trial.site(0, rules=Rules(max_exchanges=2)).answer(request) == reply
    assert len(trial.log(0)) == 2


def test_a_reply_leaves_only_after_its_review(tmp_path):
    trial, shown = Trial.create(tmp_path, LASSO), []
    with pytest.raises(pyrofed.StudyError, match="not released"):
        trial.site(0, review=shown.append).run(once=True)
    assert not trial.message_file(0, "reply").exists() and not (trial.state(0) / "sent").exists()
    site = trial.site(0, review=lambda message: not shown.append(message))
    site.run(once=True)
    assert (
        describe_message(site.invitation, trial.message_file(0, "reply").read_bytes()) in shown[1]
    )
    assert "risk" in shown[1] and "rows: 0" in shown[1], "its rows leave later, under a mask"


def test_a_review_unpacks_a_compressed_reply(tmp_path):
    trial = Trial.create(tmp_path, LASSO, rules=COMPRESSED, method=pyrofed.FedCEF(), rounds=3)
    shown = []
    trial.fit(trial.direct(trial.sites(review=lambda words: not shown.append(words))))
    assert "packed bytes" in shown[-1] and "float64 (1, 3)" in shown[-1].split("unpacked:")[1]


def unit(*shape):
    return FullGaussian(
        torch.zeros(shape).double(), torch.eye(shape[-1]).double().repeat(*shape[:-1], 1, 1)
    )


DIAGONAL = DiagonalGaussian(torch.zeros(1, 3).double(), torch.ones(1, 3).double())
ROUND = Envelope(1, None, (), Round(unit(1, 3), None, 0, 3))


@pytest.mark.parametrize(
    ("payload", "code"),
    [
        (pack(replace(ROUND, factors=("y",))), "wrongly-shaped-request"),
        (pack(replace(ROUND, body=Round(unit(50, 3), None, 0, 3))), "wrongly-shaped-request"),
        (pack(replace(ROUND, body=Round(unit(1, 4), None, 0, 3))), "wrongly-shaped-request"),
        (pack(replace(ROUND, body=Draws(torch.zeros(5, 2), 3))), "wrongly-shaped-request"),
        (pack(replace(ROUND, body=Round(DIAGONAL, None, 0, 3))), "wrongly-shaped-request"),
        (
            pack(replace(ROUND, body=Weigh(unit(500, 3), torch.ones(0, 3), 0, 9))),
            "wrongly-shaped-request",
        ),
        (pack(replace(ROUND, body="rows")), "wrongly-shaped-request"),
        (b"\x80\x04K\x01.", "wrongly-shaped-request"),
        (pack(replace(ROUND, body=Draws(torch.ones(5, 3) / 0, 3))), "non-finite-request"),
        (encode((replace(ROUND, body=Draws(torch.ones(5, 3) / 0, 3)), None)), "non-finite-request"),
        (pack(replace(ROUND, body=Draws(torch.ones(200_001, 3), 3))), "too-many-evaluations"),
    ],
    ids=range(11),
)
def test_a_sealed_but_improper_request_is_refused_and_changes_nothing(payload, code, tmp_path):
    trial = Trial.create(tmp_path, LASSO, rules='unmasked = ["all"]', masked=False)
    site = trial.site(0)
    site.run(once=True)
    seal, state = site.invitation.seal, (site.folder / "state").read_bytes()
    link = seal.decrypt(trial.message_file(0, "reply").read_bytes(), None).digest
    reply = seal.decrypt(site.answer(seal.encrypt(Message(Kind.ASK, 2, link, payload))), None)
    assert (reply.kind, reply.payload.decode()) == (Kind.FAILURE, code)
    assert (site.folder / "state").read_bytes() == state
    proper = seal.encrypt(Message(Kind.ASK, 2, link, pack(ROUND)))
    assert seal.decrypt(site.answer(proper), None).kind is Kind.ANSWER


def test_keys_and_state_are_private_and_names_are_never_paths(tmp_path):
    trial = Trial.create(tmp_path, LASSO)
    advance(trial, trial.sites(), 1)
    for folder in (tmp_path / "study", trial.state(1)):
        files = [path for path in folder.rglob("*") if path.is_file() and path.name != "lock"]
        assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not any(name.strip("./\n") in str(p) for p in tmp_path.rglob("*") for name in NAMES)
    keys = [site.key for site in trial.study.folder.enrolment.sites]
    assert [key in trial.files(0)[0].read_text() for key in keys] == [True, False, False]
