"""The default ensemble beside tuned FedAvg, on images that are unlike any client's.

The last two classes are left out of training. Images of those have no right answer, so their NLL
is the mean over all classes, and their calibration error is the mean confidence.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from torch import nn
from torchvision.transforms.functional import InterpolationMode, rotate

import pyrofed
from inference.networks.architectures import classifier, mlp
from inference.networks.metrics import figures
from inference.networks.splits import add_data_options, hold_out, load_clients, load_images
from inference.output import markdown
from pyrofed.datasets import Images

CLASSES = 8
NOISE, DEGREES = 0.4, 25.0
DIGITS = "models/data/digits.csv"


def digits() -> tuple[list[Images], Images]:
    """As in notebook 4."""

    def images(rows: pd.DataFrame) -> Images:
        pixels = torch.tensor(rows.filter(like="pixel").to_numpy("float32")) / 16
        return Images(pixels.view(-1, 1, 8, 8), torch.tensor(rows["digit"].to_numpy()))

    table = pd.read_csv(DIGITS)
    return [images(rows) for _, rows in table[::2].groupby("site")], images(table[1::2])


def familiar(images: Images) -> Images:
    return Images(*(part[images.y < CLASSES] for part in images))


def fit(clients: list[Images], method: Any, options: argparse.Namespace, seed: int) -> Any:
    torch.manual_seed(seed)
    if options.dataset == "digits":
        module: nn.Module = nn.Sequential(
            nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES)
        )
    else:
        module = mlp(clients[0].x.shape[1:], CLASSES)
    model = classifier(pyrofed.bayesian(module))
    return pyrofed.fit(
        model, clients, method=method, rounds=options.rounds, seed=seed, progress=False
    )


def shifted_figures(result: Any, test: Images) -> dict[str, dict[str, float]]:
    def probabilities(x: torch.Tensor) -> torch.Tensor:
        return result.ensemble({"x": x}, draws=32)["y"].probs

    x, y = familiar(test)
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    inputs = {
        "clean": x,
        "noisy": (x + NOISE * noise).clamp(0, 1),
        "rotated": rotate(x, DEGREES, InterpolationMode.BILINEAR),
    }
    unseen = probabilities(test.x[test.y >= CLASSES])
    wrong = {"NLL": -float(unseen.log().mean()), "ECE": float(unseen.amax(1).mean())}
    return {kind: figures(probabilities(x), y) for kind, x in inputs.items()} | {"unseen": wrong}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m inference.networks.shift", description=__doc__)
    add_data_options(parser)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--lr", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3], help="FedAvg's")
    options = parser.parse_args(arguments)
    if options.dataset == "digits":
        clients, test = digits()
    else:
        clients, test = load_clients(options), load_images(options, train=False)
    clients = [own for own in map(familiar, clients) if len(own.y)]

    def validation_loss(lr: float) -> float:
        kept, held = hold_out(clients)
        result = fit(kept, pyrofed.baselines.FedAvg(lr=lr), options, seed=0)
        return -result.score([held], draws=1).log_density

    lr = min(options.lr, key=validation_loss) if len(options.lr) > 1 else options.lr[0]
    methods = {"IVON-ADMM": pyrofed.IVONADMM(), f"FedAvg({lr})": pyrofed.baselines.FedAvg(lr=lr)}
    rows = []
    for seed in options.seeds:
        for name, method in methods.items():
            found = shifted_figures(fit(clients, method, options, seed), test)
            rows += [{"images": kind, "method": name, **own} for kind, own in found.items()]
        means = pd.DataFrame(rows).groupby(["images", "method"]).mean().reset_index()
        print(f"Means up to seed {seed}\n{markdown(means)}\n", flush=True)


if __name__ == "__main__":
    main()
