"""Both Flower apps, joined by a grid that misbehaves as the real one was seen to."""

import itertools
import time
from collections import Counter

import pytest
from flwr.app import Context, Error, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from formula_study_tools import FormulaTrial, hospitals, model
from study_tools import LASSO, NAMES, Trial, assert_same_posterior, tables

import pyrofed
from pyrofed.flower import client, server
from pyrofed.flower.node_messages import MESSAGE_TYPE, NodeReply, NodeRequest, NodeStatus
from pyrofed.flower.transport import FlowerTransport


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Sleeping takes no time."""
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda pause: now.__setitem__(0, now[0] + pause))
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


def context(node=None, run=None):
    return Context(1, 1, node or {}, RecordDict(), run or {})


class Grid:
    """``fate(node, count)`` may make a node's count-th message "lost", "unheard" or an "error"."""

    def __init__(self, nodes, online=lambda node: True, fate=lambda node, count: None):
        self.nodes, self.online, self.fate = nodes, online, fate
        self.counts, self.waiting, self.replies = Counter(), {}, []
        self.names = map(str, itertools.count())

    def get_node_ids(self):
        assert time.monotonic() < 3000, "The study hangs."
        return list(filter(self.online, self.nodes))

    def push_messages(self, messages):
        (message,) = messages
        node, name = message.metadata.dst_node_id, next(self.names)
        assert self.online(node)
        message.metadata.__dict__["_message_id"] = name
        self.counts[node] += 1
        fate = self.fate(node, self.counts[node])
        if fate == "error":
            self.waiting[name] = Message(Error(2, "patient 4711"), reply_to=message)
        elif fate != "lost":
            self.replies.append(client.app(message, context(self.nodes[node])))
            if fate != "unheard":
                self.waiting[name] = self.replies[-1]
        return [name]

    def pull_messages(self, names):
        return [self.waiting.pop(name) for name in names if name in self.waiting]


def nodes(trial):
    """Their numbers say nothing of their sites."""
    keys = "invitation", "model", "data", "state"
    return {
        90 - n: dict(zip(keys, map(str, (*trial.files(n), trial.state(n))), strict=True))
        for n in range(3)
    }


def serve(grid, trial, **run):
    server.app(grid, context(run={"study": str(trial.study.folder.path), **run}))
    return pyrofed.load(trial.study.folder.result, trial.study.model)


def test_a_study_takes_one_message_for_each_site_and_exchange(tmp_path, capsys):
    trial = Trial.create(tmp_path, LASSO)
    grid = Grid(nodes(trial))
    actual = serve(grid, trial)
    assert_same_posterior(actual, trial.in_process())
    assert set(grid.counts.values()) == {len(actual.history) + 2}  # The census, and the close.
    assert repr(actual).splitlines()[-1] in capsys.readouterr().err


def test_lost_messages_errors_and_absent_nodes_change_nothing(tmp_path, capsys):
    trial, other = Trial.create(tmp_path, LASSO, rounds=2), Trial.create(tmp_path / "o", LASSO)
    fates = {(90, 2): "lost", (89, 1): "error", (89, 3): "unheard", (88, 2): "error"}
    grid = Grid(
        {**nodes(trial), 7: nodes(other)[90], 8: {}},
        online=lambda node: node != 88 or time.monotonic() > 600,
        fate=lambda node, count: fates.get((node, count)),
    )
    assert_same_posterior(serve(grid, trial), trial.in_process(rounds=2))
    log = capsys.readouterr().err
    assert f"Waiting for {NAMES[2]!r} to answer set-up" in log and "4711" not in log
    assert "Node 7 serves no site of this study" in log and "Node 8 is not set up" in log
    # Strangers are asked ever more rarely while a site is missing: about once a minute.
    assert 5 < grid.counts[7] < 20 and grid.counts[88] < 8
    assert not other.state(0).exists()


