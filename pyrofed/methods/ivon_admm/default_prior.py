"""How much the default prior of a network counts for, under the default temperature.

Tempering the likelihood alone would drown the prior, which is all the weight decay there is.
Weights that the rows hardly use then keep their noise, and shifted inputs bring it out.
"""

from __future__ import annotations

from pyrofed.methods.ivon_admm.defaults import default_temperature
from pyrofed.methods.minibatch.survey import made_up_layers
from pyrofed.methods.protocol import Server
from pyrofed.model.runs.initial import networks_of

#: The most that its log is multiplied by.
MOST_WEIGHT = 64.0
#: From these many rows on, more decay only costs accuracy. It pays for longer in the layers that
#: read the data, since that is where a shift comes in.
MANY_ROWS = 6_000
MANY_ROWS_FOR_FIRST_LAYERS = 50_000


def prior_weights(server: Server, follows_temperature: bool) -> dict[str, float]:
    """Each site whose prior the user left to `bayesian` → what its log is multiplied by."""
    networks = networks_of(server.prior.sites)
    sites = [name for name, network in networks.items() if network.has_default_prior(name)]
    most = min(MOST_WEIGHT, 1 / default_temperature(server.rows, server.dim))

    def weight(many_rows: int) -> float:
        return min(most, max(1, many_rows / server.rows) ** 2) if follows_temperature else 1.0

    usual, first = weight(MANY_ROWS), weight(MANY_ROWS_FOR_FIRST_LAYERS)
    firsts = _first_layers(server) if sites and first > usual else ()
    return {name: first if name in firsts else usual for name in sites}


def _first_layers(server: Server) -> set[str]:
    derived = server.prior.derived
    if "first layers" not in derived:
        calls = made_up_layers(server.prior)[1]
        derived["first layers"] = {n for n, call in calls.items() if not call.input.requires_grad}
    return derived["first layers"]
