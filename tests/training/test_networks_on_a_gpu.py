"""Minibatch methods on a GPU, where steps are fused and replayed, against the CPU's plain loop."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from network_tools import Regression, blobs, classifier, fit, linear, randn, seeded, small_network
from torch import nn
from torch.testing import assert_close

import pyrofed
from pyrofed import IVONADMM
from pyrofed.baselines import FedAvg, FedLap, FedLapCov, FedProx

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CLIENTS = [(x.double(), y) for x, y in blobs(sizes=(100, 40, 41))]
MODEL = classifier(pyrofed.bayesian(small_network()))
SHORT = {"epochs": 2, "batch_size": 16}


def assert_same(model, clients, method, tolerance=1e-6):
    """In float64 only the order of sums differs."""
    cpu, gpu = (fit(model, clients, method, 3, device=device) for device in ("cpu", "cuda"))
    # What follows a semicolon is about the shortcuts of one device.
    for client, evaluator in cpu.evaluators.items():
        assert gpu.evaluators[client].split(";")[0] == evaluator.split(";")[0]
    expected, found = (result._record.gaussian for result in (cpu, gpu))
    assert (found.loc.cpu() - expected.loc).norm() < tolerance * expected.loc.norm()
    assert_close(found.precision.cpu(), expected.precision, rtol=100 * tolerance, atol=0)
    return gpu


@pytest.mark.parametrize(
    "method",
    [IVONADMM(**SHORT), FedAvg(optimiser="sgd", **SHORT), FedProx(**SHORT), FedLap(**SHORT)],
    ids=lambda method: type(method).__name__,
)
def test_each_method_takes_the_cpus_steps(method):
    assert_same(MODEL, CLIENTS, method)


def test_fedlap_cov_finds_the_laplace_approximation():
    # A GPU simulates other outcomes than a CPU. The allowances are those of the CPU's test.
    problem, method = Regression(), FedLapCov(epochs=6, batch_size=8, lr=0.01, damping=0.2)
    found = fit(linear, problem.clients, method, 30, device="cuda").gaussian
    assert problem.error(found.loc.cpu()) < 2
    assert_close(found.precision.cpu(), problem.precision.diag(), rtol=0.35, atol=0)


def test_a_float32_convolutional_network_follows_the_cpu_and_its_seed():
    layers = lambda: (nn.Conv2d(1, 8, 3), nn.GroupNorm(2, 8), nn.Tanh(), nn.Conv2d(8, 3, 4))  # noqa: E731
    model = classifier(pyrofed.bayesian(seeded(lambda: nn.Sequential(*layers(), nn.Flatten()))))
    clients = [(randn(n, 1, 6, 6, seed=n).float(), torch.arange(n) % 3) for n in (70, 50, 20)]
    # A GPU's convolutions keep ten bits of each input.
    first = assert_same(model, clients, IVONADMM(**SHORT), tolerance=3e-3)
    again = fit(model, clients, IVONADMM(**SHORT), 3, device="cuda")
    assert torch.equal(first.gaussian.loc, again.gaussian.loc)


def with_a_factorisation(x, y):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    covariance = torch.eye(2) + w[:, None] * w
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.MultivariateNormal(w, covariance), obs=x)


def through_numpy(x, y):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(torch.tensor(x.cpu().numpy()) @ w, 1.0), obs=y.double())


@pytest.mark.parametrize("model", [with_a_factorisation, through_numpy])
def test_a_model_that_no_graph_can_replay_is_still_right(model):
    assert_same(model, CLIENTS, IVONADMM(**SHORT))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_module_and_data_on_the_gpu_serve_any_device_and_a_file(device, tmp_path):
    module = small_network().cuda()
    module[0].requires_grad_(False)
    model, (x, y) = classifier(pyrofed.bayesian(module)), CLIENTS[0]
    clients = [(x.cuda(), y.cuda()) for x, y in CLIENTS]
    result = fit(model, clients, IVONADMM(**SHORT), 2, device=device)
    result.save(tmp_path / "network")
    scores = [
        found.ensemble({"x": x}, draws=4)["y"].log_prob(y).cpu()
        for found in (result, pyrofed.load(tmp_path / "network", model))
    ]
    assert_close(*scores)


def test_a_resumed_fit_equals_one_that_never_stopped(tmp_path):
    method, options = IVONADMM(participation=2 / 3, **SHORT), {"device": "cuda"}
    fit(MODEL, CLIENTS, method, 2, checkpoint=tmp_path / "state", **options)
    resumed = fit(MODEL, CLIENTS, method, 4, checkpoint=tmp_path / "state", **options)
    assert_close(resumed.gaussian.loc, fit(MODEL, CLIENTS, method, 4, **options).gaussian.loc)
