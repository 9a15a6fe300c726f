"""The coordinator of a study learns totals, and nothing that one site adds to them."""

import re
import shutil
import struct
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from dishonest import Dishonest
from scipy import stats
from study_tools import (
    LASSO,
    NAMES,
    Direct,
    Trial,
    assert_no_mask_is_used_twice,
    by_hand,
    sent,
    tables,
)

import pyrofed
from pyrofed import Rules, SiteError
from pyrofed.federation.in_process import InProcess
from pyrofed.io.records import map_tensors, tensors_in
from pyrofed.methods.correction.requests import Draws
from pyrofed.study.protocol.masks import MaskedReply, NewSalt, add_masked
from pyrofed.study.protocol.pair_keys import PrivateKey
from pyrofed.study.protocol.payloads import unpack
from pyrofed.study.protocol.sealed_counts import SealedCounts
from pyrofed.study.site.state import SITE_STATE


def is_uniform(digits):
    """Keys are random, so each such test fails by chance once in a billion runs."""
    return stats.kstest(digits % 2**32 / 2**32, "uniform").pvalue > 1e-9


def digits(reply):
    return np.frombuffer(reply.digits, "<u4").astype(np.int64)


def answers(trial, number):
    return [unpack(reply) for _, reply in sent(trial.state(number), trial.site(number).invitation)]


@pytest.fixture
def own_sums(monkeypatch):
    """Each number that a site works out, before it is masked."""
    numbers, answer = [], InProcess.answer

    def recorded(self, *arguments):
        messages = answer(self, *arguments)
        numbers.extend(x for tensor in tensors_in(messages) for x in tensor.flatten().tolist())
        return messages

    monkeypatch.setattr(InProcess, "answer", recorded)
    return numbers


