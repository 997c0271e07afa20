"""RMSProp with a second moment for each row and each column."""

from dataclasses import dataclass
from typing import NamedTuple

from olu import ops
from olu.learners.base import MatrixLearner, require
from olu.ops import Value


@dataclass(frozen=True)
class Adafactor(MatrixLearner):
    """Adafactor (Shazeer and Stern, 2018), as in PyTorch.

    `U = G / sqrt(r c / mean(r))`, where `r` and `c` average `G^2` along rows and columns.
    `Delta = -U max(eps[1], rms(W)) min(1, 1 / (lr sqrt(t))) / max(1, rms(U) / d)`.

    >>> import olu
    >>> olu.play(olu.Adafactor(), [[[1.0, -2.0], [2.0, 4.0]]])[1].round(6).tolist()
    [[-0.001, 0.001], [-0.001, -0.001]]
    """

    beta2_decay: float = -0.8
    eps: tuple[float, float] = (2.0**-23, 1e-3)
    d: float = 1.0

    class State(NamedTuple):
        row_var: float = 0.0
        col_var: float = 0.0
        last: float = 0.0
        step: float = 0.0

    def __post_init__(self) -> None:
        require("-beta2_decay", -self.beta2_decay, 0)
        require("eps[0]", self.eps[0], 0)
        require("eps[1]", self.eps[1], 0)
        require("d", self.d, 1)

    def observe(self, state: State, loss: Value) -> State:
        share = (state.step + 1) ** self.beta2_decay
        rows, columns = (
            old + share * (ops.mean(loss * loss, axis) - old)
            for old, axis in ((state.row_var, -1), (state.col_var, -2))
        )
        return self.State(rows, columns, loss, state.step + 1)

    def play(self, state: State, weight: Value, lr: Value) -> Value:
        least = self.eps[0] if weight.shape[-1] > 1 else 0.0  # torch does not factor a vector
        rows = ops.divide(state.row_var, ops.maximum(ops.mean(state.row_var), least))
        update = ops.divide(
            state.last, ops.maximum(ops.sqrt(rows) * ops.sqrt(state.col_var), self.eps[0])
        )
        size = ops.maximum(ops.sqrt(ops.mean(weight**2)), self.eps[1])
        size = size / ops.maximum(1.0, lr * ops.sqrt(state.step))
        return update * (-size / ops.maximum(1.0, ops.sqrt(ops.mean(update**2)) / self.d))
