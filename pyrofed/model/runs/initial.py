"""Where training by gradient steps starts."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from pyrofed.gaussians.noise import derive_seed, normals
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Sites
from pyrofed.model.runs.sites import ModelSite

#: The key, in a site's ``infer``, of its own initial value.
INITIAL = "initial"
#: The key there of the `BayesianModule` whose weight the site is.
NETWORK = "network"


def initial_point(sites: Sites, shared: Layout, seed: int) -> Tensor:
    """Unconstrained shared values, from a run at the prior's centre."""
    return shared.pack({name: _initial(sites[name], seed) for name in shared.shapes})


def may_be_rescaled(sites: Sites) -> bool:
    """Whether the start is only random numbers, and holds nothing that was learnt."""
    return not any(network.is_trained for network in set(networks_of(sites).values()))


def networks_of(sites: Sites) -> dict[str, Any]:
    """Each site that `bayesian` made → its network."""
    infers = {name: site.message.get("infer", {}) for name, site in sites.items()}
    return {name: infer[NETWORK] for name, infer in infers.items() if NETWORK in infer}


def _initial(site: ModelSite, seed: int) -> Tensor:
    centre = site.free
    own = site.message.get("infer", {}).get(INITIAL)
    assert centre is not None
    if own is not None:
        return own.detach().to(centre)
    if centre.dim() < 2:
        return centre
    # Hidden units with equal weights would stay equal. This spread is that of torch's `Linear`.
    spread = (3 * math.prod(centre.shape[1:])) ** -0.5
    return centre + spread * normals(centre.shape, derive_seed(seed, "initial", site.name))