@pytest.mark.parametrize("masked", [True, False])
def test_all_that_the_coordinator_holds_has_none_of_a_sites_own_sums(
    masked, own_sums, unrounded_losses, tmp_path
):
    """Without masks the same search finds them all, which shows that it can."""
    trial = Trial.create(tmp_path, LASSO, masked=masked, rules='unmasked = ["all"]')
    study = trial.direct()
    posterior = trial.fit(study)
    pyrofed.describe(study), posterior.loo(study)
    held = [path.read_bytes() for path in (tmp_path / "study").rglob("*") if path.is_file()]
    for number, site in enumerate(trial.sites()):
        held += [payload for pair in sent(site.folder, site.invitation) for payload in pair]
        secret = SITE_STATE.read(trial.state(number) / "state").masks.secret
        assert not any(secret.encode() in part or bytes.fromhex(secret) in part for part in held)
    words = np.concatenate(
        [
            np.frombuffer(p, "<u8", (len(p) - k) // 8, k)
            for p in held
            if p
            for k in range(min(8, len(p)))
        ]
    )
    # Round numbers, such as a count or a zero, turn up anywhere.
    sums = np.array([x for x in own_sums if struct.pack("<d", x)[:3] != bytes(3)])
    assert len(sums) > 1000
    assert np.isin(sums.view("<u8"), words).mean() == (0 if masked else 1)
    if masked:
        replies = [answers(trial, number)[2:] for number in range(3)]
        assert len(replies[0]) == len(posterior.history) - 1 + 3, "only the census is added"
        for one, other, _ in zip(*replies, strict=True):
            assert is_uniform(digits(one)) and is_uniform(digits(one) + digits(other))


#: These requests come straight after the set-up.
NO_CENSUS = "min_cell = 0"


@pytest.fixture
def coordinator(tmp_path):
    return Dishonest(Trial.create(tmp_path, LASSO, rules=NO_CENSUS))


def test_the_same_request_gives_the_pooled_loss(coordinator, unrounded_losses):
    total = add_masked([coordinator.ask(number, coordinator.request()) for number in range(3)])
    # At zero every one of the 185 outcomes has a chance of one half.
    assert tensors_in(total.value)[0].flatten().tolist() == pytest.approx([185 * np.log(2)] * 20)


def test_different_requests_give_only_noise(coordinator):
    odd = coordinator.request(body=Draws(torch.full((20, 3), 1e-9).double(), 3))
    requests = [coordinator.request(), coordinator.request(), odd]
    replies = [coordinator.ask(number, request) for number, request in enumerate(requests)]
    assert is_uniform(sum(map(digits, replies)))
    with pytest.raises(pyrofed.StudyError, match="noise"):
        add_masked(replies)


def test_the_same_request_after_different_ones_gives_only_noise(coordinator):
    """Otherwise one site's state could be steered alone, and show in the difference of totals."""
    for number in range(3):
        points = torch.full((20, 3), number // 2).double()
        coordinator.ask(number, coordinator.request(body=Draws(points, 3)))
    second = coordinator.request(turn=3, members=dict.fromkeys((1, 2, 3), 1))
    assert is_uniform(sum(digits(coordinator.ask(number, second)) for number in range(3)))


def test_a_site_refuses_a_request_that_could_uncover_it(coordinator):
    own, second, third = coordinator.keys
    stranger = PrivateKey().public
    proper = coordinator.request()
    for request, code in [
        (proper.envelope, "unmasked-not-allowed"),
        (replace(proper, members={1: None}), "too-few-sites"),
        (replace(proper, members={1: None, 2: None}), "too-few-sites"),
        (replace(proper, members={1: None, 2: None, 4: None}), "wrongly-shaped-request"),
        (replace(proper, members={2: None, 3: None}), "wrongly-shaped-request"),
        (replace(proper, keys=(own, second, second.upper())), "wrongly-shaped-request"),
        (replace(proper, keys=(own, second, second)), "other-keys"),
        (replace(proper, keys=(stranger, second, third)), "other-keys"),
        (replace(proper, keys=(own, second, third, stranger)), "other-keys"),
    ]:
        assert coordinator.ask(0, request) == code
    assert isinstance(coordinator.ask(0, proper), MaskedReply)
    swapped = coordinator.request(turn=3, keys=(own, second, stranger))
    assert coordinator.ask(0, swapped) == "other-keys"
    same_turn = coordinator.request(body=Draws(torch.ones(20, 3).double(), 3))
    assert coordinator.ask(0, same_turn) == "state-changed"


def test_a_total_over_some_sites_needs_its_own_rule(tmp_path):
    coordinator = Dishonest(Trial.create(tmp_path, LASSO, rules="min_sites = 2"))
    request = coordinator.request(members={1: None, 2: None})
    assert coordinator.ask(0, request) == "subsets-not-allowed"


def test_a_pinned_fingerprint_stops_swapped_keys_before_any_sum_leaves(tmp_path):
    trial = Trial.create(tmp_path, LASSO)
    coordinator = Dishonest(trial, rules=Rules(fingerprint="unknown"))
    lines = set()
    for number in range(3):
        assert coordinator.ask(number, coordinator.request()) == "other-keys"
        lines.add(trial.log(number)[-2]["error"].splitlines()[-1])
    (line,) = lines
    assert re.fullmatch(r'fingerprint = "([0-9a-f]{5} ?){8}"', line)
    (tmp_path / "rules.toml").write_text(f"{line}\n{NO_CENSUS}")
    coordinator.sites = trial.sites()
    swapped = coordinator.request(keys=(*coordinator.keys[:2], PrivateKey().public))
    assert coordinator.ask(0, swapped) == "other-keys"
    assert isinstance(coordinator.ask(0, coordinator.request()), MaskedReply)


@pytest.fixture
def noisy_arithmetic(monkeypatch):
    """No two computations agree in their last digits, as on different machines."""
    answer, rng = InProcess.answer, np.random.default_rng(0)

    def noisy(self, *arguments):
        factor = 1 + 1e-13 * rng.normal()
        return map_tensors(lambda tensor: tensor * factor, answer(self, *arguments))

    monkeypatch.setattr(InProcess, "answer", noisy)


@pytest.mark.parametrize("restored", ["folder", "file"])
def test_a_restored_backup_takes_a_new_salt_before_it_answers_again(
    restored, coordinator, noisy_arithmetic, unrounded_losses, tmp_path
):
    folder, link = coordinator.sites[0].folder, coordinator.links[0]
    backup = shutil.copytree(folder, tmp_path / "backup")
    first = coordinator.ask(0, coordinator.request())
    if restored == "folder":
        shutil.rmtree(folder)
        shutil.copytree(backup, folder)
    else:
        shutil.copy2(backup / "state", folder / "state")
    coordinator.links[0] = link
    answer = coordinator.ask(0, coordinator.request())
    assert isinstance(answer, NewSalt)
    salted = coordinator.request(salts={1: answer.salt})
    replies = [coordinator.ask(number, salted) for number in range(3)]
    assert tensors_in(add_masked(replies).value)[0][0, 0].item() == pytest.approx(185 * np.log(2))
    assert is_uniform(digits(replies[0]) - digits(first))
    assert coordinator.ask(0, coordinator.request(turn=9)) == answer, "the old salt is spent"


def test_an_image_of_the_disk_on_another_processor_takes_a_new_salt(coordinator, monkeypatch):
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "another")
    assert isinstance(coordinator.ask(0, coordinator.request()), NewSalt)


def test_a_backup_from_the_set_up_with_other_rows_cannot_use_the_same_masks(coordinator, tmp_path):
    folder = coordinator.sites[0].folder
    backup = shutil.copytree(folder, tmp_path / "backup")
    coordinator.ask(0, coordinator.request())
    shutil.rmtree(folder)
    shutil.copytree(backup, folder)
    tables()["Oslo"][1:].to_csv(tmp_path / "0.csv", index=False)
    trial = Trial(tmp_path, pyrofed.Study(tmp_path / "study"))
    coordinator.sites[0], coordinator.links[0] = trial.site(0), trial.study.terms.digest
    assert coordinator.send(0, b"").key == coordinator.keys[0]
    assert isinstance(coordinator.ask(0, coordinator.request()), NewSalt)


def test_a_reply_that_is_asked_for_again_is_not_worked_out_again(coordinator, noisy_arithmetic):
    assert coordinator.ask(0, coordinator.request()) == coordinator.ask(0, coordinator.request())


def test_a_site_whose_state_is_moved_before_every_step_gives_the_same_answer(tmp_path):
    calm, trial = (Trial.create(tmp_path / name, LASSO, exchanges=12) for name in "ab")
    rules = Rules(max_exchanges=12)
    sites = trial.sites(rules=rules)

    def step():
        if trial.state(0).exists():
            trial.state(0).rename(tmp_path / "away")
            shutil.copytree(tmp_path / "away", trial.state(0))
            shutil.rmtree(tmp_path / "away")
        return trial.fit()

    posterior = by_hand(step, sites)
    assert posterior.summary().equals(calm.fit(calm.direct()).summary())
    kinds = [type(answer) for answer in answers(trial, 0)[1:]]
    assert kinds == [NewSalt, SealedCounts, *[NewSalt, MaskedReply] * (len(posterior.history) - 1)]
    assert_no_mask_is_used_twice(trial)


@pytest.mark.parametrize("count", [1, 2])
def test_a_study_of_fewer_than_three_sites_needs_the_line_that_its_refusal_gives(count, tmp_path):
    model, rules = tmp_path / "model.py", tmp_path / "rules.toml"
    model.write_text(LASSO)
    data = dict(list(tables().items())[:count])
    study = pyrofed.Study.create(tmp_path / "study", model, data)
    with pytest.raises(SiteError, match=f"rules:\nmin_sites = {count}$") as refusal:
        pyrofed.Site(study.invitations["Oslo"], model, data["Oslo"]).run(once=True)
    rules.write_text(str(refusal.value).split("rules:\n")[1])
    sites = [pyrofed.Site(study.invitations[n], model, data[n], rules=rules) for n in data]
    study = pyrofed.Study(tmp_path / "study", post=Direct(sites), timeout=30)
    assert pyrofed.describe(study).loc["y", "count"] == sum(map(len, data.values()))


def test_a_review_shows_the_sites_own_sums_and_the_fingerprint(tmp_path):
    trial, shown = Trial.create(tmp_path, LASSO), []
    pyrofed.describe(trial.direct(trial.sites(review=lambda words: not shown.append(words))))
    risk = tables()[NAMES[0]]["risk"]
    numbers = re.findall(r"-?\d+\.\d*(?:e[+-]\d+)?", shown[6].split("unmasked:")[1])
    assert pytest.approx(risk.sum(), rel=1e-5) in list(map(float, numbers))
    assert len({words.split("fingerprint\n")[1].splitlines()[0] for words in shown[3:]}) == 1


RAW = """\
import pyro, pyro.distributions as dist, torch


def model(x, y=None):
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("patients", len(x)):
        pyro.sample("y", dist.Normal(x @ beta, 1.0), obs=y)


def prepare(table):
    return {"x": table[sorted(set(table) - {"y"})], "y": table["y"]}
"""


@pytest.mark.parametrize("dim", [5, 36])
def test_raw_scale_predictors_give_the_posterior_of_linear_algebra(dim, tmp_path):
    """Precisions run from 1e-2 to 4e20. With 36 columns the curvature is sent in 256 bits."""
    rng, scales = np.random.default_rng(0), np.logspace(-6, 9, dim)
    x = rng.normal(size=(390, dim)) * scales
    y = x @ (1 / scales).clip(max=1) + rng.normal(size=390)
    table = pd.DataFrame(x, columns=[f"x{k:02}" for k in range(dim)]).assign(y=y)
    data = {name: table[k::3] for k, name in enumerate(NAMES)}
    trial = Trial.create(tmp_path, RAW, data, method=pyrofed.BayesADMM("full", correct=False))
    gaussian = trial.fit(trial.direct()).gaussian
    precision = x.T @ x + np.eye(dim) / 100
    units = np.sqrt(precision.diagonal())
    scaled = precision / np.outer(units, units)
    mean = np.linalg.solve(scaled, x.T @ y / units)
    # The loss is quadratic, so only rounding is left. Both are in units of about one sd.
    np.testing.assert_allclose(gaussian.loc.numpy() * units, mean, atol=1e-5)
    np.testing.assert_allclose(
        gaussian.precision.numpy() / np.outer(units, units), scaled, atol=1e-6
    )
