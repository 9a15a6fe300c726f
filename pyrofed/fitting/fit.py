"""`fit`: its arguments, and which process does what."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict, Unpack, overload

import torch

from pyrofed.errors import require, require_count
from pyrofed.federation.clients import Clients
from pyrofed.federation.groups import Groups
from pyrofed.federation.plan import Plan
from pyrofed.federation.ranks import Ranks
from pyrofed.federation.spread import Share, Spread
from pyrofed.fitting.ending import Ending, conclude
from pyrofed.fitting.run import Run
from pyrofed.fitting.study_fit import fit_study
from pyrofed.formulas.model import Formula
from pyrofed.io.atomic import FilePath
from pyrofed.methods.bayes_admm.settings import BayesADMM
from pyrofed.methods.ivon_admm.ivon_admm import IVONADMM
from pyrofed.methods.stages import Method
from pyrofed.model.inputs.data import Arguments, Model
from pyrofed.model.inputs.roster import Roster
from pyrofed.model.priors.prior import Prior, check_constants
from pyrofed.model.runs.scope import isolated
from pyrofed.results.estimate import Estimate
from pyrofed.results.fit_record import FitRecord
from pyrofed.results.posterior import Posterior, result_of
from pyrofed.study.coordinator.study import Study


class _Options(TypedDict, total=False):
    local: Iterable[str] | str
    constants: Mapping[str, Any] | None
    rounds: int | None
    seed: int
    progress: bool
    device: torch.device | str | None
    checkpoint: FilePath | None
    callback: Callable[[Any], Any] | None
    coupled_rows: bool
    distributed: bool


# So that an editor knows the usual result, and can complete its methods.
@overload
def fit(
    model: Model, clients: Any, *, method: BayesADMM | IVONADMM = ..., **options: Unpack[_Options]
) -> Posterior: ...
@overload
def fit(model: Model, clients: Any, *, method: Method, **options: Unpack[_Options]) -> Any: ...
def fit(
    model: Model,
    clients: Any,
    *,
    method: Method = BayesADMM(),  # noqa: B008 (settings are immutable)
    local: Iterable[str] | str = (),
    constants: Mapping[str, Any] | None = None,
    rounds: int | None = None,
    seed: int = 0,
    progress: bool = True,
    device: torch.device | str | None = None,
    checkpoint: FilePath | None = None,
    callback: Callable[[Any], Any] | None = None,
    coupled_rows: bool = False,
    distributed: bool = True,
) -> Any:
    """Fit a Pyro model to all clients' data, without pooling it.

    Args:
        model: An ordinary Pyro model of one client's data, or a `formula`.
        clients: A mapping from name to data, a sequence, or a pandas ``groupby``. Data is a
            mapping of the model's keyword arguments, a tuple of positional ones, a DataFrame
            whose columns carry the arguments' names, a function that loads one of those, or a
            `Client`. Or a `Study`, whose invitations then fix the method and the other terms.
        method: `BayesADMM`, `IVONADMM`, `FedCEF`, or one of `pyrofed.baselines`.
        local: The latent sites of which each client has its own copy, as names or patterns
            such as ``"state_*"``. All others are shared, and their prior counts once.
        constants: Public arguments of the model, the same for every client.
        rounds: A budget for the method's rounds. None runs to convergence.
        seed: The same seed gives the same result.
        progress: Whether to show a progress bar.
        device: Where to compute.
        checkpoint: A file to which each exchange is written, and from which a fit resumes.
        callback: Called after each round with the result so far. If it returns a mapping of
            numbers, they join that round's row of the history.
        coupled_rows: Allow a model in which a row's likelihood depends on the client's other rows.
        distributed: Whether, under ``torchrun``, the ranks share the clients. Every rank then
            makes the same call and gets the result; only rank 0 shows progress, calls
            ``callback`` and writes ``checkpoint``.

    Returns:
        A `Posterior`, or an `Estimate` for a method that finds one point. After Ctrl-C it is
        the work so far.

    Raises:
        DataError: A client's data does not fit the model.
        ModelError: The model cannot be fitted across clients as it is written.
        ConvergenceError: There was no budget of rounds, and the fit could not converge.
        StudyError: A site of a study declined, failed or is still awaited.
        RankError: Another rank failed with an error that is not pyrofed's, or was lost.
    """
    ranks = Ranks.launched() if distributed and not isinstance(clients, Study) else None
    with ranks.together() if ranks else nullcontext():
        require(callable(model), f"`model` must be callable, not a {type(model).__name__}.")
        require(isinstance(seed, int), f"`seed` must be an integer, not {seed!r}.")
        if rounds is not None:
            require_count("rounds", rounds)
        if isinstance(model, Formula):
            model, clients = _completed(model, clients, is_spread=ranks is not None)
            local = [
                *dict.fromkeys([*([local] if isinstance(local, str) else local), *model.local])
            ]
            coupled_rows = coupled_rows or model.coupled_rows
        if isinstance(clients, Study):
            require(checkpoint is None, "A study keeps its own checkpoint: leave that out.")
            with isolated(seed):
                plan = Plan.checked(method, local, constants, seed, coupled_rows)
            return conclude(*fit_study(model, clients, plan, rounds, device, progress, callback))
        roster = Roster(clients)
        scope = partial(isolated, seed, ranks.device(device) if ranks else device)
        with scope():
            plan = Plan.checked(method, local, constants, seed, coupled_rows)
            check_constants([model, *roster.own_models], plan.constants)
            loaders = roster.loaders(model, plan.constants)

            def reach(names: list[str]) -> Clients:
                return Groups({name: loaders[name] for name in names}, method)

            share = ranks and Share(ranks, list(loaders), reach, replace(plan, constants={}))
            if share and not share.ranks.leads:
                return conclude(*_follow(share, model, plan))
            reached = Spread(share, roster.weights()) if share else reach(list(loaders))
        result, ending = Run(model, reached, plan, scope, checkpoint).finish(
            rounds, progress, callback
        )
        if ranks:
            # The constants may hold any object, and every rank has them.
            ranks.end((_with_constants(result._record, {}), ending))
    return conclude(result, ending)


def _completed(model: Formula, clients: Any, is_spread: bool) -> tuple[Formula, Any]:
    """A formula with all its levels and scales, and the clients to fit it to."""
    if isinstance(clients, Study):
        return model.for_clients(clients), clients
    # A rank need not load the others' clients if there is nothing to learn or to count.
    if is_spread and model.lacking is None and model.missing == "refuse":
        return model, clients
    return model.meet(Roster(clients))


def _follow(share: Share, model: Model, plan: Plan) -> tuple[Posterior | Estimate, Ending]:
    """Serve the leading rank, and then take its result."""
    fitted, ending = share.ranks.serve(share)
    fitted = _with_constants(fitted, plan.constants)
    return result_of(Prior(model, fitted.specification), fitted), ending


def _with_constants(fitted: FitRecord, constants: Arguments) -> FitRecord:
    return replace(fitted, specification=replace(fitted.specification, constants=constants))
