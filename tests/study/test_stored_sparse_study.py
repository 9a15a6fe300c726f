"""A FedCEF study that release 0.1.0 left halfway through a round still reaches the mode."""

import shutil
from pathlib import Path

from study_tools import Trial
from torch.testing import assert_close

import pyrofed

STORED = Path(__file__).parents[1] / "data" / "fedcef-v1" / "trial"


def test_it_goes_on_whether_or_not_a_site_had_answered(tmp_path):
    """One site's answer was collected, one was on its way, and one site had not answered."""
    root = Path(shutil.copytree(STORED, tmp_path / "stored"))
    trial = Trial(root, pyrofed.Study(root / "study", exchange=tmp_path))
    assert trial.study.status().exchange == "exchange 4"
    rules = pyrofed.Rules(max_exchanges=6000, max_evaluations=10**7, unmasked=["compressed"])
    result = trial.fit(trial.direct(trial.sites(rules=rules)))
    # Both are within the tolerance of 1e-7 standard errors.
    assert_close(result.values, trial.in_process(method=pyrofed.FedCEF()).values, rtol=0, atol=1e-6)
