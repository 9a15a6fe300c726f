"""Clients that run in groups give the answer of clients that run together."""

import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scale_tools import CASES, SIZES, loaders, logistic, means, rows_of
from torch.testing import assert_close

import pyrofed
from pyrofed.federation import memory
from pyrofed.federation.groups import Groups
from pyrofed.federation.in_process import InProcess
from pyrofed.support.limits import ANY_METHOD, MAX_MESSAGE_BYTES

#: Rooms, in GB. In the first some data stays in memory; in the second nothing does.
TIGHT, NONE = "7e-5", "1e-9"

pytestmark = pytest.mark.filterwarnings("ignore:This fit may need")


@pytest.mark.parametrize("name", CASES)
def test_groups_give_the_answer_of_one_batch(name, monkeypatch):
    case = CASES[name]
    together = case.fit()
    monkeypatch.setenv(memory.VARIABLE, TIGHT)
    case.check(case.fit(), together)


def test_only_clients_that_do_not_fit_are_loaded_again(monkeypatch):
    loads = Counter()

    def load(k):
        loads[k] += 1
        return rows_of(k)

    CASES["admm"].fit(clients=loaders(load=load))
    assert set(loads.values()) == {1}
    loads.clear()
    monkeypatch.setenv(memory.VARIABLE, TIGHT)
    CASES["admm"].fit(clients=loaders(load=load))
    assert set(loads.values()) == {1, 4}  # the set-up, and then three rounds


def test_a_fit_says_at_once_that_it_cannot_keep_to_its_memory(monkeypatch):
    """The server's twenty matrices of 2,000 × 2,000 in float64 are 0.6 GB."""
    monkeypatch.setenv(memory.VARIABLE, "0.5")
    with warnings.catch_warnings(), pytest.raises(pyrofed.PyrofedWarning, match=r"need 0\.6 GB"):
        warnings.simplefilter("error")
        pyrofed.fit(logistic, [(torch.ones(2, 2000), torch.ones(2))], progress=False)


def test_clients_that_wait_leave_room_for_the_server_and_the_client_at_work(monkeypatch):
    allowed, dim, seen = 0.25, 20_000, []
    monkeypatch.setenv(memory.VARIABLE, str(allowed))
    method = pyrofed.BayesADMM("diagonal")

    def exchange(self, *_):
        seen.append(sum(group.kept_bytes for group in self._groups))
        raise KeyboardInterrupt

    monkeypatch.setattr(Groups, "exchange", exchange)
    clients = [(torch.full((20, dim), 1e-5 * k), torch.ones(20)) for k in range(16)]
    with pytest.raises(KeyboardInterrupt):
        pyrofed.fit(logistic, clients, method=method, progress=False)
    in_use = method.memory.server_bytes(dim) + sum(method.memory.client_bytes(dim))
    assert 0 < seen[0] <= allowed * 2**30 - in_use < 16 * 2 * 8 * 20 * dim


def test_a_wide_model_steps_a_few_clients_at_a_time(monkeypatch):
    sizes = []

    def exchange(self, *_):
        sizes.append(len(self))
        raise KeyboardInterrupt

    monkeypatch.setattr(InProcess, "exchange", exchange)
    with pytest.raises(KeyboardInterrupt):
        pyrofed.fit(logistic, [(torch.ones(2, 200), torch.ones(2))] * 50, progress=False)
    assert 1 < sizes[0] < 20


@pytest.mark.parametrize(("name", "before", "after"), [("admm", NONE, ""), ("fedcef", "", NONE)])
def test_a_checkpoint_resumes_in_other_groups(name, before, after, tmp_path, monkeypatch):
    case, seen = CASES[name], []
    undisturbed = case.fit()
    monkeypatch.setenv(memory.VARIABLE, before)
    case.fit(rounds=2, checkpoint=tmp_path / "state")
    monkeypatch.setenv(memory.VARIABLE, after)
    case.check(case.fit(checkpoint=tmp_path / "state", callback=seen.append), undisturbed)
    assert len(seen) == undisturbed.rounds - 2 > 0