def test_error_text_stays_at_the_site_and_the_study_goes_on_once_it_is_mended(tmp_path):
    trial = Trial.create(tmp_path, LASSO, rounds=1)
    rows = tables()[NAMES[1]]
    rows.astype(object).replace({"risk": {rows.risk[3]: "Ms Secret"}}).to_csv(trial.files(1)[2])
    grid = Grid(nodes(trial))
    with pytest.raises(pyrofed.StudyError, match=r"Lyon.*bad-data") as raised:
        serve(grid, trial)
    assert "Secret" in str(trial.log(1))
    assert "Secret" not in str(raised.value) + str([reply.content for reply in grid.replies])
    rows.to_csv(trial.files(1)[2], sep=":", encoding="utf-16")
    grid.nodes[89] |= {"separator": ":", "encoding": "utf-16", "missing": "unknown"}
    assert serve(grid, trial).rounds == 1


def deliver(request, **config):
    reply = client.app(Message(request.packed(), 1, MESSAGE_TYPE), context(config))
    return NodeReply.of(reply.content)


def test_a_node_refuses_a_forged_message_and_tells_nothing_of_its_own_faults(tmp_path, capsys):
    trial = Trial.create(tmp_path, LASSO)
    request, config = (
        NodeRequest(trial.study.terms.study, {1: b"forged" * 30}, True),
        nodes(trial)[90],
    )
    assert deliver(request, **config) == NodeReply(NodeStatus.REFUSED, 1)
    assert deliver(request, **config | {"invitation": "absent"}) == NodeReply(NodeStatus.BROKEN)
    assert "absent" in capsys.readouterr().err


def test_a_node_hands_messages_to_a_site_that_runs_apart(tmp_path):
    trial, tray = Trial.create(tmp_path, LASSO), tmp_path / "tray"
    tray.mkdir()
    study, site = trial.study.terms.study, trial.site(1)
    assert deliver(NodeRequest(study, {}, True), exchange=str(tray)) == NodeReply(
        NodeStatus.OTHER_STUDY
    )
    for each in trial.sites():
        each.run(once=True)
    site.run(once=True, exchange=tray)
    with pytest.raises(pyrofed.AwaitingSites):
        trial.fit()
    request = NodeRequest(study, {2: trial.message_file(1, "request").read_bytes()}, True)
    # The reply that lies there is to the set-up, and must not be taken for this one.
    assert deliver(request, exchange=str(tray)) == NodeReply(NodeStatus.PENDING, 2)
    site.run(once=True, exchange=tray)
    answer = deliver(request, exchange=str(tray))
    assert answer == NodeReply(NodeStatus.DONE, 2, site.answer(request.sealed_by_site[2]))


def test_the_relay_lets_the_usual_calls_reach_flowers_nodes(tmp_path):
    trial, results = Trial.create(tmp_path, LASSO, rounds=2), []

    class Stopped(Exception):
        pass

    def online(node):
        """The coordinator takes a step whenever the relay looks at the grid."""
        try:
            results.append(trial.fit())
        except pyrofed.AwaitingSites:
            return True
        raise Stopped

    grid = Grid(nodes(trial))
    grid.get_node_ids = lambda: online(None) and list(grid.nodes)
    with pytest.raises(Stopped):
        serve(grid, trial, relay=True)
    assert_same_posterior(results[0], trial.in_process(rounds=2))


def test_a_site_that_is_offline_at_the_end_is_named(tmp_path):
    trial = Trial.create(tmp_path, LASSO)
    transport = FlowerTransport(
        Grid(nodes(trial), lambda node: node != 89), trial.study.folder.enrolment
    )
    pyrofed.Study(trial.study.folder.path, post=transport).close()
    assert transport.flush(30) == [NAMES[1]]


def test_the_studys_folder_must_be_named_in_full():
    with pytest.raises(pyrofed.SettingsError, match="study="):
        server.app(Grid({}), context(run={"study": ""}))


def test_nodes_need_no_model_file_for_a_formula(tmp_path):
    data = hospitals(60)
    trial = FormulaTrial.of(tmp_path, model(), data)
    keys = "invitation", "data", "state"
    files = ((*trial.files(n), trial.state(n)) for n in range(3))
    grid = Grid({n: dict(zip(keys, map(str, own), strict=True)) for n, own in enumerate(files, 1)})
    assert_same_posterior(serve(grid, trial), pyrofed.fit(model(), data, progress=False))
