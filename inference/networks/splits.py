"""The paper's ways of dealing images to clients, and the validation rows that tuning may see."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pyrofed import datasets, partition
from pyrofed.datasets import Images

#: Where Debian's dataset-fashion-mnist puts its files.
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
VALIDATION_SHARE = 0.1


def _tenth(labels: Tensor, seed: int) -> list[Tensor]:
    used = partition.iid(len(labels), 10, seed)[0]
    return [used[rows] for rows in partition.dirichlet(labels[used], 10, 0.5, 1.0, seed)]


@dataclass(frozen=True)
class Split:
    deal: Callable[[Tensor, int], list[Tensor]]
    batch_size: int


SPLITS = {
    "dir10": Split(_tenth, 32),
    "dir100": Split(lambda labels, seed: partition.dirichlet(labels, 100, 0.5, 1.0, seed), 32),
    "shards100": Split(lambda labels, seed: partition.shards(labels, 100, 2, seed), 64),
}


def add_data_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", choices=SPLITS, default="dir10")
    parser.add_argument("--dataset", default="fashion-mnist", help="or mnist, cifar-10, cifar-100")
    parser.add_argument("--folder", type=Path, help="its files; else torchvision downloads them")
    parser.add_argument(
        "--owners", type=Path, help="an .npz with, for each split, the client of each image or -1"
    )
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, help="default: the paper's for the split")
    parser.add_argument("--device", default="cpu")


def load_images(options: argparse.Namespace, train: bool) -> Images:
    installed = options.dataset == "fashion-mnist" and DEBIAN_FOLDER.is_dir()
    folder = options.folder or (DEBIAN_FOLDER if installed else None)
    return datasets.load(options.dataset, folder, train)


def load_clients(options: argparse.Namespace) -> list[Images]:
    images = load_images(options, train=True)
    if options.owners is None:
        parts = SPLITS[options.split].deal(images.y, 0)
    else:
        parts = partition.by_owner(np.load(options.owners)[options.split])
    return [Images(images.x[rows], images.y[rows]) for rows in parts]


def hold_out(clients: list[Images]) -> tuple[list[Images], Images]:
    """Each client less a tenth of its rows, and those rows together."""
    generator, kept, held = torch.Generator().manual_seed(0), [], []
    for x, y in clients:
        order, count = torch.randperm(len(y), generator=generator), int(VALIDATION_SHARE * len(y))
        held.append((x[order[:count]], y[order[:count]]))
        kept.append(Images(x[order[count:]], y[order[count:]]))
    return kept, Images(*map(torch.cat, zip(*held, strict=True)))
