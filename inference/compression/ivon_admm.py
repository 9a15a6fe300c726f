"""IVON-ADMM with and without a compressor, on a classifier and on a regression."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from sklearn.datasets import load_digits, make_friedman1
from torch import Tensor, nn

import pyrofed
from inference.networks.architectures import classifier
from inference.output import markdown

CLIENTS = 8
COMPRESSORS = (None, pyrofed.Sign(), pyrofed.Quantise(4), pyrofed.TopK(0.01))


@dataclass(frozen=True)
class Problem:
    name: str
    model: Callable[..., None]
    clients: list[tuple[Tensor, Tensor]]
    #: From the weights to a percentage on held-out rows.
    score: Callable[[dict[str, Tensor]], float]


def digits() -> Problem:
    """Accuracy of a convolutional network with ReLUs, on clients with skewed classes."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels))
    x, y = images[order].float().view(-1, 1, 8, 8) / 16, labels[order]
    layers = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 128), nn.ReLU()
    network = pyrofed.bayesian(nn.Sequential(*layers, nn.Linear(128, 10)))

    def score(weights: dict[str, Tensor]) -> float:
        guesses = pyro.condition(network, weights)(x[1000:]).argmax(1)
        return 100 * float((guesses == y[1000:]).float().mean())

    parts = pyrofed.partition.dirichlet(y[:1000], CLIENTS)
    return Problem("digits", classifier(network), [(x[i], y[i]) for i in parts], score)


def friedman() -> Problem:
    """R² of a regression network, on clients that each have a stretch of one input."""
    x, y = (torch.tensor(a).float() for a in make_friedman1(4000, noise=1.0, random_state=0))
    y = (y - y.mean()) / y.std()
    layers = nn.Linear(10, 200), nn.Tanh(), nn.Linear(200, 200), nn.Tanh(), nn.Linear(200, 1)
    network = pyrofed.bayesian(nn.Sequential(*layers))

    def model(x: Tensor, y: Tensor | None = None) -> None:
        sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(network(x).squeeze(-1), sigma), obs=y)

    def score(weights: dict[str, Tensor]) -> float:
        errors = pyro.condition(network, weights)(x[2000:])[:, 0] - y[2000:]
        return 100 * float(1 - errors.square().mean() / y[2000:].var())

    parts = x[:2000, 0].argsort().chunk(CLIENTS)
    return Problem("Friedman's regression", model, [(x[i], y[i]) for i in parts], score)


def history(problem: Problem, compressor: Any, rounds: int) -> pd.DataFrame:
    def on_round(result: pyrofed.Posterior) -> dict[str, float]:
        gaussian, like = result.gaussian, result.sample(1)
        mean = {
            n: gaussian.loc[at].view_as(like[n][0]).float() for n, at in gaussian.slices.items()
        }
        with torch.no_grad():
            return {"score": problem.score(mean)}

    method = pyrofed.IVONADMM(compressor=compressor)
    options: dict[str, Any] = {"rounds": rounds, "callback": on_round, "progress": False}
    rows = pyrofed.fit(problem.model, problem.clients, method=method, **options).history
    rows["MB"] = (rows["bytes_up"] + rows["bytes_down"]).cumsum() / 1e6
    return rows[rows["stage"] == "round"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m inference.compression.ivon_admm", description=__doc__
    )
    parser.add_argument("--rounds", type=int, default=25, help="compressed runs get twice this")
    rounds = parser.parse_args(arguments).rounds
    table = []
    for make in (digits, friedman):
        torch.manual_seed(0)
        problem = make()
        runs = {c: history(problem, c, 2 * rounds if c else rounds) for c in COMPRESSORS}
        goal = runs[None]["score"].tail(3).mean() - 1
        for compressor, rows in runs.items():
            reached = rows[rows["score"] >= goal]
            figures = {"score": rows["score"].tail(3).mean(), "MB": rows["MB"].max()}
            within = {"within a point": reached.index.min(), "MB by then": reached["MB"].min()}
            table.append({"problem": problem.name, "compressor": compressor, **figures, **within})
    print(markdown(pd.DataFrame(table)))


if __name__ == "__main__":
    main()
