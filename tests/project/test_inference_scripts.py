"""The scripts under inference/ and the gallery under models/, at sizes that take seconds."""

import math
from dataclasses import replace

import pandas as pd
import pytest
import torch
from pyro import poutine

import pyrofed
from inference import calibration, demo, simulated
from inference.networks import shift
from inference.networks.architectures import classifier
from inference.networks.finetuning.memory import ClientMemory
from inference.output import markdown
from inference.speed import fitters, problems, pyro_twins, report
from inference.toy import outliers, ridge
from inference.toy.iterates import rounds_until
from models import pancreatitis


def test_hospitals_together_know_more_than_any_alone():
    hospitals = pancreatitis.load_clients()
    together = pyrofed.fit(pancreatitis.model, hospitals, progress=False)
    table = demo.compare(together, hospitals)
    width = table["95%"] / table["5%"]
    assert width.idxmin() == "together"
    # NUTS on the pooled rows puts the log odds ratio at -0.77, with sd 0.25.
    assert math.log(table.loc["together", "odds ratio"]) == pytest.approx(-0.77, abs=0.025)


def test_ridge_takes_bayesian_admm_one_round_and_admm_more():
    clients = ridge.make_clients(side=2)
    bayesian = pyrofed.BayesADMM("full", rho=1 / len(clients), correct=False)
    assert ridge.errors(clients, bayesian, rounds=1).item() < 1e-8
    assert ridge.errors(clients, pyrofed.baselines.ADMM(15.0), rounds=1).item() > ridge.CLOSE


def test_outliers_delay_admm_longer_than_bayesian_admm():
    clients = outliers.make_clients(outliers.PAPER_SEED)
    needed = outliers.rounds_needed(outliers.run(clients, rounds=5), clients)
    assert needed["Bayesian ADMM"] <= 2 < needed["ADMM"]


@pytest.mark.parametrize(("good", "first"), [([1, 1], 1), ([1, 0, 1, 1], 3), ([1, 0], None)])
def test_a_round_counts_only_if_all_later_ones_are_good(good, first):
    assert rounds_until(torch.tensor(good).bool()) == first


def test_simulated_clients_follow_one_truth():
    clients, truth = simulated.simulate(simulated.linear, [2_000, 2_000], 2)
    for data in clients.values():
        z = (data["y"] - truth["intercept"] - data["x"] @ truth["beta"]) / truth["noise"]
        # Four standard errors of a mean square.
        assert z.square().mean().item() == pytest.approx(1, abs=4 * math.sqrt(2 / len(z)))


def test_calibration_tells_uniform_ranks_from_overconfident_ones():
    ranks = pd.DataFrame({"right": range(1_000), "narrow": [0, 500, 501, 999] * 250})
    table = calibration.coverage(ranks)
    assert table["coverage"].tolist() == [0.9, 0.5]
    assert table["uniformity p"].tolist() == pytest.approx([1, 0])


def test_a_multilevel_study_ranks_shared_and_local_sites():
    ranks, flagged = calibration.study(calibration.DESIGNS["multilevel"], seed=0)
    assert set(ranks) == {"intercept", "spread", "beta[0]", "beta[1]", "baseline"}
    assert all(0 < rank < calibration.DRAWS for rank in ranks.values())
    assert not flagged


@pytest.fixture
def float64():
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(dtype)


def log_joint(model, values, data, sites=None):
    trace = poutine.trace(poutine.condition(model, values)).get_trace(**data)
    return trace.log_prob_sum(lambda name, _: sites is None or name in sites).item()


@pytest.mark.parametrize(
    "problem", [p for p in problems.built_in() if p.local], ids=lambda p: p.name
)
def test_a_pooled_twin_has_its_clients_joint_density(problem, float64):
    twin, pooled = pyro_twins.twin(problem), problem.pooled()
    trace = poutine.util.prune_subsample_sites(poutine.trace(twin).get_trace(**pooled))
    values = {name: trace.nodes[name]["value"] for name in trace.stochastic_nodes}
    (local,) = problem.local
    total = 0.0
    for k, data in enumerate(problem.clients.values()):
        # The shared prior counts with the first client only.
        sites = {local, *data} if k else None
        total += log_joint(problem.model, values | {local: values[local][k]}, data, sites)
    assert log_joint(twin, values, pooled) == pytest.approx(total, rel=1e-10)


def test_pooling_keeps_different_clients_subjects_apart():
    clients = {"a": {"subject": torch.tensor([0, 1, 1])}, "b": {"subject": torch.tensor([1, 0])}}
    pooled = problems.Problem("visits", simulated.linear, clients, ("effect",)).pooled()
    assert pooled["subject"].tolist() == [0, 1, 1, 3, 2]
    assert pooled["client"].tolist() == [0, 0, 0, 1, 1]


def test_pyro_peers_return_draws_or_stop_at_the_limit():
    problem, effort = problems.warm_up(), fitters.Effort(steps=3, warmup=2, draws=2)
    assert fitters.pyro_svi(problem, effort).draws["noise"].shape == (fitters.SCORING_DRAWS,)
    assert fitters.pyro_nuts(problem, effort).draws["beta"].shape == (2, 1)
    assert fitters.pyro_nuts(problem, replace(effort, limit=0)).draws is None


def test_errors_are_in_units_of_the_reference():
    draws = {"a": torch.tensor([[1.0, 0.0], [1.0, 2.0], [1.0, 4.0]])}
    reference = {"a": {"mean": torch.tensor([1.0, 0.0]), "sd": torch.tensor([0.0, 4.0])}}
    assert report.errors(draws, reference) == pytest.approx((0.5, math.log(2)))


def test_a_stopped_peer_makes_the_speed_up_a_lower_bound():
    rows = [report.Row(name, "pyrofed", 0.5, 0.0, 0.0) for name in "ab"]
    rows += [report.Row("a", "peer", 1.0, 0.0, 0.0), report.Row("b", "peer", 4.0)]
    cells = markdown(report.speed_ups(rows)).splitlines()[-1].strip("|").split("|")
    assert [cell.strip() for cell in cells] == ["peer", "2", "at least 4.0x", "2.0x (a)"]


def test_the_shift_study_finds_an_untrained_network_unsure_of_unseen_digits(capsys):
    shift.main(["--dataset", "digits", "--rounds", "1", "--seeds", "0", "--lr", "1e-9"])
    lines = capsys.readouterr().out.splitlines()
    (row,) = (line for line in lines if "unseen" in line and "FedAvg" in line)
    nll, confidence = map(float, row.split("|")[4:6])
    # Random weights give logits of about 0.1.
    assert (nll, confidence) == pytest.approx((math.log(8), 1 / 8), abs=0.03)


def test_a_clients_memory_counts_what_is_held_at_once():
    with ClientMemory() as memory:
        kept = torch.zeros(100, dtype=torch.uint8)
        for _ in range(3):
            kept.view(10, 10).clone()
    assert memory.total == 100


def test_a_client_that_fine_tunes_never_holds_100_bytes_a_weight():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(*shape) for shape in [(8, 800), (800, 800), (800, 800), (800, 2)]]
    module = torch.nn.Sequential(*layers)
    model = classifier(pyrofed.bayesian(module, prior_mean="current"))
    client = torch.randn(8, 8), torch.arange(8) % 2
    memory = ClientMemory()
    with memory.watching():
        pyrofed.fit(model, [client], method=pyrofed.IVONADMM(epochs=1), rounds=2, progress=False)
    assert max(memory.peaks) < 100 * sum(weights.numel() for weights in module.parameters())
