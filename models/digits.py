"""A Bayesian neural network that reads handwritten digits, trained from minibatches.

The images are those of Alpaydin and Kaynak (1998), split here over five sites with very unequal
shares of each digit; data/README.md has the credit and the licence.

The network has far more weights than a site has rows, so in a study each site must relax its
rules on rows and on rare cells, and may have to allow more exchanges.

    python models/digits.py
    pyrofed fit models/digits.py models/data/digits.csv --by site
"""

from pathlib import Path
from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

import pyrofed

DATA = Path(__file__).parent / "data" / "digits.csv"

PIXELS = [f"pixel_{row}_{column}" for row in range(8) for column in range(8)]
method = pyrofed.IVONADMM()

# The module's own weights are where training starts, so seed them for a fit that repeats.
with torch.random.fork_rng():
    torch.manual_seed(0)
    network = pyrofed.bayesian(nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10)))


def prepare(table: pd.DataFrame) -> dict[str, Any]:
    return {"images": table[PIXELS].astype("float32") / 16, "digit": table.get("digit")}


def model(images: Tensor, digit: Tensor | None = None) -> None:
    """All of one site's images. The method draws the minibatches."""
    with pyro.plate("rows", len(images)):
        pyro.sample("digit", dist.Categorical(logits=network(images)), obs=digit)


def main() -> None:
    table = pd.read_csv(DATA)
    held_out = table.index % 5 == 0
    sites = {name: prepare(rows) for name, rows in table[~held_out].groupby("site")}
    posterior = pyrofed.fit(model, sites, method=method)
    score = posterior.score([prepare(table[held_out])], draws=50)
    print(f"Exchanges: {len(posterior.history)}")
    print(f"Held-out accuracy: {score.accuracy:.3f}")
    print(f"Calibration error: {score.calibration_error:.3f}")


if __name__ == "__main__":
    main()
