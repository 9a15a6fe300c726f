"""Other methods, for comparison. They take the same call and give the same kinds of result."""

from pyrofed.methods.bayes_admm import PVI, BregmanADMM
from pyrofed.methods.classical import ADMM

__all__ = ["ADMM", "PVI", "BregmanADMM"]
