"""Clients in threads give the very numbers of clients in turn."""

import threading

import pytest
import torch
from network_tools import blobs, classifier, fit, small_network

import pyrofed
from pyrofed.baselines import FedLapCov
from pyrofed.training import threads, trainer


@pytest.fixture(autouse=True)
def own_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("method", [pyrofed.IVONADMM(epochs=2), FedLapCov(epochs=2)], ids=type)
def test_the_result_does_not_depend_on_the_number_of_threads(method, monkeypatch):
    model, results, users = classifier(pyrofed.bayesian(small_network(hidden=2000))), [], set()
    train = trainer.Group.train

    def recorded(*arguments, **options):
        users.add(threading.current_thread())
        return train(*arguments, **options)

    monkeypatch.setattr(trainer.Group, "train", recorded)
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(fit(model, blobs(), method, 2).gaussian)
        assert torch.get_num_threads() == count
    assert len(users) > 1
    assert torch.equal(results[0].loc, results[1].loc)
    assert torch.equal(results[0].precision, results[1].precision)


def test_a_jobs_error_reaches_the_caller_and_no_thread_is_left():
    torch.set_num_threads(2)
    before = threading.active_count()
    with pytest.raises(ZeroDivisionError), threads.spread(3, most=3) as mapper:
        list(mapper(lambda n: 1 / n, [1, 0, 2]))
    assert (threading.active_count(), torch.get_num_threads()) == (before, 2)


def test_ctrl_c_does_not_wait_for_the_other_clients_rounds(monkeypatch):
    train, finished = trainer.Group.train, []

    def interrupted(group, *arguments, **options):
        if group.positions == [0]:
            raise KeyboardInterrupt
        assert group.trainer.abandoned.wait(60)
        finished.append(train(group, *arguments, **options))

    monkeypatch.setattr(trainer.Group, "train", interrupted)
    torch.set_num_threads(2)
    with pytest.raises(KeyboardInterrupt):
        fit(classifier(pyrofed.bayesian(small_network(2000))), blobs(), pyrofed.IVONADMM(), 1)
    assert not finished
