"""Adam with a step size that it learns, from how far the weights have come."""

from dataclasses import dataclass
from typing import NamedTuple

from olu import ops
from olu.learners.base import Learner, require, require_betas
from olu.ops import Value


@dataclass(frozen=True)
class Prodigy(Learner):
    """Prodigy (Mishchenko and Defazio, 2024): Adam on `d g`, with steps of size `d`. Use `lr=1`.

    `d` only grows, to `d_coef * sum c <g, w_0 - w> / |sum c g|_1`. The sums are over all tensors
    and past rounds, with `c = lr d^2` discounted by `sqrt(betas[1])`.

    >>> import olu
    >>> updates = olu.play(olu.Prodigy(), [1.0] * 30)
    >>> bool(updates[-1] < 100 * updates[1] < 0)
    True
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    d0: float = 1e-6
    d_coef: float = 1.0
    safeguard_warmup: bool = False

    class State(NamedTuple):
        d: float
        progress: float = 0.0  # the numerator
        total: float = 0.0  # inside the denominator
        origin: float = 0.0
        exp_avg: float = 0.0
        exp_avg_sq: float = 0.0
        last_d: float = 0.0
        step: float = 0.0

    def __post_init__(self) -> None:
        require_betas(self.betas)
        require("eps", self.eps, 0)
        require("d0", self.d0, 0, ends="()")
        require("d_coef", self.d_coef, 0, ends="()")

    def initial(self) -> State:
        return self.State(self.d0)

    def observe(self, state: State, loss: Value, weight: Value, lr: Value) -> State:
        # A step with lr = 0 changes nothing.
        b1, b2 = (ops.where(lr > 0, beta, 1.0) for beta in self.betas)
        d, fade = state.d, ops.sqrt(b2)
        origin = ops.where(state.step == 0, weight, state.origin)
        share = d / self.d0 * d
        gain = ops.sum(share * lr * loss * (origin - weight), over="all")
        progress = fade * state.progress + gain
        total = fade * state.total + share * (ops.sign(lr) if self.safeguard_warmup else lr) * loss
        guess = self.d_coef * ops.divide(progress, ops.sum(ops.abs(total), over="all"))
        m = b1 * state.exp_avg + (1 - b1) * d * loss
        v = b2 * state.exp_avg_sq + (1 - b2) * d * d * loss * loss
        return self.State(ops.maximum(d, guess), progress, total, origin, m, v, d, state.step + 1)

    def play(self, state: State, weight: Value, weight_decay: Value) -> Value:
        direction = ops.divide(state.exp_avg, ops.sqrt(state.exp_avg_sq) + state.d * self.eps)
        return -state.last_d * (direction + weight_decay * weight)
