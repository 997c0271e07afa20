"""A program as the source text of a Triton kernel: the GPU's loop and table of primitives.

The text holds only positions and numbers, never a name that a user chose.
"""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np

from olu.kernels.graph import is_float
from olu.kernels.program import (
    CHECK_EVERY,
    JOB_WIDTH,
    NEUTRAL,
    Array,
    Instruction,
    Program,
    constant_value,
)
from olu.ops import BLOCK

_PRIMITIVES = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "negative": "{} * -1",
    "divide": "{} / {}",
    "sqrt": "tl.sqrt({})",
    "abs": "tl.abs({})",
    "floor": "tl.floor({})",
    "fma": "tl.fma({}, {}, {})",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "bitwise_xor": "{} ^ {}",
    "left_shift": "{} << {}",
    "right_shift": "{} >> {}",
    "where": "tl.where({}, {}, {})",
    "cast": "{}.to({dtype})",
    "bitcast": "{}.to({dtype}, bitcast=True)",
}
# In float32, Triton's plain division and root are approximations.
_FLOAT32_PRIMITIVES = _PRIMITIVES | {"divide": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}


def source(program: Program) -> str:
    """`kernel(jobs, stride, *tables, LANES, TAIL)`, to be launched once for each job."""
    return _Writer(program).text()


def _type(dtype: str) -> str:
    return "tl.int1" if dtype == "bool" else f"tl.{dtype}"


def _total(kind: str, accumulators: list[str]) -> str:
    """A job's result. Only this is float64, which most GPUs are slow at."""
    parts = [f"tl.{kind}({each}, 0).to(tl.float64)" for each in accumulators]
    if kind == "max":  # which passes over NaN
        largest = f"tl.maximum({', '.join(parts)})" if len(parts) > 1 else parts[0]
        parts = [largest, *(f"tl.sum(tl.where({x} == {x}, 0, {x}), 0)" for x in accumulators)]
    return " + ".join(parts)


