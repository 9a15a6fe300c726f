"""Every method. Whoever decodes a plan, a message or a state needs all their records declared."""

from pyrofed.methods.baselines.admm import ADMM
from pyrofed.methods.baselines.averaging import FedAvg, FedDyn, FedProx
from pyrofed.methods.baselines.fedlap import FedLap, FedLapCov
from pyrofed.methods.bayes_admm.settings import PVI, BayesADMM, BregmanADMM
from pyrofed.methods.fedcef.settings import FedCanon, FedCEF, FedDA, UncompressedFedCEF
from pyrofed.methods.ivon_admm.ivon_admm import IVONADMM

METHODS: tuple[type, ...] = (
    *(BayesADMM, ADMM, BregmanADMM, PVI),
    *(IVONADMM, FedAvg, FedProx, FedDyn, FedLap, FedLapCov),
    *(FedCEF, UncompressedFedCEF, FedDA, FedCanon),
)
