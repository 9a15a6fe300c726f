"""Which terms of a log likelihood make one observation, and which latents belong to one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrofed.gaussians.noise import uniforms
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.batch import gradient
from pyrofed.model.runs.program import Sites, with_role
from pyrofed.model.runs.sites import ModelSite, Role, with_trailing


def is_factor(site: ModelSite) -> bool:
    return isinstance(site.unwrapped()[0], dist.Unit)


def counted(site: ModelSite) -> Tensor:
    """Which of a site's terms neither a mask nor a weight of zero hides."""
    fn, _, mask = site.unwrapped()
    shown = torch.as_tensor(mask) & torch.as_tensor(site.scale() != 0)
    return shown & shown.new_ones(fn.batch_shape)


def seen(site: ModelSite) -> Tensor:
    """Which of an outcome's elements count."""
    shown = with_trailing(counted(site), len(site.unwrapped()[0].event_shape))
    return shown & ~site.value.isnan()


def count_rows(bound: Bound, forms: Mapping[str, Any]) -> int:
    """The length of the arguments that held the rows in the fit, or else of the longest."""
    lengths = {key: len(tensor) for key, tensor in bound.tensors.items() if tensor.dim()}
    of_rows = [
        n for key, n in lengths.items() if getattr(forms.get(key), "shape", ())[:1] == (None,)
    ]
    return max(of_rows or lengths.values(), default=1)


def number_observations(
    sites: Sites, shapes: Mapping[str, torch.Size], rows: int, owners: Mapping[str, str]
) -> dict[str, Tensor]:
    """For each term, the observation that it belongs to.

    The terms of one row of one plate, such as an event and its censoring, are one observation.
    Any other term is one of its own, but a factor beside the rows is a prior and gets no number.
    ``owners`` gives the outcome that a factor is part of, wherever that factor stands.
    """
    joined = {f: o for f, o in owners.items() if f in shapes and shapes[f] == shapes.get(o)}
    order = list(shapes)
    shapes = {n: shape for n, shape in shapes.items() if n not in joined}
    axes = {name: _row_axis(sites[name], shape, rows) for name, shape in shapes.items()}
    numbers = {}
    firsts = {}
    following = 0
    for name, shape in shapes.items():
        if (place := axes[name]) is not None:
            plate, axis = place
            if plate not in firsts:
                firsts[plate], following = following, following + rows
            numbers[name] = with_trailing(firsts[plate] + torch.arange(rows), -1 - axis).expand(
                shape
            )
        elif sites[name].plates or not (is_factor(sites[name]) and any(axes.values())):
            numbers[name] = following + torch.arange(math.prod(shape)).view(shape)
            following += math.prod(shape)
    numbers |= {factor: numbers[outcome] for factor, outcome in joined.items()}
    return {name: numbers[name] for name in order if name in numbers}


def _row_axis(site: ModelSite, shape: torch.Size, rows: int) -> tuple[str | None, int] | None:
    """The plate that runs over rows, if one does, and its axis among the terms."""
    fitting = [axis for axis in range(-len(shape), 0) if shape[axis] == rows]
    for plate, dim in sorted(site.plates.items(), key=lambda item: item[1]):
        # Under enumeration, the axes that `to_event` freed have been summed again.
        for axis in (dim - site.unwrapped()[1], dim):
            if axis in fitting:
                return plate, axis
    return (None, fitting[0]) if fitting else None


def _frames(site: ModelSite) -> set[str]:
    return {frame.name for frame in site.message["cond_indep_stack"]}


def depends_on(site: ModelSite, latent: ModelSite) -> bool:
    """For a run in which continuous latents track their gradients."""
    if not latent.value.requires_grad:
        return _frames(latent) <= _frames(site)
    return bool((gradient(site.log_prob(), latent.value, keep=True) != 0).any())


def per_row_latents(sites: Sites) -> set[str]:
    """The local sites that have a value for each observation of all that depend on them."""
    per_row = set()
    observed = with_role(sites, Role.OBSERVED).values()
    for name, latent in with_role(sites, Role.LOCAL).items():
        dependents = [site for site in observed if depends_on(site, latent)]
        if dependents and all(_pairs_off(site, latent) for site in dependents):
            per_row.add(name)
    return per_row


def _pairs_off(site: ModelSite, latent: ModelSite) -> bool:
    if _frames(site):
        return _frames(site) <= _frames(latent)
    # Without plates to say so, see whether each term depends on its own element alone.
    terms = site.log_prob()
    value = latent.value
    if terms.shape != value.shape or terms.numel() < 2 or not value.requires_grad:
        return False
    weights = uniforms(terms.shape, seed=0)
    return torch.allclose(
        gradient(terms * weights, value, keep=True), weights * gradient(terms, value, keep=True)
    )
