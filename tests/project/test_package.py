"""The package's names are found by people and tools, though they are imported on use."""

import inspect
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import pyrofed
from pyrofed import public
from pyrofed.support.extras import import_extra

ROOT = Path(__file__).parents[2]


def test_a_star_import_and_completion_give_the_public_names():
    names = {}
    exec("from pyrofed import *", names)
    del names["__builtins__"]
    assert names == {name: getattr(public, name) for name in public.__all__}
    assert dict(inspect.getmembers(pyrofed)) == names | {"__version__": pyrofed.__version__}


@pytest.mark.parametrize("name", ["fitt", "fit.x", "__wrapped__", ""])
def test_other_names_are_missing_in_the_usual_way(name):
    assert not hasattr(pyrofed, name)


def test_a_first_fit_imports_no_slow_library_that_it_does_not_use():
    script = """
import gc, sys, pyro, torch
before = set(sys.modules)
import pyrofed

def model(y):
    mean = pyro.sample("mean", pyro.distributions.Laplace(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", pyro.distributions.Normal(mean, 1.0), obs=y)

for method in (pyrofed.BayesADMM(), pyrofed.IVONADMM()):
    pyrofed.fit(model, [{"y": torch.arange(9.0)}] * 2, method=method, rounds=2, progress=False)
assert gc.isenabled() and not gc.get_freeze_count()
slow = {"bs4", "formulae", "jinja2", "scipy.interpolate", "scipy.sparse", "sympy"}
print(*slow & (set(sys.modules) - before))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, done.stdout.split()) == (0, []), done.stderr


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=re.escape('pip install ".[plot]"')):
        import_extra("matplotlib.pyplot", "plot")


def test_every_extra_that_the_code_names_exists():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    code = "".join(path.read_text("utf-8") for path in ROOT.glob("pyrofed/**/*.py"))
    named = set(re.findall(r'import_extra\([^,()]+, "(\w+)"\)', code))
    assert {"plot", "arviz"} <= named <= project["optional-dependencies"].keys()
