"""Adam's direction, at a length that each tensor's weights set."""

from dataclasses import dataclass
from typing import Any

from olu import ops
from olu.learners.ftrl import Adam
from olu.ops import Value


@dataclass(frozen=True)
class LAMB(Adam):
    """LAMB (You et al., 2020): `Delta = d |w| / |d|`, where `d` is AdamW's update.

    The norms are over the tensor. Where either is 0, `Delta = d`.

    >>> import olu, torch
    >>> w = torch.tensor([3.0, 4.0])
    >>> w.grad = torch.tensor([1.0, 0.0])
    >>> olu.torch.OLU([w], olu.LAMB(), lr=0.5).step()
    >>> w.tolist()
    [0.5, 4.0]
    """

    eps: float = 1e-6

    def play(self, state: Any, weight: Value, weight_decay: Value) -> Value:  # type: ignore[override]
        direction = super().play(state) - weight_decay * weight
        trust = ops.divide(ops.norm(weight), ops.norm(direction))
        return direction * ops.where(trust == 0, 1.0, trust)
