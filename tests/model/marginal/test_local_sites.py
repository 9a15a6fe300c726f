"""Local sites are integrated or summed out: against closed forms and brute force."""

import itertools
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from model_tools import (
    BATCHED,
    ENUMERATE,
    PER_CLIENT,
    SetUp,
    assert_density,
    coefficient,
    normal,
    observe,
    plain_pyro,
    refusal,
    split,
    table,
)
from pyro import poutine
from pyro.infer import config_enumerate
from pyro.infer.reparam import LocScaleReparam
from pyro.ops.indexing import Vindex

from pyrofed import Client

CLIENTS = split(table("y"))


def hyperprior():
    return coefficient("mu"), pyro.sample("effect_scale", dist.LogNormal(0.0, 1.0))


def gaussian_marginal(same_effect, clients=CLIENTS):
    """Unit noise, plus an effect that the pairs of rows marked by ``same_effect`` share."""

    def model(y, **rest):
        mu, tau = hyperprior()
        covariance = torch.eye(len(y)) + tau**2 * same_effect(y, **rest)
        pyro.sample("y", dist.MultivariateNormal(mu.expand(len(y)), covariance), obs=y)

    return plain_pyro(model, *clients.values())


@pytest.mark.parametrize(("person_axis", "summed"), [(-2, ("y",)), (-1, ())])
def test_terms_are_added_up_early_only_along_an_axis_within_one_effect(person_axis, summed):
    def answers(y):
        return y[:, None] + torch.arange(3)

    def model(y):
        mu, tau = hyperprior()
        with pyro.plate("people", len(y)):
            effect = pyro.sample("effect", dist.Normal(mu, tau))
        loc, seen = (t.movedim(0, person_axis) for t in (effect[:, None], answers(y)))
        pyro.sample("y", dist.Normal(loc, 1.0).expand(seen.shape).to_event(2), obs=seen)

    def marginal(y):
        mu, tau = hyperprior()
        joint = dist.MultivariateNormal(mu.expand(len(y), 3), torch.eye(3) + tau**2)
        pyro.sample("y", joint.to_event(1), obs=answers(y))

    set_up = SetUp(model, CLIENTS, local=["effect"])
    assert_density(set_up, plain_pyro(marginal, *CLIENTS.values()))
    assert {forest.summed for forest in set_up.likelihood.forests} == {summed}


def client_effect(y):
    observe(dist.Normal(pyro.sample("effect", dist.Normal(*hyperprior())), 1.0), y)


def row_effects(y):
    mu, tau = hyperprior()
    with pyro.plate("rows", len(y), subsample_size=3) as index:
        effect = pyro.sample("effect", dist.Normal(mu, tau))
        pyro.sample("y", dist.Normal(effect, 1.0), obs=y[index])


def row_effects_in_a_loop(y):
    mu, tau = hyperprior()
    for i in pyro.plate("rows", len(y)):
        effect = pyro.sample(f"row_{i}", dist.Normal(mu, tau))
        pyro.sample(f"y_{i}", dist.Normal(effect, 1.0), obs=y[i])


def row_effects_as_one_event(y):
    effect = pyro.sample("effect", dist.Normal(*hyperprior()).expand([len(y)]).to_event(1))
    observe(dist.Normal(effect, 1.0), y)


def non_centred(model):
    return poutine.reparam(model, {"effect": LocScaleReparam(0.0)})


@pytest.mark.parametrize("model", [client_effect, non_centred(client_effect)])
def test_an_effect_of_each_client_is_integrated_out(model):
    set_up = SetUp(model, CLIENTS, local=["effect"])
    assert_density(set_up, gaussian_marginal(lambda y: torch.ones(len(y), len(y))))
    assert set_up.prior.reported == ["mu", "effect_scale"]


@pytest.mark.parametrize(
    ("model", "local"),
    [
        (row_effects, "effect"),
        (non_centred(row_effects), "effect"),
        (row_effects_as_one_event, "effect"),
        (row_effects_in_a_loop, "row_*"),
    ],
)
def test_effects_of_each_row_are_integrated_out(model, local):
    exact = gaussian_marginal(lambda y: torch.eye(len(y)))
    assert_density(SetUp(model, CLIENTS, [local]), exact, PER_CLIENT if "*" in local else BATCHED)


