"""What a learner is."""

import math
from typing import Any, ClassVar

from olu.ops import Value


class Learner:
    """An online learner for one coordinate. The optimizer's update is `lr * play(state)`.

    Write a frozen dataclass whose fields are the hyperparameters, with a `State` and two pure
    methods. Only the state fields that a step reads are stored. A field that never depends on the
    loss, such as a round counter, is stored once for a whole tensor and computed in float64.

    >>> from dataclasses import dataclass
    >>> from typing import NamedTuple
    >>> import olu
    >>> @dataclass(frozen=True)
    ... class Leader(olu.Learner):
    ...     beta: float = 0.9
    ...
    ...     class State(NamedTuple):
    ...         total: float = 0.0
    ...
    ...     def observe(self, state, loss):
    ...         return self.State(self.beta * state.total + loss)
    ...
    ...     def play(self, state):
    ...         return -olu.ops.sign(state.total)
    >>> olu.play(Leader(), [1.0, -3.0]).tolist()
    [0.0, -1.0, 1.0]
    """

    State: ClassVar[Any]

    def initial(self) -> Any:
        """The state before any loss. Override it for a bank of experts: fields may be tuples."""
        return self.State()

    def observe(self, state: Any, loss: Value) -> Any:
        """The state after seeing a loss, which in training is the gradient."""
        raise NotImplementedError(f"{type(self).__name__} must define observe(self, state, loss)")

    def play(self, state: Any) -> Value:
        """The next update, in units of the learning rate."""
        raise NotImplementedError(f"{type(self).__name__} must define play(self, state)")


def is_traced(value: Any) -> bool:
    """Whether a hyperparameter is an array of JAX's or a traced value, which may have no number."""
    return hasattr(value, "aval") or getattr(value, "weak", None) is True


def require(name: str, value: float, low: float, high: float = math.inf, ends: str = "[)") -> None:
    """Refuse a hyperparameter outside an interval. `ends` says which ends belong to it."""
    if is_traced(value):
        return
    above = value >= low if ends[0] == "[" else value > low
    below = value <= high if ends[1] == "]" else value < high
    if not (above and below):
        raise ValueError(f"{name} must be in {ends[0]}{low:g}, {high:g}{ends[1]}, not {value}")
