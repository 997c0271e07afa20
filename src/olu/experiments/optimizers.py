"""The optimizers that `olu train` knows by name."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import olu
from olu import learners

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer


class Choice(NamedTuple):
    """A learner, and its best learning rate on the default text."""

    learner: learners.Learner
    lr: float


# `benchmarks/tune_train.py` finds the rates. With an eps, rarely seen characters come to rest.
LEARNERS = {
    "adam": Choice(learners.Adam(), 0.002),
    "beta-ftrl": Choice(learners.BetaFTRL(beta=0.8, eps=1e-8), 0.001),
    "scale-free-ftrl": Choice(learners.ScaleFreeFTRL(), 0.00025),
    "ada-grad": Choice(learners.AdaGrad(eps=1e-8), 0.032),
    "sgd": Choice(learners.SGD(), 0.5),
    "ogd": Choice(learners.OGD(beta=0.9), 0.25),
    "rms-prop": Choice(learners.RMSProp(), 0.002),
    "ada-delta": Choice(learners.AdaDelta(), 2.0),
    "signum": Choice(learners.Signum(), 0.001),
    "lion": Choice(learners.Lion(), 0.001),
    "ader": Choice(learners.Ader(), 0.004),
    "parameter-free": Choice(learners.ParameterFree(), 0.064),
    "haar-olr": Choice(learners.HaarOLR(), 0.512),
    "auto-ftrl": Choice(learners.AutoFTRL(), 0.001),
    "stride": Choice(learners.Stride(), 0.0025),
}
NAMES = ("torch-adamw", "adamw", *LEARNERS)
DEFAULT_NAMES = ("torch-adamw", "adamw", "beta-ftrl")


def canonical(name: str) -> str:
    """The name in `NAMES`, whatever its case and hyphens.

    >>> canonical("AdaGrad"), canonical("beta_ftrl")
    ('ada-grad', 'beta-ftrl')
    """
    for known in NAMES:
        if known.replace("-", "") == name.lower().replace("-", "").replace("_", ""):
            return known
    raise ValueError(f"unknown optimizer {name!r}: choose from {', '.join(NAMES)}")


def default_lr(name: str) -> float:
    """The learning rate of a named optimizer."""
    return LEARNERS["adam" if name.endswith("adamw") else name].lr


def factory(name: str, lr: float, state: str = "full") -> "Callable[[nn.Module], Optimizer]":
    """What builds a named optimizer for a model. None decays weights, so that they compare."""
    if not 0 <= lr < math.inf:
        raise ValueError(f"the learning rate must be finite and at least 0, not {lr}")

    def make(model: "nn.Module") -> "Optimizer":
        import torch

        params = model.named_parameters()
        if name == "torch-adamw":
            return torch.optim.AdamW(params, lr, weight_decay=0.0)
        if name == "adamw":
            return olu.torch.AdamW(params, lr, weight_decay=0.0, state=state)
        return olu.torch.OLU(params, LEARNERS[name].learner, lr, state=state)

    return make