def test_data_that_changes_between_loads_is_refused(monkeypatch):
    monkeypatch.setenv(memory.VARIABLE, NONE)
    files = iter(range(len(SIZES)))
    changing = {"c1": lambda: rows_of(next(files))}
    with pytest.raises(pyrofed.DataError, match="the data of client 'c1' is not what it was"):
        CASES["admm"].fit(clients=loaders(3) | changing)


def test_a_list_of_arrays_that_changes_between_loads_is_refused(monkeypatch):
    monkeypatch.setenv(memory.VARIABLE, NONE)
    shifts = iter(range(100))

    def load():
        x, y = rows_of(0).values()
        return {"parts": [x, x + next(shifts)], "y": y}

    with pytest.raises(pyrofed.DataError, match="is not what it was"):
        pyrofed.fit(lambda parts, y: logistic(parts[1], y), [load, load], progress=False)


def test_a_function_that_samples_its_rows_gives_the_same_ones_in_any_group(monkeypatch):
    drawn = {}

    def load(k):
        keep = torch.as_tensor(np.random.choice(40, 20)) + torch.randint(50, (20,))
        drawn[k] = tuple(keep.tolist())
        return {key: column[keep] for key, column in rows_of(2).items()}

    case = CASES["admm"]
    together = case.fit(clients=loaders(3, load))
    assert len(set(drawn.values())) == 3
    monkeypatch.setenv(memory.VARIABLE, NONE)
    case.check(case.fit(clients=loaders(3, load)), together)


def test_a_function_loads_under_the_users_defaults_and_serves_after_the_fit():
    def load(k):
        return rows_of(k, torch.get_default_dtype())

    lazy = CASES["guarded"].fit(clients=loaders(load=load))
    eager = CASES["guarded"].fit(clients={f"c{k}": load(k) for k in range(len(SIZES))})
    assert_close(means(lazy), means(eager), rtol=0, atol=0)
    loaded = {name: load() for name, load in loaders().items()}
    pd.testing.assert_frame_equal(lazy.influence(loaders()), lazy.influence(loaded))


def test_a_function_that_fails_names_its_client_and_keeps_its_message_apart():
    with pytest.raises(pyrofed.DataError, match="client 'c1' raised ValueError") as caught:
        CASES["guarded"].fit(clients=loaders(3) | {"c1": lambda: float("Jane Doe")})
    assert "Jane" not in str(caught.value) and "Jane" in str(caught.value.__cause__)


@pytest.mark.parametrize("value", ["lots", "0", "-1", "nan"])
def test_a_bad_budget_of_memory_is_refused(value, monkeypatch):
    monkeypatch.setenv(memory.VARIABLE, value)
    with pytest.raises(pyrofed.SettingsError, match=memory.VARIABLE):
        CASES["guarded"].fit()


def test_the_spill_file_returns_the_last_tree_under_each_key():
    spill, expected = memory.SpillFile(), {}
    for step, size in enumerate([3, 5000, 1, 9000, 2, 700, 20_000, 4]):
        expected[step % 3] = torch.arange(size) + step
        spill.put(step % 3, expected[step % 3])
        assert_close({key: spill.get(key) for key in expected}, expected)


@pytest.mark.parametrize(
    ("method", "advice"),
    [
        (pyrofed.BayesADMM("full"), "diagonal"),
        (pyrofed.BayesADMM(), "IVONADMM"),
        (pyrofed.baselines.ADMM(), "IVONADMM"),
        (pyrofed.IVONADMM(), "fewer"),
    ],
)
def test_a_model_past_a_limit_is_refused_before_it_is_allocated(method, advice):
    def model(x, y):
        beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([10**13]).to_event(1))  # 80 TB
        pyro.sample("y", dist.Normal(beta[0] * x[:, 0], 1.0).to_event(1), obs=y)

    with pytest.raises(pyrofed.SettingsError, match=f"at least 10,000,000,000,000.*{advice}"):
        pyrofed.fit(model, loaders(), method=method, progress=False)


def test_the_largest_model_fits_in_the_largest_message():
    assert 4 * 8 * ANY_METHOD.most < MAX_MESSAGE_BYTES
