"""Data that meets a fitted model: binding it, and checking it against the forms of the fit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pyrofed.errors import DataError
from pyrofed.model.inputs.clients import Client, listed_clients
from pyrofed.model.inputs.columns import require_same_columns
from pyrofed.model.inputs.data import Bound, Model, Order, accepts, bind, enclosed, required
from pyrofed.model.inputs.signature import layers
from pyrofed.model.inputs.sources import RowSource, row_source
from pyrofed.model.inputs.tabular import Beside, tabular
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.program import at_centre, with_role
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation.checks import check_not_empty
from pyrofed.model.validation.codes import check_codes
from pyrofed.model.validation.made_up import columns_of

#: How errors refer to the rows to predict.
PREDICTION = "the prediction"


def as_client(data: Any) -> Client:
    return data if isinstance(data, Client) else Client(data)


def bind_new(
    prior: Prior, owner: str, data: Any, model: Model | None = None, complete: bool = True
) -> Bound:
    """Unless ``complete``, outcomes may be left out. ``model`` serves if the data brings none."""
    client = as_client(data).loaded(owner)
    model = client.model or model or prior.model
    constants = prior.specification.constants
    data = client.data
    if tabular(model) is not None:
        bound = bind(owner, model, data, constants, Order(), new=not complete)
        check_not_empty(bound)
        return bound
    if (source := row_source(data, owner)) is not None:
        data = source.for_prediction()
    data = enclosed(model, data, constants)
    if isinstance(data, Mapping):  # models that are stacked may each use a part of it
        data = {key: value for key, value in data.items() if accepts(model, str(key))}
    if not complete and hasattr(data, "__contains__"):
        names = [name for name in required(model) if name not in constants]
        absent = (
            names[len(data) :] if isinstance(data, tuple) else [n for n in names if n not in data]
        )
        constants = dict.fromkeys(absent) | constants
    forms = prior.specification.forms
    has_fitted_function = layers(model)[-1] is layers(prior.model)[-1]
    order = Order(list(forms), columns_of(forms)) if has_fitted_function else Order()
    bound = bind(owner, model, data, constants, order)
    check_not_empty(bound)
    require_same_columns(bound.columns, owner, order.columns, "the fit")
    if model is prior.model:
        _check_shapes(prior, bound)
        if not complete:
            _check_covariates(prior, bound)
    check_codes([bound], prior.program)
    return bound


def bind_prediction(prior: Prior, data: Any, model: Model | None = None) -> Bound:
    return bind_new(prior, PREDICTION, data, model, complete=False)


def divisible(prior: Prior, owner: str, client: Client) -> RowSource | None:
    """The source of a loaded client's rows, if they can be predicted or scored apart."""
    fitted = prior.specification
    if fitted.coupled_rows or fitted.program.local or tabular(prior.model) is not None:
        return None
    return row_source(client.data, owner) if client.model is None else None


def in_parts(prior: Prior, clients: Any) -> Iterator[Any]:
    """Held-out clients, with a dataset's rows a part at a time if they can be scored apart."""
    whole = {}
    for name, listed in listed_clients(clients).items():
        client = listed.loaded(f"client {name!r}")
        source = divisible(prior, f"client {name!r}", client)
        if source is None:
            whole[name] = client
        elif len(source.parts) == 1:
            yield {name: client}
        else:
            yield from ({name: source.take(rows)} for rows in source.parts)
    if whole:
        yield whole


def beside(prior: Prior, owner: str, data: Any, other: Any) -> Any:
    """A client's data, such that a formula numbers its groups as it does those of ``other``."""
    if tabular(prior.model) is None:
        return data
    own, known = (as_client(d).loaded(owner) for d in (data, other))
    return replace(own, data=Beside(own.data, known.data))


def _check_shapes(prior: Prior, bound: Bound) -> None:
    """Refuse what would broadcast against the model's other tensors instead of failing."""
    for key, tensor in bound.tensors.items():
        fitted = getattr(prior.specification.forms.get(key), "shape", ())
        if not fitted or not tensor.dim():
            continue
        pairs = zip(tensor.shape[1:], fitted[1:], strict=False)
        if tensor.dim() != len(fitted) or any(size == 1 != was for size, was in pairs):
            expected = ", ".join(["rows", *map(str, fitted[1:])])
            raise DataError(
                f"Argument {key!r} of {bound.owner} has the shape {tuple(tensor.shape)}, but was "
                f"({expected}) in the fit."
            )


def _check_covariates(prior: Prior, bound: Bound) -> None:
    """An argument of the fit may be left out only if it is an outcome."""
    for key, form in prior.specification.forms.items():
        is_data = getattr(form, "kind", "") in ("float", "int", "bool") and key.isidentifier()
        if is_data and key not in bound.arguments and not _is_outcome(prior, key):
            raise DataError(
                f"The model was fitted with {key!r}, which is missing from {bound.owner}. If it is "
                "an outcome that the model reads before observing it, pass it too: the site is "
                f"still simulated afresh. To do without it, pass {key}=None."
            )


def _is_outcome(prior: Prior, key: str) -> bool:
    """Whether the model runs without an argument, and then has one observed site fewer."""
    bound = replace(prior.made_up, arguments=prior.made_up.arguments | {key: None})
    without = prior.program.run(bound, at_centre, partial=True)
    observed = with_role(prior.sites, Role.OBSERVED)
    return not observed or any(
        name in without and without[name].role is not Role.OBSERVED for name in observed
    )
