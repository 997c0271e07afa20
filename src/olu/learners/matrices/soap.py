"""Adam, in the eigenbases of the losses' rows and columns."""

from dataclasses import dataclass
from typing import NamedTuple

from olu import ops
from olu.learners.base import MatrixLearner, require, require_betas, require_count
from olu.ops import Value


@dataclass(frozen=True)
class SOAP(MatrixLearner):
    """SOAP (Vyas et al., 2024): `Delta = P adam(P^T G Q) Q^T`.

    `P` and `Q` are the eigenvectors of moving averages of `G G^T` and `G^T G`. They are found anew
    after the first round, which plays 0, and after every `frequency` more. Adam's second moment is
    carried into the new bases by the squares of the rotations.

    >>> import olu
    >>> olu.play(olu.SOAP(), [[[3.0, 0.0], [0.0, -0.1]]] * 2)[2].round(4).tolist()
    [[-1.0, 0.0], [0.0, 1.0]]
    """

    betas: tuple[float, float] = (0.9, 0.95)
    shampoo_beta: float = 0.95
    eps: float = 1e-8
    frequency: int = 10
    block: int = 1024

    class State(NamedTuple):
        left_basis: Value
        right_basis: Value
        left: Value = 0.0  # the average of G G^T
        right: Value = 0.0
        exp_avg: Value = 0.0
        exp_avg_sq: Value = 0.0  # in the bases
        update: Value = 0.0
        step: float = 0.0

    def __post_init__(self) -> None:
        require_betas(self.betas)
        require("shampoo_beta", self.shampoo_beta, 0, 1)
        require("eps", self.eps, 0)
        require_count("frequency", self.frequency)
        require_count("block", self.block)

    def initial(self, rows: Value = None, columns: Value = None) -> State:
        return self.State(ops.eye(rows), ops.eye(columns))

    def observe(self, state: State, loss: Value) -> State:
        (b1, b2), p, q, t = self.betas, state.left_basis, state.right_basis, state.step
        counts = ops.sign(t)  # the first round only finds the bases
        m = b1 * state.exp_avg + (1 - b1) * counts * loss
        v = b2 * state.exp_avg_sq + (1 - b2) * counts * (p.mT @ loss @ q) ** 2
        scale = ops.sqrt(v * ops.divide(1.0, 1 - b2**t)) + self.eps
        update = p @ ops.divide(p.mT @ m @ q, scale) @ q.mT * ops.divide(-1.0, 1 - b1**t)

        beta, is_due = self.shampoo_beta, t % self.frequency == 0
        left = beta * state.left + (1 - beta) * (loss @ loss.mT)
        right = beta * state.right + (1 - beta) * (loss.mT @ loss)
        # Found in the old basis, so that one that does not converge leaves that as it is.
        turn_p, turn_q = ops.eigh(p.mT @ left @ p)[1], ops.eigh(q.mT @ right @ q)[1]
        p, q = ops.where(is_due, p @ turn_p, p), ops.where(is_due, q @ turn_q, q)
        v = ops.where(is_due, (turn_p**2).mT @ v @ turn_q**2, v)
        return self.State(p, q, left, right, m, v, update, t + 1)

    def play(self, state: State) -> Value:
        return state.update
