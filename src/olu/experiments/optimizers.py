"""The optimizers that the commands know by name, and those in a user's file."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import olu
from olu import learners
from olu.errors import one_line
from olu.experiments import user_files

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer


class Choice(NamedTuple):
    """A learner, and a learning rate near its best on the default text."""

    learner: learners.Learner
    lr: float


# `benchmarks/tune_train.py` checks the rates. With an eps, rarely seen characters come to rest.
LEARNERS = {
    "adam": Choice(learners.Adam(), 0.002),
    "beta-ftrl": Choice(learners.BetaFTRL(beta=0.8, eps=1e-8), 0.001),
    "scale-free-ftrl": Choice(learners.ScaleFreeFTRL(), 0.00025),
    "ada-grad": Choice(learners.AdaGrad(eps=1e-8), 0.032),
    "sgd": Choice(learners.SGD(), 0.5),
    "ogd": Choice(learners.OGD(beta=0.9), 0.09),
    "rms-prop": Choice(learners.RMSProp(), 0.002),
    "ada-delta": Choice(learners.AdaDelta(), 2.0),
    "signum": Choice(learners.Signum(), 0.001),
    "lion": Choice(learners.Lion(), 0.001),
    "ader": Choice(learners.Ader(), 0.0011),
    "parameter-free": Choice(learners.ParameterFree(), 0.36),
    "haar-olr": Choice(learners.HaarOLR(), 0.512),
    "auto-ftrl": Choice(learners.AutoFTRL(), 0.001),
    "stride": Choice(learners.Stride(), 0.0025),
}
NAMES = ("torch-adamw", "adamw", *LEARNERS)
DEFAULT_NAMES = ("torch-adamw", "adamw", "beta-ftrl")
UNTUNED_LR = 0.001  # for a user's learner


def canonical(name: str) -> str:
    """The name in `NAMES`, whatever its case and hyphens. `my_rules.py:Mine` stays as it is.

    >>> canonical("AdaGrad"), canonical("beta_ftrl")
    ('ada-grad', 'beta-ftrl')
    """
    if user_files.is_reference(name):
        return name
    for known in NAMES:
        if known.replace("-", "") == name.lower().replace("-", "").replace("_", ""):
            return known
    raise ValueError(f"unknown optimizer {name!r}: choose from {', '.join(NAMES)}, or FILE.py:NAME")


def choice(name: str) -> Choice:
    """The learner of a named optimizer, and its learning rate."""
    if not user_files.is_reference(name):
        return LEARNERS["adam" if name.endswith("adamw") else name]
    _, found = user_files.find(name)
    try:
        is_class = isinstance(found, type) and issubclass(found, learners.Learner)
        if not isinstance(learner := found() if is_class else found, learners.Learner):
            raise TypeError("it is not an olu.Learner")
        import torch

        olu.torch.OLU([torch.zeros(2, 2)], learner, UNTUNED_LR)  # a faulty rule fails here
    except Exception as error:
        raise ValueError(f"cannot use {name}: {one_line(error)}") from None
    return Choice(learner, UNTUNED_LR)


def to_compare(text: str) -> tuple[str, Any]:
    """A named optimizer's short name, and what `olu.compare` takes for it."""
    import torch

    if user_files.is_reference(name := canonical(text)):
        return user_files.find(name)
    classes = {"torch-adamw": torch.optim.AdamW, "adamw": olu.torch.AdamW}
    return name, classes.get(name) or LEARNERS[name].learner


def default_lr(name: str) -> float:
    """The learning rate of a named optimizer."""
    return choice(name).lr


def factory(name: str, lr: float, state: str = "full") -> "Callable[[nn.Module], Optimizer]":
    """What builds a named optimizer for a model. None decays weights, so that they compare."""
    if not 0 <= lr < math.inf:
        raise ValueError(f"the learning rate must be finite and at least 0, not {lr}")
    learner = choice(name).learner

    def make(model: "nn.Module") -> "Optimizer":
        import torch

        params = model.named_parameters()
        if name == "torch-adamw":
            return torch.optim.AdamW(params, lr, weight_decay=0.0)
        if name == "adamw":
            return olu.torch.AdamW(params, lr, weight_decay=0.0, state=state)
        return olu.torch.OLU(params, learner, lr, state=state)

    return make
