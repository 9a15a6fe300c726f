"""Fit random multimodal problems with the defaults, and compare each with its pooled posterior.

The comparison is of statistics that do not depend on labels: the log likelihood, that of single
rows, and the sites that keep their meaning. A missed mode moves these by many standard deviations.
"""

import argparse
import time
import warnings
from dataclasses import dataclass

import pandas as pd
import torch
from tqdm import tqdm

import pyrofed
from inference.modes import problems, reference
from inference.output import markdown
from pyrofed.model.runs.scope import isolated

DRAWS = 4000
#: A fit is right if its `error_of` is below this, which allows for the Monte Carlo error of the
#: reference too.
LIMIT = 0.5
VERDICTS = ("right", "right but flagged", "wrong and flagged", "silently wrong")


@dataclass(frozen=True)
class Result:
    seed: int
    family: str
    verdict: str
    error: float
    exchanges: int
    seconds: float


def judge(seed: int) -> Result:
    with isolated(seed):  # float64, without checks of the values that an optimiser tries
        problem = problems.make(seed)
        pooled = reference.Pooled(problem)
        answer = reference.answer(pooled)
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        posterior = pyrofed.fit(problem.model, problem.clients, seed=seed, progress=False)
        seconds = time.process_time() - start
        draws = posterior.sample(DRAWS)
    with isolated():
        error = answer.error_of(pooled.statistics(pooled.pack(draws)))
    is_right = error < LIMIT
    verdict = VERDICTS[posterior.approximate if is_right else 3 - posterior.approximate]
    return Result(seed, problem.family, verdict, error, len(posterior.history), seconds)


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    groups = pd.concat([results, results.assign(family="all")]).groupby("family", sort=False)
    counts = {
        name: groups["verdict"].agg(lambda v, name=name: (v == name).sum()) for name in VERDICTS
    }
    effort = {
        "median exchanges": groups["exchanges"].median(),
        "most exchanges": groups["exchanges"].max(),
        "most seconds": groups["seconds"].max(),
    }
    return pd.DataFrame(counts | effort).reset_index()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m inference.modes", description=__doc__)
    parser.add_argument("--problems", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="the first problem's seed")
    args = parser.parse_args()
    torch.set_num_threads(1)
    seeds = range(args.seed, args.seed + args.problems)
    results = pd.DataFrame([judge(seed) for seed in tqdm(seeds, disable=None)])
    print(markdown(summarise(results)))
    if len(others := results[results["verdict"] != "right"]):
        print(f"\n{markdown(others)}")


if __name__ == "__main__":
    main()
