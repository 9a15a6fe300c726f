"""IVON-ADMM with a compressor: its answers, its bytes, and what both sides know."""

import math
from dataclasses import dataclass, replace

import pyro
import pyro.distributions as dist
import pytest
import torch
from network_tools import Regression, blobs, classifier, fit, linear, randn, small_network
from study_tools import COMPRESSED, Trial

import pyrofed
from pyrofed import IVONADMM, NoCompression, Quantise, RandomK, Sign, TopK
from pyrofed.federation.in_process import InProcess
from pyrofed.federation.plan import Plan
from pyrofed.fitting.run import Run
from pyrofed.methods.ivon_admm.compressed.channel import Channel
from pyrofed.methods.ivon_admm.compressed.factors import Factoring
from pyrofed.methods.protocol import Party
from pyrofed.methods.stages import Rounds
from pyrofed.model.inputs.clients import bind_clients
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.scope import isolated

FACTORING = Factoring.of(Layout({"w": (20, 3, 10), "b": (7,), "s": ()}))


def network_model(hidden=24):
    return classifier(pyrofed.bayesian(small_network(hidden)))


def test_a_product_of_rows_and_columns_arrives_to_the_rounding_of_its_factors():
    matrix = torch.outer(randn(20, seed=0).exp(), (5 * randn(30, seed=1)).exp())
    vector = torch.cat([matrix.flatten(), randn(8, seed=2)])[None]
    message = FACTORING.pack(vector)
    assert len(message) == FACTORING.length == 2 * (20 + 30 + 8)
    # Each of two factors has 8 bits.
    torch.testing.assert_close(FACTORING.unpack(message, vector), vector, rtol=2**-7, atol=0)
    assert FACTORING.pack(vector * math.inf) is None


