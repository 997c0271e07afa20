"""A traced function as straight-line instructions, and the jobs that a back end runs it on.

A kernel takes a table of jobs, and one table for each name in `Program.tables`:

- for an array, the address of its data in each tensor, indexed by the job's `TENSOR`;
- for a scalar, its values, indexed by the round;
- for a reduction, room for one float64 result a job.

A job covers `COUNT` coordinates from `START`. If the program repeats, it does so for each round
from `ROUND` up to `END`, with the arrays that it stores held in registers meanwhile. Otherwise it
runs once, and `ROUND` only picks the scalars. A streamed array is read or written afresh each
round: from `STREAM` in the job's first round, and `stride` further in each later one.

A job of a lined program covers `END` lines of `COUNT`. They start `PITCH` apart, but lie end to
end in the streamed arrays.

A repeating program may stop early. After one round, and then every few, `until` is evaluated on
the arrays as they are. If it holds for a whole strip of coordinates, `then` runs on that strip
once. Both get the scalars of the round that would be next.
"""

import functools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from olu.kernels.axes import MATRIX, SCALAR, Axes
from olu.kernels.graph import Node, lift, walk

TENSOR, START, COUNT, STREAM, ROUND, END, PITCH = range(JOB_WIDTH := 7)

CHECK_EVERY = 16
"""Rounds between two looks at `until`."""

NEUTRAL = {"sum": 0.0, "max": -np.inf}
"""Each kind of reduction, over nothing."""


class Array(NamedTuple):
    """An input or output with one value for every `per` coordinates."""

    name: Any
    dtype: str
    per: int = 1
    streamed: bool = False

    def read(self, weak: bool = False, axes: Axes = MATRIX) -> Node:
        return Node("array", self.dtype, value=self, weak=weak or axes == SCALAR, axes=axes)

    def first(self) -> Node:
        """The value before a repeating job's first round. Only for `until`."""
        return Node("first", self.dtype, value=self, weak=False)


def scalar(name: Hashable, dtype: str = "float64", weak: bool = True) -> Node:
    """An input with one value for a job's round."""
    return Node("scalar", dtype, value=name, weak=weak)


def index(axes: Axes = MATRIX) -> Node:
    """The low 32 bits of a coordinate's position in its tensor."""
    return Node("index", "int32", weak=False, axes=axes)


class Reduction(NamedTuple):
    """A sum over a job's coordinates, or their maximum, which is NaN if any is."""

    kind: str
    value: Any


class Instruction(NamedTuple):
    op: str
    dtype: str
    args: tuple[int, ...]  # positions of earlier instructions
    value: Any = None  # a constant's bits, a scalar's name or an Array


@dataclass(frozen=True)
class Program:
    """What a back end compiles. Integers are positions in `instructions`."""

    instructions: tuple[Instruction, ...]
    stores: tuple[tuple[Array, int], ...]
    reductions: tuple[tuple[Any, str, int], ...]  # name, kind, value
    when: int | None  # a condition on scalars; where it is false, the job does nothing
    until: int | None
    then: "Program | None"
    repeats: bool
    narrow: bool  # its jobs have one coordinate each, so vectors would be wasted
    lined: bool = False

    @functools.cached_property
    def arrays(self) -> tuple[Array, ...]:
        later = self.then.arrays if self.then else ()
        return tuple(dict.fromkeys([*self.reads, *self.writes, *later]))

    @functools.cached_property
    def reads(self) -> tuple[Array, ...]:
        read = (i.value for i in self.instructions if i.op in ("array", "first"))
        return tuple(dict.fromkeys([*read, *(self.then.reads if self.then else ())]))

    @functools.cached_property
    def writes(self) -> tuple[Array, ...]:
        written = (array for array, _ in self.stores)
        return tuple(dict.fromkeys([*written, *(self.then.writes if self.then else ())]))

    @functools.cached_property
    def scalars(self) -> dict[Any, str]:
        """Their dtypes, by name."""
        own = {i.value: i.dtype for i in self.instructions if i.op == "scalar"}
        return own | (self.then.scalars if self.then else {})

    @functools.cached_property
    def tables(self) -> tuple[Any, ...]:
        """The kernel's arguments, in order."""
        arrays = (array.name for array in self.arrays)
        return (*arrays, *self.scalars, *(name for name, _, _ in self.reductions))

    @functools.cached_property
    def has_blocks(self) -> bool:
        """Whether jobs must start at multiples of `ops.BLOCK`."""
        return any(i.op == "block_max" for i in self.instructions) or any(
            array.per > 1 for array in self.arrays
        )

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.instructions, self.stores))

    def needed_for(self, position: int) -> list[int]:
        """The instructions that a result depends on, in order."""
        needed = {position}
        for at in reversed(range(len(self.instructions))):
            if at in needed:
                needed.update(self.instructions[at].args)
        return sorted(needed)