@pytest.mark.parametrize("given", [True, False])
def test_effects_of_groups_in_unequal_numbers_are_integrated_out(given):
    def model(y, group, groups=None):
        mu, tau = hyperprior()
        with pyro.plate("groups", groups or int(group.max()) + 1):
            effect = pyro.sample("effect", dist.Normal(mu, tau))
        observe(dist.Normal(effect[group], 1.0), y)

    clients = {}
    for (name, data), groups in zip(CLIENTS.items(), (3, 3, 4), strict=True):
        group = torch.arange(len(data["y"])) % groups
        clients[name] = {**data, "group": group, "groups": groups if given else None}
    exact = gaussian_marginal(lambda y, group, groups: group[:, None] == group, clients)
    assert_density(SetUp(model, clients, ["effect"]), exact, BATCHED if given else PER_CLIENT)


def changing_at(bend):
    """Each row has its own change point, and most rows lie before the prior's centre."""

    def model(x, y):
        level = coefficient()
        with pyro.plate("rows", len(y)):
            change = pyro.sample("change", dist.Normal(1.0, 1.0))
            pyro.sample("y", dist.Normal(level + bend(x - change), 1.0), obs=y)

    return model


def test_a_term_without_a_slope_at_the_priors_centre_is_still_integrated():
    pooled = table("x", "y")
    set_up = SetUp(changing_at(torch.relu), split(pooled), ["change"])
    theta, grid = set_up.draws(3), torch.linspace(-7, 9, 16_001, dtype=torch.float64)[:, None]
    noise = dist.Normal(theta[..., None] + (pooled["x"] - grid).relu(), 1.0).log_prob(pooled["y"])
    rows = (noise + dist.Normal(1.0, 1.0).log_prob(grid)).logsumexp(1) + math.log(1e-3)
    exact = rows.sum(1) + dist.Normal(0.0, 2.0).log_prob(theta[:, 0])
    # The finest rule has 160 nodes, and each of 19 integrands has a kink.
    assert (set_up.log_joint(theta)[0] - exact).abs().max() < 0.02


def test_a_step_in_a_local_site_is_refused():
    model, clients = changing_at(lambda gap: (gap > 0).double()), split(table("x", "y"))
    refusal(model, clients, "'change'", "as at a step", local="change")


def test_a_covariate_of_the_client_may_come_as_a_constant_column():
    def model(y, size):
        mu, tau = hyperprior()
        observe(dist.Normal(size[0] * pyro.sample("effect", dist.Normal(0.0, tau)) + mu, 1.0), y)

    clients = {
        k: {**d, "size": torch.full_like(d["y"], len(d["y"]) / 4)} for k, d in CLIENTS.items()
    }
    exact = gaussian_marginal(lambda y, size: size[:, None] * size, clients)
    assert_density(SetUp(model, clients, ["effect"]), exact)


def test_a_client_with_its_own_model_need_not_have_the_local_site():
    def without(y):
        observe(dist.Normal(hyperprior()[0], 1.0), y)

    set_up = SetUp(client_effect, CLIENTS | {"kobe": Client(CLIENTS["kobe"], without)}, ["effect"])
    exact = gaussian_marginal(lambda y: torch.full((len(y), len(y)), float(len(y) > 4)))
    assert_density(set_up, exact)


def test_a_factor_on_a_local_site_counts_for_each_client():
    def model(y):
        mu, tau = hyperprior()
        effect = pyro.sample("effect", dist.Normal(0.0, 1.0).mask(False))
        pyro.factor("effect_prior", dist.Normal(mu, tau).log_prob(effect))
        observe(dist.Normal(effect, 1.0), y)

    exact = gaussian_marginal(lambda y: torch.ones(len(y), len(y)))
    assert_density(SetUp(model, CLIENTS, ["effect"]), exact)


def partly_observed(likelihood):
    def model(x, y):
        mean = coefficient() * x
        with pyro.plate("rows", len(y)):
            pyro.sample("y", likelihood(mean), obs=y, obs_mask=~y.isnan())

    return model


def test_obs_mask_imputes_with_a_local_site():
    x, y, keep = table("x", "y", "keep").values()
    model = partly_observed(lambda mean: dist.Normal(mean, 1.0))
    clients = split({"x": x, "y": y.masked_fill(~keep, math.nan)})
    refusal(model, clients, "'oslo'", "local=['y_unobserved']")

    def complete(x, y):
        observe(dist.Normal(coefficient() * x, 1.0), y)

    set_up = SetUp(model, clients, ["y_unobserved"])
    assert_density(set_up, plain_pyro(complete, {"x": x[keep], "y": y[keep]}))


