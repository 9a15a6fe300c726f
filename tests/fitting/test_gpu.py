"""`device="cuda"` gives the CPU's answers. Draws of latents are seeded on the CPU for both."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import NESTED_LOCAL, fit, logistic, logistic_data, nested, nested_problem, split
from torch.testing import assert_close

import pyrofed
from pyrofed import BayesADMM
from pyrofed.baselines import ADMM, PVI, BregmanADMM

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DATA = logistic_data()
CLIENTS = split(DATA, (120, 50, 30))


def on_both(model, clients, **options):
    return [fit(model, clients, device=device, **options) for device in ("cpu", "cuda")]


def assert_same(cpu, gpu):
    # Only float64 rounding differs, which line searches and mixing can magnify.
    assert_close(gpu, cpu, rtol=1e-5, atol=1e-6, check_device=False)


@pytest.fixture(scope="module")
def posteriors():
    return on_both(logistic, CLIENTS)


@pytest.mark.parametrize(
    "method",
    [
        *(BayesADMM(guide) for guide in ("full", "diagonal", "isotropic")),
        *(BayesADMM(rho=0.5), PVI(), BregmanADMM(rho=0.5), ADMM(rho=1.0)),
    ],
    ids=lambda method: f"{type(method).__name__}-{getattr(method, 'guide', '')}",
)
def test_whole_data_methods(method):
    cpu, gpu = on_both(logistic, CLIENTS, method=method, rounds=6)
    assert gpu._record.gaussian.loc.is_cuda
    assert gpu.evaluators == cpu.evaluators
    assert_same(cpu.summary().to_dict(), gpu.summary().to_dict())


def test_nested_local_sites_match_linear_algebra():
    clients, exact = nested_problem()
    posterior = fit(nested, clients, local=NESTED_LOCAL, device="cuda")
    assert posterior.log_evidence == pytest.approx(exact.log_evidence, abs=1e-6)
    drawn = posterior.sample(4000, given=clients["c0"])["hospital"]
    # At least 1,200 effective draws give a mean to 0.03 sd.
    assert abs(float(drawn.mean()) - exact.mean[1]) < 0.09 * exact.sd[1]


def test_a_random_intercept_and_a_mixture():
    def model(x, y=None):
        tau = pyro.sample("tau", dist.HalfNormal(1.0))
        site = pyro.sample("site", dist.Normal(0.0, tau))
        beta = pyro.sample("beta", dist.Normal(0.0, 2.0).expand([3]).to_event(1))
        with pyro.plate("rows", len(x)):
            kept = pyro.sample("kept", dist.Bernoulli(0.9), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Bernoulli(logits=kept * (site + x @ beta)), obs=y)

    cpu, gpu = on_both(model, CLIENTS, local=["site", "kept"])
    assert_same(cpu.gaussian.loc, gpu.gaussian.loc)
    assert_same(cpu.log_evidence, gpu.log_evidence)


@pytest.mark.parametrize(
    "figure",
    [
        lambda p: p.log_evidence,
        lambda p: p.sample(50),
        lambda p: p.ensemble({"x": DATA["x"]}, draws=50)["y"].log_prob(DATA["y"]),
        lambda p: p.ensemble({"x": DATA["x"]}, draws=50)["y"].mean,
        lambda p: p.score(CLIENTS, draws=50).log_density,
        lambda p: p.loo(CLIENTS).elpd,
        lambda p: p.influence(CLIENTS)["shift"].tolist(),
        lambda p: p.check(CLIENTS, draws=50).iloc[:, 0].tolist(),
        lambda p: pyrofed.compare({"a": p, "b": p}, CLIENTS).iloc[0, 0],
    ],
    ids=["evidence", "sample", "log_prob", "mean", "score", "loo", "influence", "check", "compare"],
)
def test_what_a_posterior_gives(posteriors, figure):
    assert_same(*map(figure, posteriors))


def test_predictions_follow_their_seed_and_leave_no_trace(posteriors):
    _, gpu = posteriors
    state, new = torch.cuda.get_rng_state(), {"x": DATA["x"][:5].cuda()}
    drawn = gpu.predict(new, draws=4000)["y"]
    assert torch.equal(drawn, gpu.predict(new, draws=4000)["y"])
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert gpu.ensemble(new, draws=9)["y"].sample((2,)).shape == (2, 5)
    # Four standard errors of a share of 4,000.
    assert_close(drawn.mean(0), gpu.ensemble(new, draws=4000)["y"].mean, rtol=0, atol=0.032)


def test_a_saved_result_loads_on_the_cpu(posteriors, tmp_path):
    cpu, gpu = posteriors
    gpu.save(tmp_path / "result")
    drawn = pyrofed.load(tmp_path / "result", logistic).sample(5)
    assert drawn["beta"].is_cpu
    assert_same(cpu.sample(5), drawn)


@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")], ids=str)
def test_a_checkpoint_resumes_on_either_device(posteriors, devices, tmp_path):
    fit(logistic, CLIENTS, rounds=1, device=devices[0], checkpoint=tmp_path / "state")
    resumed = fit(logistic, CLIENTS, device=devices[1], checkpoint=tmp_path / "state")
    assert_same(posteriors[0].gaussian.loc, resumed.gaussian.loc)


def test_a_parameter_that_was_made_on_the_cpu():
    start = torch.zeros(3)

    def model(x, y=None):
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Bernoulli(logits=x @ pyro.param("w", start)), obs=y)

    cpu, gpu = on_both(model, CLIENTS, method=ADMM(), rounds=6)
    assert_same(cpu.values, gpu.values)
