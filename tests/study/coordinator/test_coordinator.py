"""The coordinator takes only sound replies, and waits for every site."""

import itertools
import logging
import pickle
import shutil
from dataclasses import replace

import pytest
import torch
from study_tools import LASSO, NAMES, Direct, Trial, by_hand

import pyrofed
from pyrofed.io.records import encode, map_tensors
from pyrofed.study.protocol.documents import sole_use
from pyrofed.study.protocol.masks import NewSalt, TreeForm
from pyrofed.study.protocol.payloads import pack, unpack
from pyrofed.study.protocol.sealing import Kind
from pyrofed.study.storage.connection import Unreachable


def resealed(change, packer=pack):
    """A reply that a site's own key has sealed, but whose content is wrong."""

    def harm(message, seal, earlier):
        plain = seal.decrypt(message, None)
        return seal.encrypt(replace(plain, payload=packer(change(unpack(plain.payload)))))

    return harm


def each(function):
    return lambda tree: map_tensors(function, tree)


def with_text(message, seal, earlier):
    return seal.encrypt(replace(seal.decrypt(message, None), kind=Kind.FAILURE, payload=b"\x1b[2J"))


HARMS = [
    ("forged", lambda message, *_: message[:-1] + bytes([message[-1] ^ 1])),
    ("truncated", lambda message, *_: message[:-1]),
    ("truncated", lambda *_: b""),
    ("oversized", lambda message, *_: message + bytes(10**6)),
    ("replayed", lambda message, seal, earlier: earlier["own"]),
    ("misdirected", lambda message, seal, earlier: earlier["request"]),
    ("wrongly shaped", resealed(lambda reply: "text")),
    ("wrongly shaped", with_text),
]
MASKED_HARMS = [
    ("oversized", resealed(lambda reply: replace(reply, digits=bytes(10**6)))),
    ("wrongly shaped", resealed(lambda reply: replace(reply, digits=reply.digits[4:]))),
    ("wrongly shaped", resealed(lambda reply: replace(reply, form=TreeForm.of(None)))),
    ("wrongly shaped", resealed(lambda reply: NewSalt(None))),
]
UNMASKED_HARMS = [
    ("oversized", resealed(lambda reply: replace(reply, values=torch.zeros(1, 10**5)))),
    ("wrongly shaped", resealed(lambda reply: replace(reply, values=reply.values[:, :1]))),
    ("wrongly shaped", resealed(lambda reply: replace(reply, values=None))),
    ("wrongly shaped", resealed(each(torch.Tensor.long))),
    ("non-finite", resealed(each(lambda tensor: tensor / 0), lambda tree: encode((tree, None)))),
]


@pytest.mark.parametrize("masked", [True, False])
def test_each_bad_reply_is_refused_by_name_and_changes_nothing(masked, tmp_path, caplog):
    terms = {"masked": masked, "rules": 'unmasked = ["all"]'}
    trial = Trial.create(tmp_path, LASSO, **terms)
    sites, reply, earlier = trial.sites(), trial.message_file(0, "reply"), {}
    for _ in range(3):
        with pytest.raises(pyrofed.AwaitingSites):
            trial.fit()
        for site in sites:
            site.run(once=True)
        earlier.setdefault("own", reply.read_bytes())
    earlier["request"], sound = trial.message_file(0, "request").read_bytes(), reply.read_bytes()
    for reason, harm in HARMS + (MASKED_HARMS if masked else UNMASKED_HARMS):
        reply.write_bytes(harm(sound, sites[0].invitation.seal, earlier))
        caplog.clear()
        with pytest.raises(pyrofed.AwaitingSites) as waiting, caplog.at_level(logging.WARNING):
            trial.fit()
        assert waiting.value.sites == ["Oslo"]
        assert f"Refused a reply of site 'Oslo' as {reason}" in caplog.text
    undisturbed = Trial.create(tmp_path / "undisturbed", LASSO, **terms)
    expected = undisturbed.fit(undisturbed.direct())
    assert by_hand(trial.fit, sites).summary().equals(expected.summary())


def test_a_site_refuses_an_earlier_request(tmp_path):
    trial = Trial.create(tmp_path, LASSO)
    sites, requests = trial.sites(), []
    for _ in range(3):
        with pytest.raises(pyrofed.AwaitingSites):
            trial.fit()
        requests.append(trial.message_file(0, "request").read_bytes())
        for site in sites:
            site.run(once=True)
    with pytest.raises(pyrofed.MessageError, match="Refused a request as replayed"):
        sites[0].answer(requests[1])
    assert trial.log(0)[-1] | {"time": ""} == {"time": "", "event": "refused", "reason": "replayed"}