@pytest.mark.parametrize("compressor", [Sign(), Quantise(4), TopK(0.1), RandomK(0.2)])
def test_the_receiver_knows_what_the_sender_thinks_and_catches_up(compressor):
    """The entries span many orders of magnitude, and some never change."""
    channel = Channel(compressor, FACTORING)
    sizes = (3 * randn(1, FACTORING.dim, seed=0)).exp()
    wanted = (sizes * randn(1, FACTORING.dim, seed=1)).float()
    wanted[:, :30] = 0
    known = heard = torch.zeros_like(wanted)
    for seed in range(80):
        message, known = channel.send(known, wanted, sizes.float() ** 2, seed)
        heard = channel.read(message, sizes.float() ** 2, heard)
    assert torch.equal(known, heard)
    assert (known - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize("compressor", [Sign(), TopK(0.5), NoCompression()])
def test_an_untempered_fit_ends_at_the_mean_field_posterior(compressor):
    problem = Regression()
    result = fit(linear, problem.clients, IVONADMM(compressor=compressor), 60)
    # Minibatch noise remains in the mean, and the curvature is a Monte Carlo estimate.
    assert problem.error(result.gaussian.loc) < 0.5
    sds = result.sample(20_000)["w"].std(0) * problem.precision.diag().sqrt()
    assert (sds.log().abs() < 0.1).all()


def test_signs_train_a_network_as_well_in_a_tenth_of_the_bytes():
    layers = [torch.nn.Linear(2, 100), torch.nn.ReLU(), torch.nn.Linear(100, 100), torch.nn.ReLU()]
    module = torch.nn.Sequential(*layers, torch.nn.Linear(100, 3))
    for seed, weights in enumerate(module.parameters()):
        weights.data = 0.1 * randn(*weights.shape, seed=seed).float()
    model = classifier(pyrofed.bayesian(module))
    plain, signs = (
        fit(model, blobs(), IVONADMM(epochs=3, compressor=c), 15) for c in (None, Sign())
    )
    sent = [r.history[["bytes_up", "bytes_down"]].sum(axis=None) for r in (plain, signs)]
    assert sent[1] < sent[0] / 10
    # That is two standard errors of an accuracy on 1,000 rows.
    held_out = blobs((400, 300, 300), seed=9)
    expected, actual = (r.score(held_out, draws=8).accuracy for r in (plain, signs))
    assert actual > expected - 0.012 > 0.9


@pytest.mark.parametrize("field", [None, "excess_after", "excess_before"])
def test_both_sides_know_the_same_even_after_a_bad_round(field):
    rounds = []

    @dataclass(frozen=True, kw_only=True)
    class BadThirdRound(IVONADMM):
        def server_step(self, server, progress, total):
            rounds.append(None)
            if field and len(rounds) == 3:
                total = replace(total[0], **{field: torch.ones(1, 1)}), *total[1:]
            return super().server_step(server, progress, total)

    model, method = network_model(), BadThirdRound(epochs=1, compressor=Quantise(3))
    with isolated():
        clients = InProcess(Party(bind_clients(model, blobs(), {}), method))
        loop = Run(model, clients, Plan(method, (), {}, 0, False), isolated).loop
        loop.run([Rounds(6)])
    link = loop.state.rounds.memory.link
    mean, (_, own) = clients.states["6"]
    assert loop.history[-1]["undone"] == bool(field)
    assert torch.equal(mean[:1], link.mean)
    duals = own.dual.sum(0, keepdim=True).double()
    # They are added in another order, in float32.
    torch.testing.assert_close(link.duals, duals, rtol=0, atol=1e-6 * float(own.dual.abs().max()))


def test_a_round_that_overflows_is_undone():
    method = IVONADMM(epochs=1, lr=1e30, compressor=Sign())
    with pytest.warns(pyrofed.ConvergenceWarning, match="blew up"):
        result = fit(linear, [(x.float(), y.float()) for x, y in Regression().clients], method, 20)
    assert result.gaussian.loc.isfinite().all()


def test_a_checkpoint_resumes_exactly(tmp_path):
    model, method = network_model(), IVONADMM(epochs=1, compressor=Quantise(2))
    whole = fit(model, blobs(), method, 5)
    fit(model, blobs(), method, 2, checkpoint=tmp_path / "state")
    resumed = fit(model, blobs(), method, 5, checkpoint=tmp_path / "state")
    assert torch.equal(resumed.gaussian.loc, whole.gaussian.loc)
    with pytest.raises(pyrofed.FileError, match="the method or its settings"):
        fit(model, blobs(), IVONADMM(epochs=1), 5, checkpoint=tmp_path / "state")


def test_without_a_compressor_the_settings_read_as_old_checkpoints_have_them():
    assert repr(IVONADMM()).endswith("beta2=None)")


NETWORK = """\
import pyro
import pyro.distributions as dist
import torch
from torch import nn

import pyrofed

module = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
for weights in module.parameters():
    weights.data = torch.linspace(-0.5, 0.6, weights.numel()).view_as(weights)
network = pyrofed.bayesian(module)


def model(treated, risk, y=None):
    logits = network(torch.stack([treated.to(risk), risk], -1)).squeeze(-1)
    with pyro.plate("patients", len(risk)):
        pyro.sample("y", dist.Bernoulli(logits=logits), obs=y)
"""


@pytest.mark.parametrize("compressor", [Sign(), NoCompression()])
def test_a_study_needs_consent_to_unmasked_rounds_and_gives_the_same_result(compressor, tmp_path):
    method = IVONADMM(epochs=1, compressor=compressor)
    trial = Trial.create(tmp_path, NETWORK, method=method, rounds=3)
    if compressor == Sign():
        with pytest.raises(pyrofed.SiteError, match=r'unmasked = \["compressed"\]'):
            trial.site(0).run(once=True)
        (tmp_path / "rules.toml").write_text(COMPRESSED)
    result = trial.fit(trial.direct())
    expected = trial.in_process(method=method, rounds=3)
    torch.testing.assert_close(result.gaussian.loc, expected.gaussian.loc, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compressor": "sign"}, "must be a compressor"),
        ({"compressor": Sign(), "rho": 1.0}, "leave out `rho`"),
        ({"compressor": Sign(), "participation": 0.5}, "leave out `participation`"),
    ],
)
def test_settings_that_cannot_be_compressed_are_refused(settings, message):
    with pytest.raises(pyrofed.SettingsError, match=message):
        IVONADMM(**settings)


def test_raw_units_and_the_last_check_work_with_a_compressor():
    network = pyrofed.bayesian(small_network(16, 1))

    def model(x, y=None):
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(network(x).squeeze(-1), 2e4), obs=y)

    x = randn(200, 2, seed=0).float()
    y = 3e5 + 1e5 * x[:, 0] + 2e4 * randn(200, seed=1).float()
    clients = list(zip((2000 + 500 * x).chunk(2), y.chunk(2), strict=True))
    result = fit(model, clients, IVONADMM(epochs=5, compressor=Sign()), None)
    assert result.converged and result.history["stage"].iloc[-1] == "check"
    errors = result.ensemble({"x": 2000 + 500 * x}, draws=50)["y"].mean - y
    # The noise's sd is 20,000, and a constant errs by 100,000.
    assert errors.square().mean().sqrt() < 25_000
