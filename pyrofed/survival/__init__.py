"""Times to an event: likelihoods for models, and curves from counts or from a posterior."""

from pyrofed.survival.baseline import SmoothBaseline
from pyrofed.survival.cox import PartialLikelihood

__all__ = ["PartialLikelihood", "SmoothBaseline"]
