"""An average of the iterates, in place of a decaying rate."""

from dataclasses import dataclass
from typing import NamedTuple

from olu import ops
from olu.learners.base import Learner, require, require_betas
from olu.ops import Value


@dataclass(frozen=True)
class ScheduleFree(Learner):
    """Schedule-Free AdamW (Defazio et al., 2024). It needs a warm-up, and no decay of the rate.

    `z` takes RMSProp's steps, and `x` is its average, with weights `max(lr so far)^2`. The model
    holds `y = b1 x + (1 - b1) z`, and `optimizer.eval()` puts `x` in its place.

    >>> import olu, torch
    >>> w = torch.zeros(1)
    >>> w.grad = torch.ones(1)
    >>> optimizer = olu.torch.OLU([w], olu.ScheduleFree(), lr=1.0)
    >>> for _ in range(2):
    ...     optimizer.step()
    >>> _ = optimizer.eval()
    >>> round(w.item(), 4)
    -1.5
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    warmup_steps: float = 0.0

    class State(NamedTuple):
        lead: float = 0.0  # z - y
        exp_avg_sq: float = 0.0
        update: float = 0.0
        largest_lr: float = 0.0
        mass: float = 0.0
        step: float = 0.0

    def __post_init__(self) -> None:
        require_betas(self.betas)
        require("betas[0]", self.betas[0], 0, 1, "()")
        require("eps", self.eps, 0)
        require("warmup_steps", self.warmup_steps, 0)

    def observe(
        self, state: State, loss: Value, weight: Value, lr: Value, weight_decay: Value
    ) -> State:
        (b1, b2), step = self.betas, state.step + 1
        v = b2 * state.exp_avg_sq + (1 - b2) * loss * loss
        warmth = step / ops.maximum(step, self.warmup_steps)
        normalised = ops.divide(loss, ops.sqrt(v * (1 / (1 - b2**step))) + self.eps)
        descent = warmth * (normalised + weight_decay * weight)

        largest = ops.maximum(state.largest_lr, warmth * lr)
        mass = state.mass + largest**2
        share = ops.where(lr == 0, 0.0, ops.divide(largest**2, mass))
        update = ops.divide(share, lr) * state.lead + (b1 * (1 - share) - 1) * descent
        lead = (1 - share) * (state.lead - lr * b1 * descent)
        return self.State(lead, v, update, largest, mass, step)

    def play(self, state: State) -> Value:
        return state.update

    def output(self, state: State, weight: Value) -> Value:
        return weight + (1 - 1 / self.betas[0]) * state.lead
