"""Regret: a learner's total loss, less a comparator's.

`losses` has shape (T, ...) and row t - 1 is v_t. It meets row t - 1 of `updates`, which may also
hold the unplayed Delta_T, as `olu.play` returns it. Results are float64 sums over coordinates.
`per_coordinate=True` keeps the coordinates apart, and `running=True` adds a first axis with the
value after each round.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from olu.analysis import hindsight
from olu.analysis.game import Game, steps
from olu.analysis.recurrences import charge, discounted_sums
from olu.learners.base import require

__all__ = [
    "Curve", "WorstCase", "discounted", "dynamic", "path_length", "spectral", "static",
    "worst_case",
]  # fmt: skip


def static(
    losses: Any, updates: Any, u: Any, *, per_coordinate: bool = False, running: bool = False
) -> Any:
    """`sum_t <v_t, Delta_(t-1) - u>`, for one number `u` or one for each coordinate.

    >>> static([1.0, 2.0], [0.0, -1.0], u=-1.0)
    1.0
    """
    return discounted(losses, updates, u, 1.0, per_coordinate=per_coordinate, running=running)


def dynamic(
    losses: Any,
    updates: Any,
    comparators: Any,
    *,
    per_coordinate: bool = False,
    running: bool = False,
) -> Any:
    """(2.1): `sum_t <v_t, Delta_(t-1) - u_(t-1)>`.

    >>> dynamic([1.0, -2.0], [0.0, -1.0], [-1.0, 1.0], running=True).tolist()
    [1.0, 5.0]
    """
    game = Game(losses, keep_float32=True)
    played, others = game.sequence(updates, "updates"), game.sequence(comparators, "comparators")
    return game.result(charge(game.losses, played, others, 1.0, running), per_coordinate)


def discounted(
    losses: Any,
    updates: Any,
    u: Any,
    beta: float,
    *,
    per_coordinate: bool = False,
    running: bool = False,
) -> Any:
    """Definition 3.6: `sum_t beta^(T-t) <v_t, Delta_(t-1) - u>`, for beta in (0, 1].

    >>> discounted([1.0, 2.0], [0.0, -1.0], u=-1.0, beta=0.5)
    0.5
    """
    require("beta", beta, 0, 1, "(]")
    game = Game(losses, keep_float32=True)
    played, point = game.sequence(updates, "updates"), game.point(u, "u")
    return game.result(charge(game.losses, played, point, beta, running), per_coordinate)


def spectral(losses: Any, updates: Any, radius: float, beta: float = 1.0) -> float:
    """`discounted` against the best matrix whose singular values are at most `radius`.

    That is `sum_t beta^(T-t) <G_t, Delta_(t-1)>`, plus `radius` times the nuclear norm of
    `sum_t beta^(T-t) G_t`. `losses` has shape (T, ..., rows, columns).

    >>> spectral([[[3.0, 0.0], [0.0, -4.0]]], np.zeros((1, 2, 2)), radius=1.0)
    7.0
    """
    require("radius", radius, 0)
    own = discounted(losses, updates, 0.0, beta)
    game = Game(losses)
    total = game.matrices(discounted_sums(game.losses, beta)[-1:])
    return own + radius * float(np.linalg.svd(total, compute_uv=False).sum())


def path_length(comparators: Any, *, per_coordinate: bool = False, running: bool = False) -> Any:
    """`sum_t |u_t - u_(t-1)|`. Summed over coordinates, this is the length in the 1-norm.

    >>> path_length([-1.0, 1.0, 0.5])
    2.5
    """
    game = Game(comparators, "comparators")
    lengths = charge(steps(game.losses), running=running)
    return game.result(np.pad(lengths, ((1, 0), (0, 0))) if running else lengths, per_coordinate)


class Curve(NamedTuple):
    """Worst-case regret at every path length: straight between these points, flat after them."""

    path: np.ndarray
    regret: np.ndarray

    def at(self, path: Any) -> Any:
        """The regret at one path length, or at each of several."""
        return np.interp(path, self.path, self.regret)


@dataclass(frozen=True, eq=False)
class WorstCase:
    """The largest dynamic regret, the comparators that cause it, and each coordinate's part."""

    regret: float
    comparators: np.ndarray
    per_coordinate: np.ndarray
    curve: Curve


def worst_case(
    losses: Any, updates: Any, radius: float, path: Any, *, shared: bool = False
) -> WorstCase:
    """The exact maximum of (2.1) over comparators with `|u_t| <= radius` and length at most `path`.

    As in the paper, each coordinate has a path of its own: `path` is one number or one for each,
    and may be inf. With `shared=True` it limits their sum instead. Time is O(T d log(T d)).

    >>> worst = worst_case([2.0, -1.0, 2.0], [0.0, 0.0, 0.0], radius=1.0, path=2.0)
    >>> worst.regret, worst.comparators.tolist()
    (4.0, [-1.0, 0.0, -1.0])
    >>> worst.curve.at([0.0, 4.0]).tolist()
    [3.0, 5.0]
    """
    require("radius", radius, 0)
    game = Game(losses)
    played, paths = game.sequence(updates, "updates"), game.point(path, "path", finite=False)[0]
    require("path", paths.min(), 0, ends="[]")
    if shared and np.ndim(path):
        raise ValueError("a shared path must be one number")
    radius, width = float(radius), len(paths)

    columns, totals = np.ascontiguousarray(game.losses.T), charge(game.losses)
    worths = hindsight.flip_worths(columns)
    ranked = np.sort(worths.reshape(1, -1) if shared else worths)[:, ::-1]
    flips = paths[: len(ranked)] / (2 * radius) if radius else np.zeros(len(ranked))
    cutoff, share = (np.resize(row, width) for row in hindsight.cutoffs(ranked, flips))
    best = np.ascontiguousarray(hindsight.comparators(columns, worths, totals, cutoff, share).T)
    best *= radius
    regrets = charge(game.losses, played, best)

    gains = ranked.sum(axis=0)
    gains = np.append(np.abs(totals).sum(), 2 * gains[: np.count_nonzero(gains) if radius else 0])
    curve = Curve(
        2 * radius * np.arange(len(gains)),
        charge(game.losses, played).sum() + radius * discounted_sums(gains[:, None])[:, 0],
    )
    return WorstCase(
        float(regrets.sum()), game.result(best, True), game.result(regrets, True), curve
    )
