"""The length of run that ends at a given loss, from few runs of other lengths."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

PER_DOUBLING = 3  # lengths on the grid; between two of them, loss is taken as linear in log length
LONGEST_JUMP = 3


class Crossing(NamedTuple):
    """Where the loss meets the target, and its fall there for each e-fold of the length."""

    steps: float
    slope: float


def grid(steps: int, limit: int) -> list[int]:
    """The lengths that runs may have. They are few, so that runs are used again.

    >>> grid(16, 35)
    [1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 25, 32, 35]
    """
    powers = range(-PER_DOUBLING * steps.bit_length(), PER_DOUBLING * limit.bit_length())
    return sorted({min(max(round(steps * 2 ** (k / PER_DOUBLING)), 1), limit) for k in powers})


def crossing(
    loss_at: Callable[[int], float],
    known: Mapping[int, float],
    target: float,
    lengths: list[int],
    first: float,
    rough: bool = False,
) -> Crossing | None:
    """The shortest length whose loss is `target`, or None if the longest of `lengths` falls short.

    It starts at `first`, and goes on by secants until two neighbours in `lengths` lie either side
    of the target, or with `rough` any two lengths.

    >>> found = crossing(lambda n: 9 - math.log(n), {}, 9 - math.log(37), grid(100, 300), 80)
    >>> round(found.steps, 6), round(found.slope, 6)
    (37.0, 1.0)
    """
    losses = dict(known)
    guess, low, high = first, 0, len(lengths) - 1
    while True:
        length = min(lengths[low : high + 1], key=lambda n: abs(math.log(n / guess)))
        if length not in losses:
            losses[length] = loss_at(length)
        tried = sorted(losses)
        enough = next((n for n in tried if losses[n] <= target), None)
        if enough is None:
            if tried[-1] == lengths[-1]:
                return None
            pair, low = tried[-2:], lengths.index(tried[-1]) + 1
            high, fallback = low + LONGEST_JUMP - 1, lengths[-1]
        elif enough == tried[0]:
            if enough == lengths[0]:
                return Crossing(enough, math.nan)
            pair, high = tried[:2], lengths.index(enough) - 1
            low, fallback = max(0, high - LONGEST_JUMP + 1), lengths[0]
        else:
            pair, fallback = [tried[tried.index(enough) - 1], enough], enough
            low, high = lengths.index(pair[0]) + 1, lengths.index(enough) - 1
            if rough or low > high:
                return _secant(pair, losses, target) or Crossing(enough, math.nan)
        line = _secant(pair, losses, target)
        guess = line.steps if line else fallback


def _secant(pair: list[int], losses: Mapping[int, float], target: float) -> Crossing | None:
    short, long = pair[0], pair[-1]
    if not 0 < (fall := losses[short] - losses[long]) < math.inf:
        return None
    slope = fall / math.log(long / short)
    return Crossing(long * math.exp(min(max((losses[long] - target) / slope, -50), 50)), slope)
