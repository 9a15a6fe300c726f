"""Kills and a bad transport change nothing. `FAULTS=100 pytest` on this file is the long run."""

import os
import random
import time
from collections import Counter

import pytest
from study_tools import (
    COMPRESSED,
    LASSO,
    MULTILEVEL,
    Trial,
    assert_no_mask_is_used_twice,
    finish,
    start,
)

import pyrofed
from pyrofed.study.coordinator.ledger import Ledger

FAULTS = int(os.environ.get("FAULTS", "8"))
#: These keep a running state at each site, so a step taken twice or lost would show.
FEDCEF = {"method": pyrofed.FedCEF(pyrofed.TopK(0.4), lr=0.01), "rounds": 26, "rules": COMPRESSED}
MASKED_STATE = {"method": pyrofed.baselines.UncompressedFedCEF(lr=0.01), "rounds": 26}
STUDIES = [(MULTILEVEL, {}), (LASSO, FEDCEF), (LASSO, MASKED_STATE)]


class Disturbed:
    def __init__(self, trial, rng):
        self.trial, self.rng, self.seen, self.late = trial, rng, [], []
        self.commands = [["study", "run", trial.root / "study"]]
        self.commands += [trial.site_command(number) for number in range(3)]
        self.processes = [start(command, trial.root / "output") for command in self.commands]

    @property
    def running(self):
        return self.processes[0].is_alive() and not self.trial.study.folder.result.exists()

    def watch(self, seconds, for_news=False):
        """Keep a copy of every message that passes, and deliver those whose delay is over.

        ``for_news`` first waits for the next exchange, so that faults do not all meet a restart.
        """
        serial = self.serial
        while for_news and self.running and self.serial == serial:
            self.look()
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.look()
        while self.late:
            path, message = self.late.pop()
            path.write_bytes(message)

    def look(self):
        self.seen += [pair for pair in self.posted() if pair not in self.seen]
        assert all(p.exitcode in (None, 0) for p in self.processes), self.output
        time.sleep(0.003)

    @property
    def serial(self):
        return Ledger(self.trial.root / "study").entries.serial

    @property
    def output(self):
        return (self.trial.root / "output").read_text()

    def posted(self):
        paths = [self.trial.message_file(n, way) for n in range(3) for way in ("request", "reply")]
        return [(path, path.read_bytes()) for path in paths if path.exists()]

    def kill(self, index):
        self.processes[index].kill()
        self.processes[index].join()
        self.processes[index] = start(self.commands[index], self.trial.root / "output")

    def kill_coordinator(self):
        self.kill(0)

    def kill_site(self):
        self.kill(self.rng.randint(1, 3))

    def duplicate(self):
        path, message = self.rng.choice(self.seen)
        path.write_bytes(message)

    def delay(self):
        self.late.append(self.rng.choice(self.posted()))
        self.late[-1][0].unlink()

    def corrupt(self):
        path, message = self.rng.choice(self.posted())
        where = self.rng.randrange(len(message) or 1)
        flipped = message[:where] + bytes(b ^ 255 for b in message[where : where + 1])
        path.write_bytes(flipped + self.rng.choice([b"", message[where + 1 :]]))


KINDS = ["kill_coordinator", "kill_site", "corrupt", "kill_site", "duplicate", "delay"]


@pytest.mark.parametrize("study", range(len(STUDIES)))
def test_a_disturbed_study_gives_the_undisturbed_answer(study, tmp_path):
    (source, terms), rng, faults = STUDIES[study], random.Random(study), Counter()
    calm = Trial.create(tmp_path / "calm", source, **terms)
    expected = calm.fit(calm.direct(calm.sites()))
    while faults.total() < FAULTS / len(STUDIES):
        trial = Trial.create(tmp_path / str(len(list(tmp_path.iterdir()))), source, **terms)
        run = Disturbed(trial, rng)
        try:
            while run.running and faults.total() < FAULTS / len(STUDIES):
                run.watch(rng.uniform(0, 0.1), for_news=rng.random() < 0.7)
                if run.running and run.seen and run.posted():
                    kind = KINDS[(faults.total() + 2 * study) % len(KINDS)]
                    getattr(run, kind)()
                    faults[kind] += 1
            run.watch(0)
            run.processes[0].join(120)
            trial.study.close()  # A fault may have hit the last word, which nobody repeats.
        finally:
            codes = finish(run.processes)
        assert codes == [0] * 4, run.output
        actual = pyrofed.load(trial.study.folder.result, trial.study.model)
        assert actual.summary().equals(expected.summary())
        assert len(actual.history) == len(expected.history)
        assert all(len(trial.log(number)) >= len(actual.history) for number in range(3))
        assert_no_mask_is_used_twice(trial)
    print(dict(faults))
