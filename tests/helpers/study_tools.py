"""Small studies, and ways to run them: by hand, by direct calls, or as separate processes."""

import json
import multiprocessing
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import pyrofed
from pyrofed.cli.app import main
from pyrofed.study.protocol.bundles import split
from pyrofed.study.protocol.masks import MaskedReply
from pyrofed.study.protocol.payloads import unpack
from pyrofed.study.protocol.sealing import Kind
from pyrofed.tables.model_file import ModelFile

MULTILEVEL = """\
import pyro
import pyro.distributions as dist

local = ["hospital"]


def model(treated, risk, y=None):
    beta = pyro.sample("beta", dist.Normal(0.0, 2.5).expand([3]).to_event(1))
    tau = pyro.sample("tau", dist.LogNormal(-1.0, 0.5))
    hospital = pyro.sample("hospital", dist.Normal(beta[0], tau))
    logits = hospital + beta[1] * treated + beta[2] * risk
    with pyro.plate("patients", len(risk)):
        pyro.sample("y", dist.Bernoulli(logits=logits), obs=y)
"""
LASSO = """\
import pyro
import pyro.distributions as dist


def model(treated, risk, y=None):
    beta = pyro.sample("beta", dist.Laplace(0.0, 0.5).expand([3]).to_event(1))
    with pyro.plate("patients", len(risk)):
        pyro.sample("y", dist.Bernoulli(logits=beta[0] + beta[1] * treated + beta[2] * risk), obs=y)
"""
#: Names that would do harm as paths, or that need care in a terminal.
NAMES = ("Oslo", "../Lyon/Sud", "神戸\n")
#: The rules that a study of FedCEF needs.
COMPRESSED = 'unmasked = ["compressed"]\n'


def tables(rows=(60, 45, 80)):
    rng, actual = np.random.default_rng(0), {}
    for name, count in zip(NAMES, rows, strict=True):
        treated, risk = rng.integers(2, size=count), rng.normal(size=count).round(2)
        chance = 1 / (1 + np.exp(-(rng.normal(0, 0.4) - 0.7 * treated + 0.9 * risk)))
        actual[name] = pd.DataFrame(
            {
                "patient": 9_000_000 + rng.permutation(count),
                "treated": treated,
                "risk": risk,
                "y": rng.binomial(1, chance),
            }
        )
    return actual


@dataclass
class Trial:
    """A study's folder, its model file, and a file of rows for each site."""

    root: Path
    study: pyrofed.Study

    @classmethod
    def create(cls, root, source=MULTILEVEL, data=None, rules="", **terms):
        """``rules`` are those of each site that is given no others."""
        root.mkdir(exist_ok=True)
        (root / "rules.toml").write_text(rules)
        (root / "model.py").write_text(source)
        for number, table in enumerate((data or tables()).values()):
            table.to_csv(root / f"{number}.csv", index=False)
        return cls(root, pyrofed.Study.create(root / "study", root / "model.py", NAMES, **terms))

    def files(self, number):
        invitation = self.study.invitations[NAMES[number]]
        return invitation, self.root / "model.py", self.root / f"{number}.csv"

    def state(self, number):
        return self.root / f"state-{number}"

    def site(self, number, **options):
        options.setdefault("rules", self.root / "rules.toml")
        return pyrofed.Site(*self.files(number), folder=self.state(number), **options)

    def sites(self, **options):
        return [self.site(number, **options) for number in range(len(NAMES))]

    def message_file(self, number, way):
        name = f"{self.study.terms.study[:8]}-site-{number + 1}.{way}"
        return Path(self.study.folder.enrolment.exchange) / name

    def log(self, number):
        lines = (self.state(number) / "log.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def fit(self, study=None, **options):
        """One step, unless it is given a study that waits."""
        study = study or pyrofed.Study(self.root / "study", timeout=0)
        return pyrofed.fit(study.model, study, progress=False, **options)

    def direct(self, sites=None):
        return pyrofed.Study(self.root / "study", post=Direct(sites or self.sites()), timeout=30)

    def in_process(self, **options):
        file = ModelFile.load(self.root / "model.py")
        clients = {name: file.read(self.files(number)[2]) for number, name in enumerate(NAMES)}
        return pyrofed.fit(file.model, clients, local=file.local, progress=False, **options)

    def site_command(self, number, *options):
        own = ["--state", self.state(number), "--rules", self.root / "rules.toml"]
        return ["site", *self.files(number), *own, *options]


class Direct:
    """A transport that hands each request straight to its site."""

    longest_pause = 0.0

    def __init__(self, sites):
        self.sites, self.replies = sites, {}

    def send(self, site, message):
        self.replies[site] = self.sites[site - 1].answer(message)

    def fetch(self, site, most):
        return self.replies.get(site)


def by_hand(step, sites, most=40):
    """Take turns until ``step`` no longer waits."""
    for _ in range(most):
        try:
            return step()
        except pyrofed.AwaitingSites:
            for site in sites:
                site.run(once=True)
    raise AssertionError("The study did not end.")


def start(arguments, output, environment=None):
    """The command as a process of its own, forked from one that has imported torch already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pyrofed.public", "pyrofed.tables.feeding"])
    arguments = [str(argument) for argument in arguments]
    process = context.Process(
        target=_command, args=(arguments, output, environment, torch.get_num_threads()), daemon=True
    )
    process.start()
    return process


def _command(arguments, output, environment, threads):
    torch.set_num_threads(threads)
    os.environ.update(environment or {})
    with open(output, "a", buffering=1) as sys.stderr:
        sys.stdout = sys.stderr
        main(arguments)


def finish(processes, seconds=120):
    """Their exit codes. None is that of a process which had to be killed."""
    codes = []
    for process in processes:
        process.join(seconds)
        codes.append(process.exitcode)
        process.kill()
        seconds = seconds if codes[-1] == 0 else 1
    return codes


def sent(folder, invitation):
    """The payloads of each request and its answer that a site has kept in its state folder."""
    for path in sorted(folder.glob("sent/*.reply")):
        request, reply = (
            invitation.seal.decrypt(file.read_bytes(), None)
            for file in (path.with_suffix(".request"), path)
        )
        if reply.kind is Kind.ANSWER:
            yield request.payload, reply.payload


def assert_masks_are_never_reused(folder, invitation):
    """Two replies under one mask would differ by little or, if they are the same, not at all."""
    seen = {}
    for request, reply in sent(folder, invitation):
        asked = {part.slot: part for part in split(request)}
        for part in split(reply):
            if isinstance(answer := unpack(part.payload), MaskedReply):
                subject = asked[part.slot].models, asked[part.slot].payload
                assert seen.setdefault(subject, answer.digits) == answer.digits
    # The first digit of a reply counts overflows, so under the same mask it would be the same.
    starts = [digits[:8] for digits in seen.values()]
    assert len(set(starts)) == len(starts)
    return len(starts)


def assert_no_mask_is_used_twice(trial):
    for number in range(len(NAMES)):
        assert_masks_are_never_reused(trial.state(number), trial.site(number).invitation)


def assert_same_posterior(actual, expected):
    """Both are importance samples of thousands of draws: 0.1 sd is four standard errors or more."""
    actual, expected = actual.summary(), expected.summary()
    assert list(actual.index) == list(expected.index)
    assert ((actual["mean"] - expected["mean"]).abs() < 0.1 * expected["sd"]).all()
    assert ((actual["sd"] / expected["sd"] - 1).abs() < 0.1).all()
