"""Pure rules, one family a file."""

from olu.learners.auto import AutoFTRL
from olu.learners.base import Learner, MatrixLearner
from olu.learners.descent import OGD, SGD
from olu.learners.dynamic import Ader, ParameterFree
from olu.learners.ftrl import AdaGrad, Adam, BetaFTRL, ScaleFreeFTRL
from olu.learners.haar import HaarOLR
from olu.learners.leader import Lion, Signum
from olu.learners.matrices.adafactor import Adafactor
from olu.learners.matrices.ftrl import MatrixFTRL, OneSidedFTRL
from olu.learners.matrices.muon import Muon
from olu.learners.matrices.soap import SOAP
from olu.learners.memoryless import AdaDelta, RMSProp
from olu.learners.stride import Stride
from olu.learners.tensors.lamb import LAMB
from olu.learners.tensors.prodigy import Prodigy
from olu.learners.tensors.schedule_free import ScheduleFree

__all__ = [
    "LAMB",
    "OGD",
    "SGD",
    "SOAP",
    "AdaDelta",
    "AdaGrad",
    "Adafactor",
    "Adam",
    "Ader",
    "AutoFTRL",
    "BetaFTRL",
    "HaarOLR",
    "Learner",
    "Lion",
    "MatrixFTRL",
    "MatrixLearner",
    "Muon",
    "OneSidedFTRL",
    "ParameterFree",
    "Prodigy",
    "RMSProp",
    "ScaleFreeFTRL",
    "ScheduleFree",
    "Signum",
    "Stride",
]
