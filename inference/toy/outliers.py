"""Two clients classify points in the plane, and one of them holds outliers.

The first client's classes lie far apart, so its stray points decide where it would draw the line.
The second's lie close together and pin the line down. ADMM weighs the two clients alike; Bayesian
ADMM sees which is the more certain.

The layout, the prior precision and ADMM's ρ follow the paper. Bayesian ADMM runs with its default
schedule: at the paper's ρ, a client's subproblem in round two has no minimum.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

import pyrofed
from inference.output import markdown, save
from inference.simulated import Data, pool
from inference.toy.iterates import Method, iterates, rounds_until

PRIOR_PRECISION = 0.2
RHO = 0.2
ROUNDS = 12
REPEATS = 10
PAPER_SEED = 1
METHODS: dict[str, Method] = {
    "ADMM": pyrofed.baselines.ADMM(rho=RHO),
    "Bayesian ADMM": pyrofed.BayesADMM(correct=False),
}
# Each client's clouds, as (points, centre, sd, label). The two small clouds are the outliers.
CLOUDS = (
    (
        (45, (-5.0, 0.0), 0.6, 1.0),
        (5, (-5.0, 0.0), 6.0, 1.0),
        (50, (5.0, 0.0), 0.6, 0.0),
        (3, (-2.5, -2.5), 0.07, 1.0),
    ),
    ((100, (-3.2, 0.2), 0.25, 1.0), (100, (-0.4, 0.9), 0.25, 0.0)),
)


def logits(weight: Tensor, x: Tensor) -> Tensor:
    return weight[..., :2] @ x.T + weight[..., 2:]


def model(x: Tensor, y: Tensor) -> None:
    weight = pyro.sample("weight", dist.Normal(x.new_zeros(3), PRIOR_PRECISION**-0.5).to_event(1))
    with pyro.plate("points", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=logits(weight, x)), obs=y)


def make_clients(seed: int) -> list[Data]:
    clients = []
    for clouds in CLOUDS:
        rng = np.random.RandomState(seed)
        x = np.concatenate([rng.normal(centre, sd, (n, 2)) for n, centre, sd, _ in clouds])
        y = np.concatenate([np.full(n, label) for n, _, _, label in clouds])
        clients.append({"x": torch.tensor(x), "y": torch.tensor(y)})
    return clients


def mistakes(path: Tensor, clients: list[Data]) -> Tensor:
    """How many points of all clients are on the wrong side of each round's line."""
    wrong = [(logits(path, client["x"]) > 0) != client["y"].bool() for client in clients]
    return torch.cat(wrong, dim=1).sum(1)


def run(clients: list[Data], rounds: int = ROUNDS) -> dict[str, Tensor]:
    return {name: iterates(model, clients, method, rounds) for name, method in METHODS.items()}


def rounds_needed(paths: dict[str, Tensor], clients: list[Data]) -> dict[str, int | None]:
    """For each method, the round from which it errs on at most one point more than a pooled fit."""
    fit = pyrofed.fit(model, [pool(clients)], method=METHODS["Bayesian ADMM"], progress=False)
    allowed = mistakes(fit.gaussian.loc[None], clients) + 1
    return {name: rounds_until(mistakes(path, clients) <= allowed) for name, path in paths.items()}


def draw_lines(ax: Axes, path: Tensor, clients: list[Data]) -> None:
    for client, marker in zip(clients, "os", strict=True):
        colours = ["tab:red" if label else "tab:blue" for label in client["y"]]
        ax.scatter(
            client["x"][:, 0],
            client["x"][:, 1],
            c=colours,
            marker=marker,
            s=14,
            alpha=0.5,
            linewidths=0,
        )
    height = torch.tensor([-4.0, 4.0])
    for number, style in ((1, ":"), (2, "--"), (3, "-."), (5, "-")):
        across, up, bias = path[number - 1]
        ax.plot(-(up * height + bias) / across, height, style, color="k", label=f"round {number}")
    ax.set(xlim=(-7, 7), ylim=height.tolist())


def plot(paths: dict[str, Tensor], clients: list[Data]) -> Figure:
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    figure.suptitle(
        "The server's line. Circles are the first client's points, squares the second's"
    )
    *planes, curves = figure.subplots(1, len(paths) + 1)
    for ax, (name, path) in zip(planes, paths.items(), strict=True):
        draw_lines(ax, path, clients)
        ax.set_title(name)
        ax.legend(loc="lower right")
        curves.plot(range(1, ROUNDS + 1), mistakes(path, clients), marker="o", label=name)
    curves.set(xlabel="round", ylabel="misclassified points")
    curves.legend()
    return figure


def main() -> None:
    # Five stray points make each data set different, so one alone would be an anecdote.
    rows = []
    for seed in range(PAPER_SEED, PAPER_SEED + REPEATS):
        clients = make_clients(seed)
        paths = run(clients)
        needed = rounds_needed(paths, clients)
        rows.append({"seed": seed} | {name: n or f"over {ROUNDS}" for name, n in needed.items()})
        if seed == PAPER_SEED:
            figure = plot(paths, clients)
    print(
        f"\nOutliers: rounds to classify as the pooled fit does\n\n{markdown(pd.DataFrame(rows))}"
    )
    save(figure, "toy_outliers")