def assemble(
    stores: Mapping[Array, Any],
    reductions: Mapping[Any, Reduction] | None = None,
    *,
    when: Any = None,
    until: Any = None,
    then: Program | None = None,
    repeats: bool = False,
    narrow: bool = False,
    lined: bool = False,
) -> Program:
    """Put in order the arithmetic that the results need, with each distinct operation once."""
    results = {array: lift(value).astype(array.dtype) for array, value in stores.items()}
    totals = {name: lift(reduction.value) for name, reduction in (reductions or {}).items()}
    totals = {name: node.astype(node.real) for name, node in totals.items()}
    when, until = (None if flag is None else lift(flag) for flag in (when, until))
    flags = [flag for flag in (when, until) if flag is not None]

    positions: dict[Instruction, int] = {}
    place: dict[Node, int] = {}
    for node in walk([*flags, *results.values(), *totals.values()]):
        value = node.value
        if node.op == "constant":  # as bits, so that NaN equals NaN and -0.0 differs from 0.0
            value = np.array(value, node.dtype).tobytes()
        instruction = Instruction(node.op, node.dtype, tuple(place[a] for a in node.args), value)
        place[node] = positions.setdefault(instruction, len(positions))
    return Program(
        instructions=tuple(positions),
        stores=tuple((array, place[node]) for array, node in results.items()),
        reductions=tuple((n, r.kind, place[totals[n]]) for n, r in (reductions or {}).items()),
        when=None if when is None else place[when],
        until=None if until is None else place[until],
        then=then,
        repeats=repeats,
        narrow=narrow,
        lined=lined,
    )


def constant_value(dtype: str, bits: bytes) -> Any:
    return np.frombuffer(bits, dtype).item()


def inputs(roots: Iterable[Any]) -> set[Any]:
    """The names of the arrays and scalars that the roots depend on."""
    return {node.name for node in walk(roots) if node.op in ("array", "first", "scalar")}


def live(carried: Mapping[Any, Any], roots: Iterable[Any]) -> set[Any]:
    """The inputs that the roots depend on, now or through `carried` values of earlier rounds."""
    names = inputs(roots)
    while more := inputs(carried[name] for name in names & carried.keys()) - names:
        names |= more
    return names


def split_jobs(tensors: Any, starts: Any, counts: Any, size: int) -> np.ndarray:
    """Jobs of at most `size` coordinates that cover the given ranges. `ROUND` is the tensor."""
    tensors, starts, counts = np.broadcast_arrays(*np.atleast_1d(tensors, starts, counts))
    pieces = -(-counts.astype(np.int64) // size)
    owner = np.repeat(np.arange(len(pieces)), pieces)
    offset = (np.arange(len(owner)) - (np.cumsum(pieces) - pieces)[owner]) * size
    jobs = np.zeros((len(owner), JOB_WIDTH), np.int64)
    jobs[:, TENSOR] = jobs[:, ROUND] = tensors[owner]
    jobs[:, START] = jobs[:, STREAM] = starts[owner] + offset
    jobs[:, COUNT] = np.minimum(counts[owner] - offset, size)
    return jobs
