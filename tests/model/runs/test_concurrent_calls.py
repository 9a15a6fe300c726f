"""Calls from several threads give their serial results, and leave the global state alone."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pyro
import pytest
import torch
from problems import fit, linear, regression, split

from pyrofed.model.runs.scope import isolated, released

CLIENTS = split(regression()[0], (20, 40))
NEW = {"x": regression()[0]["x"][:3]}


@pytest.fixture(autouse=True)
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def test_fits_and_predictions_in_a_pool_equal_serial_ones():
    posterior = fit(linear, CLIENTS)
    calls = [
        lambda seed: posterior.predict(NEW, 50, seed=seed)["y"],
        lambda seed: posterior.ensemble(NEW, 50, seed=seed)["y"].variance,
        lambda seed: posterior.score(CLIENTS, draws=20, seed=seed).calibration_error,
        lambda seed: fit(linear, CLIENTS, seed=seed).gaussian.loc,
    ]
    jobs = [(call, seed) for seed in range(4) for call in calls]
    serial = [call(seed) for call, seed in jobs]
    random_state = torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(lambda job: job[0](job[1]), jobs))
    torch.testing.assert_close(threaded, serial, rtol=0, atol=0)
    assert torch.get_default_dtype() == torch.float32
    assert torch.get_rng_state().equal(random_state)
    assert pyro.distributions.util.is_validation_enabled()


def test_unseeded_draws_in_one_thread_leave_seeded_ones_in_another_alone():
    posterior = fit(linear, CLIENTS)
    ensemble = posterior.ensemble(NEW, 20)["y"]
    serial = posterior.predict(NEW, 50, seed=1)["y"]
    with ThreadPoolExecutor(4) as pool:
        noise = pool.map(lambda _: ensemble.sample((5,)), range(40))
        seeded = pool.map(lambda _: posterior.predict(NEW, 50, seed=1)["y"], range(40))
    assert all(draws.equal(serial) for draws in seeded)
    assert len({float(draws.sum()) for draws in noise}) == 40


def test_a_thread_that_waits_lets_others_work_and_then_has_its_scope_back():
    seen = []

    def work():
        seen.append(torch.get_default_dtype())
        with isolated():
            seen.append(torch.get_default_dtype())

    with isolated(), isolated():
        with released():
            other = threading.Thread(target=work, daemon=True)
            other.start()
            other.join(60)
        seen.append(torch.get_default_dtype())
    assert seen == [torch.float32, torch.float64, torch.float64]
    assert torch.get_default_dtype() == torch.float32
