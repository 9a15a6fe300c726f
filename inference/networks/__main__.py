"""Compare methods on heterogeneous clients: test accuracy, NLL and calibration error by round."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd
import torch
from matplotlib.figure import Figure

import pyrofed
from inference.networks.architectures import ARCHITECTURES, classifier
from inference.networks.methods import METHODS, MOST_TRIALS, Trial
from inference.networks.metrics import evaluate
from inference.networks.splits import SPLITS, add_data_options, hold_out, load_clients, load_images
from inference.output import markdown, save
from pyrofed.datasets import Images

METRICS = ["accuracy", "NLL", "ECE"]
#: A run's figures are the means over this many last rounds.
LAST_ROUNDS = 3


@dataclass(frozen=True)
class Study:
    options: argparse.Namespace
    clients: list[Images]
    test: Images

    def curve(self, name: str, trial: Trial, seed: int, tuning: bool = False) -> pd.DataFrame:
        """One fit's figures by round. While tuning, they are those of held-out training rows."""
        options = self.options
        clients, scored = hold_out(self.clients) if tuning else (self.clients, self.test)
        *clients, scored = (Images(x * trial.white, y) for x, y in (*clients, scored))
        torch.manual_seed(seed)
        module = ARCHITECTURES[options.network](scored.x.shape[1:], int(self.test.y.max()) + 1)
        network = pyrofed.bayesian(module, trial.prior_scale)

        def on_round(result: pyrofed.Posterior | pyrofed.Estimate) -> dict[str, float]:
            is_late = result.rounds > options.rounds - LAST_ROUNDS
            is_due = is_late or result.rounds % options.every == 0 or result.rounds in options.also
            return evaluate(result, network, scored, options.draws) if is_due else {}

        method = METHODS[name].method(
            epochs=options.epochs,
            batch_size=options.batch_size or SPLITS[options.split].batch_size,
            participation=options.participation,
            **trial.settings,
        )
        result = pyrofed.fit(
            classifier(network),
            clients,
            method=method,
            rounds=options.rounds,
            seed=seed,
            device=options.device,
            callback=on_round,
            progress=not options.quiet,
        )
        sent = result.history[["bytes_up", "bytes_down"]].sum(axis=1).cumsum() / 1e6
        history = result.history.assign(MB=sent).query("stage == 'round'")
        history = history.dropna(subset="accuracy").rename_axis("round")
        return history.filter(regex="|".join([*METRICS, "seconds", "undone", "MB"]))

    def tune(self, name: str) -> Trial:
        """The trial with the least NLL on the validation rows, at the mean or ensembled."""
        trials = METHODS[name].trials(self.options.split)[: self.options.trials]
        if white := self.options.white:
            trials = [replace(trial, white=white) for trial in trials]
        if len(trials) == 1:
            return trials[0]
        losses = []
        for trial in trials:
            last = self.curve(name, trial, seed=0, tuning=True).tail(LAST_ROUNDS).mean()
            losses.append(last.filter(like="NLL").min())
            print(f"{name} with {trial}: validation NLL {losses[-1]:.3f}", flush=True)
        return trials[int(pd.Series(losses).fillna(float("inf")).argmin())]


def plot(curves: dict[tuple[str, int], pd.DataFrame], title: str) -> Figure:
    """Each method's mean over seeds. Ensembles are dashed."""
    figure = Figure(figsize=(13, 4), layout="constrained")
    means = pd.concat(curves, names=["method", "seed"]).groupby(["method", "round"]).mean()
    for axes, metric in zip(figure.subplots(1, len(METRICS)), METRICS, strict=True):
        for name, curve in means.groupby("method"):
            curve = curve.droplevel("method").dropna(axis=1, how="all")
            (line,) = axes.plot(curve[metric], label=name)
            if (column := f"ensemble {metric}") in curve:
                axes.plot(curve[column], "--", color=line.get_color(), label=f"{name}, ensembled")
        axes.set(xlabel="round", ylabel=f"test {metric}")
    figure.axes[0].legend(fontsize="small")
    figure.suptitle(title)
    return figure


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m inference.networks", description=__doc__)
    add_data_options(parser)
    parser.add_argument("--method", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--network", choices=ARCHITECTURES, default="mlp")
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--participation", type=float, default=1.0)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument(
        "--trials",
        type=int,
        choices=range(1, MOST_TRIALS + 1),
        default=1,
        help="settings that each method tries on validation rows; 1 is no tuning",
    )
    parser.add_argument(
        "--white", type=float, help="a white pixel for all methods: 255 in the authors' dir splits"
    )
    parser.add_argument("--draws", type=int, default=16, help="the size of an ensemble")
    parser.add_argument("--every", type=int, default=1, help="rounds between evaluations")
    parser.add_argument("--also", type=int, nargs="*", default=[], help="more rounds to evaluate")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    study = Study(options, load_clients(options), load_images(options, train=False))
    curves, summary = {}, []
    for name in options.method:
        trial = study.tune(name)
        for seed in options.seeds:
            curves[name, seed] = curve = study.curve(name, trial, seed)
            print(
                f"\n{name} with {trial}, seed {seed}\n{markdown(curve.reset_index())}\n", flush=True
            )
            last = curve.tail(LAST_ROUNDS).mean()
            summary.append({"method": name, "seed": seed, **last, "undone": curve["undone"].max()})
    print(f"Test figures over the last {LAST_ROUNDS} rounds. Trials per method: {options.trials}.")
    print(markdown(pd.DataFrame(summary)))
    save(plot(curves, f"{options.dataset}, {options.split}"), f"networks-{options.split}")


if __name__ == "__main__":
    main()
