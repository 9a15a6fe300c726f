"""Seeded property tests of the three families, against dense linear algebra."""

import pytest
import torch
from problems import F64, rand, randn
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from pyrofed.gaussians.families import FAMILIES, FullGaussian, Natural
from pyrofed.gaussians.noise import balanced_normals
from pyrofed.io.records import decode, encode

# All identities below are exact, so the default float64 tolerance (1e-7) is only for rounding.
each_member = pytest.mark.parametrize(
    ("family", "seed"), [(name, seed) for name in FAMILIES for seed in range(6)]
)


def member(family, seed, salt=0):
    dim, seed = 1 + seed, seed + 50 * salt
    root = randn(dim, dim + 2, seed=seed)
    precision = {
        "full": root @ root.T,
        "diagonal": root.square().sum(1),
        "isotropic": 0.1 + rand(1, seed=seed),
    }
    return FAMILIES[family](3 * randn(dim, seed=seed + 1), precision[family])


def dense(q, matrix):
    return matrix if isinstance(q, FullGaussian) else torch.diag(q.entries(matrix))


@each_member
def test_natural_parameters_round_trip(family, seed):
    q = member(family, seed)
    assert_close(type(q).from_natural(q.natural).loc, q.loc)


@each_member
def test_density_entropy_and_scale_are_those_of_the_dense_gaussian(family, seed):
    q = member(family, seed)
    reference, noise = (
        MultivariateNormal(q.loc, precision_matrix=dense(q, q.precision)),
        randn(5, q.dim, seed=9),
    )
    assert_close(q.log_prob_of_noise(noise), reference.log_prob(q.draws(noise)))
    assert_close(q.entropy, reference.entropy())
    assert_close(q.scale, reference.stddev)


@each_member
def test_adding_natural_parameters_multiplies_densities(family, seed):
    a, b = member(family, seed), member(family, seed, salt=1)
    points = randn(6, a.dim, seed=2)
    log_a, log_b, log_product = (
        MultivariateNormal(q.loc, precision_matrix=dense(q, q.precision)).log_prob(points)
        for q in (a, b, type(a).from_natural(a.natural + b.natural))
    )
    gap = log_a + log_b - log_product
    assert_close(gap, gap[0].expand(6))


@each_member
def test_balanced_draws_give_exact_expectations_of_quadratics(family, seed):
    q, other = member(family, seed), member(family, seed, salt=1).natural
    noise = balanced_normals(32, q.dim, seed)
    theta, matrix = q.draws(noise), dense(q, other.precision)
    values = theta @ other.shift - 0.5 * ((theta @ matrix) * theta).sum(1)
    assert_close(q.expect(other), values.mean())
    assert_close(q.curvature(theta @ matrix, noise), other.precision)
    moments = q.moments()
    assert_close(
        values.mean(), moments.shift @ other.shift + (moments.precision * other.precision).sum()
    )


@each_member
def test_whitening_is_invertible_and_takes_the_precision_to_one(family, seed):
    q, matrix = member(family, seed), member(family, seed, salt=1).precision
    assert_close(q.unwhiten(q.whiten(matrix)), matrix)
    assert_close(dense(q, q.whiten(q.precision)), torch.eye(q.dim, dtype=F64))


@pytest.mark.parametrize("seed", range(4))
def test_full_curvature_is_the_gradient_of_the_fixed_draw_objective(seed):
    q, noise = member("full", seed), balanced_normals(32, 1 + seed, seed)
    stretch = torch.eye(q.dim, dtype=F64).requires_grad_()
    (q.loc + noise @ (q.root @ stretch.triu()).T).sin().sum(1).mean().backward()
    assert_close(q.whiten(q.curvature(q.draws(noise).cos(), noise)).triu(), stretch.grad)


@each_member
def test_a_negative_precision_is_invalid(family, seed):
    q = member(family, seed)
    assert q.valid
    assert not type(q).from_natural(q.natural * -1).valid


def test_messages_round_trip():
    tree = {"a": [1, None, ("x", 2.5)], 3: Natural(randn(2, seed=0), torch.arange(4).view(2, 2).T)}
    back = decode(encode(tree))
    assert back["a"] == tree["a"]
    assert torch.equal(back[3].shift, tree[3].shift)
    assert torch.equal(back[3].precision, tree[3].precision)


def test_a_large_full_gaussian_agrees_with_dense_algebra():
    dim = 300  # its products are triangular solves, and span two blocks
    factor, matrix = randn(2, dim, 2 * dim, seed=0), randn(dim, dim, seed=1)
    matrix = matrix + matrix.T
    q = FullGaussian(randn(2, dim, seed=2), factor @ factor.mT / dim)
    lower = torch.linalg.cholesky(q.precision)
    root, noise = lower.inverse().mT, balanced_normals(2 * dim, dim, seed=0)
    assert_close(q.draws(noise), q.loc[:, None] + noise @ root.mT)
    assert_close(q.whiten(matrix), root.mT @ matrix @ root)
    assert_close(q.unwhiten(matrix), lower @ matrix @ lower.mT)
    assert_close(q.scale, q.precision.inverse().diagonal(dim1=1, dim2=2).sqrt())
    assert_close(q.curvature(q.draws(noise) @ matrix, noise), matrix.expand(2, -1, -1))


@pytest.mark.parametrize("pairs", [1031, 1500])
def test_draws_for_a_wide_model_are_exactly_orthogonal_and_look_gaussian(pairs):
    noise = balanced_normals(2 * pairs, 1031, seed=0)
    assert_close(noise.T @ noise / len(noise), torch.eye(1031, dtype=F64))
    # Four standard errors of a million fourth powers, and the 6 / pairs of a sphere's own.
    assert abs(noise.pow(4).mean() - 3) < 4 * 96**0.5 / 1000 + 6 / pairs
