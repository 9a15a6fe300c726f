"""The GPU's path on a CPU: clients in one batch, steps captured and replayed, updates compiled."""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from network_tools import blobs, classifier, fit, small_network
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pyrofed
from pyrofed.baselines import FedDyn
from pyrofed.training import lockstep, trainer
from pyrofed.training.graphs import cuda_graphs

CLIENTS = [(x.double(), y) for x, y in blobs(sizes=(9, 100, 3, 40, 41))]
MODEL = classifier(pyrofed.bayesian(small_network()))
SHORT = {"epochs": 2, "batch_size": 16}
METHODS = {
    "default": pyrofed.IVONADMM(temperature=0.5, **SHORT),
    "paper": pyrofed.IVONADMM(rho=1.0, initial_hessian=1.0, cosine_rounds=4, **SHORT),
    "feddyn": FedDyn(participation=0.8, **SHORT),
}


def fitted(method):
    return fit(MODEL, CLIENTS, method, 3)._record.gaussian


@pytest.fixture(scope="module", params=METHODS)
def reference(request):
    """A method, and its result when clients train one after another."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "CPU_LOCKSTEP_DIM", 0)
        return METHODS[request.param], fitted(METHODS[request.param])


def assert_same(method, expected):
    # Only the order of float64 sums differs.
    actual = fitted(method)
    assert_close((actual.loc, actual.precision), (expected.loc, expected.precision))


class Recording(TorchDispatchMode):
    """Stands in for a CUDA graph. A capture changes nothing, and a replay reuses its memory."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def capture_begin(self, pool, capture_error_mode):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait"
        call = partial(function, *args, **(kwargs or {}))
        if function._schema.is_mutable:
            self.calls.append((call, []))
            return (kwargs or {}).get("out", args[0])
        result = call()
        if not function.is_view:
            self.calls.append((call, tree_leaves(result)))
        return result

    def replay(self):
        Recording.replays += 1
        for call, outputs in self.calls:
            for output, value in zip(outputs, tree_leaves(call()), strict=False):
                output.copy_(value)


@contextmanager
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "captures", lambda tensor: True)
    unused = "Stream current_stream graph_pool_handle get_sync_debug_mode set_sync_debug_mode"
    for name in unused.split():
        monkeypatch.setattr(torch.cuda, name, lambda *arguments: Mock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    cuda_graphs.fused.cache_clear()
    yield
    cuda_graphs.fused.cache_clear()


def test_clients_in_one_batch_take_the_same_steps(reference, monkeypatch):
    run = Mock(side_effect=lockstep.Lockstep.run)
    monkeypatch.setattr(lockstep.Lockstep, "run", lambda *arguments: run(*arguments))
    assert_same(*reference)
    assert run.call_count == 3


def test_captured_steps_replay_rightly_in_later_rounds(reference, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    monkeypatch.setattr(Recording, "replays", 0)
    with as_on_a_gpu(monkeypatch):
        assert_same(*reference)
    assert Recording.replays > 10


def test_each_update_compiles_as_one_graph(reference, monkeypatch):
    graphs = []
    compile_ = partial(torch.compile, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    monkeypatch.setattr(torch, "compile", compile_)
    monkeypatch.setattr(cuda_graphs.Replays, "call", lambda _, key, step, *inputs: step(*inputs))
    with as_on_a_gpu(monkeypatch):
        assert_same(*reference)
    # A point and two kinds of update, for one client or more. More would compile in every round.
    assert 0 < len(graphs) <= 9


def test_an_update_that_cannot_be_compiled_still_runs_once(monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
    count = torch.zeros(2)
    cuda_graphs.Fused(lambda tensor: tensor.add_(1))(count)
    assert count.tolist() == [1, 1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_agrees_with_the_cpu(reference):
    method, expected = reference
    actual = fit(MODEL, CLIENTS, method, 3, device="cuda")._record.gaussian
    assert_close(actual.loc.cpu(), expected.loc, rtol=1e-5, atol=1e-7)
