"""Ridge regression: Bayesian ADMM is exact after one round, where ADMM and Bregman-ADMM are not.

As in the paper, 500 small images of digits are regressed on their one-hot labels, each of five
clients holds two of the digits, and the prior precision is 25. The paper shrinks MNIST to 7 x 7;
to run offline, this shrinks scikit-learn's digits to 4 x 4.
"""

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn import functional

import pyrofed
from inference.output import markdown, save
from inference.simulated import Data, pool
from inference.toy.iterates import Method, iterates, rounds_until

PRIOR_PRECISION = 25.0
ROUNDS = 20
CLOSE = 0.01


def model(x: Tensor, y: Tensor) -> None:
    prior = dist.Normal(x.new_zeros(x.shape[1], y.shape[1]), PRIOR_PRECISION**-0.5)
    weight = pyro.sample("weight", prior.to_event(2))
    with pyro.plate("images", len(x)):
        pyro.sample("y", dist.Normal(x @ weight, 1.0).to_event(1), obs=y)


def make_clients(side: int = 4) -> list[Data]:
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:500]) / 16, torch.tensor(digits.target[:500])
    x = functional.adaptive_avg_pool2d(images, side).flatten(1)
    y = functional.one_hot(labels).double()
    return [{"x": x[labels // 2 == k], "y": y[labels // 2 == k]} for k in range(5)]


def errors(clients: list[Data], method: Method, rounds: int = ROUNDS) -> Tensor:
    """After each round, the distance to the pooled solution relative to that solution's length."""
    x, y = pool(clients).values()
    precision = x.T @ x + PRIOR_PRECISION * torch.eye(x.shape[1])
    exact = torch.linalg.solve(precision, x.T @ y).flatten()
    return (iterates(model, clients, method, rounds) - exact).norm(dim=1) / exact.norm()


def best(clients: list[Data], candidates: list[Method]) -> tuple[Method, Tensor]:
    """The setting that ends nearest to the solution, so that ADMM does not lose by its tuning."""
    runs = [(method, errors(clients, method)) for method in candidates]
    return min(runs, key=lambda run: run[1][-1].item())


def plot(curves: dict[str, Tensor]) -> Figure:
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    ax = figure.subplots()
    for label, curve in curves.items():
        ax.semilogy(range(1, ROUNDS + 1), curve, marker="o", markersize=4, label=label)
    ax.set(xlabel="round", ylabel="relative distance to the pooled solution")
    ax.set(title="Ridge regression, five clients", xticks=[1, *range(5, ROUNDS + 1, 5)])
    ax.legend()
    return figure


def main() -> None:
    clients = make_clients()
    rho = 1 / len(clients)
    candidates: dict[str, list[Method]] = {
        "Bayesian ADMM": [pyrofed.BayesADMM("full", rho=rho, correct=False)],
        # The paper's setting, then the same ρ as above. Bregman-ADMM has no best ρ here: as ρ
        # falls to zero, its first round tends to the plain product of the clients' likelihoods.
        "Bregman-ADMM, γ = 0.1": [pyrofed.baselines.BregmanADMM(rho=1.0, damping=0.1)],
        "Bregman-ADMM": [pyrofed.baselines.BregmanADMM(rho=rho)],
        "ADMM, best of three": [pyrofed.baselines.ADMM(rho=r) for r in (15.0, 40.0, 100.0)],
    }
    runs = {name: best(clients, methods) for name, methods in candidates.items()}
    curves = {f"{name}, ρ = {method.rho:g}": curve for name, (method, curve) in runs.items()}
    rows = [
        {
            "method": label,
            "error, round 1": curve[0].item(),
            f"error, round {ROUNDS}": curve[-1].item(),
            f"rounds to {CLOSE:.0%}": rounds_until(curve < CLOSE) or f"over {ROUNDS}",
        }
        for label, curve in curves.items()
    ]
    print(f"\nRidge regression: distance to the pooled solution\n\n{markdown(pd.DataFrame(rows))}")
    save(plot(curves), "toy_ridge")
