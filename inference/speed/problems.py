"""The problems to time: a built-in suite, or files of cases with reference posteriors."""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch

from inference import simulated
from inference.simulated import Data, Model
from models import covid_clinics, pancreatitis

#: Shared site -> its posterior "mean" and "sd".
Reference = dict[str, Data]


@dataclass(frozen=True)
class Problem:
    """A model of one client, and every client's data. `name` finds its pooled twins."""

    name: str
    model: Model
    clients: dict[str, Data]
    local: tuple[str, ...] = ()
    reference: Reference | None = None

    def pooled(self) -> Data:
        """All rows as one data set. With local sites, `client` says whose each row is."""
        parts = list(self.clients.values())
        data = simulated.pool(parts)
        if self.local:
            sizes = torch.tensor([len(next(iter(part.values()))) for part in parts])
            data["client"] = torch.repeat_interleave(sizes)
        for key in {"subject", "patient"} & data.keys():  # every client numbers them from zero
            pairs = torch.stack([data["client"], data[key]])
            data[key] = pairs.unique(dim=1, return_inverse=True)[1]
        return data


def _from_gallery(name: str, module: ModuleType) -> Problem:
    clients = {
        client: {column: torch.tensor(values.to_numpy()) for column, values in rows.items()}
        for client, rows in module.load_clients().items()
    }
    return Problem(name, module.model, clients, tuple(getattr(module, "local", ())))


def _simulated(
    name: str, model: Model, sizes: list[int], features: int, local: tuple[str, ...] = ()
) -> Problem:
    return Problem(name, model, simulated.simulate(model, sizes, features, local)[0], local)


def built_in() -> list[Problem]:
    return [
        _from_gallery("pancreatitis", pancreatitis),
        _from_gallery("covid_clinics", covid_clinics),
        _simulated("linear_small", simulated.linear, [2, 8, 20, 70], 4),
        _simulated("logistic_large", simulated.logistic, [2_000, 8_000, 15_000, 25_000], 10),
        _simulated("multilevel_large", simulated.multilevel, [*range(2, 202, 2)], 3, ("baseline",)),
    ]


def warm_up() -> Problem:
    """A problem whose fit loads a library's code and shares no shape with a timed one."""
    return _simulated("warm_up", simulated.linear, [5, 6], 1)


def from_file(path: Path) -> list[Problem]:
    """The cases of a module that offers `NAMES` and `load(name)`."""
    sys.path.insert(0, str(path.resolve().parent))
    module = importlib.import_module(path.stem)
    cases = map(module.load, module.NAMES)
    return [Problem(c.name, c.model, c.clients, c.local, c.reference) for c in cases]
