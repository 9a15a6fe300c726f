import pyro
import pyro.distributions as dist

local = ["hospital"]


def model(treated, risk, y=None):
    beta = pyro.sample("beta", dist.Normal(0.0, 2.5).expand([3]).to_event(1))
    tau = pyro.sample("tau", dist.LogNormal(-1.0, 0.5))
    hospital = pyro.sample("hospital", dist.Normal(beta[0], tau))
    logits = hospital + beta[1] * treated + beta[2] * risk
    with pyro.plate("patients", len(risk)):
        pyro.sample("y", dist.Bernoulli(logits=logits), obs=y)
