"""What the server reads from a model's graph, and the maps that it builds on that."""

import math
from dataclasses import replace

import hierarchies as h
import pyro
import pyro.distributions as dist
import pytest
import torch
from hierarchies import GROUPS, normals, observe, tau, weak_groups
from problems import randn

import pyrofed
from pyrofed.federation.in_process import InProcess
from pyrofed.federation.plan import Plan
from pyrofed.methods.bayes_admm.modes.need import needs_search
from pyrofed.methods.correction.chart import Chart
from pyrofed.methods.correction.multipliers import Tails
from pyrofed.methods.correction.requests import FitPoints
from pyrofed.methods.correction.structure import structure_of
from pyrofed.methods.correction.surrogate import Basis, Surrogate
from pyrofed.methods.correction.transport import Transport
from pyrofed.methods.protocol import Party
from pyrofed.model.inputs.clients import bind_clients
from pyrofed.model.runs.scope import isolated


def raw(name="raw"):
    return normals(name, 0.0, 1.0, GROUPS)


def by_precision(group, y):
    observe(dist.Normal(raw()[group] / tau().sqrt(), 1.0), y)


def scaled_with_a_predictor(group, y):
    observe(dist.Normal((group + 1) * tau() * raw()[group] / 10, 1.0), y)


def summing_to_zero(group, y):
    values = raw()
    observe(dist.Normal((tau() * (values - values.mean()))[group], 1.0), y)


