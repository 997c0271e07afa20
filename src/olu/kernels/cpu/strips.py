"""A strip: the coordinates of a job that the CPU works on together, as one or more vectors."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from olu.kernels.cpu import passes
from olu.kernels.cpu.vectors import I64, REGISTER_BYTES, Vectors, counting, is_flushed, pointer_to
from olu.kernels.program import NEUTRAL, Array, Program
from olu.ops import BLOCK

_PASS = 192  # coordinates. In longer passes, the requests to memory come in bursts.


class Shape(NamedTuple):
    """A whole strip has up to `vectors` vectors of `lanes`. Masked ones of `tail` finish a job."""

    lanes: int
    vectors: int
    tail: int


def shape_for(program: Program) -> Shape:
    """A rule is one long chain of dependent operations, so several registers must be in flight."""
    if program.narrow:
        return Shape(1, 1, 1)
    register = REGISTER_BYTES // (8 if all(a.dtype == "float64" for a in program.arrays) else 4)
    least = BLOCK if program.has_blocks else 1
    # AVX-512 has the registers to keep four vectors' values at once.
    if REGISTER_BYTES < 64 and len(passes.split(program)) > 1 and not program.repeats:
        lanes = max(least, 16)
        return Shape(lanes, _PASS // lanes, max(least, register))
    # A long rule has enough in flight already, and would only take longer to compile.
    lanes = register * (4 if len(program.instructions) < 300 else 2)
    # A round must wait for the one before, and a second register's worth fits in that wait.
    tail = 2 * register if program.repeats and REGISTER_BYTES < 64 else register
    return Shape(max(least, lanes), 1, max(least, tail))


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
    """`count` vectors, at most `room`. A repeating program has one, which it holds in registers."""

    def __init__(
        self, program: Program, v: Vectors, cursor: Cursor, room: int = 1, count: ir.Value = None
    ) -> None:
        self.v, self.builder, self.cursor = v, v.builder, cursor
        self._program, self._room, self._count = program, room, count
        self._vector = I64(0)
        resident = [array for array in program.arrays if program.repeats and not array.streamed]
        self._held = {array: self._buffer(array.dtype) for array in resident}

    def hold(self) -> None:
        for array in self._held:
            if array in self._program.reads:
                self._prefetch(array)
                self._keep(self._held[array], self._load(array))

    def write_back(self) -> None:
        for array in self._held:
            if array in self._program.writes:
                self._store(array, self._kept(self._held[array]))

    def run(self, program: Program, accumulators: Sequence[ir.Value] = ()) -> None:
        """One round. Each reduction has an accumulator."""
        parts = passes.split(program) if self._room > 1 else passes.whole(program)
        left = {at: self._buffer(program.instructions[at].dtype) for at in parts[-1].takes}
        in_memory = [array for array in program.arrays if array not in self._held]
        for number, part in enumerate(parts):
            with self._each_vector():
                for array in in_memory[number :: len(parts)]:  # an even flow of requests
                    self._prefetch(array)
                values = {at: self._kept(left[at]) for at in part.takes}
                self._compute(program, part.computes, values)
                if part is parts[-1]:
                    self._finish(program, values, accumulators)
                else:
                    for at, buffer in left.items():
                        self._keep(buffer, values[at])

    def holds_everywhere(self, condition: int) -> ir.Value:
        """Whether one of the program's conditions is true at every coordinate."""
        v, values = self.v, dict[int, ir.Value]()
        self._compute(self._program, self._program.needed_for(condition), values)
        return v.first(v.reduce("all", v.masked(values[condition], v.constant(1, "bool")), "bool"))

    def _compute(
        self, program: Program, wanted: Iterable[int], values: dict[int, ir.Value]
    ) -> None:
        v, scalars = self.v, self.cursor.scalars
        for at in wanted:
            op, dtype, args, value = instruction = program.instructions[at]
            if op == "array" and value in self._held:
                values[at] = self._kept(self._held[value])
            elif op in ("array", "first"):  # memory changes only in `write_back`
                values[at] = self._load(value)
            elif op == "scalar":
                values[at] = v.splat(scalars[value])
            elif op == "cast" and (scalar := program.instructions[args[0]]).op == "scalar":
                one = Vectors(self.builder, 1)  # LLVM would convert every lane
                converted = one.cast(one.splat(scalars[scalar.value]), scalar.dtype, dtype)
                values[at] = v.splat(v.first(converted))
            elif op == "flush" and is_flushed(program, args[0]):
                values[at] = values[args[0]]
            elif op == "index":
                values[at] = v.count_from(self._position(self.cursor.start))
            else:
                given = program.instructions[args[-1]].dtype if args else ""
                values[at] = v.compute(instruction, [values[arg] for arg in args], given)

    def _finish(
        self, program: Program, values: Mapping[int, ir.Value], accumulators: Sequence[ir.Value]
    ) -> None:
        for array, at in program.stores:
            if array in self._held:
                self._keep(self._held[array], values[at])
            else:
                self._store(array, values[at])
        for (_, kind, at), total in zip(program.reductions, accumulators, strict=True):
            so_far = self._accumulated(self.builder.load(total), kind, program, values, at)
            self.builder.store(so_far, total)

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

    @contextlib.contextmanager
    def _each_vector(self) -> Iterator[None]:
        if self._room == 1:
            yield
        else:
            with counting(self.builder, I64(0), self._count) as self._vector:
                yield

    def _buffer(self, dtype: str) -> ir.Value:
        """Room for a value at each coordinate. For one vector, LLVM makes it a register."""
        return cgutils.alloca_once(self.builder, self.v.type(dtype), self._room)

    def _keep(self, buffer: ir.Value, value: ir.Value) -> None:
        self.builder.store(value, self.builder.gep(buffer, [self._vector]))

    def _kept(self, buffer: ir.Value) -> ir.Value:
        return self.builder.load(self.builder.gep(buffer, [self._vector]))

    def _position(self, start: ir.Value) -> ir.Value:
        return self.builder.add(start, self.builder.mul(self._vector, I64(self.v.lanes)))

    def _element(self, array: Array) -> ir.Value:
        position = self._position(self.cursor.stream if array.streamed else self.cursor.start)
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
