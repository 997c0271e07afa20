"""The paper's theorems with explicit constants, named for what they bound.

`alpha` is the learning rate and `radius` the paper's D, so the learner in question is
`olu.play(olu.BetaFTRL(beta, clip=radius / alpha), losses, lr=alpha)`. Each bound applies to each
coordinate, and the result is their sum unless `per_coordinate=True`. Below,
`m_t = sum b^(t-s) v_s`, `V_t = sum (b^(t-s) v_s)^2`, `G_t = max |b^(t-s) v_s|`, `G = max |v_t|`,
and P is the comparators' path length.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from olu.analysis.game import Game, steps
from olu.analysis.inputs import as_rounds
from olu.analysis.play import play
from olu.analysis.recurrences import charge, discounted_sizes, discounted_sums
from olu.learners import BetaFTRL, OneSidedFTRL
from olu.learners.base import require

__all__ = [
    "Bound", "clipped_dynamic_regret", "discounted_regret", "discounted_to_dynamic",
    "dynamic_regret", "interval_regret", "m_beta", "matrix_regret", "ogd_dynamic_regret",
    "static_regret", "tuned_beta_clipped", "tuned_beta_unbounded", "tuned_ogd_lr",
    "unbounded_dynamic_regret",
]  # fmt: skip


@dataclass(frozen=True, eq=False)
class Bound:
    """The right side of a theorem: its `total`, and the named `terms` that add up to it."""

    total: Any
    terms: dict[str, Any]

    def __float__(self) -> float:
        return float(self.total)


def m_beta(losses: Any, beta: float, *, per_coordinate: bool = False) -> Any:
    """(3.1): `M = max_t |m_t| / sqrt(V_t)`, the largest update over alpha. The largest of all
    coordinates, unless `per_coordinate`.

    >>> round(m_beta([3.0, 4.0], beta=1.0), 6)
    1.4
    """
    game = _game(losses, beta)
    largest = _ratios(game, beta).max(axis=0)
    return game.result(largest, True) if per_coordinate else float(largest.max())


def static_regret(
    losses: Any, u: Any, alpha: float = 1.0, *, per_coordinate: bool = False
) -> Bound:
    """Theorem A.1, for scale-free FTRL: `discounted_regret` at beta = 1.

    >>> {name: round(term, 2) for name, term in static_regret([3.0, 4.0], u=-1.0).terms.items()}
    {'comparator': 2.5, 'stability': 7.07, 'jump': 11.2}
    """
    return discounted_regret(losses, u, 1.0, alpha, per_coordinate=per_coordinate)


def discounted_regret(
    losses: Any,
    u: Any,
    beta: float,
    alpha: float = 1.0,
    radius: float | None = None,
    *,
    per_coordinate: bool = False,
) -> Bound:
    """Theorem B.2: `(u^2 / (2 alpha) + sqrt(2) alpha) sqrt(V_T) + 2 max|Delta_t| G_T`.

    With a `radius`, Theorem B.6 for the clipped learner: the radius stands for `max|Delta_t|`.

    >>> round(discounted_regret([3.0], u=-1.0, beta=0.5).total, 4)
    11.7426
    """
    game = _game(losses, beta, alpha=alpha, radius=radius)
    point = game.point(u, "u")
    norms, peaks = discounted_sizes(game.losses, float(beta))
    reach = _reach(game, point, "u", beta, alpha, radius)
    terms = _ftrl_terms(point[0], alpha, norms[-1], reach[-1] * peaks[-1])
    return _bound(game, per_coordinate, **terms)


def matrix_regret(losses: Any, radius: float, beta: float, alpha: float = 1.0) -> Bound:
    """`regret.spectral` of `OneSidedFTRL(beta)` at rate `alpha`. The proof is in docs/matrices.md.

    `((radius^2 + max_t |Delta_t|^2) / (2 alpha) + 2 alpha) tr(V_T^(1/2))`, with the spectral norm
    and `V_T = sum b^(2(T-t)) G_t G_t^T`.

    >>> round(matrix_regret([[[3.0]], [[4.0]]], radius=1.0, beta=1.0).total, 6)
    15.0
    """
    require("radius", radius, 0)
    game = _game(losses, beta, alpha=alpha)
    stream = game.matrices(game.losses)
    weighed = np.moveaxis(stream, 0, -1) * float(beta) ** np.arange(game.rounds)[::-1]
    # The singular values of all losses side by side are the roots of V's eigenvalues.
    side_by_side = weighed.reshape(*game.shape[:-1], -1)
    size = np.linalg.svd(side_by_side, compute_uv=False).sum(-1)
    reach = np.linalg.norm(play(OneSidedFTRL(beta), stream, alpha)[:-1], 2, (-2, -1)).max(0)
    factors = {"comparator": radius**2 / 2, "stability": 2 * alpha**2, "jump": reach**2 / 2}
    terms = {name: float(np.sum(factor / alpha * size)) for name, factor in factors.items()}
    return Bound(sum(terms.values()), terms)


def dynamic_regret(
    losses: Any,
    comparators: Any,
    beta: float,
    alpha: float = 1.0,
    radius: float | None = None,
    *,
    per_coordinate: bool = False,
) -> Bound:
    """Theorem B.4, with `U = max|u_t|`. With a `radius`, the same from Theorem B.6.

    It is `b B_T + (1 - b) sum_t B_t + Variation`, where `B_t` is `discounted_regret` at round t.
    The infimum is exact: `Variation = -U (b |m_T| + (1 - b) sum_t |m_t|) - sum_t v_t u_(t-1)`.

    >>> round(dynamic_regret([1.0, -1.0], [-1.0, 1.0], beta=0.5).terms["variation"], 6)
    1.0
    """
    game = _game(losses, beta, alpha=alpha, radius=radius)
    others = game.sequence(comparators, "comparators")
    largest = np.abs(others).max(axis=0)
    norms, peaks = discounted_sizes(game.losses, float(beta))
    peaks *= _reach(game, others, "comparators", beta, alpha, radius)
    leaders = _convert(np.abs(discounted_sums(game.losses, beta)), beta)
    return _bound(
        game,
        per_coordinate,
        **_ftrl_terms(largest, alpha, _convert(norms, beta), _convert(peaks, beta)),
        variation=-largest * leaders - charge(game.losses, others),
    )


def unbounded_dynamic_regret(
    losses: Any,
    comparators: Any,
    beta: float,
    alpha: float = 1.0,
    *,
    simplified: bool = False,
    per_coordinate: bool = False,
) -> Bound:
    """Theorem 3.1 as (B.13) and (B.14), for `|u_t| <= alpha M`. At beta = 1 this is (C.7).

    `(alpha M^2 / 2 + sqrt(2) alpha) (sqrt(V_T) + (1 - b) sum_t sqrt(V_t))
    + 2 alpha M G (1 + (1 - b) T) + M sum_t sqrt(V_t) |u_t - u_(t-1)|`.
    `simplified` gives (B.15), where `G / sqrt(1 - b)` stands for each `sqrt(V_t)`.

    >>> round(unbounded_dynamic_regret([1.0, -1.0], [-1.0, 1.0], beta=1.0).terms["path"], 6)
    2.0
    """
    game = _game(losses, beta, simplified, alpha=alpha)
    others = game.sequence(comparators, "comparators")
    m, largest = _ratios(game, beta).max(axis=0), np.abs(game.losses).max(axis=0)
    # Where every loss is zero, so are the regret and the bound, whatever the comparator.
    _require_within(game, others, "comparators", np.where(m > 0, alpha * m, np.inf), "alpha M_beta")
    norms = _norms(game, beta, simplified)
    span = norms[-1] + (1 - beta) * charge(norms)
    jumps = alpha * m * largest * (1 + (1 - beta) * game.rounds)
    terms = _ftrl_terms(alpha * m, alpha, span, jumps)
    return _bound(game, per_coordinate, **terms, path=m * charge(steps(others), norms))


def clipped_dynamic_regret(
    losses: Any,
    comparators: Any,
    beta: float,
    radius: float = 1.0,
    *,
    simplified: bool = False,
    per_coordinate: bool = False,
) -> Bound:
    """Theorem 3.2 as (B.19), for `alpha = radius = D` and `|u_t| <= D`.

    `4 D sqrt(V_T) + 4 D (1 - b) sum_t sqrt(V_t) + sum_t |m_t| |u_t - u_(t-1)|`.
    `simplified` gives `4 D G / sqrt(1 - b) + 4 D G sqrt(1 - b) T + G P / (1 - b)`.

    >>> clipped_dynamic_regret([1.0, -1.0], [-1.0, 1.0], beta=0.75, simplified=True).terms
    {'start': 8.0, 'forgetting': 4.0, 'path': 8.0}
    """
    game = _game(losses, beta, simplified, radius=radius)
    others = game.sequence(comparators, "comparators")
    _require_within(game, others, "comparators", radius, "the radius")
    norms = _norms(game, beta, simplified)
    sums = norms[:1] / math.sqrt(1 - beta) if simplified else discounted_sums(game.losses, beta)
    return _bound(
        game,
        per_coordinate,
        start=4 * radius * norms[-1],
        forgetting=4 * radius * (1 - beta) * charge(norms),
        path=charge(steps(others), np.abs(sums)),
    )


def ogd_dynamic_regret(
    losses: Any, comparators: Any, lr: float, radius: float = 1.0, *, per_coordinate: bool = False
) -> Bound:
    """(3.3) for `OGD(clip=radius / lr)`: `(D^2 + 2 D P) / (2 lr) + (lr / 2) sum_t v_t^2`.

    Here D is the diameter, `2 * radius`.

    >>> ogd_dynamic_regret([1.0, -1.0], [-1.0, 1.0], lr=0.5).terms
    {'start': 4.0, 'path': 8.0, 'stability': 0.5}
    """
    game = _game(losses, 1.0, lr=lr, radius=radius)
    others = game.sequence(comparators, "comparators")
    _require_within(game, others, "comparators", radius, "the radius")
    path = charge(steps(others))
    return _bound(
        game,
        per_coordinate,
        start=np.full_like(path, 2 * radius * (radius / lr)),
        path=2 * radius / lr * path,
        stability=charge(game.losses, lr / 2 * game.losses),
    )


def tuned_beta_clipped(rounds: int, path: float, radius: float = 1.0) -> float:
    """Corollary 3.4: `1 - ((P + D) / (D T))^(2/3)`. P + D corrects the printed P.

    >>> round(tuned_beta_clipped(rounds=3000, path=2.0), 6)
    0.99
    """
    return 1 - _switch_rate(rounds, path, radius, "radius") ** (2 / 3)


def tuned_beta_unbounded(rounds: int, path: float, alpha: float = 1.0, m: float = 1.0) -> float:
    """Corollary 3.5: `1 - (P + alpha M) / (alpha M T)`, where `m` bounds `m_beta` for every beta.

    >>> tuned_beta_unbounded(rounds=300, path=2.0)
    0.99
    """
    require("alpha", alpha, 0, ends="()")
    return 1 - _switch_rate(rounds, path, alpha * m, "alpha * m")


def tuned_ogd_lr(rounds: int, path: float, radius: float = 1.0, size: float = 1.0) -> float:
    """The step that minimises (3.3) on losses of root mean square `size`.

    `sqrt((D^2 + 2 D P) / T) / size`, where D is the diameter.

    >>> tuned_ogd_lr(rounds=100, path=3.0)
    0.4
    """
    _require_positive(rounds=rounds, radius=radius, size=size)
    require("path", path, 0)
    return 2 * math.sqrt(radius * (radius + path) / rounds) / size


def interval_regret(
    losses: Any,
    updates: Any,
    u: Any,
    beta: float,
    start: int,
    stop: int,
    *,
    per_coordinate: bool = False,
) -> Bound:
    """Lemma B.5, an equality for any learner: the static regret on `losses[start:stop]`.

    With a = start + 1, c = stop and `R_t` the discounted regret, it is
    `(1 - b) sum_(t=a..c) R_t + b (R_c - R_(a-1))`.

    >>> interval_regret([1.0, 2.0, 4.0], [0.0, 1.0, 1.0], 0.0, 0.5, start=1, stop=3).total
    6.0
    """
    game = _game(losses, beta)
    if not 0 <= start < stop <= game.rounds:
        raise ValueError(f"need 0 <= start < stop <= {game.rounds}, not {start} and {stop}")
    played = game.sequence(updates, "updates")
    regrets = charge(game.losses, played, game.point(u, "u"), beta, running=True)
    return _bound(
        game,
        per_coordinate,
        inside=(1 - beta) * charge(regrets[start:stop]),
        ends=beta * (regrets[stop - 1] - (regrets[start - 1] if start else 0.0)),
    )


def discounted_to_dynamic(
    losses: Any,
    updates: Any,
    comparators: Any,
    beta: float,
    starts: Any = None,
    anchors: Any = None,
    *,
    per_coordinate: bool = False,
) -> Bound:
    """Theorem B.3, an equality for any learner: dynamic regret from discounted regrets.

    `starts` holds the first row of each part of the partition, by default every row. `anchors`
    holds each part's fixed comparator, by default the comparator at its start. The terms are the
    `final` discounted regret, those of all `rounds`, and variation `between` and `within` parts.

    >>> discounted_to_dynamic([1.0, -2.0], [0.0, -1.0], [-1.0, 1.0], beta=0.5).terms
    {'final': 1.75, 'rounds': 2.25, 'between': 1.0, 'within': 0.0}
    """
    game = _game(losses, beta)
    played, others = game.sequence(updates, "updates"), game.sequence(comparators, "comparators")
    starts = np.arange(game.rounds) if starts is None else np.asarray(starts)
    rising = starts.ndim == 1 and starts.dtype.kind in "iu" and np.all(starts[:-1] < starts[1:])
    if not (rising and len(starts) and starts[0] == 0 and starts[-1] < game.rounds):
        raise ValueError(f"starts must be whole numbers that rise from 0 to below {game.rounds}")
    anchors = (
        game.result(others[starts], True) if anchors is None else as_rounds(anchors, "anchors")
    )
    if anchors.shape != (shape := (len(starts), *game.shape)):
        raise ValueError(f"anchors has shape {anchors.shape}, but these starts need {shape}")

    lengths = np.diff(starts.astype(np.int64), append=game.rounds)
    fixed = np.repeat(anchors.reshape(len(starts), -1), lengths, axis=0)
    sums = discounted_sums(game.losses, beta)
    regrets = charge(game.losses, played, beta=beta, running=True) - fixed * sums
    return _bound(
        game,
        per_coordinate,
        final=beta * regrets[-1],
        rounds=(1 - beta) * charge(regrets),
        between=beta * charge(sums[:-1], fixed[1:], fixed),
        within=charge(game.losses, fixed, others),
    )


def _game(losses: Any, beta: float, below_one: bool = False, **positive: float | None) -> Game:
    require("beta", beta, 0, 1, "()" if below_one else "(]")
    _require_positive(**positive)
    return Game(losses)


def _require_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None:
            require(name, value, 0, ends="()")


def _require_within(game: Game, values: np.ndarray, name: str, limit: Any, meaning: str) -> None:
    outside = np.abs(values) > limit * (1 + 1e-12)  # Allow for rounding in the caller's limit.
    if outside.any():
        t, j = np.unravel_index(outside.argmax(), outside.shape)
        index = ([t] if name == "comparators" else []) + list(np.unravel_index(j, game.shape))
        raise ValueError(
            f"{name}{[int(i) for i in index] or ''} is {values[t, j]:g}, but the theorem needs a "
            f"size of at most {meaning}, {np.broadcast_to(limit, values.shape)[t, j]:g}"
        )


def _bound(game: Game, per_coordinate: bool, **terms: np.ndarray) -> Bound:
    shaped = {name: game.result(term, per_coordinate) for name, term in terms.items()}
    return Bound(sum(shaped.values()), shaped)


def _ftrl_terms(u: Any, alpha: float, norm: Any, jump: Any) -> dict[str, np.ndarray]:
    return {
        "comparator": u / (2 * alpha) * u * norm,
        "stability": math.sqrt(2) * alpha * norm,
        "jump": 2 * jump,
    }


def _convert(rows: np.ndarray, beta: float) -> np.ndarray:
    """Theorem B.3's weights: beta on the last round, and 1 - beta on every round."""
    return beta * rows[-1] + (1 - beta) * charge(rows)


