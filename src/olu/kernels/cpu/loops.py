"""The CPU's loop over jobs, rounds and strips of coordinates, built in LLVM for Numba."""

import contextlib
from collections.abc import Iterator

from llvmlite import ir
from numba.core import cgutils

from olu.kernels.cpu.strips import Cursor, Strip, is_count, shape_for
from olu.kernels.cpu.vectors import (
    I1,
    I64,
    REGISTER_BYTES,
    Vectors,
    counting,
    flushing_subnormals,
    pointer_to,
)
from olu.kernels.program import (
    CHECK_EVERY,
    COUNT,
    END,
    JOB_WIDTH,
    NEUTRAL,
    PITCH,
    ROUND,
    START,
    STREAM,
    TENSOR,
    Program,
)

# A frame is a row of int64: these five, then the address of each of the program's tables.
# Threads claim RUN jobs at a time by adding to CLAIMED, until that passes LAST.
CLAIMED, RUN, LAST, JOBS, STRIDE, TABLES = range(6)

_AHEAD = 768  # coordinates between a strip and the one that it prefetches
_TILE = 32  # rounds that a streaming job gives to one strip, so that it reads whole rows in turn


class JobLoop:
    """Emits the code that claims and runs the jobs of a frame."""

    def __init__(self, builder: ir.IRBuilder, program: Program, frame: ir.Value) -> None:
        self.builder, self.program = builder, program
        self.claimed = pointer_to(builder, frame, I64(CLAIMED), "int64")
        self.run, self.last, self.jobs, self.stride = (
            self._read(frame, I64(at), "int64") for at in (RUN, LAST, JOBS, STRIDE)
        )
        self.tables = {
            name: self._read(frame, I64(at), "int64")
            for at, name in enumerate(program.tables, TABLES)
        }

    def emit(self) -> None:
        b = self.builder
        with flushing_subnormals(b):
            b.branch(claim := b.append_basic_block("claim"))
            b.position_at_end(claim)
            first = b.atomic_rmw("add", self.claimed, self.run, "monotonic")
            with b.if_then(b.icmp_signed("<", first, self.last)):
                self._jobs(first, self._least(b.add(first, self.run), self.last))
                b.branch(claim)

    def _jobs(self, first: ir.Value, last: ir.Value) -> None:
        b = self.builder
        with counting(b, first, last) as number:
            row = b.mul(number, I64(JOB_WIDTH))
            cells = (b.add(row, I64(at)) for at in range(JOB_WIDTH))
            self.job = [self._read(self.jobs, cell, "int64") for cell in cells]
            self.ahead, self.line = self._ahead(number, last), (self.job[START], self.job[STREAM])
            self.addresses = {
                array: self._read(self.tables[array.name], self.job[TENSOR], "int64")
                for array in self.program.arrays
            }
            self.totals = {
                name: pointer_to(b, self.tables[name], number, "float64")
                for name, _, _ in self.program.reductions
            }
            for name, kind, _ in self.program.reductions:
                b.store(ir.DoubleType()(NEUTRAL[kind]), self.totals[name])
            # Read once: the compiler cannot know that the stores leave scalars alone.
            self.scalars = self._scalars(self.program, self.job[ROUND])
            with b.if_then(self._wanted()):
                if self.program.repeats and self.program.until is None and not self.program.narrow:
                    with counting(b, self.job[ROUND], self.job[END], _TILE) as begin:
                        self._strips(begin, self._at_most(begin, _TILE))
                else:
                    self._strips(self.job[ROUND], self.job[END])

    def _ahead(self, number: ir.Value, last: ir.Value) -> ir.Value:
        """How far to prefetch: along a long job, or to a later one of a series of short rows."""
        b = self.builder
        long = b.icmp_signed(">", self.job[COUNT], I64(_AHEAD))
        if self.program.lined:
            return b.select(long, I64(_AHEAD), b.mul(self.job[PITCH], I64(3)))
        later = b.add(number, I64(3))
        later = b.select(b.icmp_signed("<", later, last), later, number)
        start = self._read(self.jobs, b.add(b.mul(later, I64(JOB_WIDTH)), I64(START)), "int64")
        return b.select(long, I64(_AHEAD), b.sub(start, self.job[START]))

    def _wanted(self) -> ir.Value:
        if (when := self.program.when) is None:
            return I1(1)
        strip = Strip(self.program, Vectors(self.builder, 1), self._cursor(I64(0)))
        return strip.holds_everywhere(when)

    def _cursor(self, offset: ir.Value) -> Cursor:
        b = self.builder
        start, stream = (b.add(at, offset) for at in self.line)
        # A repeating job next wants the same strip, a tile of rounds later.
        later = b.mul(self.stride, I64(_TILE)) if self.program.repeats else I64(_AHEAD)
        return Cursor(self.addresses, start, stream, self.ahead, later, self.scalars)

    def _strips(self, begin: ir.Value, end: ir.Value) -> None:
        b, count = self.builder, self.job[COUNT]
        lanes, tail = shape_for(self.program)
        whole = b.and_(count, I64(-lanes))
        # One register for each sum, so that its order is the same whatever else the kernel does.
        with self._summing(min(tail, REGISTER_BYTES // 4)), self._lines():
            with counting(b, I64(0), whole, lanes) as offset:
                self._run(Strip(self.program, Vectors(b, lanes), self._cursor(offset)), begin, end)
            if lanes == 1:
                return
            with counting(b, whole, count, tail) as offset:
                v = Vectors(b, tail)
                left = v.splat(b.trunc(b.sub(count, offset), ir.IntType(32)))
                masked = Vectors(b, tail, b.icmp_signed("<", v.count_from(I64(0)), left))
                self._run(Strip(self.program, masked, self._cursor(offset)), begin, end)

    @contextlib.contextmanager
    def _lines(self) -> Iterator[None]:
        b, job = self.builder, self.job
        with counting(b, I64(0), job[END] if self.program.lined else I64(1)) as line:
            start, stream = b.mul(line, job[PITCH]), b.mul(line, job[COUNT])
            self.line = b.add(job[START], start), b.add(job[STREAM], stream)
            yield

    @contextlib.contextmanager
    def _summing(self, lanes: int) -> Iterator[None]:
        """Give each reduction a vector of accumulators, and fold it into the job's total after."""
        b, v = self.builder, Vectors(self.builder, lanes)
        dtypes = [
            "int32" if is_count(self.program, kind, at) else self.program.instructions[at].dtype
            for _, kind, at in self.program.reductions
        ]
        self.accumulators = [
            cgutils.alloca_once_value(b, v.constant(NEUTRAL[kind], dtype))
            for (_, kind, _), dtype in zip(self.program.reductions, dtypes, strict=True)
        ]
        yield
        for (name, kind, _), dtype, accumulator in zip(
            self.program.reductions, dtypes, self.accumulators, strict=True
        ):
            part = v.first(v.reduce(kind, v.cast(b.load(accumulator), dtype, "float64"), "float64"))
            total = self.totals[name]
            b.store(v.combine(kind, b.load(total), part, "float64"), total)

    def _run(self, strip: Strip, begin: ir.Value, end: ir.Value) -> None:
        if not self.program.repeats:
            return strip.run(self.program, self.accumulators)
        strip.hold()
        if self.program.until is None:
            self._rounds(strip, begin, end)
        else:
            self._rounds_until(strip, self.program.until, begin, end)
        strip.write_back()

    def _rounds(self, strip: Strip, begin: ir.Value, end: ir.Value) -> None:
        b, cursor, stream = self.builder, strip.cursor, strip.cursor.stream
        with counting(b, begin, end) as now:
            cursor.scalars = self._scalars(self.program, now)
            cursor.stream = b.add(stream, b.mul(b.sub(now, self.job[ROUND]), self.stride))
            strip.run(self.program, self.accumulators)
        cursor.stream = stream

    def _rounds_until(self, strip: Strip, until: int, begin: ir.Value, end: ir.Value) -> None:
        b, then = self.builder, self.program.then
        reached = cgutils.alloca_once(b, I64)
        b.store(begin, reached)
        finished = b.append_basic_block("finished")
        with counting(b, b.sub(begin, I64(CHECK_EVERY - 1)), end, CHECK_EVERY) as first:
            stop = self._at_most(first, CHECK_EVERY)
            self._rounds(strip, b.load(reached), stop)
            b.store(stop, reached)
            with b.if_then(b.icmp_signed("<", stop, end)):
                strip.cursor.scalars = self._scalars(self.program, stop)
                with b.if_then(strip.holds_everywhere(until)):
                    b.branch(finished)
        b.branch(finished)
        b.position_at_end(finished)
        with b.if_then(b.icmp_signed("<", b.load(reached), end)):
            assert then is not None
            strip.cursor.scalars = self._scalars(then, b.load(reached))
            strip.run(then)

    def _scalars(self, program: Program, row: ir.Value) -> dict[int, ir.Value]:
        scalars = program.scalars.items()
        return {name: self._read(self.tables[name], row, dtype) for name, dtype in scalars}

    def _at_most(self, begin: ir.Value, rounds: int) -> ir.Value:
        return self._least(self.builder.add(begin, I64(rounds)), self.job[END])

    def _least(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def _read(self, address: ir.Value, at: ir.Value, dtype: str) -> ir.Value:
        return self.builder.load(pointer_to(self.builder, address, at, dtype))