def one_scale_for_two(group, y):
    scale = tau()
    observe(dist.Normal(scale * raw()[group] + scale * raw("other")[group // 2], 1.0), y)


def written_into_a_buffer(group, y):
    scale, steps, walk = tau(), raw(), torch.zeros(GROUPS)
    for i in range(1, GROUPS):
        walk[i] = 0.8 * walk[i - 1].clone() + scale * steps[i]
    observe(dist.Normal(walk[group], 1.0), y)


def process(group, y):
    grid = torch.arange(GROUPS)
    near = (-(grid[:, None] - grid).abs() / pyro.sample("length", dist.Gamma(4.0, 1.0))).exp()
    observe(dist.Normal((tau() * torch.linalg.cholesky(near) @ raw())[group], 1.0), y)


def scale_also_in_the_noise(group, y):
    scale = tau()
    observe(dist.Normal((scale * raw())[group], scale), y)


def unknown_noise(group, y):
    observe(dist.Normal((tau() * raw())[group], pyro.sample("sigma", dist.HalfNormal(1.0))), y)


def items(group, y):
    a = pyro.sample("a", dist.LogNormal(0.0, 0.5).expand([GROUPS]).to_event(1))
    observe(dist.Normal(a[group] * (y.sin() - normals("b", 0.0, tau(), GROUPS)[group]), 1.0), y)


ABSORBED = {
    h.centred: set(),
    h.non_centred: {"tau"},
    h.scaled_after_indexing: {"tau"},
    h.walk_by_steps: {"tau"},
    h.walk_by_factor: set(),
    h.walk_by_covariance: set(),
    by_precision: {"tau"},
    scaled_with_a_predictor: {"tau"},
    summing_to_zero: {"tau"},
    one_scale_for_two: {"tau"},
    written_into_a_buffer: {"tau"},
    process: {"tau", "length"},
    scale_also_in_the_noise: set(),
    unknown_noise: {"tau"},
    items: set(),
}
every_model = pytest.mark.parametrize("model", ABSORBED, ids=lambda model: model.__name__)


@pytest.fixture(autouse=True)
def scope():
    with isolated():
        yield


def set_up(model, clients=1):
    """The prior, the clients' losses, some draws, and a chart at those."""
    plan = Plan.checked(pyrofed.BayesADMM(), None, None, 0, False)
    rows = weak_groups()
    data = [{key: value[k::clients] for key, value in rows.items()} for k in range(clients)]
    clients = InProcess(Party(bind_clients(model, data, {}), plan.method))
    prior = plan.server(model, clients.set_up(plan.set_up)).prior
    clients.party.likelihood.skip(prior.specification.factors)
    theta = prior.centre + 0.3 * randn(300, prior.shared.dim, seed=0)
    return prior, clients.party.likelihood.losses(), theta, Chart(prior, theta[0])


@every_model
def test_a_chart_drops_the_absorbed_sites_and_keeps_the_likelihood(model):
    prior, losses, theta, chart = set_up(model)
    assert structure_of(prior).absorbed == ABSORBED[model]
    equivalent = chart.origin + chart.of_draws(theta) @ chart.directions
    torch.testing.assert_close(losses.values(equivalent[None]), losses.values(theta[None]))


@every_model
def test_the_transport_keeps_the_prior_exact(model):
    prior, _, theta, chart = set_up(model)
    transport = Transport(prior, chart, chart.warp_over(chart.of_draws(theta)))
    pulls, u = transport.refit(theta, -30 * (theta - 0.5))
    back, log_density = transport.forward(u, pulls)
    torch.testing.assert_close(back, theta)
    # Central differences, since autograd would share any fault in the recorded graph.
    steps = 1e-5 * torch.eye(prior.shared.dim)
    ahead, behind = (transport.forward(u[:1] + way * steps, pulls)[0] for way in (1, -1))
    log_det = torch.linalg.slogdet((ahead - behind) / 2e-5).logabsdet
    assert abs(log_density[0] - log_det + prior.values(theta[None, :1])) < 1e-5


def fitted_surrogate(losses, theta, chart, ceiling=math.inf):
    y = chart.of_draws(theta)
    basis = Basis.over(y, chart.warp_over(y), chart.rates)
    shape = FitPoints(chart.origin, chart.directions, y, basis).fit(losses, ceiling)
    return Surrogate(chart.reference, basis, *basis(y).aminmax(dim=0)).with_shape(shape), y


@pytest.mark.parametrize("model", [h.non_centred, process, unknown_noise, written_into_a_buffer])
def test_the_surrogate_of_a_linear_model_is_exact(model):
    _, losses, theta, chart = set_up(model)
    surrogate, y = fitted_surrogate(losses, theta, chart)
    assert (surrogate.loss(y)[0] - losses.values(theta[None])[0]).std() < 1e-6


def test_points_that_each_client_leaves_out_do_not_spoil_an_exact_surrogate():
    _, losses, theta, chart = set_up(unknown_noise, clients=3)
    values = losses.values(theta[None])
    ceilings = values.quantile(0.9, dim=1, keepdim=True)
    assert len((values < ceilings).unique(dim=0)) > 1
    surrogate, y = fitted_surrogate(losses, theta, chart, ceilings)
    assert (surrogate.loss(y)[0] - values.sum(0)).std() < 1e-6


@pytest.mark.parametrize("model", [unknown_noise, items, written_into_a_buffer])
def test_a_surrogates_gradient_is_that_of_its_value(model):
    _, losses, theta, chart = set_up(model)
    surrogate, y = fitted_surrogate(losses, theta, chart)
    surrogate = replace(surrogate, tails=Tails.over(y, surrogate.warp))
    # Far enough out to meet the wall and the favoured tails.
    far = (chart.reference + 1.5 * randn(5, theta.shape[1], seed=1)).requires_grad_()
    y = chart.of_draws(far)
    (gradient,) = torch.autograd.grad((surrogate.loss(y.detach())[1] * y).sum(), far)
    step = 1e-6 * randn(*far.shape, seed=2)
    ahead, behind = (surrogate.loss(chart.of_draws(far + way * step))[0] for way in (1, -1))
    torch.testing.assert_close((gradient * step).sum(-1), (ahead - behind) / 2, rtol=1e-5, atol=0)


def test_a_discrimination_is_found_to_multiply_its_difficulty():
    prior, _, theta, chart = set_up(items)
    assert structure_of(prior).multipliers == {"a": ("b",)}
    y = chart.of_draws(theta)
    warp = chart.warp_over(y)
    gradients = randn(*y.shape, seed=1)
    torch.testing.assert_close(warp.from_warped(y, warp.to_warped(y, gradients)), gradients)


def test_a_model_that_reads_its_latents_has_no_effects_and_no_error():
    def model(group, y):
        scale = tau()
        observe(dist.Normal((scale if scale < 1e9 else 1.0) * raw()[group], 1.0), y)

    assert structure_of(set_up(model)[0]).effects == ()


def test_a_non_centred_discrimination_is_an_effect_and_no_reason_to_search():
    def model(group, y):
        a = (tau() * raw()).exp()
        logits = a[group] * (raw("ability")[group // 2] - raw("b")[group])
        observe(dist.Bernoulli(logits=logits), (y > 0.5).double())

    prior = set_up(model)[0]
    assert structure_of(prior).absorbed == {"tau"}
    assert not needs_search(prior)
