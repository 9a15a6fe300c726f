import pyro
import pyro.distributions as dist


def model(treated, risk, y=None):
    beta = pyro.sample("beta", dist.Laplace(0.0, 0.5).expand([3]).to_event(1))
    with pyro.plate("patients", len(risk)):
        pyro.sample("y", dist.Bernoulli(logits=beta[0] + beta[1] * treated + beta[2] * risk), obs=y)
