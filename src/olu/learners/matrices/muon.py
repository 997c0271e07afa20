"""Follow the discounted leader on a ball of matrices, which is to play its polar factor."""

from dataclasses import dataclass
from typing import NamedTuple

from olu import ops
from olu.learners.base import MatrixLearner, require, require_count
from olu.learners.matrices.roots import inverse_root
from olu.ops import Value


@dataclass(frozen=True)
class Muon(MatrixLearner):
    """Muon (Jordan et al., 2024), as in PyTorch: `Delta = -s U V^T`, where `M = U S V^T`.

    `M` is the moving average of the losses, looking one round ahead with `nesterov`. `ns_steps`
    Newton-Schulz steps bring its singular values near 1, and with None they are exactly 1. `s` is
    `sqrt(max(1, rows / columns))`, for "spectral_unclamped" `sqrt(rows / columns)`, and for
    "match_rms_adamw" `0.2 sqrt(max(rows, columns))`.

    >>> import olu
    >>> olu.play(olu.Muon(ns_steps=None), [[[3.0, 0.0], [0.0, -0.1]]])[1].round(6).tolist()
    [[-1.0, 0.0], [0.0, 1.0]]
    """

    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    eps: float = 1e-7
    ns_steps: int | None = 5
    adjust_lr_fn: str | None = None

    class State(NamedTuple):
        momentum_buffer: float = 0.0
        leader: float = 0.0

    def __post_init__(self) -> None:
        require("momentum", self.momentum, 0, 1, "[]")
        require("eps", self.eps, 0)
        if len(self.ns_coefficients) != 3:
            raise ValueError(f"ns_coefficients must be 3 numbers, not {self.ns_coefficients}")
        if self.ns_steps is not None:
            require_count("ns_steps", self.ns_steps)
            require("ns_steps", self.ns_steps, 1, 100)
        if self.adjust_lr_fn not in (None, "original", "match_rms_adamw", "spectral_unclamped"):
            raise ValueError(f"Adjust learning rate function {self.adjust_lr_fn} is not supported")

    def observe(self, state: State, loss: Value) -> State:
        average = self.momentum * state.momentum_buffer + (1 - self.momentum) * loss
        ahead = self.momentum * average + (1 - self.momentum) * loss
        return self.State(average, ahead if self.nesterov else average)

    def play(self, state: State) -> Value:
        leader: Value = state.leader
        rows, columns = leader.shape[-2:]
        x = leader * ops.divide(1.0, ops.maximum(ops.norm(leader), self.eps))
        x = self.polar(x.mT).mT if rows > columns else self.polar(x)
        if self.adjust_lr_fn == "match_rms_adamw":
            return -0.2 * ops.sqrt(ops.maximum(rows, columns)) * x
        least = 0.0 if self.adjust_lr_fn == "spectral_unclamped" else 1.0
        return -ops.sqrt(ops.maximum(rows / columns, least)) * x

    def polar(self, x: Value) -> Value:
        """Of a matrix that is not tall, and whose singular values are at most 1."""
        if self.ns_steps is None:
            return inverse_root(x @ x.mT) @ x
        (a, b, c), one = self.ns_coefficients, ops.eye(x.shape[-2])
        # A wide matrix takes several steps on its small Gram matrix. More than three would
        # magnify the rounding of 16-bit products, and so would more than two at first.
        most, left = (2, 3) if x.shape[-1] > 1.5 * x.shape[-2] else (1, 1), self.ns_steps
        while left:
            gram, steps = x @ x.mT, min(most[left < self.ns_steps], left)
            whole = step = a * one + b * gram + c * (gram @ gram)
            for _ in range(steps - 1):
                gram = step @ gram @ step
                step = a * one + b * gram + c * (gram @ gram)
                whole = step @ whole
            x, left = whole @ x, left - steps
        return x
