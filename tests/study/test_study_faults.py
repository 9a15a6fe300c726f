"""Kills and a bad transport change nothing. `FAULTS=100 pytest` on this file is the long run."""

import os
import random
import time
from collections import Counter
from functools import partial

import pytest
from formula_study_tools import FormulaTrial
from plan_tools import SIX, SMALL, hospitals
from study_tools import (
    COMPRESSED,
    LASSO,
    MULTILEVEL,
    NAMES,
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
        return self.processes[0].is_alive() and not self.entries.closed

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
        return self.entries.serial

    @property
    def entries(self):
        return Ledger(self.trial.study.folder.work).entries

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


def disturbed(create, root, count, seed):
    """Studies that have ended in spite of ``count`` faults in all."""
    rng, faults = random.Random(seed), Counter()
    while faults.total() < count:
        trial = create(root / str(len(list(root.iterdir()))))
        run = Disturbed(trial, rng)
        try:
            while run.running and faults.total() < count:
                run.watch(rng.uniform(0, 0.1), for_news=rng.random() < 0.7)
                if run.running and run.seen and run.posted():
                    kind = KINDS[(faults.total() + 2 * seed) % len(KINDS)]
                    getattr(run, kind)()
                    faults[kind] += 1
            run.watch(0)
            run.processes[0].join(300)
            trial.study.close()  # A fault may have hit the last word, which nobody repeats.
        finally:
            codes = finish(run.processes)
        assert codes == [0] * 4, run.output
        yield trial
    print(dict(faults))


@pytest.mark.parametrize("study", range(len(STUDIES)))
def test_a_disturbed_study_gives_the_undisturbed_answer(study, tmp_path):
    source, terms = STUDIES[study]
    create = partial(Trial.create, source=source, **terms)
    calm = create(tmp_path / "calm")
    expected = calm.fit(calm.direct(calm.sites()))
    for trial in disturbed(create, tmp_path, FAULTS / len(STUDIES), study):
        actual = pyrofed.load(trial.study.folder.result, trial.study.model)
        assert actual.summary().equals(expected.summary())
        assert len(actual.history) == len(expected.history)
        assert all(len(trial.log(number)) >= len(actual.history) for number in range(3))
        assert_no_mask_is_used_twice(trial)


def test_a_disturbed_plan_gives_the_undisturbed_findings(tmp_path):
    """The long run has all of its faults meet the plan of six fits."""

    def create(root):
        root.mkdir()
        (root / "plan.toml").write_text(SIX if FAULTS >= 100 else SMALL)
        return FormulaTrial.of(root, root / "plan.toml", hospitals(NAMES))

    calm = create(tmp_path / "calm")
    expected = pyrofed.run_plan(calm.study.plan, calm.direct(), progress=False)
    for trial in disturbed(create, tmp_path, FAULTS if FAULTS >= 100 else FAULTS / 2, seed=3):
        actual = trial.study.findings()
        assert list(actual) == list(expected)
        assert all(actual.shown(name).equals(expected.shown(name)) for name in expected)
        assert trial.study.status().exchanges == calm.study.status().exchanges
        assert_no_mask_is_used_twice(trial)
