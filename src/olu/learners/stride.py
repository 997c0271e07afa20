"""Adam's learner, with the three changes that trained better in `benchmarks/quality.py`."""

from dataclasses import dataclass
from typing import NamedTuple

from olu import ops
from olu.learners.base import Learner, require
from olu.learners.ftrl import DiscountedFTRL, RatioAdam
from olu.ops import Value

_FADE = 0.999  # of the distance travelled, each round


@dataclass(frozen=True)
class Stride(Learner):
    """Optimistic, cautious Adam, whose stride grows with the distance a weight has travelled.

    `d = (1 - optimism) m / (sqrt(v) + eps) + optimism g / (sqrt(v) + eps)`, in Adam's
    bias-corrected terms. `Delta = -d min(1 + growth |x|, longest)`, or 0 where `d` opposes the
    last loss `g`. `x <- 0.999 x + Delta`.

    >>> import olu
    >>> olu.play(olu.Stride(growth=0.5), [2.0, 2.0, -0.1]).round(6).tolist()
    [0.0, -1.0, -1.5, 0.0]
    """

    betas: tuple[float, float] = (0.85, 0.995)
    eps: float = 1e-8
    optimism: float = 0.1
    growth: float = 0.06
    longest: float = 4.0

    class State(NamedTuple):
        adam: DiscountedFTRL.State = DiscountedFTRL.State()
        travelled: float = 0.0
        update: float = 0.0

    def __post_init__(self) -> None:
        RatioAdam(self.betas, self.eps)
        require("optimism", self.optimism, 0, 1, "[]")
        require("growth", self.growth, 0)
        require("longest", self.longest, 1)

    def observe(self, state: State, loss: Value) -> State:
        adam = RatioAdam(self.betas, self.eps)
        moments = adam.observe(state.adam, loss)
        unbias = ops.sqrt(1 - self.betas[1] ** moments.step)
        hint = -unbias * loss * ops.divide(1.0, adam.denominator(moments))
        direction = (1 - self.optimism) * adam.play(moments) + self.optimism * hint
        stride = ops.minimum(1 + self.growth * ops.abs(state.travelled), self.longest)
        update = ops.where(direction * hint < 0, 0.0, stride * direction)
        return self.State(moments, ops.flush(_FADE * state.travelled + update), update)

    def play(self, state: State) -> Value:
        return state.update
