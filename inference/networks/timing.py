"""The time of a round, beside a plain loop over clients on the authors' `ivon-opt` package."""

import argparse
import copy
import math
import statistics
import time
from collections.abc import Sequence

import pandas as pd
import torch
from torch import nn

import pyrofed
from inference.networks.architectures import ARCHITECTURES, classifier
from inference.networks.methods import PUBLISHED, Trial
from inference.networks.splits import SPLITS, add_data_options, load_clients
from inference.output import markdown
from pyrofed.datasets import CIFAR_SHAPE, Images
from pyrofed.support.extras import import_extra

CLASSES = 10
#: Rounds that compile and capture steps. What they take beyond a later round counts as set-up.
WARM_UP = 2


def plain_round(module: nn.Module, clients: list[Images], epochs: int, batch_size: int) -> float:
    """The seconds of the clients' steps alone: no duals, no server, and no data loader."""
    ivon = import_extra("ivon", "bench")
    started = time.perf_counter()
    for x, y in clients:
        local = copy.deepcopy(module)
        optimiser = ivon.IVON(local.parameters(), lr=0.01, ess=1000 * len(y))
        for _ in range(epochs):
            order = torch.randperm(len(y), device=y.device)
            for rows in order.tensor_split(math.ceil(len(y) / batch_size)):
                with optimiser.sampled_params(train=True):
                    optimiser.zero_grad()
                    nn.functional.cross_entropy(local(x[rows]), y[rows]).backward()
                optimiser.step()
    next(local.parameters()).sum().item()  # waits for a GPU
    return time.perf_counter() - started


def our_rounds(
    module: nn.Module, clients: list[Images], trial: Trial, options: argparse.Namespace
) -> tuple[float, float]:
    """The seconds of set-up, with all that the first rounds add to a round, and of a round."""
    method = pyrofed.IVONADMM(
        epochs=options.epochs, batch_size=options.batch_size, **trial.settings
    )
    model = classifier(pyrofed.bayesian(module, trial.prior_scale))
    clients = [Images(x * trial.white, y) for x, y in clients]
    started = time.perf_counter()
    result = pyrofed.fit(
        model,
        clients,
        method=method,
        rounds=WARM_UP + options.repeats,
        progress=False,
        device=options.device,
    )
    seconds = statistics.median(result.history.query("stage == 'round'")["seconds"][WARM_UP:])
    return time.perf_counter() - started - result.rounds * seconds, seconds


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m inference.networks.timing", description=__doc__
    )
    add_data_options(parser)
    parser.add_argument("--network", choices=ARCHITECTURES, default="mlp")
    parser.add_argument(
        "--random", type=int, metavar="ROWS", help="ten clients, each with so many random images"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plain-repeats", type=int, help="of the slow loop; default: --repeats")
    options = parser.parse_args(arguments)
    options.batch_size = options.batch_size or SPLITS[options.split].batch_size
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    torch.manual_seed(0)
    if rows := options.random:
        clients = [
            Images(torch.rand(rows, *CIFAR_SHAPE), torch.randint(CLASSES, (rows,)))
            for _ in range(10)
        ]
    else:
        clients = load_clients(options)
    classes = 1 + max(int(y.max()) for _, y in clients)
    module = ARCHITECTURES[options.network](clients[0].x.shape[1:], classes).to(options.device)
    clients = [Images(x.to(options.device), y.to(options.device)) for x, y in clients]
    trials = {"IVONADMM, defaults": Trial(), "IVONADMM, published": PUBLISHED[options.split]}
    times = {name: our_rounds(module, clients, trial, options) for name, trial in trials.items()}
    plain_round(module, clients[:1], 1, options.batch_size)  # its own warm-up
    plain = statistics.median(
        plain_round(module, clients, options.epochs, options.batch_size)
        for _ in range(options.plain_repeats or options.repeats)
    )
    table = pd.DataFrame(
        [(name, *pair) for name, pair in (times | {"ivon-opt loop": (None, plain)}).items()],
        columns=["", "set-up (s)", "round (s)"],
    )
    print(f"Threads: {torch.get_num_threads()}. Device: {options.device}.")
    print(markdown(table.assign(**{"times faster": plain / table["round (s)"]})))


if __name__ == "__main__":
    main()
