"""Discounted FTRL that finds its own discount.

The constants were fitted to regret on random streams, none of them those of `docs/findings.md`.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from olu import ops
from olu.learners.base import Learner, require
from olu.learners.kinds import Exact, Scale
from olu.ops import Value

_SPACING = 2.2  # between the memories of the three averages
_RESOLUTION = 1e-6  # the least noise, as a share of the loss


class _Forecasts(NamedTuple):
    """One value for each guess at the next loss."""

    high: Value  # the mean jumps between +level ...
    low: Value  # ... and -level
    quick: Value  # it drifts, and a short memory follows it best
    slow: Value  # it drifts, and a long memory does
    last: Value  # the loss repeats


@dataclass(frozen=True)
class AutoFTRL(Learner):
    """Follow the discounted leader, `Delta_t = -clip * sign(forecast)`, with a learned discount.

    The forecast is the posterior mean of five guesses at the next loss, under heavy-tailed noise.
    Two are discounted averages with neighbouring betas, and both betas slide towards the one that
    predicts better. Two say that the mean jumps between two opposite levels. One is the last loss.

    It needs no horizon, scale or path length. Zero losses change nothing, so a sparse coordinate
    keeps its own time, and keeps moving. It has measured regret, and no proven bound.

    >>> import olu
    >>> olu.play(olu.AutoFTRL(), [5.0] * 20 + [0.0, -5.0, -5.0])[-4:].tolist()
    [-1.0, -1.0, -1.0, 1.0]
    """

    clip: float = 1.0

    class State(NamedTuple):
        odds: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)  # of each forecast, against the last loss
        last: float = 0.0
        averages: tuple[float, ...] = (0.0, 0.0, 0.0)
        memory: Exact = 3.0  # beta / (1 - beta), for the quickest average
        optimism: float = 0.0  # how far an average is pushed on along its trend
        level: Scale = 0.0
        noise: Scale = 0.0
        calm: Exact = 2.0  # about four times the number of losses between changes of play

    def __post_init__(self) -> None:
        require("clip", self.clip, 0, ends="()")

    def play(self, state: State) -> Value:
        return -self.clip * ops.sign(_vote(state))

    def observe(self, state: State, loss: Value) -> State:
        least = ops.flush(_RESOLUTION * ops.abs(loss))
        first = ops.where(state.noise == 0, ops.abs(loss), 0.0)
        noise, level = ops.maximum(state.noise + first, least), state.level + first
        unit = ops.divide(1.0, noise)

        misses = [ops.abs(loss - forecast) for forecast in _forecasts(state)]
        weights = _posterior(state, [unit * miss for miss in misses])
        surprise = unit * (loss - _vote(state) / (sum(state.odds) + 1))
        trust = 1 / _spread(surprise)  # near 0 for an outlier

        trend = _dot((weights.quick, weights.slow), _trends(state))
        optimism = ops.fma(0.11 * trust * surprise, unit * trend, state.optimism)
        slower = weights.slow / (weights.quick + weights.slow)
        memory = ops.maximum(ops.fma(0.05, slower - 0.35, state.memory), 0.0)

        rate = ops.maximum(1 / ops.fma(0.6, memory, state.calm), 5e-4)
        side = (weights.high - weights.low) / (weights.high + weights.low)
        new = self.State(
            odds=_odds_after_a_round(weights, state),
            last=loss,
            averages=tuple(
                _towards(average, loss, gain * _towards(trust, 1.0, gain))
                for average, gain in zip(state.averages, _gains(state), strict=True)
            ),
            memory=memory,
            optimism=ops.clip(optimism, 0.0, 2.0),
            level=ops.abs(_towards(level, side * loss, 1.2 * rate * trust)),
            noise=_towards(noise, _dot(weights, misses), rate),
        )
        new = self.State(*_where(least == 0, state, new))  # first, so that `play` shares the vote
        changed = ops.sign(_vote(new)) != ops.sign(_vote(state))
        calm = ops.fma(ops.where(changed, 0.5, 1.0), state.calm, 2.0)
        return new._replace(calm=ops.where(least == 0, state.calm, calm))


def _gains(state: AutoFTRL.State) -> list[Value]:
    """1 - beta, for each average."""
    return [1 / ops.fma(state.memory, _SPACING**k, 1.0) for k in range(len(state.averages))]


def _trends(state: AutoFTRL.State) -> tuple[Value, Value]:
    quick, slow, slowest = state.averages
    return quick - slow, slow - slowest


def _forecasts(state: AutoFTRL.State) -> _Forecasts:
    # An average, or the last loss, is shrunk by the share of its variance that is noise.
    ratio = ops.divide(state.level, state.noise)
    signal = ops.fma(ratio, ratio, 0.19)
    quick, slow = (
        signal / ops.fma(1.5, gain, signal) * ops.fma(state.optimism, trend, average)
        for average, gain, trend in zip(state.averages, _gains(state), _trends(state), strict=False)
    )
    return _Forecasts(state.level, -state.level, quick, slow, signal / (signal + 1) * state.last)


def _vote(state: AutoFTRL.State) -> Value:
    """The forecast, times the sum of the odds."""
    return _dot((*state.odds, 1.0), _forecasts(state))


def _spread(miss: Value) -> Value:
    return ops.fma(0.1 * miss, miss, 1.0)


def _posterior(state: AutoFTRL.State, misses: Sequence[Value]) -> _Forecasts:
    """Bayes' rule, with Student's t for the misses. The floor keeps every weight a normal float."""
    spreads = list(map(_spread, misses))
    # Shorter than `ops.minimum`, which keeps NaN. Here a NaN reaches the roots anyway.
    best = functools.reduce(lambda a, b: ops.where(a < b, a, b), spreads)
    roots = [ops.maximum(best / spread, 1e-5) for spread in spreads]
    weights = [o * ((r * r) * (r * r)) for o, r in zip((*state.odds, 1.0), roots, strict=True)]
    inverse = 1 / sum(weights)
    return _Forecasts(*(weight * inverse for weight in weights))


def _odds_after_a_round(weights: _Forecasts, state: AutoFTRL.State) -> tuple[Value, ...]:
    """Fixed share: the mean may flip, or change its kind. The calmer it has been, the less so."""
    flow = 0.04 * _gains(state)[-1] * (weights.quick - weights.slow)
    flip = 1.1 / (state.calm + 3.6) * (weights.high - weights.low)
    moved = [w + d for w, d in zip(weights, (-flip, flip, -flow, flow, 0.0), strict=True)]
    # A share of 0.015 / calm is spread evenly. Odds need only its ratio to the share that stays.
    even = 0.015 / len(moved) / (state.calm - 0.015)
    inverse = 1 / (moved.pop() + even)
    return tuple((weight + even) * inverse for weight in moved)


def _towards(start: Value, end: Value, share: Value) -> Value:
    return ops.fma(share, end - start, start)


def _dot(weights: Sequence[Value], values: Sequence[Value]) -> Value:
    total: Value = 0.0
    for weight, value in reversed(list(zip(weights, values, strict=True))):
        total = ops.fma(weight, value, total)
    return total


def _where(condition: Value, a: Value, b: Value) -> Value:
    """`ops.where` over nested tuples."""
    if isinstance(a, tuple):
        return tuple(_where(condition, x, y) for x, y in zip(a, b, strict=True))
    return ops.where(condition, a, b)
