"""Finding latent sites whose gradient the model loses."""

from __future__ import annotations

import torch
from torch import Tensor

from pyrofed.density.batch import Batch, gradient
from pyrofed.density.layout import Layout
from pyrofed.errors import ModelError
from pyrofed.gaussians.noise import normals

#: Up to this many coordinates each is tested alone, so that no large one hides a small one.
TESTED_ALONE = 64


def check_gradients(batch: Batch, theta: Tensor, z: Tensor, radius: float) -> None:
    """Compare autograd with central differences, on a batch of one member."""
    layout = Layout(batch.shared.shapes | batch.local.shapes)
    point = torch.cat([theta, z]).requires_grad_()

    def evaluate(points: Tensor) -> Tensor:
        shared, local = points[None].split([len(theta), len(z)], -1)
        return batch(shared, local[:, :, None] if len(z) else None).flatten()

    value = evaluate(point[None])
    directions = _directions(layout, len(theta))
    slope = directions @ gradient(value, point)
    steps = radius * torch.tensor([1e-2, 1e-3])[:, None]
    moves = (steps[..., None] * directions).flatten(0, 1)
    with torch.no_grad():
        points = torch.cat([point + moves, point - moves])
        up, down = torch.cat([evaluate(p) for p in points.split(batch.draws_per_call())]).chunk(2)
        coarse, fine = (up - down).view(2, -1) / (2 * steps)
        # Where the two differences disagree, as at a kink, they say nothing against autograd.
        doubt = 10 * (coarse - fine).abs() + 1e-13 * (1 + value.abs()) / steps[1]
        lost = (fine - slope).abs() > 1e-3 * (fine.abs() + slope.abs()) + doubt
    if lost.any():
        name = layout.site_at(int(directions[lost][0].abs().argmax()))
        raise lost_gradient(name, batch.members[0].owner)


def _directions(layout: Layout, shared_dim: int) -> Tensor:
    """Each shared coordinate if they are few, and one random direction within each site."""
    sites = torch.arange(len(layout.sizes))
    own = sites.repeat_interleave(torch.tensor(layout.sizes)) == sites[:TESTED_ALONE, None]
    alone = torch.eye(shared_dim if shared_dim <= TESTED_ALONE else 0, layout.dim)
    return torch.cat([alone, own * normals((layout.dim,), seed=0)])


def lost_gradient(name: str, owner: str) -> ModelError:
    return ModelError(
        f"The model loses the gradient of site {name!r} on {owner}. Do not pass a latent through "
        "`torch.tensor(...)`, `.item()`, `.detach()` or NumPy; build vectors with `torch.stack`."
    )
