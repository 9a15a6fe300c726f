"""The rounds themselves: the paper's equations, their traffic, backing off, and minibatches."""

import pytest
import torch
from sparse_tools import Regression, dealt, estimate, randn, watched
from torch.testing import assert_close

import pyrofed
from inference.networks.architectures import classifier
from pyrofed import FedCEF, GroupLasso, NuclearNorm, RandomK, TopK
from pyrofed.baselines import FedCanon, FedDA, UncompressedFedCEF
from pyrofed.federation.in_process import InProcess
from pyrofed.federation.plan import Plan
from pyrofed.federation.totals import Total, add_up
from pyrofed.fitting.run import Run
from pyrofed.io.records import decode, encode
from pyrofed.methods.protocol import Party
from pyrofed.model.inputs.clients import bind_clients
from pyrofed.model.runs.scope import isolated

DATA, EVEN = Regression(), Regression(sizes=(40, 40, 40))
STEP, STEPS = 0.02, 3
PAPER = {"lr": STEP, "local_steps": STEPS}
SCHEDULES = {"exact": {}, "paper": PAPER, "minibatch": {"batch_size": 8, "local_steps": 2}}


def flat(result):
    return torch.cat([result.values["beta"], result.values["level"][None]])


def gradient(client, z):
    x = torch.cat([client["x"], client["x"][:, :1] ** 0], 1)
    return x.T @ (x @ z - client["y"]) / len(x)


def prox(z, step):
    return torch.cat([torch.nn.functional.softshrink(z[:-1], step * 10 / 120), z[-1:]])


def by_hand(rounds, compress, momentum, local_prox=prox):
    z, c = torch.zeros(2, 31).double()
    controls, velocities = torch.zeros(2, 3, 31).double()
    for _ in range(rounds):
        for client, c_k, v_k in zip(EVEN.clients, controls, velocities, strict=True):
            before = x = z
            for j in range(1, STEPS + 1):
                before = before - STEP * (gradient(client, x) + c - c_k)
                x = local_prox(before, j * STEP)
            v_k.lerp_((z - before) / (STEP * STEPS) + c_k - c, momentum)
            c_k += compress(v_k - c_k)
        c = controls.mean(0)
        z = prox(z - STEP * STEPS * c, STEP * STEPS)
    return z


@pytest.mark.parametrize(
    "method, rule",
    [
        (FedCEF(TopK(0.1), momentum=0.5, **PAPER), (TopK(0.1), 0.5)),
        (UncompressedFedCEF(**PAPER), (torch.clone, 1.0)),
        (FedCanon(**PAPER), (torch.clone, 1.0, lambda z, step: z)),
    ],
)
def test_given_steps_follow_the_equations(method, rule):
    # A fit returns the last point that the clients have tried, which is one round behind.
    assert_close(flat(EVEN.fit(method, rounds=7)), by_hand(6, *rule), rtol=0, atol=1e-12)


def test_fedda_follows_its_equations():
    dual = torch.zeros(31).double()
    for done in range(0, 6 * STEPS, STEPS):
        ends = [dual.clone() for _ in EVEN.clients]
        for client, end in zip(EVEN.clients, ends, strict=True):
            for j in range(STEPS):
                end -= STEP * gradient(client, prox(end, STEP * (done + j)))
        dual = torch.stack(ends).mean(0)
    found = flat(EVEN.fit(FedDA(**PAPER), rounds=7))
    assert_close(found, prox(dual, STEP * 6 * STEPS), rtol=0, atol=1e-12)


@pytest.mark.parametrize("options", SCHEDULES.values(), ids=SCHEDULES)
def test_both_downlinks_give_the_same_iterates(options):
    def run(downlink):
        seen, method = [], FedCEF(TopK(0.05), downlink=downlink, **options)
        result = DATA.fit(method, rounds=14, callback=lambda result: seen.append(flat(result)))
        return torch.stack(seen), result.history["bytes_down"].sum()

    (sparse, fewer), (dense, more) = run("auto"), run("dense")
    # Recovering c from z̃ loses a few digits.
    assert_close(sparse, dense, rtol=0, atol=1e-10)
    assert fewer < more and sparse[-1].any()


