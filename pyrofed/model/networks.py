"""`bayesian`: a prior on the weights of an ordinary torch module."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.mask_messenger import MaskMessenger
from pyro.poutine.messenger import block_messengers
from pyro.poutine.plate_messenger import PlateMessenger
from torch import Tensor
from torch.func import functional_call
from torch.nn.parameter import is_lazy

from pyrofed.errors import require, require_positive
from pyrofed.model.runs.initial import INITIAL
from pyrofed.model.runs.scope import is_isolated
from pyrofed.support import internals

PRIORS = {"normal": dist.Normal, "laplace": dist.Laplace}


def bayesian(
    module: torch.nn.Module,
    prior_scale: float = 1.0,
    name: str = "",
    prior: Literal["normal", "laplace"] = "normal",
) -> BayesianModule:
    """The module with a Normal prior on every trainable parameter, to be called inside a model.

    Each parameter becomes a latent site with the parameter's name. The module is never changed,
    and its present values are where training starts.

    Args:
        module: Any module. Parameters with ``requires_grad=False`` stay fixed.
        prior_scale: The scale of the prior, whose mean is zero.
        name: A prefix for the sites' names. A model with several networks needs one for each.
        prior: "laplace" makes it an L1 penalty, under which `FedCEF` sets weights to zero.

    Example:
        >>> network = bayesian(torch.nn.Linear(4, 3))
        >>> def model(x, y=None):
        ...     with pyro.plate("rows", len(x)):
        ...         pyro.sample("y", dist.Categorical(logits=network(x)), obs=y)
    """
    require(
        isinstance(module, torch.nn.Module),
        f"`module` must be a torch.nn.Module, not a {type(module).__name__}.",
    )
    require_positive("prior_scale", prior_scale)
    require(prior in tuple(PRIORS), f"`prior` must be one of {list(PRIORS)}, not {prior!r}.")
    require(
        not any(map(is_lazy, module.parameters())),
        "The module has lazy parameters. Call it once on an input, so that they get their shapes.",
    )
    return BayesianModule(module, float(prior_scale), name, prior)


@dataclass(frozen=True, eq=False)
class BayesianModule:
    module: torch.nn.Module
    prior_scale: float
    name: str
    prior: str = "normal"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.draw()(*args, **kwargs)

    def draw(self) -> Callable[..., Any]:
        """Sample the weights once, for a model that calls the network more than once."""
        # The weights belong to no row, even if the call stands inside the plate of the data.
        with block_messengers(lambda handler: isinstance(handler, PlateMessenger | MaskMessenger)):
            values = self._values()
        # Torch's own tying would not put back the weights of a layer that is listed twice.
        slots = {slot: values[id(tensor)] for slot, tensor in _slots(self.module)}
        return lambda *args, **kwargs: functional_call(
            self.module, slots, args, kwargs, tie_weights=False
        )

    def _values(self) -> dict[int, Tensor]:
        """The `id` of each of the module's tensors → the value to use in its place."""
        # Fits and predictions set the default type and device, which the module need not have.
        default = torch.get_default_device()
        values = {}
        priors = {}
        # Seen by `Float32Detector`, float32 weights would make every run use the slow `Lenient`.
        with internals.without_function_modes():
            for key, tensor in chain(self.module.named_parameters(), self.module.named_buffers()):
                device = default if is_isolated() or tensor.is_cpu else tensor.device
                dtype = tensor.dtype
                if tensor.is_floating_point():
                    dtype = torch.promote_types(dtype, torch.get_default_dtype())
                if tensor.requires_grad:
                    priors[key] = torch.zeros((), dtype=dtype, device=device), tensor
                else:
                    values[id(tensor)] = tensor.to(device, dtype)
        return values | {
            id(own): self._sample(key, zero, own) for key, (zero, own) in priors.items()
        }

    def _sample(self, key: str, zero: Tensor, initial: Tensor) -> Tensor:
        prior = PRIORS[self.prior](zero, zero + self.prior_scale).expand(initial.shape).to_event()
        site = f"{self.name}.{key}" if self.name else key
        return pyro.sample(site, prior, infer={INITIAL: initial})


def _slots(module: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each place that holds a tensor, once. Tied weights are in several."""
    for prefix, layer in module.named_modules():
        yield from layer.named_parameters(prefix, recurse=False, remove_duplicate=False)
        yield from layer.named_buffers(prefix, recurse=False, remove_duplicate=False)
