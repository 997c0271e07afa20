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
    """A learner, and settings near its best on the default text."""

    learner: learners.Learner
    lr: float
    weight_decay: float = 0.0


# These three are as `benchmarks/quality.py prose` tuned them, for the lengths in `RACE`.
ADAMW = Choice(learners.Adam((0.742, 0.9985)), 0.00346, 0.198)
MUON = Choice(learners.Muon(0.831, adjust_lr_fn="match_rms_adamw"), 0.018, 0.0342)
MATRIX_FTRL = Choice(learners.MatrixFTRL(0.741), 0.021)
MUONS_REST = 0.984  # Adam's share of its rate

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
    "lamb": Choice(learners.LAMB(), 0.02),
    "prodigy": Choice(learners.Prodigy(), 1.0),
    "schedule-free": Choice(learners.ScheduleFree(), 0.005),
    "adafactor": Choice(learners.Adafactor(), 0.03),
    "soap": Choice(learners.SOAP(), 0.005),
    "one-sided-ftrl": Choice(learners.OneSidedFTRL(), 0.01),
    "muon": MUON,
    "matrix-ftrl": MATRIX_FTRL,
}
NAMES = ("torch-adamw", "adamw", *LEARNERS)
RACE = {"torch-adamw": 300, "muon": 170, "matrix-ftrl": 137}
"""The optimizers of `olu train` when it is given none, with their steps to the same loss."""
STEPS = 1000  # of any other run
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
        return ADAMW if name.endswith("adamw") else LEARNERS[name]
    _, found = user_files.find(name)
    try:
        is_class = isinstance(found, type) and issubclass(found, learners.Learner)
        if not isinstance(learner := found() if is_class else found, learners.Learner):
            raise TypeError("it is not an olu.Learner")
        import torch

        olu.torch.OLU(torch.nn.Linear(2, 2), learner, UNTUNED_LR)  # a faulty rule fails here
    except Exception as error:
        raise ValueError(f"cannot use {name}: {one_line(error)}") from None
    return Choice(learner, UNTUNED_LR)


def to_compare(text: str) -> tuple[str, Any]:
    """A named optimizer's short name, and what `olu.compare` takes for it."""
    import torch

    if user_files.is_reference(name := canonical(text)):
        return user_files.find(name)
    classes = {"torch-adamw": torch.optim.AdamW, "adamw": olu.torch.AdamW}
    classes["matrix-ftrl"] = olu.torch.MatrixFTRL
    return name, classes.get(name) or LEARNERS[name].learner


def default_lr(name: str) -> float:
    """The learning rate of a named optimizer."""
    return choice(name).lr


def factory(name: str, lr: float, state: str = "full") -> "Callable[[nn.Module], Optimizer]":
    """What builds a named optimizer for a model."""
    if not 0 <= lr < math.inf:
        raise ValueError(f"the learning rate must be finite and at least 0, not {lr}")
    learner: Any
    learner, _, decay = choice(name)

    def make(model: "nn.Module") -> "Optimizer":
        import torch

        options: dict[str, Any] = {"weight_decay": decay, "state": state}
        if name == "torch-adamw":
            params = model.named_parameters()
            return torch.optim.AdamW(params, lr, learner.betas, weight_decay=decay, fused=True)
        if name == "adamw":
            return olu.torch.AdamW(model, lr, learner.betas, **options)
        if name == "matrix-ftrl":
            return olu.torch.MatrixFTRL(model, lr, momentum=learner.momentum, **options)
        if name == "muon":
            return muon(model, lr, learner.momentum, **options)
        return olu.torch.OLU(model, learner, lr, **options)

    return make


def muon(
    model: "nn.Module",
    lr: float = 0.004,
    momentum: float = 0.95,
    weight_decay: float = 0.1,
    state: str = "full",
) -> "Optimizer":
    """As Muon's authors advise: on the hidden matrices alone, with AdamW on the rest."""
    hidden = {p: None for p in model.get_submodule("blocks").parameters() if p.ndim == 2}
    others = [p for p in model.parameters() if p not in hidden]
    groups = [
        {"params": list(hidden)},
        {"params": others, "matrix": False, "lr_factor": MUONS_REST},
    ]
    options: dict[str, Any] = {"rest": learners.Adam((momentum, 0.98)), "state": state}
    return olu.torch.Muon(
        groups, lr, weight_decay, momentum, adjust_lr_fn="match_rms_adamw", **options
    )