@pytest.mark.parametrize("options", [PAPER, SCHEDULES["minibatch"]], ids=["paper", "minibatch"])
def test_the_servers_c_stays_the_mean_of_the_clients(options):
    for run in watched(DATA.model, DATA.clients, FedCEF(TopK(0.1), **options), rounds=14):
        _, own = run.clients.states[str(len(run.history) - 1)]
        c = run.state.rounds.memory.accepted.shared.control[0]
        assert_close(c, own.control.mean(0), rtol=0, atol=1e-12)
    assert c.any()


def test_it_stays_their_mean_while_the_preconditioner_is_learnt():
    problem = Regression("bernoulli", dim=60, weight=3.0)
    for run in watched(problem.model, problem.clients, FedCEF(), rounds=30):
        _, own = run.clients.states[str(len(run.history) - 1 - run.state.rounds.undo)]
        known = run.state.rounds.memory.accepted.shared
        assert_close(known.control[0], own.control.mean(0), rtol=0, atol=1e-10 / 120)
    assert len(known.preconditioner.index)


class Apart:
    """Each client alone, with its requests, state and settings passing through bytes."""

    def __init__(self, bound, method):
        self.sites = [InProcess(Party({n: b}, decode(encode(method)))) for n, b in bound.items()]
        self.up, self.down = [], []

    def __len__(self):
        return len(self.sites)

    def set_up(self, request):
        return {name: r for site in self.sites for name, r in site.set_up(request).items()}

    def exchange(self, envelope, chosen):
        sent, totals = encode(envelope), []
        assert envelope.body.evaluations(self.server) > 0
        for site in self.sites:
            messages = decode(encode(site.answer(decode(sent))))
            site.states = decode(encode(site.states))
            totals.append(Total.of(envelope.body, self.server.method, messages, 1))
            self.up.append(len(encode(*messages)))
        self.up[-len(self) :] = [sum(self.up[-len(self) :])]
        self.down.append(len(sent) * len(self))
        return add_up(totals)


@pytest.mark.parametrize("options", SCHEDULES.values(), ids=SCHEDULES)
def test_sites_alone_give_the_same_iterates_and_bytes(options):
    method = FedCEF(RandomK(0.2), **options)
    together = DATA.fit(method, rounds=12)
    with isolated():
        apart = Apart(bind_clients(DATA.model, DATA.clients, {}), method)
    run = Run(DATA.model, apart, Plan(method, (), {}, 0, False), isolated)
    apart.server = run.server
    assert_close(flat(run.finish(12)[0]), flat(together), rtol=0, atol=1e-9)
    assert together.history["bytes_up"][1:].tolist() == apart.up
    assert together.history["bytes_down"][1:].tolist() == apart.down


def test_a_site_refuses_a_kind_of_request_that_its_settings_would_not_send():
    run = next(watched(DATA.model, DATA.clients, FedCEF(), rounds=1))
    with pytest.raises(ValueError, match="not due"):
        FedCEF(lr=0.1).evaluations(run.server, run.state.rounds.request)


@pytest.mark.parametrize("options", SCHEDULES.values(), ids=SCHEDULES)
def test_a_checkpoint_resumes(options, tmp_path):
    method, path = FedCEF(RandomK(0.2), **options), tmp_path / "fit"
    DATA.fit(method, rounds=5, checkpoint=path)
    resumed = DATA.fit(method, rounds=10, checkpoint=path)
    assert torch.equal(flat(resumed), flat(DATA.fit(method, rounds=10)))


def test_a_wide_fit_sends_a_small_share_of_the_bytes():
    problem = Regression(dim=3000, weight=60.0)
    small, large = (problem.fit(FedCEF(TopK(f))).history["bytes_up"][1:] for f in (0.01, 1.0))
    assert small.median() < 0.015 * large.max() and small.sum() < 0.25 * large.sum()


@pytest.mark.parametrize("batch_size", ["all", 16])
def test_a_step_that_diverges_is_backed_off_and_never_returned(batch_size):
    method, losses = FedCEF(TopK(0.3), lr=1e4, local_steps=2, batch_size=batch_size), []

    def watch(result):
        beta, level = result.values["beta"], result.values["level"]
        losses.append((DATA.y - level - DATA.x @ beta).square().sum() / 2 + 10 * beta.abs().sum())

    history = DATA.fit(method, rounds=60, callback=watch).history
    assert history["restarts"].max() > 0
    assert max(losses) <= losses[0]
    watch(DATA.fit(FedCEF()))
    first, *_, last, least = losses
    assert last - least < (first - least) / 4


