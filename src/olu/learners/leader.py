"""Follow the discounted leader on a box: FTRL with no regulariser plays a corner."""

from dataclasses import dataclass
from typing import NamedTuple

from olu import ops
from olu.learners.base import Learner, require, require_betas
from olu.ops import Value


@dataclass(frozen=True)
class Signum(Learner):
    """The discounted leader: `Delta_t = -sign(sum beta^(t-s) v_s)`.

    On zero losses it keeps moving until that sum is too small for a normal float.

    >>> import olu
    >>> olu.play(olu.Signum(beta=0.5), [4.0, -1.0, -1.0]).tolist()
    [0.0, -1.0, -1.0, 1.0]
    """

    beta: float = 0.9

    class State(NamedTuple):
        total: float = 0.0

    def __post_init__(self) -> None:
        require("beta", self.beta, 0, 1, "[]")

    def observe(self, state: State, loss: Value) -> State:
        return self.State(ops.flush(self.beta * state.total + loss))

    def play(self, state: State) -> Value:
        return -ops.sign(state.total)


@dataclass(frozen=True)
class Lion(Learner):
    """The optimistic discounted leader: `Delta_t = -sign(sum b2^(t-s) v_s + k v_t)`.

    The last loss is its guess at the next, with weight `k = (b2 - b1) / (b1 (1 - b2))`.
    Equal betas give `Signum`.

    >>> import olu
    >>> olu.play(olu.Lion(), [4.0, -1.0, 0.0]).tolist()
    [0.0, -1.0, 1.0, -1.0]
    """

    betas: tuple[float, float] = (0.9, 0.99)

    class State(NamedTuple):
        average: float = 0.0
        forecast: float = 0.0

    def __post_init__(self) -> None:
        require_betas(self.betas, "[]")

    def observe(self, state: State, loss: Value) -> State:
        forecast, average = (beta * state.average + (1 - beta) * loss for beta in self.betas)
        return self.State(ops.flush(average), forecast)

    def play(self, state: State) -> Value:
        return -ops.sign(state.forecast)
