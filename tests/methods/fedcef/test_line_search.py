"""The steps of a default fit on all rows, against their equations."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from sparse_tools import Regression, watched
from torch.testing import assert_close

from pyrofed import FedCEF, TopK
from pyrofed.baselines import UncompressedFedCEF
from pyrofed.methods.fedcef.messages import Task

LOGISTIC = Regression("bernoulli", dim=60, weight=3.0)


def rounds_of(problem, method):
    """After each round: the server's progress and state, and the clients' accepted state."""
    rounds = []
    for run in watched(problem.model, problem.clients, method, rounds=300):
        progress = run.state.rounds
        if progress.request is None:
            return rounds
        held, own = run.clients.states[str(len(run.history) - 1 - progress.undo)]
        shared = progress.memory.accepted.shared
        rounds.append(SimpleNamespace(**vars(progress), shared=shared, held=held, own=own))
    raise AssertionError("The fit did not end.")


def design(x):
    return torch.cat([x, x[:, :1] ** 0], 1)


def gradients(problem, z):
    """∇f_k, of each client's loss times K / N."""
    slopes = [
        design(c["x"]).T @ (problem.likelihood(design(c["x"]) @ z).mean - c["y"])
        for c in problem.clients
    ]
    return torch.stack(slopes) * len(slopes) / len(problem.y)


def root_of(preconditioner):
    root, index = torch.diag(preconditioner.diagonal[0].sqrt()), preconditioner.index
    root[index[:, None], index] = preconditioner.root[0]
    return root


@pytest.mark.parametrize(
    "default, written",
    [
        (FedCEF(), FedCEF(TopK(0.01), local_steps=1, momentum=1.0)),
        (FedCEF(), FedCEF(local_steps=1)),
        (FedCEF(), FedCEF(momentum=1.0, batch_size="all")),
        (FedCEF(None), UncompressedFedCEF(local_steps=1)),
        (FedCEF(batch_size=16), FedCEF(batch_size=16, local_steps=10, momentum=0.3)),
        (FedCEF(lr=0.125), FedCEF(lr=0.125, server_lr=1.25, local_steps=10, momentum=0.3)),
    ],
)
def test_writing_out_the_defaults_changes_nothing(default, written):
    one, other = (LOGISTIC.fit(method, rounds=12) for method in (default, written))
    assert torch.equal(one.values["beta"], other.values["beta"]) and one.values["beta"].any()
    rounds, others = (result.history.drop(columns="seconds")[1:] for result in (one, other))
    assert rounds.equals(others)


def test_each_move_is_a_proximal_step_in_the_preconditioners_metric():
    weights = torch.tensor([3.0] * 60 + [0.0]).double() / 120
    moves = [r for r in rounds_of(LOGISTIC, FedCEF()) if r.request.step]
    for r in moves:
        root, end = root_of(r.shared.preconditioner), r.memory.sent.point[0]
        move = end - r.shared.point[0]
        # At the minimum of c · move + ‖move‖²_M / 2b + h, this slope cancels a subgradient of h.
        slope = r.shared.control[0] + root @ root.T @ move / r.request.step
        breach = torch.where(end == 0, (slope.abs() - weights).relu(), slope + weights * end.sign())
        index = r.shared.preconditioner.index
        assert breach[index if r.request.block_only else ...].abs().max() < 1e-10
    assert len(moves) > 5


def test_clients_reach_the_servers_point_and_preconditioner():
    for r in rounds_of(LOGISTIC, FedCEF()):
        assert torch.equal(r.held.point[0], r.shared.point[0])
        if r.request.diagonal is None and r.request.block is None:
            assert torch.equal(r.held.preconditioner.root[0], r.shared.preconditioner.root[0])


def test_a_message_is_the_compressed_error_that_the_curvature_did_not_predict():
    # Without a penalty, no entry is held back for being certain to stay at zero.
    problem, compressor, checked = Regression("bernoulli", dim=6, weight=1e-9), TopK(0.3), 0
    for before, after in pairwise(rounds_of(problem, FedCEF(compressor))):
        if before.request.task != Task.GRADIENT or after.undo:
            continue
        z, root = after.shared.point[0], root_of(before.shared.preconditioner)
        own = before.own
        predicted = own.control + own.basis @ own.curvature @ own.basis.mT @ (
            z - before.shared.point[0]
        )
        errors = torch.linalg.solve(root, (gradients(problem, z) - predicted).T).T
        expected = predicted + torch.stack([compressor(error) for error in errors]) @ root.T
        assert_close(after.own.control, expected, rtol=0, atol=1e-13)
        checked += 1
    assert checked > 3


def test_a_block_is_the_pooled_curvature_and_brings_the_pooled_gradient():
    problem = Regression(dim=8)
    first = next(r for r in rounds_of(problem, FedCEF()) if r.request.block)
    x = design(problem.x)
    # Each of three clients rounds to 16 bits of its largest entry, which is below 10.
    assert_close(first.memory.accepted.curvature, x.T @ x / 120, rtol=0, atol=10 * 2**-15)
    pooled = gradients(problem, first.shared.point[0]).mean(0)
    assert_close(first.shared.control[0], pooled, rtol=0, atol=1e-13)


def test_a_move_that_raises_the_objective_is_undone_and_shortened():
    problem = Regression("poisson", dim=12, weight=3.0, raw=True)

    def objective(z):
        loss = -problem.likelihood(design(problem.x) @ z).log_prob(problem.y).sum()
        return float(loss + 3 * z[:-1].abs().sum())

    rounds = rounds_of(problem, FedCEF())
    for before, after in pairwise(rounds):
        # The line search takes a millionth for rounding.
        assert objective(after.shared.point[0]) <= objective(before.shared.point[0]) * (1 + 2e-6)
        if after.undo:
            assert torch.equal(after.shared.point, before.shared.point)
            assert after.request.step < before.request.step
    assert any(r.undo for r in rounds)
