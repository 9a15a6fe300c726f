"""Time `penalty_path`, beside scikit-learn's cross-validation of the pooled rows."""

import argparse
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LassoCV, LogisticRegressionCV
from sklearn.model_selection import PredefinedSplit

import pyrofed
from inference.compression.speed import CLIENTS, PROBLEMS, Problem
from inference.output import markdown

FOLDS = 5


def best_by_scikit_learn(problem: Problem, strengths: np.ndarray, folds: np.ndarray) -> int:
    """The place of the best among the strengths."""
    weights = strengths * problem.weight
    split = PredefinedSplit(folds)
    if not problem.is_logistic:
        lasso = LassoCV(alphas=weights / problem.rows, cv=split).fit(*problem.data)
        return int(lasso.mse_path_.mean(1).argmin())
    logistic = LogisticRegressionCV(
        Cs=1 / (weights * (1 - 1 / FOLDS)),
        cv=split,
        l1_ratios=(1,),
        solver="liblinear",
        intercept_scaling=1e3,
        tol=1e-6,
        scoring="neg_log_loss",
        use_legacy_attributes=False,
    ).fit(*problem.data)
    return int(np.squeeze(logistic.scores_).mean(0).argmax())


def compare(problem: Problem) -> dict[str, Any]:
    clients = list(zip(*(column.chunk(CLIENTS) for column in problem.data), strict=True))
    folds = np.arange(problem.rows) % FOLDS
    started = time.process_time()
    path = pyrofed.penalty_path(
        problem.model, clients, folds=np.split(folds, CLIENTS), progress=False
    )
    middle = time.process_time()
    strengths = path.table.index.to_numpy()
    best = best_by_scikit_learn(problem, strengths, folds)
    return {
        "problem": str(problem),
        "strengths": len(strengths),
        "exchanges": len(path.history),
        "CPU seconds": middle - started,
        "scikit-learn's": time.process_time() - middle,
        "same choice": strengths[best] == path.best,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m inference.compression.path", description=__doc__
    )
    parser.parse_args(arguments)
    print(markdown(pd.DataFrame(map(compare, PROBLEMS))))


if __name__ == "__main__":
    main()
