"""Write gallery_nuts.json: the gallery's posteriors, from NumPyro's NUTS on the pooled tables.

The models are written afresh and share no code with the gallery. Needs the `bench` extra.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro import factor, sample
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, init_to_median, init_to_value

HERE = Path(__file__).parent


def normal(name, scale, loc=0.0, shape=()):
    return sample(name, dist.Normal(loc, scale).expand(shape))


def linear(scale, **columns):
    return sum(normal(name, scale) * column for name, column in columns.items())


def intercepts(centre, clients):
    spread = sample("spread", dist.HalfNormal(1.0))
    return centre + spread * normal("_z", 1.0, shape=(clients.max() + 1,))[clients]


def birthweight(t):
    mean = normal("intercept", 1000.0, 3000.0) + linear(
        500.0,
        treatment=t["treated"],
        per_decade=(t["age"] - 25) / 10,
        if_smoked=t["smoked"],
        if_hypertension=t["hypertension"],
    )
    sample("y", dist.Normal(mean, sample("noise", dist.HalfNormal(1000.0))), obs=t["grams"])


def pancreatitis(t):
    logits = normal("intercept", 5.0) + linear(
        2.5, treatment=t["treated"], per_decade=(t["age"] - 45) / 10, per_risk_point=t["risk"] - 2
    )
    sample("y", dist.Bernoulli(logits=logits), obs=t["pancreatitis"])


def doctor_visits(t):
    plan = np.unique(t["coinsurance"], return_inverse=True)[1]
    log_rate = normal("log_rate", 2.5, shape=(5,))[plan]
    log_rate += linear(1.0, per_decade=(t["age"] - 25) / 10, if_female=t["female"])
    shape = sample("shape", dist.LogNormal(0.0, 1.0))
    sample("y", dist.NegativeBinomial2(t["years"] * jnp.exp(log_rate), shape), obs=t["visits"])


def self_rated_health(t):
    steps = normal("_steps", 2.5, shape=(3,))
    cutpoints = numpyro.deterministic("cutpoints", steps.at[1:].set(jnp.exp(steps[1:])).cumsum())
    score = linear(
        1.0,
        per_decade=(t["age"] - 35) / 10,
        if_female=t["female"],
        per_school_year=t["schooling"] - 12,
    )
    rating = pd.Index(["poor", "fair", "good", "excellent"]).get_indexer(t["health"])
    sample("y", dist.OrderedLogistic(score, cutpoints), obs=rating)


def preterm(t):
    time, shape = (t["days"] - 91) / 168, sample("shape", dist.LogNormal(0.0, 1.0))
    log_rate = normal("intercept", 5.0)
    log_rate += linear(2.5, treatment=t["treated"], if_hypertension=t["hypertension"])
    log_hazard = log_rate + jnp.log(shape) + (shape - 1) * np.log(time)
    factor("y", t["ended"] * log_hazard - jnp.exp(log_rate) * time**shape)


def hospital_deaths(t):
    logits = intercepts(normal("intercept", 2.5), t["client"]) + linear(
        2.5, if_aged_80=t["aged_80"], if_urgent=t["urgent"], if_emergency=t["emergency"]
    )
    sample("y", dist.Bernoulli(logits=logits), obs=t["died"])


def covid_clinics(t):
    logits = intercepts(normal("intercept", 5.0), t["client"])
    logits += linear(2.5, if_adult=t["adult"], per_month=t["month"])
    sample("y", dist.Binomial(t["tests"], logits=logits), obs=t["positive"])


def life_expectancy(t):
    centre = jnp.stack([normal("level", 20.0, 60.0), normal("gain", 5.0)])
    spreads = sample("spreads", dist.HalfNormal(jnp.array([20.0, 5.0])))
    root = spreads[:, None] * sample("correlation_factor", dist.LKJCholesky(2, 2.0))
    lines = dist.MultivariateNormal(centre, scale_tril=root).expand([t["client"].max() + 1])
    level, gain = sample("_lines", lines)[t["client"]].T
    noise = sample("noise", dist.HalfNormal(10.0))
    sample("y", dist.Normal(level + gain * (t["year"] - 1980) / 10, noise), obs=t["life"])


def bcg_vaccine(t):
    a, n, c, m = (t[k] for k in ("vaccinated_cases", "vaccinated", "control_cases", "controls"))
    mean = normal("effect", 2.5) + linear(1.0, per_ten_degrees=(t["latitude"] - 30) / 10)
    variance = 1 / a - 1 / n + 1 / c - 1 / m + sample("spread", dist.HalfNormal(1.0)) ** 2
    sample("y", dist.Normal(mean, jnp.sqrt(variance)), obs=np.log(a / n / (c / m)))


def penguins(t):
    shares = sample("shares", dist.Dirichlet(jnp.full(3, 2.0)))
    centres = normal("centres", jnp.array([10.0, 20.0]), jnp.array([45.0, 200.0]), (3, 2))
    spreads = sample("spreads", dist.LogNormal(1.5, 0.5).expand([2]))
    root = spreads[:, None] * sample("correlation_factor", dist.LKJCholesky(2, 2.0))
    clusters = dist.MultivariateNormal(centres, scale_tril=root)
    sizes = np.stack([t["bill_length_mm"], t["flipper_length_mm"]], 1)
    sample("y", dist.MixtureSameFamily(dist.Categorical(shares), clusters), obs=sizes)


def visits_by_age(t):
    start = normal("start", 2.5)
    roughness = sample("roughness", dist.HalfNormal(0.5))
    curve = numpyro.deterministic(
        "curve", start + roughness * normal("steps", 1.0, shape=(63,)).cumsum()
    )
    shape = sample("shape", dist.LogNormal(0.0, 1.0))
    sample(
        "y", dist.NegativeBinomial2(t["years"] * jnp.exp(curve[t["age"]]), shape), obs=t["visits"]
    )


def horseshoe(t):
    x = np.stack([t[name] for name in sorted(t.keys() - {"site", "impaired", "client"})], 1)
    scale = sample("overall", dist.HalfCauchy(0.01)) * sample(
        "_own", dist.HalfCauchy(1.0).expand([127])
    )
    shrunk = scale / jnp.sqrt(1 + scale**2)
    weights = numpyro.deterministic("weights", shrunk * normal("raw", 1.0, shape=(127,)))
    sample("y", dist.Bernoulli(logits=normal("intercept", 5.0) + x @ weights), obs=t["impaired"])


MODELS = (
    bcg_vaccine,
    birthweight,
    covid_clinics,
    doctor_visits,
    horseshoe,
    hospital_deaths,
    life_expectancy,
    pancreatitis,
    penguins,
    preterm,
    self_rated_health,
    visits_by_age,
)
TABLES = {"horseshoe": "alzheimers", "visits_by_age": "doctor_visits"}
#: The species' own means, by flipper length, which keep the chain at that labelling.
SPECIES = {"centres": np.array([[39.0, 190.0], [49.0, 196.0], [47.5, 217.0]])}


def summarise(model):
    stem = TABLES.get(model.__name__, model.__name__)
    table = pd.read_csv(HERE.parents[1] / "models" / "data" / f"{stem}.csv")
    columns = {name: column.to_numpy() for name, column in table.items()}
    columns["client"] = table.iloc[:, 0].factorize()[0]
    others = {"spreads": np.full(2, 4.0), "shares": np.full(3, 1 / 3)}
    start = init_to_value(values=SPECIES | others) if model is penguins else init_to_median
    kernel = NUTS(
        lambda: model(columns),
        init_strategy=start,
        target_accept_prob=0.99 if model is horseshoe else 0.9,
    )
    chain = MCMC(kernel, num_warmup=500, num_samples=4000, progress_bar=False)
    chain.run(jax.random.key(0))
    return {
        site: {
            "mean": draws.mean(0).tolist(),
            "sd": draws.std(0).tolist(),
            "effective": int(np.nanmin(effective_sample_size(draws[None]))),
        }
        for site, draws in jax.device_get(chain.get_samples()).items()
        if not site.startswith("_")
    }


if __name__ == "__main__":
    numpyro.enable_x64()
    lines = (f'"{model.__name__}": {json.dumps(summarise(model))}' for model in MODELS)
    (HERE / "gallery_nuts.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
