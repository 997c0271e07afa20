"""Pure per-coordinate rules, one family a file."""

from olu.learners.auto import AutoFTRL
from olu.learners.base import Learner
from olu.learners.descent import OGD, SGD
from olu.learners.dynamic import Ader, ParameterFree
from olu.learners.ftrl import AdaGrad, Adam, BetaFTRL, ScaleFreeFTRL
from olu.learners.haar import HaarOLR
from olu.learners.leader import Lion, Signum
from olu.learners.memoryless import AdaDelta, RMSProp
from olu.learners.stride import Stride

__all__ = [
    "OGD",
    "SGD",
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "Ader",
    "AutoFTRL",
    "BetaFTRL",
    "HaarOLR",
    "Learner",
    "Lion",
    "ParameterFree",
    "RMSProp",
    "ScaleFreeFTRL",
    "Signum",
    "Stride",
]
