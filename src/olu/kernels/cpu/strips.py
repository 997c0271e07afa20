"""A strip: the coordinates of a job that the CPU works on together, as one wide vector."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from olu.kernels.cpu.vectors import I64, REGISTER_BYTES, Vectors, flushed_values, pointer_to
from olu.kernels.program import NEUTRAL, Array, Program
from olu.ops import BLOCK


class Shape(NamedTuple):
    """A whole strip has so many `lanes`. Masked ones of `tail` finish a job."""

    lanes: int
    tail: int


def shape_for(program: Program) -> Shape:
    """A rule is one long chain of dependent operations, so several registers must be in flight."""
    if program.narrow:
        return Shape(1, 1)
    register = REGISTER_BYTES // (8 if all(a.dtype == "float64" for a in program.arrays) else 4)
    least = BLOCK if program.has_blocks else 1
    # A long rule has enough in flight already, and would only take longer to compile.
    lanes = register * (4 if len(program.instructions) < 300 else 2)
    # A round must wait for the one before, and a second register's worth fits in that wait.
    tail = 2 * register if program.repeats and REGISTER_BYTES < 64 else register
    return Shape(max(least, lanes), max(least, tail))


def is_count(program: Program, kind: str, at: int) -> bool:
    """Whether a reduction sums a condition, which takes one instruction in integers."""
    op, dtype, args, _ = program.instructions[at]
    is_cast = (kind, op, dtype) == ("sum", "cast", "float32") and not program.repeats
    return is_cast and program.instructions[args[0]].dtype == "bool"


@dataclass
class Cursor:
    """Where a loop has got to. All are LLVM values."""

    addresses: Mapping[Array, ir.Value]  # in the job's tensor
    start: ir.Value  # the strip's place in the arrays
    stream: ir.Value  # and in the streamed ones, this round
    ahead: ir.Value  # how far on to prefetch
    stream_ahead: ir.Value
    scalars: Mapping[int, ir.Value]


class Strip:
    """A repeating program holds its arrays in registers between rounds."""

    def __init__(self, program: Program, v: Vectors, cursor: Cursor) -> None:
        self.v, self.builder, self.cursor, self._program = v, v.builder, cursor, program
        resident = [array for array in program.arrays if program.repeats and not array.streamed]
        self._held = {a: cgutils.alloca_once(self.builder, v.type(a.dtype)) for a in resident}

    def hold(self) -> None:
        for array, cell in self._held.items():
            if array in self._program.reads:
                self._prefetch(array)
                self.builder.store(self._load(array), cell)

    def write_back(self) -> None:
        for array, cell in self._held.items():
            if array in self._program.writes:
                self._store(array, self.builder.load(cell))

    def run(self, program: Program, accumulators: Sequence[ir.Value] = ()) -> None:
        """One round. Each reduction has an accumulator."""
        for array in program.arrays:
            if array not in self._held:
                self._prefetch(array)
        values = self._compute(program, range(len(program.instructions)))
        for array, at in program.stores:
            if array in self._held:
                self.builder.store(values[at], self._held[array])
            else:
                self._store(array, values[at])
        for (_, kind, at), total in zip(program.reductions, accumulators, strict=True):
            so_far = self._accumulated(self.builder.load(total), kind, program, values, at)
            self.builder.store(so_far, total)

    def holds_everywhere(self, condition: int) -> ir.Value:
        """Whether one of the program's conditions is true at every coordinate."""
        v, values = self.v, self._compute(self._program, self._program.needed_for(condition))
        return v.first(v.reduce("all", v.masked(values[condition], v.constant(1, "bool")), "bool"))

    def _compute(self, program: Program, wanted: Iterable[int]) -> dict[int, ir.Value]:
        v, scalars, values = self.v, self.cursor.scalars, dict[int, ir.Value]()
        for at in wanted:
            op, dtype, args, value = instruction = program.instructions[at]
            if op == "array" and value in self._held:
                values[at] = self.builder.load(self._held[value])
            elif op in ("array", "first"):  # memory changes only in `write_back`
                values[at] = self._load(value)
            elif op == "scalar":
                values[at] = v.splat(scalars[value])
            elif op == "cast" and (scalar := program.instructions[args[0]]).op == "scalar":
                one = Vectors(self.builder, 1)  # LLVM would convert every lane
                converted = one.cast(one.splat(scalars[scalar.value]), scalar.dtype, dtype)
                values[at] = v.splat(v.first(converted))
            elif op == "flush" and args[0] in flushed_values(program):
                values[at] = values[args[0]]
            elif op == "index":
                values[at] = v.count_from(self.cursor.start)
            else:
                given = program.instructions[args[-1]].dtype if args else ""
                values[at] = v.compute(instruction, [values[arg] for arg in args], given)
        return values

    def _accumulated(
        self, total: ir.Value, kind: str, program: Program, values: Mapping[int, ir.Value], at: int
    ) -> ir.Value:
        """The accumulator may be narrower than the strip."""
        b, v, narrow = self.builder, self.v, Vectors(self.builder, total.type.count)
        op, dtype, args, _ = term = program.instructions[at]
        fused, counts = kind == "sum" and op == "multiply", is_count(program, kind, at)
        neutral = v.constant(NEUTRAL[kind], "bool" if counts else dtype)
        inside = [v.masked(values[arg], neutral) for arg in (args if fused or counts else [at])]
        for first in range(0, v.lanes, narrow.lanes):
            parts = [v.pick(value, range(first, first + narrow.lanes)) for value in inside]
            if fused:
                total = narrow.compute(term._replace(op="fma"), [*parts, total], dtype)
            elif counts:
                total = b.sub(total, b.sext(parts[0], total.type))
            elif (kind, op) == ("max", "abs"):  # sizes are in the order of their bits, NaN last
                bits = dtype.replace("float", "int")
                old, new = (b.bitcast(x, narrow.type(bits)) for x in (total, parts[0]))
                total = b.bitcast(narrow.combine(kind, old, new, bits), total.type)
            else:
                total = narrow.combine(kind, total, parts[0], dtype)
        return total

    def _element(self, array: Array) -> ir.Value:
        position = self.cursor.stream if array.streamed else self.cursor.start
        if array.per > 1:
            position = self.builder.udiv(position, I64(array.per))
        return pointer_to(self.builder, self.cursor.addresses[array], position, array.dtype)

    def _load(self, array: Array) -> ir.Value:
        if array.per == 1:
            return self.v.load(self._element(array), array.dtype)
        blocks = Vectors(self.builder, -(-self.v.lanes // array.per))
        spread = (lane // array.per for lane in range(self.v.lanes))
        return self.v.pick(blocks.load(self._element(array), array.dtype), spread)

    def _store(self, array: Array, value: ir.Value) -> None:
        if array.per == 1:
            self.v.store(self._element(array), value)
        else:
            blocks = self.v.pick(value, range(0, self.v.lanes, array.per))
            Vectors(self.builder, blocks.type.count).store(self._element(array), blocks)

    def _prefetch(self, array: Array) -> None:
        """The processor's own prefetcher stops at each page, and cannot follow rows."""
        if array.per == 1 and not self._program.narrow:
            b, here = self.builder, self._element(array)
            ahead = self.cursor.stream_ahead if array.streamed else self.cursor.ahead
            for line in range(0, self.v.lanes, 64 // np.dtype(array.dtype).itemsize):
                self.v.prefetch(b.gep(here, [b.add(ahead, I64(line))]))
