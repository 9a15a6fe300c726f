"""Finding latent sites whose gradient the model loses, as through `.item()` or NumPy."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pyrofed.errors import ModelError
from pyrofed.gaussians.noise import normals
from pyrofed.model.runs.batch import Batch, gradient
from pyrofed.model.runs.layout import Layout

#: Up to this many coordinates each is tested alone, so that no large one hides a small one.
TESTED_ALONE = 64
#: Each site tested costs four runs, so a large model has only its few smallest tested.
TESTED_NUMBERS = 2**19
FEWEST_SITES = 2
#: The share of a large site's gradient that kinks may explain.
KINKS = 0.2
#: A kink beside one point can look like a lost gradient, so that must show at this many.
POINTS = 4
#: The steps of the coarse and the fine central difference, as shares of the points' radius.
STEPS = (1e-2, 1e-3)
#: The relative difference from autograd that a central difference may have by itself.
TOLERANCE = 1e-3


def check_gradients(batch: Batch, theta: Tensor, z: Tensor, radius: float) -> None:
    """Compare autograd with central differences, on a batch of one member."""
    layout = Layout(batch.shared.shapes | batch.local.shapes)
    point = torch.cat([theta, z]) if len(z) else theta  # a large network's copy counts

    def evaluate(points: Tensor) -> Tensor:
        shared, local = points[None].split([len(theta), len(z)], -1)
        return batch(shared, local[:, :, None] if len(z) else None).flatten()

    directions = _directions(layout, len(theta))
    for seed in range(1, POINTS + 1):
        directions = directions[_disagree(evaluate, point, directions, radius, batch)]
        if not len(directions):
            return
        point = point + 0.1 * radius * normals((layout.dim,), seed)
    name = layout.site_at(int(directions[0].abs().argmax()))
    raise lost_gradient(name, batch.members[0].owner)


def _disagree(
    evaluate: Callable[[Tensor], Tensor],
    point: Tensor,
    directions: Tensor,
    radius: float,
    batch: Batch,
) -> Tensor:
    """For each direction, whether autograd's slope differs from a central difference."""
    value, slope, kinks = _by_autograd(evaluate, point, directions)
    steps = radius * torch.tensor(STEPS)
    moves = torch.cartesian_prod(torch.cat([steps, -steps]), torch.arange(len(directions)).double())
    with torch.no_grad():
        # Each call's points are made for it, since all of a large network's would fill memory.
        values = [
            evaluate(directions[some[:, 1].long()].mul_(some[:, :1]).add_(point))
            for some in moves.split(batch.draws_per_call())
        ]
    up, down = torch.cat(values).view(2, len(steps), -1)
    coarse, fine = (up - down) / (2 * steps[:, None])
    # Where the two differences disagree, as at a kink, they say nothing against autograd.
    doubt = 10 * (coarse - fine).abs() + 1e-13 * (1 + value.abs()) / steps[1] + kinks
    return (fine - slope).abs() > TOLERANCE * (fine.abs() + slope.abs()) + doubt


def _by_autograd(
    evaluate: Callable[[Tensor], Tensor], point: Tensor, directions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The value and, for each direction, the slope and how much of it kinks may explain.

    A network of ReLUs has so many kinks that both differences can be wrong in the same way.
    """
    point = point.detach().requires_grad_()
    value = evaluate(point[None])
    slopes = gradient(value, point)
    lengths = torch.stack([slopes[direction != 0].norm() for direction in directions])
    kinks = KINKS * lengths * (directions.count_nonzero(1) > TESTED_ALONE)
    return value.detach(), directions @ slopes, kinks


def _directions(layout: Layout, shared_dim: int) -> Tensor:
    """Each shared coordinate if they are few, and one random direction within each site."""
    sites = torch.arange(len(layout.sizes))
    sizes = torch.tensor(layout.sizes)
    affordable = max(FEWEST_SITES, TESTED_NUMBERS // layout.dim)
    tested = sites if affordable >= len(sites) else sizes.argsort(stable=True)[:affordable]
    own = sites.repeat_interleave(sizes) == tested[:TESTED_ALONE, None]
    alone = torch.eye(shared_dim if shared_dim <= TESTED_ALONE else 0, layout.dim)
    return torch.cat([alone, own * normals((layout.dim,), seed=0)])


def lost_gradient(name: str, owner: str) -> ModelError:
    return ModelError(
        f"The model loses the gradient of site {name!r} on {owner}. Do not pass a latent through "
        "`torch.tensor(...)`, `.item()`, `.detach()` or NumPy; build vectors with `torch.stack`."
    )
