"""Proximal maps in a full metric, against scikit-learn, SciPy and planted solutions."""

import pytest
import torch
from problems import F64, randn
from scipy.optimize import lsq_linear
from sklearn.linear_model import ElasticNet

from pyrofed.model.runs.scope import isolated
from pyrofed.solvers.block_multipliers import by_multipliers
from pyrofed.solvers.block_prox import ACCURACY, BlockProblem, by_active_set
from pyrofed.solvers.regulariser import LowRank, Regulariser

ROWS, DIM = 30, 6
#: Strongly correlated columns, on which gradient steps alone are slow.
X = randn(ROWS, 1, seed=0) + 0.1 * randn(ROWS, DIM, seed=1)
Y = X @ torch.tensor([3.0, 0, -2, 0, 0, 1], dtype=F64) + 0.1 * randn(ROWS, seed=2)


@pytest.fixture(autouse=True)
def in_float64():
    with isolated():
        yield


def each(value):
    return torch.full((1, 1), value)


def problem_with(regulariser, slope=-(Y @ X)[None]):
    """By default ½ ‖Y − X x‖² + h(x)."""
    return BlockProblem(regulariser, torch.linalg.cholesky(X.T @ X), slope, torch.zeros(1, DIM))


def assert_solves(solve, problem, expected):
    x, distance = solve(problem)
    assert distance == 0
    # A solver promises this share of the whole move, in the metric.
    assert problem.length(x - expected) <= ACCURACY * problem.length(expected[None])
    return x[0]


@pytest.mark.parametrize("solve", [by_active_set, by_multipliers])
def test_an_elastic_net_is_scikit_learns(solve):
    l1, l2 = 0.3, 0.05
    peer = ElasticNet(
        (l1 + l2) / ROWS, l1_ratio=l1 / (l1 + l2), fit_intercept=False, tol=1e-13, max_iter=10**6
    )
    expected = torch.tensor(peer.fit(X.numpy(), Y.numpy()).coef_)
    x = assert_solves(solve, problem_with(Regulariser(each(l1), ridge=each(l2))), expected)
    assert (expected == 0).any() and torch.equal(x == 0, expected == 0)


def test_bounded_least_squares_is_scipys():
    expected = torch.tensor(lsq_linear(X.numpy(), Y.numpy(), (-0.5, 1.0), method="bvls").x)
    box = Regulariser(lower=each(-0.5), upper=each(1.0))
    assert_solves(by_active_set, problem_with(box), expected)


def planted(regulariser, x, subgradient):
    """The problem whose optimality condition holds at ``x`` with this subgradient of h."""
    return problem_with(regulariser, -(X.T @ X @ x + subgradient)[None])


def test_a_group_lasso_sets_whole_groups_to_zero():
    groups = Regulariser(
        group=torch.tensor([[1, 1, 2, 2, 3, 3]]), radius=torch.full((1, DIM), 2.0), groups=3
    )
    expected = torch.tensor([3.0, 4, 0, 0, -1, 0])
    subgradient = 2 * torch.tensor([0.6, 0.8, 0.3, -0.2, -1, 0])
    x = assert_solves(by_multipliers, planted(groups, expected, subgradient), expected)
    assert x[2:4].tolist() == [0, 0]


def test_a_nuclear_norm_lowers_the_rank():
    left, _, right = torch.linalg.svd(randn(2, 3, seed=3), full_matrices=False)
    expected = (left * torch.tensor([4.0, 0]) @ right).flatten()
    subgradient = 2 * (left * torch.tensor([1.0, 0.3]) @ right).flatten()
    nuclear = Regulariser(low_rank=(LowRank(0, (2, 3), 2.0),))
    x = assert_solves(by_multipliers, planted(nuclear, expected, subgradient), expected)
    assert torch.linalg.matrix_rank(x.view(2, 3), rtol=1e-10) == 1
