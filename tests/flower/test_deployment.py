"""Whole studies through real Flower, with TLS, node authentication and the example's proxy."""

import http.client
import ssl

import pytest
import torch
from flower_deployment import EXAMPLE, NODES, Deployment, until
from study_tools import COMPRESSED, LASSO, NAMES, Trial, assert_same_posterior

import pyrofed

pytestmark = pytest.mark.deployment


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("flower")).running() as deployment:
        yield deployment


@pytest.fixture
def flower(servers):
    yield servers
    servers.stop(*(servers.processes.keys() - {"link", "proxy"}))


def status(flower, port, path):
    context = ssl.create_default_context(cafile=flower.authority)
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=context, timeout=30)
    connection.request("POST", path, b"", {"Content-Type": "application/protobuf"})
    return connection.getresponse().status


def test_sites_reach_the_fleet_api_and_no_other(flower):
    # The SuperLink itself answers without any credential.
    assert status(flower, flower.link_port, "/v1/control/list-runs") == 200
    for path in (
        "/v1/control/list-runs",
        "/v1/control/start-run",
        "/v1/runtime/get-nodes",
        "/v1/fleet/../control/list-runs",
        "/v1/fleet/%2e%2e/control/list-runs",
        "/docs",
    ):
        assert status(flower, flower.proxy_port, path) == 403, path
    assert status(flower, flower.proxy_port, "/v1/fleet/pull-messages") == 401


def test_a_node_with_an_unknown_key_is_turned_away(flower):
    flower.new_key("stranger")
    assert flower.node("stranger", exchange="none").wait(120) != 0
    assert "SuperNode ID" not in flower.log("stranger")


def test_a_multilevel_model_waits_for_a_late_site_and_gives_the_answer_of_one_process(
    flower, tmp_path
):
    trial = Trial.create(tmp_path)
    run = flower.run(trial)
    flower.site_in_the_node(trial, 0)
    sites = [flower.site_behind_a_folder(trial, 1)]
    until(lambda: f"Waiting for {NAMES[2]!r} to" in flower.log("run") or run.poll() is not None)
    assert trial.study.status().awaited == [NAMES[2]], flower.log("run")
    sites.append(flower.site_behind_a_folder(trial, 2))
    assert run.wait(600) == 0
    assert "Posterior from 3 clients and 185 rows" in flower.log("run")
    actual = pyrofed.load(trial.study.folder.result, trial.study.model)
    assert_same_posterior(actual, trial.in_process())
    assert [site.wait(30) for site in sites] == [0, 0]


def test_fedcef_through_the_relay_survives_a_restart_and_takes_the_same_five_rounds(
    flower, tmp_path
):
    terms = {"method": pyrofed.FedCEF(compressor=pyrofed.TopK(0.4)), "rounds": 5}
    trial = Trial.create(tmp_path, LASSO, rules=COMPRESSED, **terms)
    config = f'study="{trial.study.folder.path}" relay=true'
    run = flower.flwr("run", EXAMPLE, "study", "-c", config)
    for number in range(3):
        flower.site_behind_a_folder(trial, number)

    def restart(so_far):
        if so_far.rounds == 2:
            flower.stop(NODES[0], "site-0")
            flower.site_in_the_node(trial, 0)

    actual = trial.fit(pyrofed.Study(trial.study.folder.path, timeout=150), callback=restart)
    flower.flwr("stop", run["run-id"], "study")
    # Only the order of additions differs.
    torch.testing.assert_close(actual.values, trial.in_process(**terms).values, atol=1e-10, rtol=0)
    assert actual.rounds == 5 and actual.values["beta"].abs().max() > 0.01
