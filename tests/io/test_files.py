"""Saved results and checkpoints."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import safetensors
import safetensors.torch
import torch
from problems import fit, linear, regression, split
from stored_model import OPTIONS, clients, model

import pyrofed

HERE = Path(__file__).parents[1]
NEW_ROWS = {"x": torch.tensor([0.5, -1.0], dtype=torch.float64)}


@pytest.fixture(scope="module")
def posterior():
    return fit(model, clients(), **OPTIONS)


@pytest.fixture
def saved(posterior, tmp_path):
    posterior.save(tmp_path / "fit.safetensors")
    return tmp_path / "fit.safetensors"


def run_python(code, *arguments):
    prelude = "import os, sys, torch, pyrofed; from stored_model import *\n"
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(HERE / "helpers"), str(HERE.parent)]),
    }
    return subprocess.run([sys.executable, "-c", prelude + code, *arguments], env=environment)


def test_a_new_process_gives_the_same_draws_and_predictions(posterior, saved, tmp_path):
    code = (
        "found = pyrofed.load(sys.argv[1], model)\n"
        "x = torch.tensor([0.5, -1.0], dtype=torch.float64)\n"
        "torch.save(found.sample(50, seed=3) | found.predict({'x': x}, 50, seed=3), sys.argv[2])"
    )
    run_python(code, saved, tmp_path / "draws").check_returncode()
    expected = posterior.sample(50, seed=3) | posterior.predict(NEW_ROWS, 50, seed=3)
    torch.testing.assert_close(torch.load(tmp_path / "draws"), expected, rtol=0, atol=0)


def test_a_loaded_result_is_whole(posterior, saved):
    loaded = pyrofed.load(saved, model)
    assert repr(loaded) == repr(posterior)
    assert loaded.history.equals(posterior.history)
    assert loaded.log_evidence == posterior.log_evidence
    own = clients()["c1"]
    assert torch.equal(loaded.sample(9, own)["effect"], posterior.sample(9, own)["effect"])


@pytest.mark.parametrize("method", [pyrofed.baselines.ADMM(10.0), pyrofed.BayesADMM("isotropic")])
def test_other_kinds_of_result_round_trip(method, tmp_path):
    found = fit(linear, split(regression()[0], (20, 40)), method=method)
    found.save(tmp_path / "fit")
    assert repr(pyrofed.load(tmp_path / "fit", linear)) == repr(found)


def test_a_saved_result_holds_no_value_of_any_row(saved):
    content = saved.read_bytes()
    for value in torch.cat([column for data in clients().values() for column in data.values()]):
        assert value.numpy().tobytes() not in content
        assert repr(value.item()).encode() not in content


@pytest.mark.parametrize("version", [1, 2])
def test_a_result_of_every_format_opens(version):
    loaded = pyrofed.load(HERE / "data" / f"result-v{version}.safetensors", model)
    fresh = fit(model, clients(), **OPTIONS).summary()
    # Two sets of weighted draws from one posterior.
    assert ((loaded.summary() - fresh).div(fresh["sd"], axis=0)[["mean", "sd"]].abs() < 0.1).all(
        axis=None
    )
    assert loaded.predict(NEW_ROWS, 3, given=clients()["c0"])["y"].shape == (3, 2)


def variant(slope=None, outcome=dist.Normal, name="slope"):
    def other(x, y=None, scale=1.0):
        b = pyro.sample(name, slope or dist.Normal(0.0, scale))
        effect = pyro.sample("effect", dist.Normal(0.0, pyro.sample("tau", dist.HalfNormal(1.0))))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", outcome(effect + b * x, 1.0), obs=y)

    return other


@pytest.mark.parametrize(
    ("other", "site"),
    [
        (variant(slope=dist.Normal(0.0, 2.0)), "slope"),
        (variant(outcome=dist.Laplace), "y"),
        (variant(name="b"), "slope"),
        (lambda z: None, "x"),
    ],
)
def test_another_model_is_refused_by_name(saved, other, site):
    with pytest.raises(pyrofed.FileError, match=f"another model.*'{site}'"):
        pyrofed.load(saved, other)


def test_the_same_model_written_otherwise_is_accepted(posterior, saved):
    assert pyrofed.load(saved, variant()).summary().equals(posterior.summary())


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda b: b[:-100], "truncated"),
        (lambda b: b[:20], "truncated"),
        (lambda b: b"", "truncated"),
        (lambda b: b[:-50] + bytes([b[-50] ^ 1]) + b[-49:], "checksum"),
        (lambda b: b.replace(b'"version":"2"', b'"version":"7"'), "version 7"),
        (lambda b: safetensors.torch.save({"w": torch.ones(1)}), "not a pyrofed result"),
    ],
)
def test_a_spoilt_file_is_refused_by_cause(saved, spoil, cause):
    saved.write_bytes(spoil(saved.read_bytes()))
    with pytest.raises(pyrofed.FileError, match=cause):
        pyrofed.load(saved, model)


def test_paths_that_do_not_exist_are_named(posterior, tmp_path):
    with pytest.raises(pyrofed.FileError, match="nowhere"):
        pyrofed.load(tmp_path / "nowhere", model)
    with pytest.raises(pyrofed.FileError, match="nowhere"):
        posterior.save(tmp_path / "nowhere" / "fit")


@pytest.mark.parametrize(
    "method", [pyrofed.BayesADMM(), pyrofed.BayesADMM("diagonal"), pyrofed.baselines.PVI(0.8)]
)
@pytest.mark.parametrize("rounds", [1, 2])
def test_a_resumed_fit_gives_the_undisturbed_answer(method, rounds, tmp_path):
    options = {**OPTIONS, "method": method}
    fit(model, clients(), rounds=rounds, checkpoint=tmp_path / "state", **options)
    seen = []
    resumed = fit(
        model, clients(), rounds=8, checkpoint=tmp_path / "state", callback=seen.append, **options
    )
    whole = fit(model, clients(), rounds=8, **options)
    assert resumed.summary().equals(whole.summary())
    assert len(seen) == whole.rounds - rounds


@pytest.mark.parametrize("write", [3, 7])  # each write syncs its file, and then its folder
def test_a_fit_killed_while_writing_resumes_to_the_same_answer(posterior, write, tmp_path):
    code = (
        "import itertools; calls = itertools.count(1)\n"
        "die = lambda file: (os.ftruncate(file, 99), os.kill(os.getpid(), 9))\n"
        f"os.fsync = lambda file: next(calls) == {write} and die(file)\n"
        "pyrofed.fit(model, clients(), checkpoint=sys.argv[1], progress=False, **OPTIONS)"
    )
    assert run_python(code, tmp_path / "state").returncode == -signal.SIGKILL
    assert all(stat.S_IMODE(file.stat().st_mode) == 0o600 for file in tmp_path.iterdir())
    resumed = fit(model, clients(), checkpoint=tmp_path / "state", **OPTIONS)
    assert resumed.summary().equals(posterior.summary())
    assert len(resumed.history) == len(posterior.history)


def test_a_checkpoint_of_format_version_1_resumes(posterior, tmp_path):
    shutil.copy(HERE / "data" / "checkpoint-v1.safetensors", tmp_path / "state")
    seen = []
    resumed = fit(model, clients(), checkpoint=tmp_path / "state", callback=seen.append, **OPTIONS)
    assert seen[0].rounds == 2
    # Both stop within 0.05 sd of the optimum.
    gap = resumed.gaussian.loc - posterior.gaussian.loc
    assert gap @ posterior.gaussian.precision @ gap < 0.1**2


def edited():
    data = clients()
    data["c2"]["y"][0] += 1e-9
    return data


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"clients": edited()}, "the data of client 'c2'"),
        ({"clients": dict(list(clients().items())[:3])}, "list of clients"),
        ({"seed": 1}, "seed"),
        ({"method": pyrofed.BayesADMM(rho=1.0)}, "method"),
        ({"constants": {"scale": 2.0}}, "'slope'"),
        ({"model": variant(outcome=dist.Laplace)}, "'y'"),
    ],
)
def test_a_checkpoint_of_another_fit_is_refused_and_kept(change, cause, tmp_path):
    options = {
        "model": model,
        "clients": clients(),
        "checkpoint": tmp_path / "state",
        "rounds": 1,
        **OPTIONS,
    }
    fit(**options)
    before = (tmp_path / "state").read_bytes()
    with pytest.raises(pyrofed.FileError, match=cause):
        fit(**options | change)
    assert (tmp_path / "state").read_bytes() == before


def test_a_result_is_never_overwritten_by_a_checkpoint(saved):
    with pytest.raises(pyrofed.FileError, match="a pyrofed result, not a pyrofed checkpoint"):
        fit(model, clients(), checkpoint=saved, **OPTIONS)


def test_swapped_covariates_are_another_model(tmp_path):
    def regression_on(swap):
        def two(a, b, y=None):
            beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
            first, second = (b, a) if swap else (a, b)
            with pyro.plate("rows", len(a)):
                pyro.sample("y", dist.Normal(beta[0] * first + beta[1] * second, 1.0), obs=y)

        return two

    fit(regression_on(False), [tuple(regression()[0]["x"].T)]).save(tmp_path / "fit")
    with pytest.raises(pyrofed.FileError, match="'y'"):
        pyrofed.load(tmp_path / "fit", regression_on(True))
