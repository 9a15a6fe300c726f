"""The server's side of the set-up: one prior, which must be every client's too."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace

from pyrofed.errors import DataError, ModelError
from pyrofed.model.inputs.columns import ColumnNames, require_same_columns
from pyrofed.model.inputs.data import Arguments, without_data
from pyrofed.model.inputs.signature import Model, Signature
from pyrofed.model.priors.specification import DryRun, Specification
from pyrofed.model.validation import made_up
from pyrofed.model.validation.fingerprint import agree
from pyrofed.model.validation.first_runs import latent_names, unknown_local
from pyrofed.model.validation.reference_runs import check_shapes
from pyrofed.model.validation.report import Report


def agree_on_specification(
    model: Model,
    constants: Arguments,
    reports: Mapping[str, Report],
    local: tuple[str, ...],
    coupled_rows: bool,
) -> Specification:
    """Check the clients' reports against one another and against the server's own model."""
    _check_columns(reports)
    draft = _draft(model, constants, list(reports.values()), coupled_rows)
    run = DryRun.of(model, draft)
    for pattern in local:
        if not any(pattern in report.matched for report in reports.values()):
            raise unknown_local(pattern, latent_names(run.sites))
    for client, report in reports.items():
        _check_prior(f"client {client!r}", report, run)
    _check_argument_order(run, reports)
    factors = _common_factors(run, reports)
    return replace(draft, factors=factors, fingerprint=run.fingerprint(factors))


def _draft(
    model: Model, constants: Arguments, reports: list[Report], coupled_rows: bool
) -> Specification:
    """A specification without factors, from the client whose arguments best suit the model."""
    signature = Signature.of(model)
    report = min(
        reports,
        key=lambda r: (
            r.own_model,
            len(signature.missing(r.forms)),
            -len(signature.select(r.forms)),
            -len(made_up.columns_of(r.forms)),
        ),
    )
    dtypes = {r.dtype for r in reports}
    return Specification(
        program=replace(report.program, lenient=any(r.program.lenient for r in reports)),
        forms=made_up.forms_for(without_data(model, constants), report.forms),
        constants=constants,
        shared=report.shared,
        factors=(),
        fingerprint={},
        dtype="float32" if "float32" in dtypes and "float64" not in dtypes else "float64",
        coupled_rows=coupled_rows,
    )


def _check_columns(reports: Mapping[str, Report]) -> None:
    """Refuse differing columns. Only clients in one process could be put in the same order."""
    first: dict[Hashable, tuple[str, ColumnNames]] = {}
    for client, report in reports.items():
        for key, names in made_up.columns_of(report.forms).items():
            # A client's own model may use other columns, but hardly the same in another order.
            for kind in [(key, frozenset(names))] + [key] * (not report.own_model):
                other, expected = first.setdefault(kind, (f"client {client!r}", {key: names}))
                require_same_columns({key: names}, f"client {client!r}", expected, other)


def _check_argument_order(run: DryRun, reports: Mapping[str, Report]) -> None:
    """A model that stacks its ``**columns``, or a dict's values, takes them by position."""
    expected = tuple(run.specification.forms)
    orders = {tuple(report.forms): client for client, report in reports.items()}
    orders = {order: client for order, client in orders.items() if set(order) == set(expected)}
    if len(orders) < 2:
        return
    bound = next(made_up.varied(run.made_up))
    usual = run.fingerprinter.observed(bound, seed=0)
    for order, client in orders.items():
        reordered = replace(bound, arguments={key: bound.arguments[key] for key in order})
        own = run.fingerprinter.observed(reordered, seed=0)
        if not all(agree(own.get(name), values) for name, values in usual.items()):
            raise DataError(
                f"The model depends on the order of its arguments, which is {list(order)} on "
                f"client {client!r} and {list(expected)} on another. Take them by name."
            )


def _check_prior(owner: str, report: Report, run: DryRun) -> None:
    check_shapes(report.shared, run.specification.shared, owner, "the server")
    for name, values in run.fingerprinter.prior.items():
        if not agree(report.prior[name], values):
            raise _other_prior(f"Shared site {name!r}", owner)


def _common_factors(run: DryRun, reports: Mapping[str, Report]) -> tuple[str, ...]:
    """The terms that the server and every client that has them find alike and free of data."""
    offered = any(v is not None for report in reports.values() for v in report.factors.values())
    if not offered and not all(report.own_model for report in reports.values()):
        return ()
    common = []
    for name, values in run.data_free.items():
        holders = {client: r for client, r in reports.items() if name in r.factors}
        others = [c for c, report in holders.items() if not agree(report.factors[name], values)]
        if not others:
            common.append(name)
        # If just one client agrees, the server's model may hold that client's data in a closure.
        # If several do, the term is a prior, and a client that differs has the wrong one.
        elif len(holders) - len(others) > 1 and reports[others[0]].own_model:
            raise _other_prior(
                f"Site {name!r} depends on no argument, and", f"client {others[0]!r}"
            )
    return tuple(common)


def _other_prior(subject: str, owner: str) -> ModelError:
    return ModelError(
        f"{subject} has another prior on {owner} than on the server. Every model needs the same "
        "prior, set only by `constants`, and should take its data as arguments."
    )
