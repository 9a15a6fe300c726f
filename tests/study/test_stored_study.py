"""A study that was stored in format version 1, halfway through a round, still runs to its end."""

import shutil
from pathlib import Path

import pytest
from study_tools import NAMES, Trial, assert_same_posterior, sent

import pyrofed
from pyrofed.federation.clients import Envelope
from pyrofed.io.files import Format
from pyrofed.model.runs.scope import isolated
from pyrofed.study.coordinator.ledger import Ledger
from pyrofed.study.protocol.masks import MaskedReply, PublicKey
from pyrofed.study.protocol.payloads import pack, unpack
from pyrofed.study.protocol.sealing import Kind, Message
from pyrofed.tables.options import TableOptions

STORED = Path(__file__).parents[1] / "data" / "study-v1"


@pytest.mark.parametrize("sites_start_first", [False, True])
def test_a_study_of_format_version_1_goes_on_with_masks(sites_start_first, tmp_path):
    root = Path(shutil.copytree(STORED, tmp_path / "stored"))
    (root / "rules.toml").touch()
    trial = Trial(root, pyrofed.Study(root / "study", exchange=tmp_path, timeout=0))
    assert trial.study.status().exchange == "exchange 2"
    if sites_start_first:
        for number in (1, 2):
            trial.site(number).answer(left_behind(trial, number))
    assert_same_posterior(trial.fit(trial.direct()), trial.in_process())
    for number in (1, 2):
        # The sites went on from their states, and did not begin again.
        assert int(trial.log(number)[0]["file"][5:10]) >= 3
        answers = sent(trial.state(number), trial.site(number).invitation)
        kinds = [type(unpack(reply)) for _, reply in answers]
        assert kinds[: 1 + sites_start_first] == [PublicKey] * (1 + sites_start_first)
        assert set(kinds[1 + sites_start_first :]) == {MaskedReply}


def test_a_study_whose_sites_have_state_of_format_version_2_goes_on(tmp_path):
    """One site's answer was collected, one was on its way, and one site had not answered."""
    root = Path(shutil.copytree(STORED.with_name("study-v2"), tmp_path / "stored"))
    (root / "rules.toml").touch()
    trial = Trial(root, pyrofed.Study(root / "study", exchange=tmp_path, timeout=0))
    assert trial.study.status().awaited == list(NAMES[1:])
    found = pyrofed.run_plan(trial.study.plan, trial.direct(), progress=False)
    assert_same_posterior(found["fit"], trial.in_process())
    assert trial.study.findings().details["fit"].rows == 185
    with pytest.raises(pyrofed.SettingsError, match="cannot be amended"):
        trial.study.amend(drop="Oslo")


def test_a_site_that_has_only_reported_keeps_that_report(tmp_path):
    """0.1.0 sent no checksums, and a site that waits for its turn repeats the set-up."""
    root = Path(shutil.copytree(STORED, tmp_path / "stored"))
    (root / "rules.toml").touch()
    trial = Trial(root, pyrofed.Study(root / "study", exchange=tmp_path))
    shutil.rmtree(trial.state(0))
    for options in (TableOptions(repeated_rows=True), TableOptions()):
        trial.site(0, options=options).run(once=True, exchange=tmp_path)
    assert len(trial.log(0)) == 1


def left_behind(trial, number):
    """The pending request as 0.1.0 put it in the exchange folder."""
    entries = Ledger(trial.root / "study").entries
    with isolated():
        state = Format("checkpoint", 2, 0).read(trial.study.folder.checkpoint(0))
    payload = pack(Envelope(2, 1, (), state.server.rounds.request))
    request = Message(Kind.ASK, entries.serial, entries.links[number + 1].digest, payload)
    return trial.site(number).invitation.seal.encrypt(request)
