"""Losses at chosen points no longer give made-up rows back."""

import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from dishonest import Dishonest
from study_tools import NAMES, Trial
from torch.nn.functional import softplus

import pyrofed
from pyrofed.disclosure.precision import coarsened, for_ranking, misfit
from pyrofed.federation.in_process import InProcess
from pyrofed.federation.plan import Plan
from pyrofed.io.records import tensors_in
from pyrofed.methods.correction.requests import Draws, FitPoints
from pyrofed.methods.correction.surrogate import Basis
from pyrofed.methods.protocol import Party
from pyrofed.model.inputs.clients import bind_clients
from pyrofed.model.runs.scope import isolated
from pyrofed.study.protocol.masks import MaskedReply

MODEL = """\
import pyro, pyro.distributions as dist


def model(days, died=None):
    b = pyro.sample("b", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
    with pyro.plate("rows", len(days)):
        pyro.sample("died", dist.Bernoulli(logits=b[0] + b[1] * days), obs=died)
"""
RNG = np.random.default_rng(0)
DAYS = torch.from_numpy(RNG.permutation(4000)[:300]).double().view(3, 100)
DIED = torch.from_numpy(RNG.integers(2, size=(3, 100))).double()
GRID = torch.arange(-1.0, 4001.0).double()


def points(slope):
    """Under a steep slope, the loss bends where the threshold passes a patient's value."""
    return slope * torch.stack([-GRID, torch.ones_like(GRID)], 1)


def losses(theta):
    """(sites, points), to every digit, as 0.1.0 sent them."""
    logits = theta[:, :1, None] + theta[:, 1:, None] * DAYS
    return softplus((1 - 2 * DIED) * logits).sum(-1).T


def recovered(total, slope):
    """The patients' values at which the total bends as much as one patient makes it."""
    bend = slope + 2 * math.log((1 + math.exp(-slope)) / 2)
    guesses = GRID[1:-1][total.diff(n=2) > 0.9 * bend]
    hits = set(guesses.tolist()) & set(DAYS.flatten().tolist())
    return hits if len(hits) > len(guesses) / 2 else set()


@pytest.mark.parametrize("slope", [5.0, 40.0])
def test_exact_losses_give_every_value_back(slope):
    assert len(recovered(losses(points(slope)).sum(0), slope)) == DAYS.numel()


def test_a_site_refuses_those_points_until_its_rule_allows_them(tmp_path):
    data = {n: pd.DataFrame({"days": DAYS[k], "died": DIED[k]}) for k, n in enumerate(NAMES)}
    trial = Trial.create(tmp_path, MODEL, data, rules="min_cell = 0")
    coordinator = Dishonest(trial)
    request = coordinator.request(body=Draws(points(5.0), 3))
    assert [coordinator.ask(number, request) for number in range(3)] == ["far-points"] * 3
    near = coordinator.request(body=Draws(torch.zeros(5, 2).double(), 3))
    assert coordinator.ask(0, near) == "far-points", "refusals must not serve as a measure"
    line = trial.log(0)[-2]["error"].splitlines()[-1]
    (tmp_path / "rules.toml").write_text(f"min_cell = 0\n{line}")
    coordinator.sites = trial.sites()
    assert isinstance(coordinator.ask(0, request), MaskedReply)


@pytest.mark.parametrize("slope", [1e-3, 0.01, 0.03, 0.3, 5.0, 40.0, 1e4])
@pytest.mark.parametrize("harmless", [0, 4100])
def test_no_slope_gives_a_value_back_even_among_harmless_points(slope, harmless):
    theta = torch.cat([points(slope), torch.zeros(harmless, 2)])
    rounded = coarsened(losses(theta), 3)
    is_refused = any(misfit(own, 100 * math.log(2), 100) > 10 for own in rounded)
    assert not (is_refused and harmless)
    assert is_refused or not recovered(rounded.sum(0)[: len(GRID)], slope)


@pytest.mark.parametrize(("slope", "is_answered"), [(1e-4, True), (5.0, False)])
def test_no_surrogate_is_fitted_at_those_points_even_beside_harmless_draws(slope, is_answered):
    def model(days, died):
        b = pyro.sample("b", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
        pyro.sample("died", dist.Bernoulli(logits=b[0] + b[1] * days).to_event(1), obs=died)

    with isolated():
        plan = Plan.checked(pyrofed.BayesADMM(), None, None, 0, False)
        data = {"Oslo": {"days": DAYS[0], "died": DIED[0]}}
        site = InProcess(Party(bind_clients(model, data, {}), plan.method))
        site.set_up(plan.set_up)
        y = points(slope)[::100]
        chosen = FitPoints(torch.zeros(2), torch.eye(2), y, Basis.over(y, None, torch.zeros(2)))
        _, reply = Draws(torch.zeros(5, 2), 3, chosen).client_step(site.party, None)
    assert any(tensor.any() for tensor in tensors_in(reply.shape)) == is_answered


@pytest.mark.parametrize("slope", [0.3, 5.0, 40.0, 1e4])
def test_losses_that_only_rank_points_give_no_value_back(slope):
    assert not recovered(for_ranking(losses(points(slope))).sum(0), slope)
