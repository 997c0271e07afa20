"""A parameter as matrices of outputs by inputs, and those as blocks."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from olu.compile.rules.blocks import regions
from olu.kernels.axes import COLUMNS, ONE, ROWS, Axes
from olu.learners import Learner

LAYOUTS = True, "transposed", "convolution", "transposed convolution"
"""What a group's "matrix" may be, besides False."""


class Block(NamedTuple):
    start: int  # its first element, in the parameter's memory
    shape: tuple[int, int]

    def size(self, axes: Axes) -> int:
        return math.prod(shape_of(axes, self.shape))


def shape_of(axes: Axes, shape: tuple[int, int]) -> tuple[int, int]:
    sizes = {ONE: 1, ROWS: shape[0], COLUMNS: shape[1]}
    return sizes[axes[0]], sizes[axes[1]]


class Matrices:
    """`split` cuts the outputs into so many equal matrices, or into those of the given sizes."""

    def __init__(
        self, shape: Sequence[int], layout: Any, split: Any, learner: Learner | None, label: str
    ) -> None:
        if not any(
            layout is known or (layout == known and type(layout) is str) for known in LAYOUTS
        ):
            choices = ", ".join(map(repr, LAYOUTS))
            raise ValueError(f'"matrix" must be False or one of {choices}, not {layout!r}')
        self.order = list(range(len(shape)))  # of the axes in memory
        self.transposed = layout == "transposed"  # whether the inputs come first there
        if layout == "transposed convolution" and len(shape) > 1:
            self.order[:2] = 1, 0
        shape = [shape[axis] for axis in self.order] + [1] * (2 - len(shape))
        is_stack = len(shape) == 3 and layout in (True, "transposed")
        self.count, *shape = shape if is_stack else [1, *shape]
        if self.transposed:
            shape = [math.prod(shape[:-1]), shape[-1]]
        lines, self.pitch = shape[0], math.prod(shape[1:])
        outputs, self.inputs = (self.pitch, lines) if self.transposed else (lines, self.pitch)
        self.parts = _parts(outputs, split, label)

        steps = (1, self.pitch) if self.transposed else (self.pitch, 1)
        firsts = itertools.accumulate(self.parts, initial=0)
        pairs = [
            (first, regions(learner, n, self.inputs))
            for first, n in zip(firsts, self.parts, strict=False)
        ]
        self.blocks = [
            Block(
                number * lines * self.pitch + (first + row) * steps[0] + column * steps[1],
                region.shape,
            )
            for number in range(self.count)
            for first, cut in pairs
            for region in cut
            for row, column in itertools.product(*region)
        ]

    def __str__(self) -> str:
        sizes = dict.fromkeys(self.parts)
        shapes = (f"{self.count * self.parts.count(n)} of {n} x {self.inputs}" for n in sizes)
        text = ", ".join(shape.removeprefix("1 of ") for shape in shapes)
        is_cut = len(self.blocks) > self.count * len(self.parts)
        return text + f", in {len(self.blocks)} blocks" * is_cut

    def state_shape(self, axes: Axes) -> tuple[int, ...]:
        """Of a field with these axes in each block. Those of several blocks lie end to end."""
        if len(self.blocks) != 1:
            return (sum(block.size(axes) for block in self.blocks),)
        return shape_of(axes, self.blocks[0].shape) if axes != (ONE, ONE) else ()


def _parts(outputs: int, split: Any, label: str) -> list[int]:
    is_count = type(split) is int and split > 0
    parts = [outputs // split] * split if is_count else split
    if not isinstance(parts, Sequence) or any(type(n) is not int or n < 0 for n in parts):
        raise ValueError(f'"split" must be a count or a list of sizes, not {split!r}')
    if sum(parts) != outputs:
        raise ValueError(f'"split" is {split}, but {label} has {outputs} outputs')
    return list(parts)
