"""Three site processes and a coordinator, by the commands, through each kind of exchange."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from servers import s3_server, sftp_server
from study_tools import (
    COMPRESSED,
    LASSO,
    MULTILEVEL,
    NAMES,
    Trial,
    assert_same_posterior,
    finish,
    start,
)

import pyrofed

FEDCEF = {"method": pyrofed.FedCEF(compressor=pyrofed.TopK(0.4)), "rounds": 5}


def polling(trial, environment):
    commands = [["study", "run", trial.root / "study"], *map(trial.site_command, range(3))]
    codes = finish([start(command, trial.root / "output", environment) for command in commands])
    assert codes == [0] * 4, (trial.root / "output").read_text()


def carried(trial, environment):
    """No two parties see the same folder, and every step is a new process."""
    while not trial.study.folder.result.exists():
        folders = [trial.root / f"tray-{number}" for number in range(3)]
        steps = [trial.site_command(n, "--once", "--exchange", f) for n, f in enumerate(folders)]
        assert finish([start(step, trial.root / "output") for step in steps]) == [0] * 3
        for number, folder in enumerate(folders):
            reply = trial.message_file(number, "reply")
            (folder / reply.name).replace(reply)
        step = ["study", "run", trial.root / "study", "--once"]
        assert finish([start(step, trial.root / "output")]) == [0]
        for number, folder in enumerate(folders):
            request = trial.message_file(number, "request")
            request.replace(folder / request.name)


@pytest.fixture
def server(way, tmp_path):
    servers = {"s3": s3_server, "sftp": partial(sftp_server, tmp_path)}
    with servers.get(way, nullcontext)() as server:
        yield server


@pytest.fixture(params=["folder", "by hand", "s3", "sftp"])
def way(request):
    return request.param


@pytest.fixture
def conduct(way, server, tmp_path):
    exchange, environment = (server.address, server.environment) if server else (None, {})

    def conduct(source, rules="", **terms):
        trial = Trial.create(tmp_path, source, rules=rules, exchange=exchange, **terms)
        (carried if way == "by hand" else polling)(trial, environment)
        return pyrofed.load(trial.study.folder.result, trial.study.model), trial.in_process(**terms)

    return conduct


def test_a_multilevel_model_gives_the_answer_of_one_process(conduct):
    assert_same_posterior(*conduct(MULTILEVEL))


def test_fedcef_takes_the_same_five_rounds_as_in_one_process(conduct):
    actual, expected = conduct(LASSO, COMPRESSED, **FEDCEF)
    # Only the order of additions differs.
    torch.testing.assert_close(actual.values, expected.values, atol=1e-10, rtol=0)
    assert actual.values["beta"].abs().max() > 0.01
    figures = [r.history.drop(columns=["stage", "seconds"])[1:] for r in (actual, expected)]
    assert figures[0].to_numpy() == pytest.approx(figures[1].to_numpy(), abs=1e-9, nan_ok=True)


def command(capsys, *arguments, status=0):
    with pytest.raises(SystemExit) as ended:
        pyrofed.cli.app.main([str(argument) for argument in arguments])
    printed = capsys.readouterr()
    assert ended.value.code == status, printed.err
    return printed.out, printed.err


def test_a_study_from_init_to_json(tmp_path, capsys):
    trial, study = Trial.create(tmp_path, LASSO), tmp_path / "new"
    printed, _ = command(capsys, "study", "init", study, tmp_path / "model.py", *NAMES)
    trial.study = pyrofed.Study(study)
    assert all(f"{name!r}: {path}" in printed for name, path in trial.study.invitations.items())
    terms, _ = command(capsys, "inspect", trial.files(0)[0])
    assert "BayesADMM(guide='auto'" in terms and "up to 30" in terms and "at least 3" in terms
    assert trial.study.folder.enrolment.sites[0].key not in terms
    command(capsys, *trial.site_command(0, "--once"))
    assert "Waiting for '../Lyon/Sud'" in command(capsys, "study", "run", study, "--once")[1]
    command(capsys, "study", "run", study, "--timeout", "0.01", status=75)
    assert "'../Lyon/Sud': awaited" in command(capsys, "study", "status", study)[0]
    for _ in range(3):
        for number in range(3):
            command(capsys, *trial.site_command(number, "--once"))
        command(capsys, "study", "run", study, "--once")
    inspect = ["inspect", trial.files(0)[0], max(trial.state(0).glob("sent/*.reply"))]
    assert "unknown without the site's key" in command(capsys, *inspect)[0]
    shown, _ = command(capsys, *inspect, "--state", trial.state(0))
    assert "curvature: float64 (1, 3, 3)" in shown
    posterior = trial.fit(pyrofed.Study(study, post=trial.direct().transport))
    printed, _ = command(capsys, "study", "run", study, "--json", "--out", tmp_path / "copy")
    assert json.loads(printed)["beta[2]"]["mean"] == posterior.summary()["mean"].iloc[2]
    assert (tmp_path / "copy").exists()
    assert "closed" in command(capsys, *trial.site_command(0))[1]


def test_status_imports_neither_torch_nor_pandas(tmp_path):
    Trial.create(tmp_path, LASSO)
    arguments = ["-X", "importtime", "-m", "pyrofed", "study", "status", tmp_path / "study"]
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "'Oslo': awaited" in done.stdout and "cryptography" in imported
    assert not imported & {"torch", "pandas", "numpy"}


def test_ctrl_c_pauses_the_coordinator_and_reports_no_result(tmp_path):
    trial = Trial.create(tmp_path, LASSO)
    for _ in range(2):
        for site in trial.sites():
            site.run(once=True)
        with pytest.raises(pyrofed.AwaitingSites):
            trial.fit()
    trial.message_file(0, "request").unlink()
    arguments = ["study", "run", tmp_path / "study", "--out", tmp_path / "out"]
    run = start(arguments, tmp_path / "output")
    while run.is_alive() and not trial.message_file(0, "request").exists():
        time.sleep(0.02)
    os.kill(run.pid, signal.SIGINT)
    assert finish([run]) == [130]
    assert not (tmp_path / "out").exists() and not trial.study.status().closed


def test_init_states_coupled_rows_in_the_invitations(tmp_path):
    (model := tmp_path / "model.py").write_text(LASSO)
    command = ["study", "init", tmp_path / "study", model, "Oslo", "--coupled-rows"]
    assert finish([start(command, tmp_path / "output")]) == [0]
    assert pyrofed.Study(tmp_path / "study").plan.fits["fit"].plan.coupled_rows
