"""How often the flag misses a wrong fit or fires on a right one, under each threshold.

The fits take about ten minutes for each seed. They are kept in out/flags.csv, for --again.
"""

import argparse
from dataclasses import fields, replace

import pandas as pd
import torch
from tqdm import tqdm

from inference.flags.problems import PROBLEMS
from inference.flags.trials import trials
from inference.output import OUT, markdown
from pyrofed.methods.correction.diagnostics import TRUST, Signs, Trust

FITS = OUT / "flags.csv"
#: Each threshold is tried at these multiples of its value.
MULTIPLES = (0.5, 2.0)
THRESHOLDS = ("enough_draws", "mixed_share", "heavy_weight", "ample_share")


def run(seeds: list[int]) -> pd.DataFrame:
    torch.set_default_dtype(torch.float64)
    rows: list[dict[str, object]] = []
    OUT.mkdir(exist_ok=True)
    for seed, name in tqdm([(seed, name) for seed in seeds for name in PROBLEMS], disable=None):
        rows += ({"problem": name, "seed": seed} | row for row in trials(PROBLEMS[name], seed))
        pd.DataFrame(rows).to_csv(FITS, index=False)
    return pd.DataFrame(rows)


def verdicts(fits: pd.DataFrame, trust: Trust) -> dict[str, object]:
    signs = fits[[field.name for field in fields(Signs)]].to_dict("records")
    is_flagged = pd.Series([trust.doubt(Signs(**row)) is not None for row in signs], fits.index)
    is_wrong = fits["error"] > 1
    return {
        "wrong fits missed": f"{(is_wrong & ~is_flagged).sum()} of {is_wrong.sum()}",
        "worst error missed, in limits": fits["error"][~is_flagged].max(),
        "right fits flagged": f"{(~is_wrong & is_flagged).sum()} of {(~is_wrong).sum()}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m inference.flags", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--again", action="store_true", help="judge the fits of the last run")
    args = parser.parse_args()
    fits = pd.read_csv(FITS) if args.again else run(args.seeds)
    finished = fits.query("is_last and variant == 'default'")
    rows = [
        {"fits": "finished, by default", **verdicts(finished, TRUST)},
        {"fits": "all", **verdicts(fits, TRUST)},
    ]
    for name in THRESHOLDS:
        for value in (multiple * getattr(TRUST, name) for multiple in MULTIPLES):
            trust = replace(TRUST, **{name: value})
            rows.append({"fits": f"all, with {name} = {value:g}", **verdicts(fits, trust)})
    print(markdown(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
