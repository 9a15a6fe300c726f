"""A block from the linear predictor is the pooled Hessian, and other models take differences."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from sparse_tools import Regression, dealt, randn, watched

from pyrofed import FedCEF
from pyrofed.methods.fedcef import linear_blocks, workers
from pyrofed.model.runs import batch
from pyrofed.support.slowdowns import Slowdowns

DIM, SIZES = 12, (60, 50, 10)
X = Regression(dim=DIM, sizes=SIZES).x
Y = X[:, :5].sum(1) / 2 + randn(len(X), seed=3)


def logistic(x, beta, other):
    return dist.Bernoulli(logits=x @ beta + other)


def student(x, beta, other):
    """Its scale is a direct value, and its rows' curvatures have either sign."""
    return dist.StudentT(4.0, x @ beta, other.exp())


def bent(x, beta, other):
    """Its predictor is linear only near the prior's centre."""
    return dist.Normal(x @ (beta + (beta.abs() - 0.4).relu() ** 3) + other, 1.0)


@pytest.mark.parametrize(
    ("family", "y", "is_linear"),
    [(logistic, (Y > 0).double(), True), (student, Y, True), (bent, Y, False)],
)
def test_each_block_is_the_hessian_of_the_pooled_objective(family, y, is_linear, monkeypatch):
    def model(x, y):
        beta = pyro.sample("beta", dist.Normal(0.0, 0.5).expand([DIM]).to_event())
        other = pyro.sample("other", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", family(x, beta, other), obs=y)

    def objective(theta):
        prior = 2 * theta[:-1].square().sum() + theta[-1].square() / 2
        return (prior - family(X, theta[:-1], theta[-1]).log_prob(y).sum()) / len(X)

    def counted(*arguments):
        tried.append(arguments)
        return linear_blocks.linear_blocks(*arguments)

    monkeypatch.setattr(batch, "CHUNK", 64)  # so that these models count as large
    monkeypatch.setattr(workers, "linear_blocks", counted)
    tried, blocks, slowdowns = [], [], Slowdowns()
    with slowdowns.collecting():
        for run in watched(model, dealt(SIZES, x=X, y=y), FedCEF(), rounds=30):
            progress = run.state.rounds
            if progress.request is not None and progress.request.block and not progress.undo:
                blocks.append(progress.memory.accepted)
    assert len(tried) >= len(blocks) > 1
    assert bool(slowdowns.notes) != is_linear
    for accepted in blocks:
        expected = torch.autograd.functional.hessian(objective, accepted.shared.point[0])
        # A difference spans a thousandth of a standard error, and a message has 16 bits.
        atol = 1e-3 * float(expected.abs().max())
        torch.testing.assert_close(accepted.curvature, expected, rtol=0, atol=atol)
