"""Line up losses, updates and comparators as (T, d) arrays, or say how their shapes differ."""

from typing import Any

import numpy as np

from olu.analysis.inputs import as_numbers, as_rounds


class Game:
    """A checked sequence of losses, with its coordinates flattened."""

    def __init__(self, losses: Any, name: str = "losses", keep_float32: bool = False) -> None:
        array = as_rounds(losses, name, keep_float32=keep_float32)
        if array.size == 0:
            raise ValueError(f"{name} is empty: its shape is {array.shape}")
        self.rounds, self.shape = len(array), array.shape[1:]
        self.losses = array.reshape(self.rounds, -1)
        self.keep_float32 = keep_float32

    def sequence(self, values: Any, name: str) -> np.ndarray:
        """One row a round. A row T + 1, which no loss meets, is dropped."""
        array = as_rounds(values, name, keep_float32=self.keep_float32)
        if array.shape[1:] != self.shape or len(array) - self.rounds not in (0, 1):
            raise ValueError(
                f"{name} has shape {array.shape}, but losses of shape {(self.rounds, *self.shape)} "
                f"need that shape or {(self.rounds + 1, *self.shape)}"
            )
        return array[: self.rounds].reshape(self.losses.shape)

    def point(self, values: Any, name: str, finite: bool = True) -> np.ndarray:
        """One row, from one number or one for each coordinate."""
        array = as_numbers(values, name, finite=finite)
        if array.shape not in ((), self.shape):
            raise ValueError(
                f"{name} has shape {array.shape}, but must be one number or have the shape of "
                f"one round, {self.shape}"
            )
        return np.broadcast_to(array, self.shape).reshape(1, -1).copy()

    def matrices(self, rows: np.ndarray) -> np.ndarray:
        """With each row in the shape of a round, which must have two axes or more."""
        if len(self.shape) < 2:
            raise ValueError(
                f"losses must have shape (rounds, rows, columns), not {(self.rounds, *self.shape)}"
            )
        return rows.reshape(-1, *self.shape)

    def result(self, values: np.ndarray, per_coordinate: bool) -> Any:
        """Give the last axis the coordinates' shape again, or sum over it."""
        if per_coordinate:
            return values.reshape((*values.shape[:-1], *self.shape))
        return values.sum(-1) if values.ndim > 1 else float(values.sum())


def steps(comparators: np.ndarray) -> np.ndarray:
    """`|u_t - u_(t-1)|` for t from 1 to T - 1."""
    moves = np.diff(comparators, axis=0)
    return np.abs(moves, out=moves)
