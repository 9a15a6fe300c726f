"""The public names. `pyrofed` itself offers them, and imports this on first use."""

from pyrofed import baselines, datasets, partition, plots, survival
from pyrofed.dictionary.coding import MissingValuesWarning
from pyrofed.dictionary.entries import Binary, Labels, Levels, Number
from pyrofed.errors import (
    ApproximationWarning,
    AwaitingSites,
    ConvergenceError,
    ConvergenceWarning,
    DataError,
    FileError,
    MessageError,
    ModelError,
    PyrofedError,
    PyrofedWarning,
    RankError,
    SettingsError,
    SiteError,
    StudyError,
)
from pyrofed.fitting.fit import fit
from pyrofed.fitting.penalty_path import penalty_path
from pyrofed.fitting.run_plan import run_plan
from pyrofed.formulas.model import Formula, formula
from pyrofed.methods.bayes_admm.settings import BayesADMM
from pyrofed.methods.fedcef.compressors import (
    Compressor,
    NoCompression,
    Quantise,
    RandomK,
    Sign,
    TopK,
)
from pyrofed.methods.fedcef.penalties import L1, Box, ElasticNet, GroupLasso, NuclearNorm
from pyrofed.methods.fedcef.settings import FedCEF
from pyrofed.methods.ivon_admm.ivon_admm import IVONADMM
from pyrofed.model.inputs.clients import Client
from pyrofed.model.networks import bayesian
from pyrofed.plans.analysis_plan import AnalysisPlan, read_plan
from pyrofed.plans.findings import Finding, Findings
from pyrofed.reports.page import Page
from pyrofed.reports.site_page import site_report
from pyrofed.reports.study_page import report
from pyrofed.results.checks.comparison import Stack, compare, stack
from pyrofed.results.describing import describe
from pyrofed.results.estimate import Estimate
from pyrofed.results.kaplan_meier import kaplan_meier
from pyrofed.results.penalty_path import PenaltyPath
from pyrofed.results.posterior import Posterior
from pyrofed.results.saved.loading import load
from pyrofed.results.table1.question import table1
from pyrofed.study.coordinator.study import Study
from pyrofed.study.protocol.rules import Rules
from pyrofed.study.site.site import Site
from pyrofed.tables.frames import apply_dictionary

__all__ = [
    "IVONADMM",
    "L1",
    "AnalysisPlan",
    "ApproximationWarning",
    "AwaitingSites",
    "BayesADMM",
    "Binary",
    "Box",
    "Client",
    "Compressor",
    "ConvergenceError",
    "ConvergenceWarning",
    "DataError",
    "ElasticNet",
    "Estimate",
    "FedCEF",
    "FileError",
    "Finding",
    "Findings",
    "Formula",
    "GroupLasso",
    "Labels",
    "Levels",
    "MessageError",
    "MissingValuesWarning",
    "ModelError",
    "NoCompression",
    "NuclearNorm",
    "Number",
    "Page",
    "PenaltyPath",
    "Posterior",
    "PyrofedError",
    "PyrofedWarning",
    "Quantise",
    "RandomK",
    "RankError",
    "Rules",
    "SettingsError",
    "Sign",
    "Site",
    "SiteError",
    "Stack",
    "Study",
    "StudyError",
    "TopK",
    "apply_dictionary",
    "baselines",
    "bayesian",
    "compare",
    "datasets",
    "describe",
    "fit",
    "formula",
    "kaplan_meier",
    "load",
    "partition",
    "penalty_path",
    "plots",
    "read_plan",
    "report",
    "run_plan",
    "site_report",
    "stack",
    "survival",
    "table1",
]