def test_a_missing_site_is_waited_for_and_named(tmp_path, caplog, monkeypatch):
    trial = Trial.create(tmp_path, LASSO)
    trial.site(0).run(once=True)
    trial.site(2).run(once=True)
    status = trial.study.status()
    assert status.awaited == [NAMES[1]] and status.sites["Oslo"] == "replied, to be collected"
    assert repr(status).startswith("Waiting for 1 of 3 sites to answer the set-up.")
    monkeypatch.setattr("pyrofed.study.coordinator.exchanges.PATIENCE", 0.0)
    with pytest.raises(pyrofed.AwaitingSites) as waiting:
        trial.fit(pyrofed.Study(tmp_path / "study", timeout=0.2))
    assert waiting.value.sites == [NAMES[1]]
    assert caplog.text.count("Waiting for '../Lyon/Sud'") == 1
    assert trial.study.status().sites["Oslo"] == "answered"


def test_two_coordinators_cannot_share_a_folder(tmp_path):
    trial = Trial.create(tmp_path, LASSO)
    with sole_use(tmp_path / "study"), pytest.raises(pyrofed.StudyError, match="Another process"):
        trial.fit()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"sites": ["a", "a"]}, "Two sites"),
        ({"sites": "abc"}, "must list"),
        ({"sites": []}, "must list"),
        ({"exchange": "new/exchange"}, "one inside the other"),
        ({"exchange": "."}, "one inside the other"),
        ({"exchange": "sftp://me:secret@127.0.0.1/study"}, "password"),
        ({"exchange": "http://127.0.0.1/study"}, "s3://"),
        ({"folder": "study"}, "not empty"),
        ({"constants": {"scale": 2}}, "not an argument"),
        ({"local": "betas"}, "Did you mean 'beta'"),
        ({"rounds": 0}, "positive"),
    ],
)
def test_a_faulty_study_is_refused_before_anything_is_written(
    change, complaint, tmp_path, monkeypatch
):
    Trial.create(tmp_path, LASSO)
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(pyrofed.PyrofedError, match=complaint):
        pyrofed.Study.create(**{"folder": "new", "model": "model.py", "sites": ["a"], **change})
    assert set(tmp_path.rglob("*")) == before


def test_a_damaged_invitation_is_named_and_its_key_is_not_quoted(tmp_path):
    trial = Trial.create(tmp_path, LASSO)
    path, key = trial.files(0)[0], trial.study.folder.enrolment.sites[0].key
    text = path.read_text()
    path.write_text("\ufeff" + text.replace("\n", "\r\n"))
    assert trial.site(0).invitation.site.key == key
    for changed, complaint in [
        (text.replace(key, key[1:]), "damaged"),
        (text[:200], "damaged"),
        (text.replace('"version": 2', '"version": 3'), "newer format"),
    ]:
        path.write_text(changed)
        with pytest.raises(pyrofed.FileError, match=complaint) as refusal:
            trial.site(0)
        assert key[5:20] not in str(refusal.value)


def test_an_outage_is_waited_out_once_the_post_has_worked(tmp_path, caplog):
    class Flaky(Direct):
        calls = itertools.count()

        def fetch(self, site, most):
            if next(self.calls) in (7, 8, 20):
                raise Unreachable("The share is gone")
            return super().fetch(site, most)

    trial = Trial.create(tmp_path, LASSO)
    assert trial.fit(pyrofed.Study(tmp_path / "study", post=Flaky(trial.sites()))).converged
    assert caplog.text.count("The share is gone. Trying again.") == 2
    with pytest.raises(Unreachable, match="Cannot use the exchange folder"):
        pyrofed.Study(tmp_path / "study", exchange=tmp_path / "mistyped/folder").close()


def test_an_older_copy_of_the_coordinators_folder_is_named(tmp_path):
    trial = Trial.create(tmp_path, LASSO)
    shutil.copytree(tmp_path / "study", tmp_path / "older")
    by_hand(trial.fit, trial.sites())
    with pytest.raises(pyrofed.StudyError, match="older copy"):
        trial.fit(pyrofed.Study(tmp_path / "older", timeout=0))


def test_a_model_that_reads_a_file_beside_it_is_refused(tmp_path):
    (tmp_path / "scale.txt").write_text("2")
    source = LASSO + "open(__file__.replace('model.py', 'scale.txt')).close()"
    with pytest.raises(pyrofed.ModelError, match="beside it"):
        Trial.create(tmp_path, source)
    assert not (tmp_path / "study").exists()


def test_a_continuous_outcome_is_not_counted_as_a_parameter(tmp_path):
    source = LASSO.replace("Bernoulli(logits=", "Normal(scale=1.0, loc=")
    assert Trial.create(tmp_path, source).study.terms.needs.parameters == 3


def test_an_error_of_a_study_can_come_back_from_a_process_pool():
    for error in (
        pyrofed.AwaitingSites("Waiting.", ["Oslo"]),
        pyrofed.SiteError("Declined.", "too-few-rows", "Oslo"),
        pyrofed.MessageError("forged", "its seal is broken"),
    ):
        actual = pickle.loads(pickle.dumps(error))
        assert (type(actual), str(actual), vars(actual)) == (type(error), str(error), vars(error))


def test_only_pyrofeds_own_drafts_are_swept_from_a_folder(tmp_path):
    for name in (".state.0a1b2c3d.part", ".download.part"):
        (tmp_path / name).touch()
    with sole_use(tmp_path):
        assert [path.name for path in tmp_path.glob(".*.part")] == [".download.part"]
