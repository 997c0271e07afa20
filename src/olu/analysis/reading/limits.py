"""The most that is read or analysed."""

import math

MAX_VALUES = 100_000_000
MAX_ROUNDS = 10_000_000
MAX_TEXT_BYTES = 256 * 2**20


def require_size(shape: tuple[int, ...]) -> None:
    """Refuse gradients past the limits."""
    if math.prod(shape) > MAX_VALUES or (shape and shape[0] > MAX_ROUNDS):
        raise ValueError(
            f"the shape {shape} is past the limit of {MAX_VALUES:,} values and {MAX_ROUNDS:,} "
            "rounds. Keep a sample of the coordinates, or fewer rounds"
        )
