"""The seconds of each exchange through real Flower, on the set-up that `make deployment` tests."""

import sys
import tempfile
from pathlib import Path

import pyrofed
from tests.helpers.flower_deployment import Deployment
from tests.helpers.study_tools import Trial

MODES = {"folder": Deployment.site_behind_a_folder, "node": Deployment.site_in_the_node}


def main(mode: str) -> None:
    start_site = MODES[mode]
    with tempfile.TemporaryDirectory() as root, Deployment(Path(root)).running() as flower:
        trial = Trial.create(Path(root) / "trial")
        for number in range(3):
            start_site(flower, trial, number)
        flower.run(trial).wait()
        # The set-up's time is mostly that of starting the run.
        seconds = pyrofed.load(trial.study.folder.result, trial.study.model).history.seconds[1:]
    print(f"median {seconds.median():.1f} s, from {seconds.min():.1f} to {seconds.max():.1f}")


if __name__ == "__main__":
    main(sys.argv[1])
