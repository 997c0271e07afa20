"""What a learner is."""

import math
from typing import Any, ClassVar

from olu.ops import Value


class Learner:
    """An online learner for one coordinate. The optimizer's update is `lr * play(state)`.

    Write a frozen dataclass whose fields are the hyperparameters, with a `State` and two pure
    methods. Only the state fields that a step reads are stored. A field that never depends on the
    loss, such as a round counter, is stored once for a whole tensor and computed in float64.

    A method gets `weight`, `lr` or `weight_decay` if it names them. A rule that takes
    `weight_decay` does its own decay. An optional `output(self, state, weight)` gives the weight
    that `optimizer.eval()` puts in place.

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

    def observe(self, state: Any, loss: Value, *given: Any, **named: Any) -> Any:
        """The state after seeing a loss, which in training is the gradient."""
        raise NotImplementedError(f"{type(self).__name__} must define observe(self, state, loss)")

    def play(self, state: Any, *given: Any, **named: Any) -> Value:
        """The next update, in units of the learning rate."""
        raise NotImplementedError(f"{type(self).__name__} must define play(self, state)")


class MatrixLearner(Learner):
    """An online learner for one matrix, of outputs by inputs.

    Its rule may also use `@`, `.mT`, `.shape`, `ops.eye`, `ops.eigh`, `ops.qr` and reductions along
    an axis. Tracing finds each field's shape. If it has an int field `block`, larger matrices are
    cut into blocks of at most that side, each with a state of its own. With an int field
    `aspect` too, a thin matrix's blocks are at most `aspect * max(its short side, aspect)` long.

    >>> from dataclasses import dataclass
    >>> from typing import NamedTuple
    >>> import olu
    >>> @dataclass(frozen=True)
    ... class RowNorms(olu.MatrixLearner):
    ...     class State(NamedTuple):
    ...         last: float = 0.0
    ...
    ...     def observe(self, state, loss):
    ...         return self.State(loss)
    ...
    ...     def play(self, state):
    ...         return -olu.ops.divide(state.last, olu.ops.norm(state.last, axis=-1))
    >>> olu.play(RowNorms(), [[[3.0, 4.0], [0.0, 2.0]]])[1].tolist()
    [[-0.6, -0.8], [0.0, -1.0]]
    """

    def initial(self, rows: Value = None, columns: Value = None) -> Any:
        """The state before any loss. A field may start at `ops.eye(rows)` or `ops.eye(columns)`."""
        return self.State()


def require_count(name: str, value: Any) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be an int of at least 1, not {value!r}")


def require_betas(betas: Any, ends: str = "[)") -> None:
    if len(betas) != 2:
        raise ValueError(f"betas must be a pair, not {betas}")
    for at, beta in enumerate(betas):
        require(f"betas[{at}]", beta, 0, 1, ends)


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
