"""Time a round of the CNN under FedCEF and under FedAvg, with the same minibatch steps in each."""

import argparse
from collections.abc import Sequence
from typing import Any

import pandas as pd

import pyrofed
from inference.compression.problem import add_options, load_problem
from inference.networks.architectures import classifier
from inference.output import markdown
from pyrofed.baselines import FedAvg
from pyrofed.datasets import Images

BATCH_SIZE = 32
#: These rounds record graphs and measure the curvature, and are not timed.
WARM_UP = 12


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m inference.compression.timing")
    add_options(parser)
    parser.add_argument("--steps", type=int, default=10, help="local steps in a round")
    parser.add_argument("--rounds", type=int, default=20, help="timed rounds")
    options = parser.parse_args(arguments)
    problem, rows = load_problem(options), options.steps * BATCH_SIZE
    # FedAvg counts in epochs, so each client holds one round's minibatches.
    clients = [Images(x[:rows], y[:rows]) for x, y in problem.clients]
    methods: dict[str, Any] = {
        "FedAvg, SGD": FedAvg(epochs=1, optimiser="sgd", lr=0.03),
        "FedAvg, Adam": FedAvg(epochs=1),
        "FedCEF": pyrofed.FedCEF(pyrofed.TopK(options.fraction), local_steps=options.steps),
    }
    settings = {"rounds": WARM_UP + options.rounds, "device": options.device, "progress": False}
    seconds = {}
    for name, method in methods.items():
        result = pyrofed.fit(classifier(problem.network), clients, method=method, **settings)
        seconds[name] = result.history.query("stage == 'round'")["seconds"][WARM_UP:].mean()
    table = pd.DataFrame({"ms a round": 1000 * pd.Series(seconds)}).rename_axis("method")
    table["FedCEF's, over this"] = seconds["FedCEF"] / pd.Series(seconds)
    print(markdown(table.reset_index()))


if __name__ == "__main__":
    main()
