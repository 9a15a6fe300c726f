"""Models with more shared values than a client can keep a matrix for."""

from dataclasses import replace

import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import F64, fit, linear, logistic, logistic_data, randn, regression, split
from stepping import Stepper
from torch.testing import assert_close

import pyrofed
from pyrofed import BayesADMM
from pyrofed.io.records import tensors_in
from pyrofed.model.runs.scope import isolated
from pyrofed.support.limits import FULL_GUIDE, MAX_MESSAGE_BYTES, WIDE

DIM = WIDE + 6


def test_a_wide_regression_is_exact_after_two_rounds_and_clients_keep_nothing(unrounded_losses):
    data, exact = regression(rows=120, dim=DIM, correlation=0.5)
    with isolated():
        stepper = Stepper(linear, split(data, (20, 40, 60)), BayesADMM())
        _, _, end = stepper.to_the_end()
    q = end.outcome.gaussian
    assert end.outcome.converged and stepper.state is None
    # The loss is quadratic, so only rounding is left.
    assert_close(q.loc[0], exact.mean, rtol=0, atol=1e-6)
    assert_close(q.scale[0], exact.sd, rtol=1e-6, atol=0)
    joint = end.outcome.joint
    log_q = dist.MultivariateNormal(exact.mean, precision_matrix=exact.precision).log_prob
    assert (joint.log_joint - log_q(joint.draws)).std() < 1e-6
    assert sum(tensor.numel() for tensor in tensors_in(joint)) < DIM**2 / 3


def test_a_wide_logistic_regression_has_the_intervals_of_a_closed_form_fixed_point():
    data = logistic_data(rows=150, dim=DIM, correlation=0.5)
    x, y, scale = data["x"], data["y"], 0.05
    method = BayesADMM(correct=False)
    result = fit(logistic, split(data, (50, 100)), method=method, constants={"scale": scale})
    # Natural-gradient steps on the pooled data, with each row's logit integrated on a grid. They
    # work with the rows' kernel, by Woodbury's identity.
    grid = torch.linspace(-6, 6, 121, dtype=F64)
    weights = (-(grid**2) / 2).softmax(0)
    kernel = scale**2 * x @ x.T
    slopes, curvatures = torch.zeros(150, dtype=F64), torch.full((150,), 0.25, dtype=F64)
    for _ in range(40):
        inverse = torch.linalg.inv(kernel + torch.diag(1 / curvatures))
        spread = (kernel - kernel @ inverse @ kernel).diagonal().sqrt()
        chance = ((kernel @ slopes)[:, None] + spread[:, None] * grid).sigmoid()
        curvatures = (chance * (1 - chance)) @ weights
        slopes = slopes + inverse @ ((y - chance @ weights - slopes) / curvatures)
    sd = scale * (1 - scale**2 * ((inverse @ x) * x).sum(0)).sqrt()
    q = result.gaussian
    covariance = q.precision.inverse()
    assert len(result.history) <= 10
    # Rounds end when no value moves by more than this. The logits show the correlations.
    assert ((q.loc - scale**2 * slopes @ x) / sd).abs().max() < 0.05
    assert (covariance.diagonal().sqrt() / sd).log().abs().max() < 0.05
    assert (((x @ covariance) * x).sum(1).sqrt() / spread).log().abs().max() < 0.05


def test_past_the_limit_the_default_refuses_and_names_the_guide():
    def model(y):
        beta = pyro.sample("beta", dist.Normal(torch.zeros(FULL_GUIDE.most + 1), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(beta.sum(), 1.0), obs=y)

    with pytest.raises(pyrofed.SettingsError, match=r'6,144.*guide="diagonal"'):
        fit(model, [{"y": 1.0}])


def test_the_largest_full_guide_fits_in_a_message():
    assert 2 * 8 * (FULL_GUIDE.most + 2) ** 2 < MAX_MESSAGE_BYTES


@pytest.mark.parametrize("dim", [DIM, FULL_GUIDE.most + 1])
def test_a_fit_that_began_with_a_diagonal_guide_goes_on_with_it(dim):
    """As one does that release 0.1.0 began with ``guide="auto"``."""
    clients = split({"x": 0.001 * randn(20, dim, seed=0), "y": randn(20, seed=1)}, (8, 12))
    with isolated():
        begun, diagonal = (Stepper(linear, clients, BayesADMM("diagonal")) for _ in range(2))
        begun.exchange()
        begun.party.method = BayesADMM()
        begun.server = replace(begun.server, method=BayesADMM())
        assert begun.progress.request.evaluations(begun.server) == 128
        begun.exchange()
        for _ in range(2):
            diagonal.exchange()
    assert_close(vars(begun.progress.outcome.gaussian), vars(diagonal.progress.outcome.gaussian))
