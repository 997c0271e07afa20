"""Dynamic learners that need no path length: each runs one expert for every step size."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from olu import ops
from olu.learners.base import Learner, require
from olu.ops import Value


@dataclass(frozen=True)
class _Bank(Learner):
    """What both guarantees are stated in: a horizon T, a radius, and a bound G on the losses."""

    horizon: int = 1000
    clip: float | None = 1.0
    bound: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.horizon, int):
            raise ValueError(f"horizon must be an int, not {self.horizon!r}")
        require("horizon", self.horizon, 1, 2**40, "[]")
        for name, value in (("clip", self.clip), ("bound", self.bound)):
            if value is not None:
                require(name, value, 0, ends="()")

    def normalise(self, largest: Value, loss: Value) -> tuple[Value, Value]:
        """G, and the loss in units of G. A loss past a given `bound` is cut to it."""
        if self.bound is not None:
            return self.bound, ops.clip(loss / self.bound, -1.0, 1.0)
        largest = ops.maximum(largest, ops.abs(loss))
        return largest, ops.divide(loss, largest)


@dataclass(frozen=True)
class Ader(_Bank):
    """Ader (Zhang, Lu and Zhou, 2018): Hedge over projected OGD with doubling step sizes.

    On `[-clip, clip]`, of diameter D, expert i = 1, 2, ... has step `2^(i-1) (D/G) sqrt(7/(2T))`
    and weight `exp(-L_i / (G D sqrt(t))) / (i (i + 1))`, where `L_i` is its loss so far. Dynamic
    regret is `O(G sqrt(T D (D + P)))` for every path length P at once.

    T is `horizon`. G is `bound`, or by default the largest loss so far.

    >>> import olu
    >>> olu.play(olu.Ader(horizon=14), [1.0, -1.0]).round(3).tolist()
    [0.0, -1.0, 0.333]
    """

    clip: float = 1.0

    class State(NamedTuple):
        positions: tuple[float, ...]  # in units of clip
        lags: tuple[float, ...]  # L_i - min L, in units of G D
        largest: float = 0.0
        step: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clip is None:
            raise ValueError("Ader needs a bounded domain: clip cannot be None")

    def step_sizes(self) -> list[float]:
        """In units of clip / G."""
        count = math.ceil(math.log2(1 + 4 * self.horizon / 7) / 2) + 1
        return [2 * math.sqrt(7 / (2 * self.horizon)) * 2**i for i in range(count)]

    def initial(self) -> State:
        zeros = (0.0,) * len(self.step_sizes())
        return self.State(zeros, zeros)

    def observe(self, state: State, loss: Value) -> State:
        largest, loss = self.normalise(state.largest, loss)
        totals = [
            ops.fma(loss / 2, x, lag) for lag, x in zip(state.lags, state.positions, strict=True)
        ]
        best = functools.reduce(ops.minimum, totals)
        positions = tuple(
            ops.clip(ops.fma(-size, loss, x), -1.0, 1.0)
            for x, size in zip(state.positions, self.step_sizes(), strict=True)
        )
        lags = tuple(total - best for total in totals)
        return self.State(positions, lags, largest, state.step + 1)

    def play(self, state: State) -> Value:
        rate = -1 / ops.sqrt(state.step + 1)
        weights = [
            ops.exp(ops.fma(rate, lag, -math.log(i * (i + 1))))
            for i, lag in enumerate(state.lags, 1)
        ]
        mean = sum(w * x for w, x in zip(weights, state.positions, strict=True)) / sum(weights)
        return self.clip * mean


@dataclass(frozen=True)
class ParameterFree(_Bank):
    """Centred mirror descent (Jacobsen and Cutkosky, 2022), summed over halving step sizes.

    With losses in units of G, the expert with step `eta = 1, 1/2, ..., 1/sqrt(T)` keeps
    `z <- shrink(z - eta v / 2, eta^2 v^2)` and bets `a sign(z) (exp|z| - 1)`. Here
    `a = wealth / (N V ln^2 V)` for N experts, and `V = 4 + sum v^2`. Its total loss never exceeds
    `2 G wealth`, and against comparators of size M its dynamic regret is `G sqrt(T M (M + P))`, up
    to logarithms.

    Bets grow exponentially on a steady loss, so training needs the domain `[-clip, clip]`; a loss
    that would push the sum further outside counts as zero. `clip=None` is the unbounded rule,
    which can overflow. T is `horizon`. G is `bound`, or by default the largest loss so far.

    >>> import olu
    >>> olu.play(olu.ParameterFree(), [1.0] * 200)[[0, 50, 200]].round(3).tolist()
    [0.0, -0.007, -1.0]
    """

    wealth: float = 1.0

    class State(NamedTuple):
        duals: tuple[float, ...]
        variance: float = 4.0
        bet: float = 0.0  # the experts' sum, before clipping
        largest: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require("wealth", self.wealth, 0, ends="()")

    def step_sizes(self) -> list[float]:
        """In units of 1 / G."""
        return [2.0**-k for k in range(math.ceil(math.log2(self.horizon) / 2) + 1)]

    def initial(self) -> State:
        return self.State((0.0,) * len(self.step_sizes()))

    def observe(self, state: State, loss: Value) -> State:
        largest, loss = self.normalise(state.largest, loss)
        if self.clip is not None:
            loss = ops.where(loss * (state.bet - self.play(state)) < 0, 0.0, loss)
        duals = tuple(
            _shrink(ops.fma(-eta / 2, loss, z), eta * eta * (loss * loss))
            for z, eta in zip(state.duals, self.step_sizes(), strict=True)
        )
        variance = state.variance + loss * loss
        log = ops.log(variance)
        stake = self.wealth / len(duals) / (variance * log * log)
        bet = stake * sum(map(_odd_expm1, duals))
        return self.State(duals, variance, bet, largest)

    def play(self, state: State) -> Value:
        return state.bet if self.clip is None else ops.clip(state.bet, -self.clip, self.clip)


def _odd_expm1(z: Value) -> Value:
    """sign(z) (exp|z| - 1)."""
    size = ops.expm1(ops.abs(z))
    return ops.where(z < 0, -size, size)


def _shrink(x: Value, by: Value) -> Value:
    """Move towards zero, and stop there."""
    return x - ops.clip(x, -by, by)
