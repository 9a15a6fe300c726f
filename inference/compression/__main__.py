"""Train a CNN with an L1 prior on skewed clients, and plot accuracy and loss against bytes."""

import argparse
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

import pyrofed
from inference.compression.problem import Problem, add_options, load_problem
from inference.networks.architectures import classifier
from inference.networks.metrics import evaluate
from inference.output import markdown, save
from pyrofed.baselines import FedCanon, FedDA, UncompressedFedCEF

BASELINES = {"uncompressed": UncompressedFedCEF, "FedDA": FedDA, "FedCanon": FedCanon}
#: Enough for a round whose downlink is the paper's.
SAMPLED_ROUNDS = 4


def train(problem: Problem, method: Any, rounds: int, options: argparse.Namespace) -> pd.DataFrame:
    """The history of one fit, with test figures in some rounds."""

    def watch(estimate: pyrofed.Estimate) -> dict[str, float]:
        if estimate.rounds % options.every and estimate.rounds < rounds:
            return {}
        weights = torch.cat([value.flatten() for value in estimate.values.values()])
        zeros = 100 * float((weights == 0).double().mean())
        return evaluate(estimate, problem.network, problem.test, draws=1) | {"zeros": zeros}

    return pyrofed.fit(
        classifier(problem.network),
        problem.clients,
        method=method,
        rounds=rounds,
        seed=options.seed,
        device=options.device,
        callback=watch,
        progress=not options.quiet,
    ).history


def with_dense_downlink(
    history: pd.DataFrame, problem: Problem, options: argparse.Namespace
) -> pd.DataFrame:
    """The paper's downlink gives the same iterates, and has one length, which a short fit shows."""
    method = pyrofed.FedCEF(pyrofed.TopK(options.fraction), lr=options.lr, downlink="dense")
    length = train(problem, method, SAMPLED_ROUNDS, options)["bytes_down"].iloc[-1]
    follows_training = history["residual"].shift().notna()
    return history.assign(bytes_down=history["bytes_down"].mask(follows_training, length))


def curve(history: pd.DataFrame) -> pd.DataFrame:
    sent = history[["bytes_up", "bytes_down"]].cumsum()
    return history.assign(**sent, bytes=sent.sum(axis=1)).dropna(subset="accuracy")


def summarise(curves: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """The last figures of each run, and the traffic until it first matched the weakest of them."""
    last = pd.DataFrame({name: curve.iloc[-1] for name, curve in curves.items()}).T.infer_objects()
    common = last["accuracy"].min()
    needed = [curve["bytes"][curve["accuracy"] >= common].iloc[0] for curve in curves.values()]
    columns = {
        "accuracy": last["accuracy"].map("{:.2f}".format),
        "NLL": last["NLL"],
        "zeros, %": last["zeros"],
        "MB up": (last["bytes_up"] / 1e6).map("{:,.1f}".format),
        "MB down": (last["bytes_down"] / 1e6).map("{:,.1f}".format),
        "saved, %": 100 * (1 - last["bytes"] / last["bytes"]["uncompressed"]),
        f"MB to {common:.2f}%": [f"{count / 1e6:,.1f}" for count in needed],
    }
    return pd.DataFrame(columns).rename_axis("run").reset_index()


def plot(curves: dict[str, pd.DataFrame], title: str) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    labels = {"accuracy": "test accuracy, %", "loss": "training loss with its penalty"}
    for axes, (column, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for name, curve in curves.items():
            axes.plot(curve["bytes"], curve[column], label=name)
        axes.set(xscale="log", xlabel="traffic, up and down", ylabel=label)
        axes.xaxis.set_major_formatter(EngFormatter("B"))
    figure.axes[0].legend(fontsize="small")
    figure.suptitle(title)
    return figure


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m inference.compression", description=__doc__)
    add_options(parser)
    parser.add_argument("--rounds", type=int, default=1200)
    parser.add_argument("--lr", type=float, help="the local step; by default each run chooses it")
    parser.add_argument("--baselines", action="store_true", help="also run FedDA and FedCanon")
    parser.add_argument("--every", type=int, default=20, help="rounds between evaluations")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    problem, name = load_problem(options), f"Top-{100 * options.fraction:g}%"
    methods: dict[str, Any] = {name: pyrofed.FedCEF(pyrofed.TopK(options.fraction), lr=options.lr)}
    methods |= {
        n: kind(lr=options.lr)
        for n, kind in BASELINES.items()
        if options.baselines or n == "uncompressed"
    }
    curves = {}
    for label, method in methods.items():
        history = train(problem, method, options.rounds, options)
        curves[label] = curve(history)
        shown = curves[label][["accuracy", "NLL", "loss", "lr", "restarts"]].rename_axis("round")
        print(f"\n{label}\n{markdown(shown.iloc[::-5][::-1].reset_index())}", flush=True)
        if label == name:
            curves[f"{name}, dense downlink"] = curve(
                with_dense_downlink(history, problem, options)
            )
    print(f"\nAfter {options.rounds} rounds\n{markdown(summarise(curves))}")
    save(plot(curves, options.dataset), f"compression-{options.dataset}")


if __name__ == "__main__":
    main()
