"""A census of clients that are at hand, as a study's sites would take it."""

from pyrofed.disclosure.census import Questionnaire
from pyrofed.disclosure.naming import names_of
from pyrofed.disclosure.row_terms import RowTerms
from pyrofed.federation.plan import Plan
from pyrofed.io.records import sum_trees
from pyrofed.methods.bayes_admm.settings import BayesADMM
from pyrofed.model.inputs.clients import bind_clients
from pyrofed.model.runs.scope import isolated
from pyrofed.model.validation.checked_clients import check_clients


def rare_names(model, clients, local=(), min_cell=5, constants=None):
    """For each client, the columns that it would name. None if no cell is rare."""
    with isolated(0):
        plan = Plan.checked(BayesADMM(), local, constants, 0, False)
        bounds = bind_clients(model, clients, plan.constants)
        checked = check_clients(list(bounds.values()), plan.set_up.program, False)
        reports = dict(zip(bounds, checked.reports, strict=True))
        questions = Questionnaire.of(checked.reports, plan.server(model, reports).prior)
        sites = [RowTerms.of(bounds[name], reports[name]) for name in bounds]
        cells = questions.rare_cells(sum_trees(map(questions.answer, sites)), min_cell)
        return [names_of(cells, site)[0] for site in sites] if cells else None
