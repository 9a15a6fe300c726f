"""A site in a new interpreter, where nothing but the command has imported any of pyrofed."""

import subprocess
import sys

import pytest
from study_tools import COMPRESSED, LASSO, Trial

import pyrofed


def test_a_restarted_site_knows_a_method_that_only_its_invitation_and_state_name(tmp_path):
    trial = Trial.create(tmp_path, LASSO, rules=COMPRESSED, method=pyrofed.FedCEF(), rounds=5)
    for _ in range(3):
        for site in trial.sites():
            site.run(once=True)
        with pytest.raises(pyrofed.AwaitingSites):
            trial.fit()
    command = [sys.executable, "-m", "pyrofed", *map(str, trial.site_command(0, "--once"))]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert trial.study.status().sites["Oslo"] == "replied, to be collected"
