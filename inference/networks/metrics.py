"""Accuracy, NLL and calibration error of a fitted classifier."""

from typing import Any

import pyro
import torch
from torch import Tensor

from pyrofed import Posterior
from pyrofed.datasets import Images

BINS = 10
#: Images in one forward pass.
STRETCH = 1000


def evaluate(result: Any, network: Any, images: Images, draws: int) -> dict[str, float]:
    """At the mean and, for a posterior, ensembled.

    The network runs in float32 here. `Result.score` gives the same figures in float64, at several
    times the cost, which every round would pay.
    """
    if not isinstance(result, Posterior):
        return figures(_probabilities(network, result.values, images.x), images.y)
    gaussian, drawn = result.gaussian, result.sample(draws)
    mean = {
        site: gaussian.loc[where].view_as(drawn[site][0]).float()
        for site, where in gaussian.slices.items()
    }
    members = ({site: values[i] for site, values in drawn.items()} for i in range(draws))
    mixture = torch.stack([_probabilities(network, one, images.x) for one in members]).mean(0)
    ensembled = {f"ensemble {k}": v for k, v in figures(mixture, images.y).items()}
    return figures(_probabilities(network, mean, images.x), images.y) | ensembled


def _probabilities(network: Any, weights: dict[str, Tensor], x: Tensor) -> Tensor:
    with torch.no_grad(), torch.device(next(iter(weights.values())).device) as device:
        fixed = pyro.condition(network, weights)
        return torch.cat([fixed(part.to(device)).softmax(1) for part in x.split(STRETCH)]).cpu()


def figures(probabilities: Tensor, labels: Tensor) -> dict[str, float]:
    confidence, guess = probabilities.max(1)
    right = (guess == labels).float()
    bins = (confidence * BINS).long().clamp(0, BINS - 1)
    gaps = torch.zeros(BINS).index_add_(0, bins, confidence - right)
    return {
        "accuracy": 100 * float(right.mean()),
        "NLL": -float(probabilities.gather(1, labels[:, None]).log().mean()),
        "ECE": float(gaps.abs().sum()) / len(labels),
    }
