"""Simulation-based calibration of the default fit.

Draw parameters from the prior and data from the model, fit, and rank the true values among the
posterior's draws. If the posterior is right, the ranks are uniform.
"""

import argparse
import math
from dataclasses import dataclass

import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy import stats
from tqdm import tqdm

import pyrofed
from inference import simulated
from inference.output import markdown, save

# Ranks then take 1,000 values, of which the central interval holds exactly 90%.
DRAWS = 999
LEVEL = 0.9
BINS = 10


@dataclass(frozen=True)
class Design:
    model: simulated.Model
    sizes: tuple[int, ...]
    local: tuple[str, ...] = ()
    features: int = 2
    #: The scalars to report, where there are too many to show. Empty is all of them.
    shown: tuple[str, ...] = ()


# Small on purpose: with many rows any Gaussian would pass.
DESIGNS = {
    "logistic": Design(simulated.logistic, (3, 7, 15, 35)),
    "multilevel": Design(simulated.multilevel, (20, 12, 8, 6, 4, 2, 1, 3), ("baseline",)),
    "hierarchy": Design(
        simulated.hierarchy,
        (8, 15, 22, 35),
        shown=("intercept", "spread", "effects[0]", "effects[4]"),
    ),
    "horseshoe": Design(
        simulated.horseshoe,
        (4, 6, 10, 20),
        features=12,
        shown=("overall", "noise", "own[0]", "raw[0]", "beta[0]", "beta[1]"),
    ),
}


def study(design: Design, seed: int) -> tuple[dict[str, int], bool]:
    """The rank of each true scalar in one simulated study, and whether the fit was flagged."""
    clients, truth = simulated.simulate(
        design.model, design.sizes, design.features, design.local, seed
    )
    posterior = pyrofed.fit(design.model, clients, local=design.local, seed=seed, progress=False)
    last = list(clients.values())[-1]
    draws = posterior.sample(DRAWS, given=last if design.local else None, seed=seed)
    ranks = {}
    for site, value in truth.items():
        below = (draws[site] < value).sum(0)
        for i, rank in enumerate(torch.atleast_1d(below).tolist()):
            ranks[f"{site}[{i}]" if value.ndim else site] = rank
    return {name: ranks[name] for name in design.shown or ranks}, posterior.approximate


def calibrate(design: Design, seeds: range) -> tuple[pd.DataFrame, int]:
    """Ranks, with one row for each study, and the number of fits flagged as approximate."""
    ranks, flags = zip(*(study(design, seed) for seed in tqdm(seeds, disable=None)), strict=True)
    return pd.DataFrame(ranks), sum(flags)


def histogram(ranks: pd.Series) -> pd.Series:
    return (ranks * BINS // (DRAWS + 1)).value_counts().reindex(range(BINS), fill_value=0)


def coverage(ranks: pd.DataFrame) -> pd.DataFrame:
    """How often each central interval held the truth, and a test that the ranks are uniform."""
    tail = round((DRAWS + 1) * (1 - LEVEL) / 2)
    covered = ((ranks >= tail) & (ranks <= DRAWS - tail)).mean()
    error = math.sqrt(LEVEL * (1 - LEVEL) / len(ranks))
    columns = {
        "coverage": covered,
        "binomial error": error,
        "errors off": ((covered - LEVEL) / error).round(1) + 0.0,  # adding zero turns -0 into 0
        "uniformity p": ranks.apply(lambda column: stats.chisquare(histogram(column)).pvalue),
    }
    return pd.DataFrame(columns).rename_axis("scalar")


def plot(ranks: pd.DataFrame, name: str) -> Figure:
    figure = Figure(figsize=(2.4 * ranks.shape[1], 2.8), layout="constrained")
    figure.suptitle(f"{name}: {len(ranks)} studies; grey is a uniform bar's 99% range")
    low, high = stats.binom.interval(0.99, len(ranks), 1 / BINS)
    axes = figure.subplots(1, ranks.shape[1], sharey=True)
    for ax, (scalar, column) in zip(axes, ranks.items(), strict=True):
        ax.axhspan(low, high, color="0.88")
        ax.bar(range(1, BINS + 1), histogram(column), width=0.9)
        ax.set(title=scalar, xlabel="decile of the true value", xticks=[1, BINS])
    axes[0].set_ylabel("studies")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m inference.calibration", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--studies", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="the first study's seed")
    args = parser.parse_args()
    for name in args.models:
        ranks, flagged = calibrate(DESIGNS[name], range(args.seed, args.seed + args.studies))
        print(f"\n{name}: {LEVEL:.0%} intervals in {len(ranks)} studies, {flagged} flagged\n")
        print(markdown(coverage(ranks).reset_index()))
        save(plot(ranks, name), f"calibration_{name}")


if __name__ == "__main__":
    main()
