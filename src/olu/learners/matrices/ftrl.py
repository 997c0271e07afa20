"""Follow the regularised leader on matrices: the discounted sum, whitened on one side or both."""

from dataclasses import dataclass
from typing import NamedTuple

from olu import ops
from olu.learners.base import MatrixLearner, require, require_count
from olu.learners.matrices.roots import inverse_root
from olu.ops import Value


@dataclass(frozen=True)
class OneSidedFTRL(MatrixLearner):
    """The paper's rule on a matrix: `Delta_t = -(sum b^(2(t-s)) G_s G_s^T)^(-1/2) sum b^(t-s) G_s`.

    It is exact, and so slow. `olu.bounds.matrix_regret` bounds its regret.

    >>> import olu
    >>> olu.play(olu.OneSidedFTRL(0.75), [[[4.0]], [[4.0]], [[0.0]]]).round(6).ravel().tolist()
    [0.0, -1.0, -1.4, -1.4]
    """

    beta: float = 0.9

    class State(NamedTuple):
        total: Value = 0.0  # both in units of `size`, which keeps them in range at any scale
        gram: Value = 0.0
        size: Value = 0.0

    def __post_init__(self) -> None:
        require("beta", self.beta, 0, 1, "[]")

    def observe(self, state: State, loss: Value) -> State:
        length = ops.norm(loss)
        size = ops.hypot(self.beta * state.size, length)
        kept = ops.where(length == 0, ops.sign(self.beta), ops.divide(self.beta * state.size, size))
        loss = ops.divide(loss, size)
        return self.State(kept * state.total + loss, kept**2 * state.gram + loss @ loss.mT, size)

    def play(self, state: State) -> Value:
        return -inverse_root(state.gram) @ state.total


@dataclass(frozen=True)
class MatrixFTRL(MatrixLearner):
    """Two-sided FTRL: `Delta` points along `-L^T L S R R^T`, for an optimistic discounted leader S.

    `L` and `R` move at most `rate` of the way, each round, towards the matrices that whiten the
    surprise, which is the loss less its average. `damping` draws them back to the identity. The
    step is as long as `|L S R| / |L surprise R|`, clipped at 1, in units of half a sign matrix.

    >>> import olu
    >>> olu.play(olu.MatrixFTRL(), [[[4.0]]]).round(3).ravel().tolist()
    [0.0, -0.5]
    """

    momentum: float = 0.8
    optimism: float = 0.35
    rate: float = 0.05
    damping: float = 0.1
    block: int = 256
    aspect: int = 8  # or the long side of a LoRA factor would cost far more than its weights

    class State(NamedTuple):
        left: Value
        right: Value
        mean: Value = 0.0
        leader: Value = 0.0
        noise: Value = 0.0
        step: float = 0.0

    def __post_init__(self) -> None:
        require("momentum", self.momentum, 0, 1)
        require("optimism", self.optimism, 0, 1, "[]")
        require("rate", self.rate, 0, 0.5, "[]")
        require("damping", self.damping, 0, 1, "(]")
        require_count("block", self.block)
        require_count("aspect", self.aspect)

    def initial(self, rows: Value = None, columns: Value = None) -> State:
        return self.State(ops.eye(rows), ops.eye(columns))

    def observe(self, state: State, loss: Value) -> State:
        left, right, surprise, step = state.left, state.right, loss - state.mean, state.step + 1
        mean = state.mean + surprise * ((1 - self.momentum) / (1 - self.momentum**step))
        white = left @ _unit(surprise) @ right
        if loss.shape[-2] > loss.shape[-1]:  # the same either way, with the smaller Gram matrix
            gram = white.mT @ white
            pulls = white @ (white.mT @ left), right @ gram
        else:
            gram = white @ white.mT
            pulls = gram @ left, right @ white.mT @ white
        unit = ops.divide(1.0, ops.norm(white) ** 2)
        left, right = (
            self._nudged(side, unit * pull, unit * ops.norm(gram))
            for side, pull in zip((left, right), pulls, strict=True)
        )
        leader = mean + self.optimism * (loss - mean)
        return self.State(left, right, mean, leader, ops.norm(white) * ops.norm(surprise), step)

    def play(self, state: State) -> Value:
        half = state.left @ _unit(state.leader) @ state.right
        move = state.left.mT @ half @ state.right.mT
        signal = ops.norm(half) * ops.norm(state.leader)
        length = ops.divide(signal, ops.maximum(state.noise, signal))
        return _unit(move) * (-0.5 * length * ops.sqrt(move.shape[-2] * move.shape[-1]))

    def _nudged(self, side: Value, pull: Value, top: Value) -> Value:
        """Towards `n * gram @ side = I`, where `pull = gram @ side`, and `top` bounds the gram."""
        n = side.shape[-1]
        rate, one = self.rate / (1 + self.rate * n * top), ops.eye(n)
        return side - rate * (n * pull - one + self.damping * (side - one))


def _unit(x: Value) -> Value:
    return x * ops.divide(1.0, ops.norm(x))
