"""Plots of results. Each draws on the matplotlib axes given, or on new ones, and returns them."""

from pyrofed.plots.intervals import forest, site_effects
from pyrofed.plots.paths import coefficient_paths, cross_validation
from pyrofed.plots.predictions import calibration, curve, predictive_band
from pyrofed.plots.rounds import convergence, progress, traffic

__all__ = [
    "calibration",
    "coefficient_paths",
    "convergence",
    "cross_validation",
    "curve",
    "forest",
    "predictive_band",
    "progress",
    "site_effects",
    "traffic",
]