def test_obs_mask_on_counts_points_to_a_plain_mask():
    model = partly_observed(lambda mean: dist.Poisson(mean.exp()))
    x, y = table("x", "count").values()
    refusal(model, split({"x": x, "y": y}), "'y_unobserved'", "'oslo'", "poutine.mask")


@pytest.mark.parametrize("model", [client_effect, row_effects])
@pytest.mark.parametrize("local", [["efect"], ["mu", "efect"]])
def test_a_misspelt_local_site_is_named_with_its_likely_meaning(model, local):
    refusal(model, CLIENTS, "'efect'", "Did you mean 'effect'?", local=local)


def test_an_observed_site_cannot_be_local_and_some_site_must_be_shared():
    refusal(client_effect, CLIENTS, "'y'", "not a latent site", local=["y"])
    refusal(client_effect, CLIENTS, "'oslo'", "no shared latent", local=["*"])


# Discrete sites. Three rows and fewer keep brute force short.
FEW = split(table("y", "keep", "positive", rows=7), (3, 3, 1))


def mixture():
    return pyro.sample("share", dist.Beta(2.0, 2.0)), coefficient("means", 2)


def coin(name, chance):
    return pyro.sample(name, dist.Bernoulli(chance), infer=ENUMERATE).long()


def brute_force(model, clients, shapes):
    """Plain Pyro's density, summed over all values of the binary sites in ``shapes(data)``."""

    def log_density(values):
        total = plain_pyro(mixture, {})(values) * (1 - len(clients))
        for data in clients.values():
            sites = {name: torch.Size(shape) for name, shape in shapes(data).items()}
            sizes = [shape.numel() for shape in sites.values()]
            terms = []
            for bits in itertools.product([0.0, 1.0], repeat=sum(sizes)):
                parts = zip(sites.items(), torch.tensor(bits).split(sizes), strict=True)
                chosen = {name: part.view(shape) for (name, shape), part in parts}
                terms.append(plain_pyro(model, data)(values | chosen))
            total = total + torch.stack(terms).logsumexp(0)
        return total

    return log_density


def per_row(y, **_):
    share, means = mixture()
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(means[coin("z", share)], 1.0), obs=y)


def per_client(y, **_):
    share, means = mixture()
    observe(dist.Normal(means[coin("kind", share)], 1.0), y)


def nested(y, **_):
    share, means = mixture()
    kind = coin("kind", share)
    with pyro.plate("rows", len(y)):
        z = coin("z", torch.tensor([0.2, 0.7])[kind])
        pyro.sample("y", dist.Normal(Vindex(torch.outer(means, means + 1))[kind, z], 1.0), obs=y)


@config_enumerate
def chain(y, **_):
    share, means = mixture()
    state = 0
    for t in pyro.markov(range(len(y))):
        state = pyro.sample(
            f"z_{t}", dist.Bernoulli(torch.stack([share, 1 - share / 2])[state])
        ).long()
        pyro.sample(f"y_{t}", dist.Normal(means[state], 1.0), obs=y[t])


def masked_outcomes(y, keep, **_):
    share, means = mixture()
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(means[coin("z", share)], 1.0).mask(keep), obs=y)


def filling_a_buffer(y, **_):
    share, means = mixture()
    both = torch.zeros(2)
    both[1] = means[1]
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(both[coin("z", share)], 1.0), obs=y)


def chain_sites(data):
    return {f"z_{t}": () for t in range(len(data["y"]))}


@pytest.mark.parametrize(
    ("model", "local", "shapes"),
    [
        (per_row, ["z"], lambda data: {"z": data["y"].shape}),
        (per_client, ["kind"], lambda data: {"kind": ()}),
        (nested, ["kind", "z"], lambda data: {"kind": (), "z": data["y"].shape}),
        (chain, ["z_*"], chain_sites),
        (filling_a_buffer, ["z"], lambda data: {"z": data["y"].shape}),
        (masked_outcomes, ["z"], lambda data: {"z": data["y"].shape}),
    ],
)
def test_discrete_sites_are_summed_out(model, local, shapes):
    assert_density(SetUp(model, FEW, local), brute_force(model, FEW, shapes))


def test_a_discrete_hmm_is_the_chain_summed_out():
    def model(y, **_):
        share, means = mixture()
        rising = torch.stack([share, 1 - share / 2])
        transition, start = torch.stack([1 - rising, rising], -1).log(), torch.tensor([0.0, -1e3])
        pyro.sample("y", dist.DiscreteHMM(start, transition, dist.Normal(means, 1.0)), obs=y)

    assert_density(SetUp(model, FEW, coupled_rows=True), brute_force(chain, FEW, chain_sites))


