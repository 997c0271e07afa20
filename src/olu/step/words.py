"""What a storage format keeps in memory."""

from typing import NamedTuple

PER_TENSOR = 0


class Word(NamedTuple):
    """One stored array, with a value for every `per` coordinates: 1, `ops.BLOCK` or `PER_TENSOR`.

    Its name is its key in `optimizer.state[p]`, so no two formats may use one name for different
    things. Its dtype is a float (16, 32 or 64), an int (8, 16 or 32) or uint8. A `PER_TENSOR`
    word is a float64 that depends on no coordinate.
    """

    name: str
    dtype: str
    per: int = 1
    axes: tuple[str, str] | None = None  # of each block of a matrix, unless it is like the weight
