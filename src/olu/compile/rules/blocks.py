"""Cut a matrix into blocks of at most a given side: whole ones first, then what is left."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from olu import ops
from olu.learners import Learner


class Region(NamedTuple):
    """A rectangle of equal blocks."""

    rows: range  # where each block starts; its step is the block's height
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.step, self.columns.step


def regions(learner: Learner | None, rows: int, columns: int) -> list[Region]:
    """At most four, row by row."""
    side = getattr(learner, "block", None)
    if side is not None and (type(side) is not int or side < 1):
        raise ValueError(f"a matrix learner's block must be None or an int from 1, not {side!r}")
    if side and (aspect := getattr(learner, "aspect", None)):
        side = min(side, aspect * max(min(rows, columns), aspect))
    return [
        Region(r, c) for r in _runs(rows, side or rows) for c in _runs(columns, side or columns)
    ]


def _runs(size: int, side: int) -> list[range]:
    whole = size - size % side if size else 0
    return [range(a, b, min(side, b - a)) for a, b in ((0, whole), (whole, size)) if a < b]


def stacked(x: Any, region: Region) -> Any:
    """A region of NumPy or JAX matrices, with two more leading axes that count its blocks."""
    rows, columns = region
    part = x[..., rows.start : rows.stop, columns.start : columns.stop]
    return part.reshape(*x.shape[:-2], len(rows), rows.step, len(columns), -1).swapaxes(-3, -2)


def joined(parts: Sequence[Any], cut: Sequence[Region]) -> Any:
    """The inverse of `stacked`, for all regions."""
    strips: dict[range, list[Any]] = {}
    for part, (rows, columns) in zip(parts, cut, strict=True):
        shape = *part.shape[:-4], rows.stop - rows.start, columns.stop - columns.start
        strips.setdefault(rows, []).append(part.swapaxes(-3, -2).reshape(shape))
    library = ops.library_of(*parts)
    return library.concatenate([library.concatenate(row, -1) for row in strips.values()], -2)
