"""Ranks give the one-process answer, and fail together. `job.py` holds the scenarios."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from job import PLAIN, RANKS, RESUMED
from scale_tools import CASES, SIZES, loaders, logistic, means, rows_of

import pyrofed
from pyrofed.federation.plan import Plan
from pyrofed.federation.spread import balance
from pyrofed.model.inputs.roster import OVERHEAD_ROWS, Roster


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "helpers/job.py", folder], check=True
    )
    return folder


def results(folder, name, model=logistic):
    assert not [path.read_text() for path in folder.glob(f"{name} ?.error")]
    return [pyrofed.load(folder / f"{name} {rank}.result", model) for rank in range(RANKS)]


def errors(folder, name, ranks=range(RANKS)):
    return [json.loads((folder / f"{name} {rank}.error").read_text()) for rank in ranks]


@pytest.mark.parametrize("name", CASES)
def test_every_rank_returns_the_one_process_answer(folder, name):
    case = CASES[name]
    first, *others = results(folder, name, case.model)
    case.check(first, case.fit())
    assert all(means(other).equal(means(first)) for other in others)


def test_questions_get_the_one_process_answer(folder):
    result = results(folder, "questions")[0]
    columns, loo = pyrofed.describe(loaders()), result.loo(loaders())
    for rank in range(RANKS):
        answers = json.loads((folder / f"answers {rank}.json").read_text())
        # The same terms, added in another order.
        assert answers["means"] == pytest.approx(list(columns["mean"]), abs=1e-12)
        assert answers["elpd"] == pytest.approx(loo.elpd, rel=1e-10)


def test_each_client_is_loaded_by_one_rank(folder):
    loads = [path.name.split()[1:] for path in folder.glob("loaded *")]
    assert sorted(int(k) for k, _ in loads) == list(range(len(SIZES)))
    assert sorted(sum(rank == str(r) for _, rank in loads) for r in range(RANKS)) == [2, 2, 3]


def test_a_checkpoint_resumes_on_ranks_and_then_in_one_process(folder):
    RESUMED.check(results(folder, "resumed")[1], RESUMED.fit(rounds=4))
    assert [path.name for path in folder.glob("state *")] == ["state 0"]
    seen = []
    RESUMED.check(RESUMED.fit(checkpoint=folder / "state 0", callback=seen.append), RESUMED.fit())
    assert len(seen) == 2


@pytest.mark.parametrize(
    ("name", "kinds", "cause"),
    [
        ("bad data", ["DataError"] * 3, "client 'c1' observes a value outside the support"),
        ("bad covariate", ["DataError"] * 3, "NaN or infinity in 'x'"),
        ("missing file", ["DataError"] * 3, "client 'c2' raised FileNotFoundError"),
        ("failed round", ["RankError", "MemoryError", "RankError"], "no room"),
        ("failed callback", ["ZeroDivisionError", "RankError", "RankError"], "division by zero"),
        ("bad argument", ["SettingsError"] * 3, "`rounds` must be"),
        ("other clients", ["SettingsError"] * 3, "different `clients`"),
        ("other seed", ["SettingsError"] * 3, "different settings"),
    ],
)
def test_a_failure_on_one_rank_ends_all_with_its_cause(folder, name, kinds, cause):
    found = errors(folder, name)
    assert [kind.replace("BadPoint", "DataError") for kind, _ in found] == kinds
    assert all(cause in message for _, message in found)


@pytest.mark.parametrize("name", ["killed", "vanished"])
def test_a_rank_that_dies_or_vanishes_ends_the_others(folder, name):
    for kind, message in errors(folder, name, ranks=(0, 2)):
        assert kind == "RankError" and "lost its connection" in message


def test_a_rank_may_compute_for_longer_than_it_may_be_silent(folder):
    PLAIN.check(results(folder, "slow")[1], PLAIN.fit())


def test_ctrl_c_on_any_rank_returns_the_work_so_far_on_all(folder):
    for result in results(folder, "interrupted"):
        assert result.rounds == 2 and "interrupted" in " ".join(result.notes)


def test_ranks_can_fit_alone(folder):
    PLAIN.check(results(folder, "alone")[2], PLAIN.fit(clients=loaders(3)))
    assert all(result.rounds == 1 for result in results(folder, "nested"))


@pytest.mark.parametrize("seed", range(5))
def test_no_rank_leads_another_by_more_than_its_lightest_client(seed):
    rng = random.Random(seed)
    weights = [rng.lognormvariate(0, 2) for _ in range(rng.randint(1, 40))]
    shares = balance(weights, 4)
    assert sorted(i for share in shares for i in share) == list(range(len(weights)))
    loads = [[weights[i] for i in share] for share in shares]
    assert all(sum(load) - min(load, default=0) <= min(map(sum, loads)) + 1e-9 for load in loads)


def test_a_set_of_local_sites_has_one_order_in_every_process():
    plan = Plan.checked(pyrofed.BayesADMM(), set("hgfedcba"), None, 0, False)
    assert plan.local == tuple("abcdefgh")


def test_clients_are_weighed_without_being_loaded():
    clients = [rows_of(0), pyrofed.Client(pytest.fail, rows=100), pytest.fail]
    assert [w - OVERHEAD_ROWS for w in Roster(clients).weights()] == [40, 100, 70]