class _Writer:
    def __init__(self, program: Program) -> None:
        self.program, self.lines, self.depth = program, list[str](), 0
        self.number = {name: at for at, name in enumerate(program.tables)}
        self.widths = ["TAIL"] if program.narrow else ["LANES", "TAIL"]
        self.width = "1"  # of the values that are being written

    def text(self) -> str:
        program, line = self.program, self._line
        tables = "".join(f"table{at}, " for at in self.number.values())
        widths = "LANES: tl.constexpr, TAIL: tl.constexpr"
        with self._block(f"def kernel(jobs, stride, {tables}{widths})"):
            line("job = tl.program_id(0).to(tl.int64)")
            for at, name in enumerate(
                ["tensor", "start", "count", "stream", "first", "end", "pitch"]
            ):
                line(f"{name} = tl.load(jobs + job * {JOB_WIDTH} + {at})")
            line("count = count.to(tl.int32)")  # and so offsets, which saves registers
            for at in () if program.repeats else map(self.number.__getitem__, program.scalars):
                line(f"scalar{at} = tl.load(table{at} + first)")  # in a loop, it would stay there
            for width in self.widths:
                self.width = width
                for name, kind, at in program.reductions:
                    neutral = self._constant(NEUTRAL[kind], program.instructions[at].dtype)
                    line(f"total{self.number[name]}{self.width} = {neutral}")
            if program.when is None:
                self._job()
            else:
                self.width = "1"
                self._compute(program, program.needed_for(program.when), "w", "first", "")
                with self._block(f"if tl.max(w{program.when}.to(tl.int32), 0) != 0"):
                    self._job()
            for name, kind, _ in program.reductions:
                at = self.number[name]
                total = _total(kind, [f"total{at}{width}" for width in self.widths])
                line(f"tl.store(table{at} + job, {total})")
        return "\n".join(self.lines) + "\n"

    def _job(self) -> None:
        if not self.program.lined:
            return self._run_of_coordinates()
        with self._block("while end > 0"):
            self._run_of_coordinates()
            for update in ("start += pitch", "stream += count", "end -= 1"):
                self._line(update)

    def _run_of_coordinates(self) -> None:
        """Whole strips at 16-byte addresses move in 128-bit words. The rest go under a mask.

        Each masked lane needs an address of its own, so a wide tail would take many registers.
        """
        line = self._line
        line("offset = count * 0")
        line("misfit = start * 0")
        for array in self.program.arrays:
            at, size = self.number[array.name], np.dtype(array.dtype).itemsize
            position = "stream" if array.streamed else f"start // {array.per}"
            line(f"address{at} = tl.load(table{at} + tensor) + {position} * {size}")
            if array.per == 1:
                line(f"misfit = misfit | address{at}" + f" | stride * {size}" * array.streamed)
        if not self.program.narrow:
            line("whole = tl.where((misfit & 15) == 0, count - count % LANES, 0)")
            with self._block("while offset < whole"):
                self._strip("LANES", mask="")
        with self._block("while offset < count"):
            self._strip("TAIL", mask="inside")

    def _strip(self, width: str, mask: str) -> None:
        program, line, self.width = self.program, self._line, width
        line(f"lane = tl.arange(0, {width})")
        if mask:
            line(f"{mask} = lane < count - offset")
        for array in program.arrays:
            at = self.number[array.name]
            if array.streamed:
                continue
            if array in program.reads:
                line(f"first{at} = {self._load(array, 'offset', mask)}")
                line(f"held{at} = first{at}")
            else:
                line(f"held{at} = {self._constant(0, array.dtype)}")
        if program.repeats:
            self._rounds(mask)
        else:
            self._run(program, "v", "first", mask)
        for array in program.writes:
            if not array.streamed:
                self._store(array, "offset", f"held{self.number[array.name]}", mask)
        line(f"offset += {width}")

    def _rounds(self, mask: str) -> None:
        program, line = self.program, self._line
        line("now = first")
        line("stop = end")
        with self._block("while now < stop"):
            self._run(program, "v", "now", mask)
            line("now += 1")
            if program.until is not None:
                with self._block(f"if ((now - first) % {CHECK_EVERY} == 1) & (now < end)"):
                    self._compute(program, program.needed_for(program.until), "u", "now", mask)
                    busy = f"(u{program.until} == 0)" + f" & {mask}" * bool(mask)
                    line(f"stop = tl.where(tl.max(({busy}).to(tl.int32), 0) == 0, now, stop)")
        if program.then:
            with self._block("if now < end"):
                self._run(program.then, "t", "now", mask)

    def _run(self, program: Program, prefix: str, row: str, mask: str) -> None:
        self._compute(program, range(len(program.instructions)), prefix, row, mask)
        for array, at in program.stores:
            if array.streamed:
                self._store(array, f"offset + ({row} - first) * stride", f"{prefix}{at}", mask)
            else:
                self._line(f"held{self.number[array.name]} = {prefix}{at}")
        for name, kind, at in program.reductions:
            total, term = f"total{self.number[name]}{self.width}", f"{prefix}{at}"
            neutral = self._constant(NEUTRAL[kind], program.instructions[at].dtype)
            term = f"tl.where({mask}, {term}, {neutral})" if mask else term
            larger = f"tl.maximum({total}, {term}, tl.PropagateNan.ALL)"
            self._line(f"{total} = {total} + {term}" if kind == "sum" else f"{total} = {larger}")

    def _compute(
        self, program: Program, wanted: Iterable[int], prefix: str, row: str, mask: str
    ) -> None:
        for at in wanted:
            instruction = program.instructions[at]
            args = [f"{prefix}{arg}" for arg in instruction.args]
            self._line(f"{prefix}{at} = {self._expression(instruction, args, row, mask)}")

    def _expression(self, instruction: Instruction, args: list[str], row: str, mask: str) -> str:
        op, dtype, _, value = instruction
        if op == "constant":
            return self._constant(constant_value(dtype, value), dtype)
        if op == "array" and value.streamed:
            return self._load(value, f"offset + ({row} - first) * stride", mask)
        if op in ("array", "first"):
            return f"{'held' if op == 'array' else 'first'}{self.number[value.name]}"
        if op == "scalar":
            at = self.number[value]
            number = f"tl.load(table{at} + {row})" if self.program.repeats else f"scalar{at}"
            return f"tl.broadcast_to({number}, [{self.width}])"
        if op == "flush":
            small = f"tl.abs({args[0]}) < {self._constant(float(np.finfo(dtype).tiny), dtype)}"
            return f"tl.where({small}, 0, {args[0]})"
        if op == "index":
            return "(start + offset).to(tl.int32) + lane"
        if op == "block_max":
            lowest = "float('-inf')" if is_float(dtype) else np.iinfo(dtype).min
            inside = f"tl.where({mask}, {args[0]}, {lowest})" if mask else args[0]
            shape = f"[{self.width} // {BLOCK}, {BLOCK}]"
            peaks = f"tl.max(tl.reshape({inside}, {shape}), 1, keep_dims=True).to({_type(dtype)})"
            return f"tl.reshape(tl.broadcast_to({peaks}, {shape}), [{self.width}])"
        primitives = _FLOAT32_PRIMITIVES if dtype == "float32" else _PRIMITIVES
        return primitives[op].format(*args, dtype=_type(dtype))

    def _constant(self, value: float, dtype: str) -> str:
        if not is_float(dtype):
            return f"tl.full([{self.width}], {int(value)}, {_type(dtype)})"
        integer = dtype.replace("float", "int")  # bits, since inf and NaN have no literal
        bits = np.array(value, dtype).view(integer).item()
        return f"tl.full([{self.width}], {bits}, tl.{integer}).to({_type(dtype)}, bitcast=True)"

    def _pointers(self, array: Array, offset: str, mask: str) -> str:
        base = f"address{self.number[array.name]}.to(tl.pointer_type({_type(array.dtype)}))"
        if array.per > 1:
            return f"{base} + ({offset}) // {array.per} + lane // {array.per}"
        start = f"{base} + ({offset})"
        return f"{start} + lane" if mask else f"tl.multiple_of({start}, 16) + lane"

    def _load(self, array: Array, offset: str, mask: str) -> str:
        guard = f", mask={mask}, other=0" if mask else ""
        return f"tl.load({self._pointers(array, offset, mask)}{guard})"

    def _store(self, array: Array, offset: str, value: str, mask: str) -> None:
        masks = [mask] * bool(mask) + [f"(lane % {array.per} == 0)"] * (array.per > 1)
        guard = f", mask={' & '.join(masks)}" if masks else ""
        self._line(f"tl.store({self._pointers(array, offset, mask)}, {value}{guard})")

    def _line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextlib.contextmanager
    def _block(self, header: str) -> Iterator[None]:
        self._line(f"{header}:")
        self.depth += 1
        yield
        self.depth -= 1
