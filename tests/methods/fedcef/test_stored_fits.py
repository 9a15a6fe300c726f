"""Checkpoints that release 0.1.0 wrote in the middle of a fit go on to the mode."""

import shutil
from pathlib import Path

import pytest
from sparse_tools import Regression

from pyrofed import FedCEF, TopK

STORED = Path(__file__).parents[2] / "data" / "fedcef-v1"


@pytest.mark.parametrize(
    "name, method, rounds",
    [("default", FedCEF(), 3), ("local-steps", FedCEF(TopK(0.5), local_steps=2), 5)],
)
def test_a_checkpoint_of_the_first_release_goes_on_from_its_estimate(
    name, method, rounds, tmp_path
):
    problem, seen = Regression(dim=4, sizes=(30, 20), weight=8.0), []
    path = shutil.copy(STORED / f"{name}.safetensors", tmp_path)
    result = problem.fit(method, checkpoint=path, callback=seen.append)
    assert seen[0].rounds == rounds + 1 and seen[0].values["beta"].any()
    # Ten times the tolerance, since the residual is measured in another metric.
    assert problem.violation(result.values) < 1e-6