def test_masks_and_scales_around_a_discrete_site_apply_to_the_summed_row():
    def model(y, keep, positive):
        share, means = mixture()
        with pyro.plate("rows", len(y)), poutine.mask(mask=keep), poutine.scale(scale=positive):
            pyro.sample("y", dist.Normal(means[coin("z", share)], 1.0), obs=y)

    def summed(y, keep, positive):
        share, means = mixture()
        weights = dist.Categorical(torch.stack([1 - share, share]))
        with poutine.mask(mask=keep), poutine.scale(scale=positive):
            observe(dist.MixtureSameFamily(weights, dist.Normal(means, 1.0)), y)

    pooled = table("y", "keep", "positive")
    assert_density(SetUp(model, split(pooled), ["z"]), plain_pyro(summed, pooled))


def test_chains_of_unequal_length_in_a_plate_are_summed_out():
    @config_enumerate
    def model(sequences, lengths):
        share, means = mixture()
        rising, state = torch.stack([share, 1 - share / 2]), 0
        with pyro.plate("sequences", len(sequences)):
            for t in pyro.markov(range(sequences.shape[1])):
                with poutine.mask(mask=t < lengths):
                    state = pyro.sample(f"z_{t}", dist.Bernoulli(rising[state])).long()
                    pyro.sample(f"y_{t}", dist.Normal(means[state], 1.0), obs=sequences[:, t])

    sequences, lengths = normal(5, 3), torch.tensor([3, 1, 2, 3, 2])
    set_up = SetUp(model, split({"sequences": sequences, "lengths": lengths}, (3, 2)), ["z_*"])
    each = {i: {"y": row[:n]} for i, (row, n) in enumerate(zip(sequences, lengths, strict=True))}
    assert_density(set_up, brute_force(chain, each, chain_sites))


def test_a_value_that_the_data_rules_out_is_not_taken_for_coupling():
    def model(count):
        share, means = mixture()
        with pyro.plate("rows", len(count)):
            pyro.sample("y", dist.Poisson((1 - coin("z", share)) * means[0].exp()), obs=count)

    def summed(count):
        share, means = mixture()
        observe(dist.ZeroInflatedPoisson(means[0].exp(), gate=share), count)

    pooled = table("count")
    assert_density(SetUp(model, split(pooled), ["z"]), plain_pyro(summed, pooled))


def test_discrete_sites_are_summed_inside_the_integral_over_a_continuous_one():
    def model(y):
        share, means = mixture()
        effect = pyro.sample("effect", dist.Normal(0.0, 0.5))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(effect + means[coin("z", share)], 1.0), obs=y)

    def on_a_grid(y):
        share, means = mixture()
        grid = torch.linspace(-5, 5, 401)
        parts = dist.Normal(grid[:, None, None] + means, 1.0).log_prob(y[:, None]).exp()
        rows = (parts @ torch.stack([1 - share, share])).prod(-1)
        pyro.factor(
            "y", torch.trapezoid(rows * dist.Normal(0.0, 0.5).log_prob(grid).exp(), grid).log()
        )

    # The grid is exact to rounding. The quadrature was asked for 1e-9, as its own estimate.
    exact = plain_pyro(on_a_grid, *CLIENTS.values())
    assert_density(SetUp(model, CLIENTS, ["z", "effect"]), exact, atol=1e-6)


def discrete(fn, infer, plate=True):
    def model(y):
        w = coefficient()
        with pyro.plate("rows", len(y)) if plate else poutine.scale(scale=1.0):
            z = pyro.sample("z", fn(len(y)), infer=infer)
        observe(dist.Normal(w * z, 1.0), y)

    return model


@pytest.mark.parametrize(
    ("model", "local", "phrase"),
    [
        (discrete(lambda n: dist.Bernoulli(0.5), {}), [], "local=['z']"),
        (discrete(lambda n: dist.Poisson(2.0), ENUMERATE), ["z"], "finitely many"),
        (discrete(lambda n: dist.Bernoulli(0.5), ENUMERATE), [], "local=['z']"),
        (discrete(lambda n: dist.Bernoulli(0.5), ENUMERATE), ["z"], "outside its plate"),
        (discrete(lambda n: dist.Bernoulli(0.5).expand([n]), ENUMERATE, False), ["z"], "a plate"),
    ],
)
def test_a_discrete_site_that_cannot_be_summed_out_is_refused(model, local, phrase):
    refusal(model, CLIENTS, "'z'", "'oslo'", phrase, local=local)
