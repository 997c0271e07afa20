"""A dynamic learner that writes the comparator in the Haar basis, and bets on each coefficient."""

from dataclasses import dataclass
from typing import NamedTuple

from olu import ops
from olu.learners.base import require
from olu.learners.dynamic import _Bank
from olu.learners.kinds import Exact
from olu.ops import Value


@dataclass(frozen=True)
class HaarOLR(_Bank):
    """Haar OLR (Zhang, Cutkosky and Paschalidis, 2023): one FreeGrad for each Haar feature.

    Over `T = 2^K` rounds, one feature h is constant. Each other is 1 and then -1 on the halves of
    a block of 2, 4, ..., T rounds, and 0 outside it, so only K + 1 are live at once. With losses
    v in units of G, a feature keeps `S = sum h v`, `V = 1 + sum (h v)^2` and `W = V + |S|`, and
    bets `x = -(wealth / T) S (V + W) exp(S^2 / (2 W)) / (2 W^2 sqrt(V))`. The update is the sum
    of `h x`. Its total loss over T rounds never exceeds `G wealth`.

    Bets grow exponentially on a steady loss, so training needs the domain `[-clip, clip]`; a loss
    that would push the sum further outside counts as zero. `clip=None` is the unbounded rule,
    which can overflow. T is `horizon`, rounded up to a power of two, and the blocks repeat after
    it. G is `bound`, or by default the largest loss so far.

    >>> import olu
    >>> olu.play(olu.HaarOLR(), [1.0] * 40)[[0, 20, 40]].round(3).tolist()
    [0.0, -0.061, -1.0]
    """

    wealth: float = 1.0

    class State(NamedTuple):
        # For the constant feature, then each length of block. They feed an exponential.
        totals: tuple[Exact, ...]
        variances: tuple[Exact, ...]
        bet: Exact = 0.0  # the features' sum, before clipping
        largest: Exact = 0.0
        position: float = 0.0  # the rounds so far, modulo T

    def __post_init__(self) -> None:
        super().__post_init__()
        require("wealth", self.wealth, 0, ends="()")

    def periods(self) -> list[int]:
        """The lengths of the blocks."""
        return [2**k for k in range(1, (self.horizon - 1).bit_length() + 1)]

    def initial(self) -> State:
        count = 1 + len(self.periods())
        return self.State((0.0,) * count, (1.0,) * count)

    def observe(self, state: State, loss: Value) -> State:
        largest, loss = self.normalise(state.largest, loss)
        if self.clip is not None:
            loss = ops.where(loss * (state.bet - self.play(state)) < 0, 0.0, loss)
        rounds = 2 ** len(self.periods())
        position = rounds * _phase(state.position + 1, rounds)
        totals, variances = [state.totals[0] + loss], [state.variances[0] + loss * loss]
        bet = _free_grad(totals[0], variances[0])
        for k, period in enumerate(self.periods(), 1):
            restart = _phase(position, period) == 0
            total = state.totals[k] + _feature(state.position, period) * loss
            totals.append(ops.where(restart, 0.0, total))
            variances.append(ops.where(restart, 1.0, state.variances[k] + loss * loss))
            bet = bet + _feature(position, period) * _free_grad(totals[k], variances[k])
        bet = self.wealth / rounds * bet
        return self.State(tuple(totals), tuple(variances), bet, largest, position)

    def play(self, state: State) -> Value:
        return state.bet if self.clip is None else ops.clip(state.bet, -self.clip, self.clip)


def _phase(position: Value, period: int) -> Value:
    """The share of its block that has passed. It is exact, as the period is a power of two."""
    return position / period - ops.floor(position / period)


def _feature(position: Value, period: int) -> Value:
    return 1 - 2 * ops.floor(2 * _phase(position, period))


def _free_grad(total: Value, variance: Value) -> Value:
    """FreeGrad's bet, for a wealth of 1."""
    width = variance + ops.abs(total)
    stake = total * (variance + width) / (2 * width * width * ops.sqrt(variance))
    return -stake * ops.exp(total * total / (2 * width))
