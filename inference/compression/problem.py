"""The networks, the clients and the options that the compression studies share."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch
from torch import nn

import pyrofed
from inference.networks.splits import load_images
from pyrofed.datasets import Images
from pyrofed.model.networks import BayesianModule

CLIENTS = 10


def small_cnn(shape: Sequence[int], classes: int) -> nn.Module:
    """Two strided convolutions and two linear layers: 40,906 weights on MNIST's shape."""
    channels, *sides = shape
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 5, stride=2, padding=2), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(16 * prod((side + 3) // 4 for side in sides), 48), nn.ReLU()),
        nn.Linear(48, classes),
    )


def four_layer_cnn(shape: Sequence[int], classes: int) -> nn.Module:
    """Two pooled convolutions and two linear layers: 317,910 weights on CIFAR-10."""
    channels, *sides = shape
    return nn.Sequential(
        *(nn.Conv2d(channels, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(64 * prod(((side - 4) // 2 - 4) // 2 for side in sides), 164), nn.ReLU()),
        nn.Linear(164, classes),
    )


@dataclass(frozen=True)
class Setting:
    architecture: Callable[[Sequence[int], int], nn.Module]
    #: Of the Dirichlet from which each client's mix of labels is drawn.
    concentration: float


SETTINGS = {
    "fashion-mnist": Setting(small_cnn, 0.5),
    "mnist": Setting(small_cnn, 0.5),
    "cifar-10": Setting(four_layer_cnn, 0.6),
}


@dataclass(frozen=True)
class Problem:
    clients: list[Images]
    test: Images
    network: BayesianModule


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dataset", choices=SETTINGS, default="fashion-mnist")
    parser.add_argument("--folder", type=Path, help="its files; else torchvision downloads them")
    parser.add_argument("--fraction", type=float, default=0.01, help="the share that Top-k keeps")
    parser.add_argument("--penalty", type=float, default=2e-4, help="the weight of the L1 norm")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")


def load_problem(options: argparse.Namespace) -> Problem:
    train, test = (load_images(options, train) for train in (True, False))
    spread, middle = torch.std_mean(train.x, (0, 2, 3), keepdim=True)
    for images in (train, test):
        images.x.sub_(middle).div_(spread)
    setting = SETTINGS[options.dataset]
    parts = pyrofed.partition.dirichlet(train.y, CLIENTS, setting.concentration, seed=options.seed)
    torch.manual_seed(options.seed)
    module = setting.architecture(train.x.shape[1:], int(train.y.max()) + 1)
    network = pyrofed.bayesian(module, 1 / (options.penalty * len(train.y)), prior="laplace")
    return Problem([Images(train.x[rows], train.y[rows]) for rows in parts], test, network)
