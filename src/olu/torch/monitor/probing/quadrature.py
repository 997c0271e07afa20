"""Integrate a slope along a line, where the true integral is known but not its parts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Point(NamedTuple):
    """The loss at a fraction of the way, and each parameter's part of its slope."""

    fraction: float
    loss: float
    slopes: np.ndarray
    noise: float  # how far rounding may have moved the loss


class Integral(NamedTuple):
    shares: np.ndarray
    change: float
    loss: float  # at the end
    evaluations: int


class _Panel(NamedTuple):
    left: Point
    middle: Point
    right: Point

    @property
    def shares(self) -> np.ndarray:
        left, middle, right = self
        return (
            (left.slopes + 4 * middle.slopes + right.slopes) * (right.fraction - left.fraction) / 6
        )

    @property
    def error(self) -> float:
        return self.right.loss - self.left.loss - float(self.shares.sum())


@np.errstate(invalid="ignore", over="ignore")
def integrate(evaluate: Callable[[float], Point], tolerance: float, most: int) -> Integral:
    """Simpson's rule. The losses give each panel's error, and the worst panel is halved until the
    total is within `tolerance` of the true change, or there have been `most` evaluations.

    >>> def cubic(s):
    ...     return Point(s, s**3, np.array([3 * s**2]), 0.0)
    >>> integrate(cubic, 0.01, 9)
    Integral(shares=array([1.]), change=1.0, loss=1.0, evaluations=3)
    """
    end, start = evaluate(1.0), evaluate(0.0)
    panels, change = [_Panel(start, evaluate(0.5), end)], end.loss - start.loss
    allowed = max(tolerance * abs(change), start.noise + end.noise)
    # A NaN fails the comparison, so a run that has diverged is not refined.
    while 2 * len(panels) + 3 <= most and allowed < abs(sum(p.error for p in panels)) < np.inf:
        worst = max(range(len(panels)), key=lambda at: abs(panels[at].error))
        left, middle, right = panels.pop(worst)
        for a, b in ((left, middle), (middle, right)):
            panels.append(_Panel(a, evaluate((a.fraction + b.fraction) / 2), b))
    shares = np.sum([panel.shares for panel in panels], axis=0)
    return Integral(shares, change, end.loss, 2 * len(panels) + 1)