def _ratios(game: Game, beta: float) -> np.ndarray:
    """`|m_t| / sqrt(V_t)`, from the learner itself, which is exact where both underflow."""
    updates = play(BetaFTRL(float(beta)), game.losses)[1:]
    return np.abs(updates, out=updates)


def _reach(
    game: Game, others: np.ndarray, name: str, beta: float, alpha: float, radius: float | None
) -> np.ndarray:
    """What bounds the updates up to each round."""
    if radius is None:
        return alpha * np.maximum.accumulate(_ratios(game, beta))
    _require_within(game, others, name, radius, "the radius")
    return np.full((1, 1), float(radius))


def _norms(game: Game, beta: float, simplified: bool) -> np.ndarray:
    """`sqrt(V_t)`, or its bound (B.20)."""
    if simplified:
        return np.tile(np.abs(game.losses).max(axis=0) / math.sqrt(1 - beta), (game.rounds, 1))
    return discounted_sizes(game.losses, float(beta))[0]


def _switch_rate(rounds: int, path: float, size: float, name: str) -> float:
    _require_positive(**{"rounds": rounds, name: size})
    require("path", path, 0)
    if path + size >= size * rounds:
        raise ValueError(
            f"no beta above 0 tracks a path of {path:g} in {rounds} rounds: it must be below "
            f"{name} * (rounds - 1) = {size * (rounds - 1):g}"
        )
    return (path + size) / (size * rounds)
