"""Discounted sums, norms and maxima down the rounds of (T, d) arrays."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from olu.kernels.cpu.cache import njit

_TINY = sys.float_info.min
_FOLD = 64
_ONE, _ZERO = np.ones((1, 1)), np.zeros((1, 1))


def compiled(function: Callable) -> Any:
    """Compile a loop when it is first called."""
    return njit(function, nogil=True)


def charge(
    losses: np.ndarray,
    updates: np.ndarray = _ONE,
    comparators: np.ndarray = _ZERO,
    beta: float = 1.0,
    running: bool = False,
) -> np.ndarray:
    """`sum_t beta^(T-t) losses[t] (updates[t] - comparators[t])` in float64, for each column.

    `updates` and `comparators` may have one row, which then serves every round. With `running`,
    the result has a row for each T.
    """
    rounds, width = losses.shape
    updates, comparators = (
        rows if rows.shape[1] == width else np.repeat(rows, width, axis=1)
        for rows in (updates, comparators)
    )
    if beta == 1 and not running and width < 8 and rounds >= _FOLD**2:
        return _fold(losses, updates, comparators)
    history = np.empty((rounds if running else 0, width))
    totals = _charge(losses, updates, comparators, float(beta), history)
    return history if running else totals


def _fold(losses: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """An undiscounted sum in any order: a narrow array is laid out wide, to fill the vectors."""
    rounds, width = losses.shape
    whole, arrays = rounds - rounds % _FOLD, (losses, *others)
    v, own, other = (
        a[:whole].reshape(-1, _FOLD * width) if len(a) > 1 else np.tile(a, _FOLD) for a in arrays
    )
    lanes = charge(v, own, other).reshape(_FOLD, width)
    v, own, other = (a[whole:] if len(a) > 1 else a for a in arrays)
    return charge(lanes) + charge(v, own, other)


def discounted_sums(values: np.ndarray, beta: float = 1.0) -> np.ndarray:
    """Row t is `sum_(s<=t) beta^(t-s) values[s]`."""
    return charge(values, beta=beta, running=True)


@compiled
def _charge(
    losses: np.ndarray, updates: np.ndarray, others: np.ndarray, beta: float, history: np.ndarray
) -> np.ndarray:
    rounds, width = losses.shape
    totals, errors = np.zeros(width), np.zeros(width)
    for t in range(rounds):
        own, other = min(t, len(updates) - 1), min(t, len(others) - 1)
        for j in range(width):
            term = losses[t, j] * (np.float64(updates[own, j]) - others[other, j])
            total, error = totals[j], errors[j]
            if beta != 1.0:
                faded = _flush(beta * total)
                # Both differences are exact from 1/2 up, so this is what the product rounded away.
                lost = (total - faded) - (1.0 - beta) * total if beta >= 0.5 else 0.0
                total, error = faded, _flush(beta * error + lost)
            # Knuth's two-sum keeps what each addition rounds away.
            totals[j] = new = total + term
            added = new - total
            errors[j] = error + ((total - (new - added)) + (term - added))
        if len(history):
            for j in range(width):
                history[t, j] = totals[j] + errors[j]
    return totals + errors


@compiled
def discounted_sizes(losses: np.ndarray, beta: float) -> tuple[np.ndarray, np.ndarray]:
    """Row t of each is the 2-norm, and the largest size, of `beta^(t-s) losses[s]` over s <= t."""
    norms, peaks = np.abs(losses), np.abs(losses)
    for t in range(1, len(losses)):
        for j in range(losses.shape[1]):
            old, new = _flush(beta * norms[t - 1, j]), norms[t, j]
            safe = 1e-150 < old + new < 1e150  # Elsewhere the squares leave the range of a float.
            norms[t, j] = math.sqrt(old * old + new * new) if safe else math.hypot(old, new)
            peaks[t, j] = max(_flush(beta * peaks[t - 1, j]), new)
    return norms, peaks


@numba.njit(inline="always")
def _flush(x: float) -> float:
    """A fading value would otherwise stay subnormal for ever, which is slow."""
    return 0.0 if abs(x) < _TINY else x
