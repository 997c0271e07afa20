"""The options of a step. This one declaration gives the signatures, defaults, checks and keys."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from olu.learners.base import require
from olu.step.formats import FORMATS

Check = Callable[[str, Any], Any]
"""Takes a name and a plain value. Returns what the stages get, or raises.

A float reaches them at run time. Any other value is fixed, and has its own kernels.
"""


def number(low: float, high: float = math.inf, ends: str = "[)") -> Check:
    def check(name: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, float | int):
            raise TypeError(f"{name} must be a number, not {value!r}")
        require(name, value, low, high, ends)
        return float(value)

    return check


def _optional(check: Check, otherwise: float | None = None) -> Check:
    return lambda name, value: otherwise if value is None else check(name, value)


def _one_of(*allowed: str) -> Check:
    def check(name: str, value: Any) -> str:
        if value not in allowed:
            choices = ", ".join(map(repr, allowed))
            raise ValueError(f"{name} must be one of {choices}, not {value!r}")
        return value

    return check


def _seed(name: str, value: Any) -> float:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {value!r}")
    return float(value % (2**31 - 1))


def _option(default: Any, check: Check, *, in_torch: bool = False) -> Any:
    return dataclasses.field(default=default, metadata={"check": check, "in torch": in_torch})


@dataclass(frozen=True)
class Options:
    """The keys of every parameter group, besides the learner's fields. `OLU` says what they do."""

    # Schedules end a little under 0: OneCycleLR's does.
    lr: float = _option(0.0, number(-math.inf, ends="()"), in_torch=True)
    weight_decay: float = _option(0.0, number(0), in_torch=True)
    decoupled_weight_decay: bool = _option(True, lambda _, value: bool(value), in_torch=True)
    maximize: bool = _option(False, lambda _, value: float(bool(value)), in_torch=True)
    max_grad_norm: float | None = _option(None, _optional(number(0, ends="(]"), math.inf))
    query: str = _option("end", _one_of("end", "uniform", "exponential"))
    ema: float | None = _option(None, _optional(number(0, 1)))
    state: str = _option("full", _one_of(*FORMATS))
    seed: int = _option(0, _seed)
    rounding: str = _option("stochastic", _one_of("stochastic", "nearest"))
    lr_factor: float = dataclasses.field(default=1.0, metadata={"check": number(0)})
    products: str = dataclasses.field(
        default="fastest", metadata={"check": _one_of("fastest", "bfloat16", "float32")}
    )

    def floats(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if type(value) is float}

    def replace_floats(self, by: Callable[[str], Any]) -> "Options":
        return dataclasses.replace(self, **{name: by(name) for name in self.floats()})


DECLARED = {field.name: field for field in dataclasses.fields(Options)}
FIELDS = {name: field for name, field in DECLARED.items() if "in torch" in field.metadata}
"""The keys of every group. The other options are keys only where they were given."""
OURS = tuple(name for name, field in FIELDS.items() if not field.metadata["in torch"])
"""The options that torch's optimizers lack."""


def checked(values: Mapping[str, Any]) -> Options:
    """The options with these values, as the stages take them."""
    return Options(**{k: DECLARED[k].metadata["check"](k, value) for k, value in values.items()})
