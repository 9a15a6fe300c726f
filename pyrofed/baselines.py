"""Other methods, for comparison. They take the same call and give the same kinds of result."""

from pyrofed.methods.baselines.admm import ADMM
from pyrofed.methods.baselines.averaging import FedAvg, FedDyn, FedProx
from pyrofed.methods.baselines.fedlap import FedLap, FedLapCov
from pyrofed.methods.bayes_admm.settings import PVI, BregmanADMM
from pyrofed.methods.fedcef.settings import FedCanon, FedDA, UncompressedFedCEF

__all__ = [
    "ADMM",
    "PVI",
    "BregmanADMM",
    "FedAvg",
    "FedCanon",
    "FedDA",
    "FedDyn",
    "FedLap",
    "FedLapCov",
    "FedProx",
    "UncompressedFedCEF",
]
