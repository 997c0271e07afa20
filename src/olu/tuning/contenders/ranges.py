"""The range of a setting, and the ranges that settings get by their names."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal

_SCALES = {
    "linear": (lambda x, high: x, lambda y, high: y),
    "log": (lambda x, high: math.log(x), lambda y, high: math.exp(y)),
    "discount": (lambda x, high: -math.log1p(-x), lambda y, high: -math.expm1(-y)),
    # Logarithmic over the top two decades, and linear from there to 0.
    "decay": (
        lambda x, high: math.log1p(100 * x / high),
        lambda y, high: math.expm1(y) * high / 100,
    ),
}


@dataclass(frozen=True)
class Range:
    """The values that a search may give one setting, and the scale on which it spreads them.

    A "discount" is spread evenly in `log(1 - x)`, and a "decay" in `log(1 + 100 x / high)`. With no
    scale, betas and their kin are discounts, a positive range is "log", a weight decay from 0 is a
    "decay", and the rest are "linear".

    >>> Range(0.9, 0.999, "discount").at(0.5), Range(1e-4, 1.0, "log").position(0.1)
    (0.99, 0.75)
    """

    low: float
    high: float
    scale: Literal["linear", "log", "discount", "decay"] | None = None

    def __post_init__(self) -> None:
        if not -math.inf < self.low < self.high < math.inf:
            raise ValueError(f"a range needs finite ends with low < high, not {self}")
        if self.scale not in (None, *_SCALES):
            raise ValueError(f"a scale is one of {', '.join(_SCALES)}, not {self.scale!r}")
        outside = {"log": self.low <= 0, "discount": self.high >= 1, "decay": self.low < 0}
        if outside.get(self.scale or ""):
            raise ValueError(f"{self} reaches outside its scale")

    def for_setting(self, name: str) -> "Range":
        """This range, with the scale that the setting's name calls for unless it has one."""
        if self.scale:
            return self
        if _DISCOUNT.fullmatch(name) and self.low >= 0 and self.high < 1:
            return Range(self.low, self.high, "discount")
        if self.low == 0 and name.endswith("weight_decay"):
            return Range(self.low, self.high, "decay")
        return Range(self.low, self.high, "log" if self.low > 0 else "linear")

    def clip(self, value: float) -> float:
        return float(min(max(value, self.low), self.high))

    def position(self, value: float) -> float:
        """Where a value lies, from 0 at `low` to 1 at `high`."""
        forward, _ = _SCALES[self.scale or "linear"]
        low, here, high = (forward(x, self.high) for x in (self.low, self.clip(value), self.high))
        return round((here - low) / (high - low), 12)

    def at(self, position: float) -> float:
        """The value at a position, rounded so that what is printed is what ran."""
        forward, back = _SCALES[self.scale or "linear"]
        low, high = forward(self.low, self.high), forward(self.high, self.high)
        value = back(low + position * (high - low), self.high)
        if self.scale == "discount":
            return self.clip(round(1 - rounded(1 - value), 12))
        return self.clip(rounded(value))


_DISCOUNT = re.compile(r"(.*[._])?(betas?\d?|b\d|momentum|rho|alpha)(\[\d+\])?")
_OF_SQUARES = re.compile(r".*(beta[2-9]|b[2-9]|rho|alpha|\[[1-9]\])")

RATES = Range(1e-12, 1e8, "log")
MOMENTUM = Range(0.1, 0.99, "discount")
MEMORY = Range(0.6, 0.9995, "discount")
ANY_DECAY = Range(0.0, 1e12, "decay")  # the search narrows it once it knows the rate


def usual_range(name: str, default: Any) -> Range | None:
    """The range of a setting that comes with none. None leaves it at its default.

    >>> usual_range("betas[1]", 0.95) is MEMORY, usual_range("alpha", 5.0), usual_range("eps", 0.1)
    (True, None, None)
    """
    if name == "lr":
        return RATES
    if isinstance(default, bool) or not isinstance(default, int | float):
        return None
    if name == "weight_decay":
        return ANY_DECAY
    if _DISCOUNT.fullmatch(name) and 0 <= default <= 1:
        return MEMORY if _OF_SQUARES.fullmatch(name) or 0.98 < default < 1 else MOMENTUM
    return None


def rounded(value: float) -> float:
    """To three significant digits."""
    return float(f"{value:.3g}")
