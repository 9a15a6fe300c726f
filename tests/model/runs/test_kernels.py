"""The fast densities against torch's own."""

import pyro.distributions as dist
import pytest
import torch
from problems import rand, randn

from pyrofed.model.runs import kernels


def mixture(which, loc, scale):
    return dist.MixtureSameFamily(which, dist.Normal(loc, scale)).expand([50])


FAMILIES = {
    "mixture": lambda a: mixture(dist.Categorical(a[:3].exp()), 4 * a[3:6], a[6:9].exp()),
    "mixture by row": lambda a: mixture(
        dist.Categorical(logits=a[:, None] * a[:2]), a[:, None] + a[2:4], a[4].exp()
    ),
    "even mixture": lambda a: mixture(dist.Categorical(torch.ones(1).expand(3).double()), a[:3], 2),
    "ordinal": lambda a: dist.OrderedLogistic(5 * a, a[:7].exp().cumsum(0) - 5).expand([2, 50]),
    "ordinal by row": lambda a: dist.OrderedLogistic(a, a[:7].exp().cumsum(0) + a[:, None] ** 2),
    "normal": lambda a: dist.Normal(a, a[0].exp()).expand([2, 50]),
    "constant normal": lambda a: dist.Normal(a[0], a[1].exp()).expand([2, 50]),
    "bernoulli": lambda a: dist.Bernoulli(logits=20 * a),
    "bernoulli by probability": lambda a: dist.Bernoulli(a.sigmoid()),
    "binomial": lambda a: dist.Binomial(7, logits=20 * a),
    "laplace": lambda a: dist.Laplace(3 * a, a[0].exp()),
    "poisson": lambda a: dist.Poisson(a.exp()),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(3))
def test_values_and_gradients_are_torchs(family, seed):
    a = randn(50, seed=seed).requires_grad_()
    value = (rand(50, seed=seed + 9) * (2 if "bernoulli" in family else 8)).floor()
    value = value.long() if "ordinal" in family else value
    fn = FAMILIES[family](a)
    ours, theirs = kernels.log_prob(fn, value), fn.log_prob(value)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(t.sum(), a, retain_graph=True) for t in (ours, theirs))
    )


@pytest.mark.parametrize("differentiated", [False, True])
def test_a_certain_outcome_has_a_log_probability_of_zero(differentiated):
    fn = dist.Bernoulli(logits=torch.tensor([-torch.inf, torch.inf]))
    with torch.set_grad_enabled(differentiated):
        assert kernels.log_prob(fn, torch.tensor([0.0, 1.0])).tolist() == [0, 0]
        assert kernels.log_prob(fn, torch.tensor([1.0, 0.0])).isneginf().all()


def test_made_up_ordinal_levels_are_treated_as_pyro_does():
    """The fingerprints in results of 0.1.0 were taken so."""
    fn = dist.OrderedLogistic(torch.zeros(3), torch.tensor([-1.0, 0.5]), validate_args=False)
    fractions = torch.tensor([0.3, 1.9, 2.5])
    torch.testing.assert_close(kernels.log_prob(fn, fractions), fn.log_prob(fractions))
    for unknown in (-1.0, 3.0):
        with pytest.raises((IndexError, RuntimeError)):
            kernels.log_prob(fn, torch.full((3,), unknown))
