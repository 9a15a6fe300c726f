"""An ordinary plan, and hospitals to run it between."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from study_tools import Direct, assert_same_posterior, by_hand

import pyrofed

HEAD = """\
title = "Does the new drug save lives?"
purpose = "To estimate its effect on death."
investigator = "The trial office"
approval = "2026-114"
expires = 2999-12-31
family = "bernoulli"

[columns]
died = {yes = "Y", no = "N"}
arm = {levels = ["usual", "new"]}
age = {low = 18, high = 110, unit = "years"}
sex = {levels = ["F", "M"]}
bmi = {low = 10, high = 70}

[analyses.primary]
formula = "died ~ arm + age"
exp = true
"""
OTHERS = """
[analyses.sceptical]
like = "primary"
priors = {arm = "Normal(0, 0.2)"}

[analyses.hopeful]
like = "primary"
priors = {arm = "Normal(-0.5, 0.3)"}

[analyses.crude]
formula = "died ~ arm"

[analyses.by_sex]
formula = "died ~ arm * sex + age"

[analyses.multilevel]
formula = "died ~ arm + age + (1 | client)"

[analyses.ranking]
kind = "compare"
of = ["primary", "crude", "by_sex", "multilevel"]
"""
QUESTIONS = """
[analyses.baseline]
kind = "table1"
by = "arm"
variables = ["age", "sex", "bmi"]

[analyses.risk]
kind = "average"
at = {arm = ["usual", "new"]}
"""
#: A primary model, two other priors, three variants, Table 1, a risk difference and a comparison.
SIX = HEAD + OTHERS + QUESTIONS
SMALL = HEAD + '\n[analyses.crude]\nformula = "died ~ arm"\n' + QUESTIONS
SITES = ("Oslo", "Lyon", "Kobe")


def patients(seed, rows=150):
    rng = np.random.default_rng(seed)
    arm = rng.integers(2, size=rows)
    age = rng.uniform(30, 90, rows).round(1)
    died = rng.random(rows) < expit(rng.normal(0, 0.3) - 0.6 * arm + 0.04 * (age - 60))
    return pd.DataFrame(
        {
            "died": np.where(died, "Y", "N"),
            "arm": np.where(arm, "new", "usual"),
            "age": age,
            "sex": rng.choice(["F", "M"], rows),
            "bmi": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(26, 4, rows).round(1)),
        }
    )


def hospitals(names=SITES):
    return {name: patients(seed) for seed, name in enumerate(names)}


@dataclass
class PlanTrial:
    """Every site keeps its invitations and its state in a folder of its own."""

    root: Path
    study: pyrofed.Study
    data: dict
    rules: dict = field(default_factory=dict)

    @classmethod
    def create(cls, root, text=SMALL, data=None, **rules):
        root.mkdir(exist_ok=True)
        (root / "plan.toml").write_text(text)
        data = data or hospitals()
        study = pyrofed.Study.create(root / "study", root / "plan.toml", data, timeout=0)
        return cls(root, study, data, rules)

    def site(self, name, **options):
        options.setdefault("rules", pyrofed.Rules(**self.rules))
        models = sorted(self.root.glob("*.py"))
        invitation = self.study.invitations[name]
        return pyrofed.Site(invitation, models, self.data[name], folder=self.root / name, **options)

    def sites(self):
        return [self.site(name) for name in self.study.names]

    def direct(self):
        """The study, with each request handed straight to its site."""
        return pyrofed.Study(self.root / "study", post=Direct(self.sites()), timeout=30)

    def step(self, **options):
        return pyrofed.run_plan(self.study.plan, self.study, progress=False, **options)

    def run(self, **options):
        return by_hand(lambda: self.step(**options), self.sites())

    def ask(self, call):
        return by_hand(call, self.sites())

    def advance(self, exchanges):
        sites = self.sites()
        for _ in range(exchanges):
            for site in sites:
                site.run(once=True)
            try:
                self.step()
            except pyrofed.AwaitingSites:
                continue
            raise AssertionError("The plan has ended.")

    def in_process(self):
        clients = {name: self.data[name] for name in self.study.names}
        return pyrofed.run_plan(self.study.plan, clients, progress=False)

    @property
    def exchanges(self):
        return self.study.status().exchanges


def assert_same_findings(actual, expected):
    """Fits agree to their Monte Carlo error, and what follows from their draws as closely."""
    assert list(actual) == list(expected)
    for name, finding in expected.details.items():
        mine, result = actual[name], finding.result
        if finding.kind == "fit":
            assert_same_posterior(mine, result)
            assert actual.details[name].rows == finding.rows
        elif finding.kind == "table1":
            assert mine.equals(result)
        elif finding.kind == "average":
            # Two means of 2,000 draws: 0.15 sd is over four standard errors.
            assert ((mine["mean"] - result["mean"]).abs() < 0.15 * result["sd"]).all()
        else:
            # A sum of 450 scores, each from 2,000 draws, has a Monte Carlo error of about 0.05.
            assert (mine["elpd"] - result["elpd"]).abs().max() < 0.3