def test_small_updates_are_not_convergence():
    class Silent(pyrofed.Compressor):
        def compress(self, vector, seed):
            return 0 * vector

    result = DATA.fit(FedCEF(Silent(), lr=0.01, local_steps=1), rounds=10)
    assert not result.converged and result.history["residual"].min() > 1


def test_the_residual_under_minibatches_shrinks_as_batches_grow():
    problem = Regression(dim=8, sizes=(256,) * 4)

    def floor(size):
        method = FedCEF(TopK(0.25), lr=0.03, local_steps=3, batch_size=size)
        seen = []
        result = problem.fit(method, rounds=130, callback=lambda r: seen.append(r.values))
        true = sum(map(problem.violation, seen[-30:])) / 30
        return torch.tensor([true, result.history["residual"][-30:].mean()])

    # Noise falls with the root of the batch, so eight times the rows should give about a third.
    small, middling, whole = map(floor, (4, 32, 256))
    assert (middling < 0.6 * small).all() and (whole < 0.1 * middling).all()


def test_minibatches_choose_their_steps_on_raw_scales():
    scaled = Regression(dim=6, sizes=(200,) * 4)
    scaled.x = scaled.x * torch.logspace(-1, 4, 6)
    clients = dealt(scaled.sizes, x=scaled.x, y=scaled.y)
    found = estimate(scaled.model, clients, FedCEF(TopK(0.3), batch_size=32, local_steps=3))
    # The noise that is left lies within the estimate's own standard error.
    assert scaled.violation(found.values) < 1


def network_problem(prior="laplace"):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = torch.nn.Sequential(
            torch.nn.Linear(10, 24), torch.nn.ReLU(), torch.nn.Linear(24, 3)
        )
    x = randn(600, 10, seed=0).float()
    x = x[x[:, 0].argsort()]
    y = (x[:, 0] * x[:, 1] > 0).long()
    network = pyrofed.bayesian(module, 1.0, prior=prior)
    return classifier(network), dealt((150,) * 4, x=x, y=y)


def test_a_network_gets_minibatches_by_itself_and_becomes_sparse():
    model, clients = network_problem()
    found = estimate(model, clients, FedCEF(TopK(0.05)), rounds=150)
    assert all("minibatches" in way for way in found.evaluators.values())
    # No line separates these classes, and only two of the ten inputs matter.
    assert found.score(clients, draws=1).accuracy > 0.9
    weights = found.values["0.weight"].abs()
    assert weights[:, 2:].mean() < 0.1 * weights[:, :2].mean() and (weights == 0).any()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_clients_in_one_batch_take_the_steps_of_clients_alone(device, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    model, clients = network_problem()
    clients = [{"x": client["x"].double(), "y": client["y"]} for client in clients]
    penalties = {"0.weight": GroupLasso(2.0)}
    method = FedCEF(TopK(0.1), penalties=penalties)
    together = estimate(model, clients, method, rounds=6, device=device).values
    monkeypatch.setattr("pyrofed.training.trainer.CPU_LOCKSTEP_DIM", 0)
    alone = estimate(model, clients, method, rounds=6).values
    assert_close(together, alone, rtol=1e-6, atol=1e-9, check_device=False)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("penalties", [None, {"beta": GroupLasso(5.0, torch.arange(30) // 3)}])
def test_a_gpu_finds_the_same_mode(penalties):
    cpu, gpu = (flat(DATA.fit(FedCEF(penalties=penalties), device=d)) for d in ("cpu", "cuda"))
    assert_close(gpu.cpu(), cpu, rtol=0, atol=1e-6)


def test_a_nuclear_norm_lowers_the_rank_of_a_layer():
    model, clients = network_problem("normal")
    method = FedCEF(None, penalties={"0.weight": NuclearNorm(30.0)})
    weights = estimate(model, clients, method, rounds=30).values["0.weight"]
    assert torch.linalg.matrix_rank(weights, rtol=1e-5) < 6
