"""`bayesian`: a prior on the weights of an ordinary torch module."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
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
from pyrofed.model.forward.passes import PASSES
from pyrofed.model.runs.initial import INITIAL, NETWORK
from pyrofed.model.runs.scope import is_isolated
from pyrofed.model.untrained import is_untrained
from pyrofed.support import internals

PRIORS = {"normal": dist.Normal, "laplace": dist.Laplace}


def bayesian(
    module: torch.nn.Module,
    prior_scale: float | Mapping[str, float] | None = None,
    name: str = "",
    prior: Literal["normal", "laplace"] = "normal",
    prior_mean: Literal["zero", "current"] = "zero",
) -> BayesianModule:
    """The module with a Normal prior on every trainable parameter, to be called inside a model.

    Each parameter becomes a latent site with the parameter's name. The module is never changed,
    and its present values are where training starts.

    Args:
        module: Any module. Parameters with ``requires_grad=False`` stay fixed.
        prior_scale: The scale of the prior, or a mapping from patterns such as ``"fc.*"`` to
            scales. The longest pattern that matches a parameter's name counts. The default is 1,
            which `IVONADMM` adapts to the units of the data and to its own temperature.
        name: A prefix for the sites' names. A model with several networks needs one for each.
        prior: "laplace" makes it an L1 penalty, under which `FedCEF` sets weights to zero.
        prior_mean: "current" centres the prior on a copy of the present weights, to fine-tune.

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
    require(
        prior_mean in ("zero", "current"),
        f"`prior_mean` must be 'zero' or 'current', not {prior_mean!r}.",
    )
    require(prior in tuple(PRIORS), f"`prior` must be one of {list(PRIORS)}, not {prior!r}.")
    require(
        not any(map(is_lazy, module.parameters())),
        "The module has lazy parameters. Call it once on an input, so that they get their shapes.",
    )
    means = {}
    if prior_mean == "current":
        means = {k: p.detach().clone() for k, p in module.named_parameters() if p.requires_grad}
    return BayesianModule(module, _scales(module, prior_scale), name, prior, means)


def _scales(module: torch.nn.Module, given: Any) -> dict[str, float]:
    """Each parameter that is given a scale → that scale."""
    keys = [key for key, _ in module.named_parameters()]
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        require_positive("prior_scale", given)
        return dict.fromkeys(keys, float(given))
    scales: dict[str, float] = {}
    for pattern in sorted(given, key=lambda pattern: len(str(pattern).replace("*", ""))):
        require_positive(f"prior_scale[{pattern!r}]", given[pattern])
        matched = [key for key in keys if fnmatchcase(key, str(pattern))]
        near = difflib.get_close_matches(str(pattern), keys, cutoff=0) if not matched else []
        require(
            bool(matched),
            f"`prior_scale` has the pattern {pattern!r}, which matches no parameter's whole name. "
            f"The nearest are {near}.",
        )
        scales |= dict.fromkeys(matched, float(given[pattern]))
    return scales


@dataclass(frozen=True, eq=False)
class BayesianModule:
    module: torch.nn.Module
    #: By parameter. One that is in neither has a scale of 1 and a mean of 0.
    scales: dict[str, float]
    name: str
    prior: str
    means: dict[str, Tensor]

    @property
    def is_trained(self) -> bool:
        return bool(self.means) or not is_untrained(self.module)

    def site(self, parameter: str) -> str:
        return f"{self.name}.{parameter}" if self.name else parameter

    def has_default_prior(self, site: str) -> bool:
        return self.prior == "normal" and site.removeprefix(self.site("")) not in self.scales

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.draw()(*args, **kwargs)

    def draw(self) -> Callable[..., Any]:
        """Sample the weights once, for a model that calls the network more than once."""
        with internals.without_function_modes():
            trainable = {key: p for key, p in self.module.named_parameters() if p.requires_grad}
        # The weights belong to no row, even if the call stands inside the plate of the data.
        with block_messengers(lambda handler: isinstance(handler, PlateMessenger | MaskMessenger)):
            drawn = {id(own): self._sample(key, own) for key, own in trainable.items()}

        def in_dtype(dtype: torch.dtype | None) -> Callable[..., Any]:
            values = {key: w if dtype is None else w.to(dtype) for key, w in drawn.items()}
            # Torch's own tying would not put back the weights of a layer that is listed twice.
            slots = {
                slot: values[id(own)] if id(own) in values else _for_run(own)
                for slot, own in _slots(self.module)
            }
            return lambda *args, **kwargs: functional_call(
                self.module, slots, args, kwargs, tie_weights=False
            )

        passes = PASSES.get()
        if passes is None or not drawn:
            return in_dtype(None)
        weights = list(drawn.values())
        return lambda *args, **kwargs: passes.output(self, in_dtype, weights, args, kwargs)

    def holding(self, values: Mapping[str, Tensor]) -> torch.nn.Module:
        """A copy of the module, whose trainable parameters have these sites' values."""
        module = copy.deepcopy(self.module)
        for key, parameter in module.named_parameters():
            if parameter.requires_grad:
                value = values.get(self.site(key))
                require(
                    value is not None and value.shape == parameter.shape,
                    f"The result has no site {self.site(key)!r} of that parameter's shape. Pass "
                    "the network that its model calls.",
                )
                parameter.detach().copy_(values[self.site(key)])
        return module

    def _sample(self, key: str, own: Tensor) -> Tensor:
        with internals.without_function_modes():
            mean = self.means[key] if key in self.means else own.new_zeros(())
            shape = own.shape
        mean = _for_run(mean)
        scale = mean.new_full((), self.scales.get(key, 1.0))
        prior = PRIORS[self.prior](mean, scale).expand(shape).to_event()
        return pyro.sample(self.site(key), prior, infer={INITIAL: own, NETWORK: self})


def _for_run(tensor: Tensor) -> Tensor:
    """Fits and predictions set the default type and device, which the module need not have."""
    default = torch.get_default_device()
    # Seen by `Float32Detector`, float32 weights would make every run use the slow `Lenient`.
    with internals.without_function_modes():
        dtype = tensor.dtype
        if tensor.is_floating_point():
            dtype = torch.promote_types(dtype, torch.get_default_dtype())
        return tensor.to(default if is_isolated() or tensor.is_cpu else tensor.device, dtype)


def _slots(module: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each place that holds a tensor, once. Tied weights are in several."""
    for prefix, layer in module.named_modules():
        yield from layer.named_parameters(prefix, recurse=False, remove_duplicate=False)
        yield from layer.named_buffers(prefix, recurse=False, remove_duplicate=False)
