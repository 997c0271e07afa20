"""The CPU's table of primitives: a program's instructions as LLVM vector operations.

Vectors are explicit, so every rule runs at full width, whatever an auto-vectoriser would make of
it. No fast-math flag is set: a rule gives the same bits in every kernel that it is part of.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from olu.kernels.cpu.cache import PROCESSOR
from olu.kernels.graph import is_float
from olu.kernels.program import Instruction, Program, constant_value
from olu.ops import BLOCK

I1, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
# A float16 is only loaded, converted and stored, so it travels as its bits.
_FLOATS = {"float32": ir.FloatType(), "float64": ir.DoubleType()}

# The builder's method for floats, and for integers.
_ARITHMETIC = {
    "add": ("fadd", "add"),
    "subtract": ("fsub", "sub"),
    "multiply": ("fmul", "mul"),
    "divide": ("fdiv", ""),
    "negative": ("fneg", "neg"),
    "bitwise_and": ("", "and_"),
    "bitwise_or": ("", "or_"),
    "bitwise_xor": ("", "xor"),
    "left_shift": ("", "shl"),
    "right_shift": ("", "ashr"),
    "where": ("select", "select"),
}
_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "fma": "fmuladd"}
_FLUSHING = ("add", "subtract", "multiply", "divide", "fma", "sqrt", "flush")

REGISTER_BYTES = 64 if "+avx512f" in PROCESSOR[2].split(",") else 32
"""Of AVX-512, or else of AVX2. Narrower registers come in pairs."""

CONVERTS_FLOAT16 = "x86" not in PROCESSOR[0] or {"+f16c", "+avx"} <= set(PROCESSOR[2].split(","))
"""Without the instructions, LLVM would call a library function that Numba does not link."""

FLUSHES = PROCESSOR[0].startswith("x86_64")
"""Whether kernels run with the processor flushing subnormal results to zero."""

_HIDES_CONSTANTS = PROCESSOR[0].startswith("x86_64") and REGISTER_BYTES < 64
_hidden_constants = weakref.WeakKeyDictionary[ir.IRBuilder, dict[str, ir.Value]]()


@contextlib.contextmanager
def flushing_subnormals(builder: ir.IRBuilder) -> Iterator[None]:
    """On x86, a subnormal result can cost 150 cycles, even in the middle of a rule."""
    if not FLUSHES:
        yield
        return

    def control(action: str, cell: ir.Value) -> None:
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        function = cgutils.get_or_insert_function(
            builder.module, signature, f"llvm.x86.sse.{action}"
        )
        builder.call(function, [builder.bitcast(cell, cgutils.voidptr_t)])

    before = cgutils.alloca_once(builder, I32)
    control("stmxcsr", before)
    control(
        "ldmxcsr",
        cgutils.alloca_once_value(builder, builder.or_(builder.load(before), I32(1 << 15))),
    )
    yield
    control("ldmxcsr", before)


@functools.lru_cache(16)
def flushed_values(program: Program) -> frozenset[int]:
    """The positions of the values that cannot be subnormal, and so need no flush."""
    found, instructions = set[int](), program.instructions
    kept_flushed = {array for array, at in program.stores if instructions[at].op == "flush"}
    for at, (op, dtype, args, value) in enumerate(instructions):
        if not is_float(dtype):
            continue
        if op in ("abs", "negative", "where"):
            is_flushed = found.issuperset(args[op == "where" :])
        elif op == "constant":
            is_flushed = not 0 < abs(constant_value(dtype, value)) < np.finfo(dtype).tiny
        elif op == "array":  # as the step before left it
            is_flushed = value in kept_flushed
        else:
            is_flushed = FLUSHES and op in _FLUSHING
        if is_flushed:
            found.add(at)
    return frozenset(found)


def element_type(dtype: str) -> ir.Type:
    if dtype == "bool":
        return I1
    return _FLOATS.get(dtype) or ir.IntType(8 * np.dtype(dtype).itemsize)


def pointer_to(builder: ir.IRBuilder, address: ir.Value, at: ir.Value, dtype: str) -> ir.Value:
    """Element `at` of the array that starts at an address."""
    return builder.gep(builder.inttoptr(address, element_type(dtype).as_pointer()), [at])


@contextlib.contextmanager
def counting(
    builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int = 1
) -> Iterator[ir.Value]:
    """A loop over `range(start, stop, step)`."""
    with cgutils.for_range_slice(builder, start, stop, I64(step), I64) as (at, _):
        yield at


class Vectors:
    """Builds operations on `lanes` coordinates at a time. Lanes outside `mask` touch no memory."""

    def __init__(self, builder: ir.IRBuilder, lanes: int, mask: ir.Value | None = None) -> None:
        self.builder, self.lanes, self.mask = builder, lanes, mask

    def type(self, dtype: str) -> ir.VectorType:
        return ir.VectorType(element_type(dtype), self.lanes)

    def constant(self, value: Any, dtype: str) -> ir.Constant:
        values = value if isinstance(value, list) else [value] * self.lanes
        number = float if dtype in _FLOATS else int
        return ir.Constant(self.type(dtype), [element_type(dtype)(number(v)) for v in values])

    def splat(self, value: ir.Value) -> ir.Value:
        empty = ir.Constant(ir.VectorType(value.type, self.lanes), ir.Undefined)
        first = self.builder.insert_element(empty, value, I32(0))
        return self.builder.shuffle_vector(first, empty, self.constant(0, "int32"))

    def count_from(self, start: ir.Value) -> ir.Value:
        """start, start + 1, ..., in 32 bits."""
        steps = self.constant(list(range(self.lanes)), "int32")
        return self.builder.add(self.splat(self.builder.trunc(start, I32)), steps)

    def load(self, pointer: ir.Value, dtype: str) -> ir.Value:
        vector = self.type(dtype)
        pointer = self.builder.bitcast(pointer, vector.as_pointer())
        if self.mask is None:
            return self.builder.load(pointer, align=1)
        arguments = [pointer, I32(1), self.mask, self.constant(0, dtype)]
        return self._intrinsic("masked.load", vector, vector, arguments, ".p0")

    def store(self, pointer: ir.Value, value: ir.Value) -> None:
        pointer = self.builder.bitcast(pointer, value.type.as_pointer())
        if self.mask is None:
            self.builder.store(value, pointer, align=1)
        else:
            arguments = [value, pointer, I32(1), self.mask]
            self._intrinsic("masked.store", value.type, ir.VoidType(), arguments, ".p0")

    def prefetch(self, pointer: ir.Value) -> None:
        """Ask for the cache line at an address. It need not be a valid one."""
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
        function = cgutils.get_or_insert_function(
            self.builder.module, signature, "llvm.prefetch.p0"
        )
        pointer = self.builder.bitcast(pointer, cgutils.voidptr_t)
        self.builder.call(function, [pointer, I32(0), I32(3), I32(1)])  # to read; keep; data

    def masked(self, value: ir.Value, otherwise: ir.Value) -> ir.Value:
        return value if self.mask is None else self.builder.select(self.mask, value, otherwise)

    def first(self, vector: ir.Value) -> ir.Value:
        return self.builder.extract_element(vector, I32(0))

    def combine(self, kind: str, a: ir.Value, b: ir.Value, dtype: str) -> ir.Value:
        """One step of a reduction. A maximum keeps NaN."""
        if kind != "max":
            return self.builder.fadd(a, b) if kind == "sum" else self.builder.and_(a, b)
        keep = self._compare("<", dtype, b, a)
        if is_float(dtype):
            keep = self.builder.or_(keep, self._compare("!=", dtype, a, a))
        return self.builder.select(keep, a, b)

    def pick(self, vector: ir.Value, lanes: Iterable[int]) -> ir.Value:
        order = [I32(lane) for lane in lanes]
        chosen = ir.Constant(ir.VectorType(I32, len(order)), order)
        return self.builder.shuffle_vector(vector, vector, chosen)

    def reduce(self, kind: str, vector: ir.Value, dtype: str, span: int = 0) -> ir.Value:
        """Combine all lanes, or each `span` of them, in a fixed order. Each gets the result."""
        distance = span or self.lanes
        while distance := distance // 2:
            swapped = self.pick(vector, (lane ^ distance for lane in range(self.lanes)))
            vector = self.combine(kind, vector, swapped, dtype)
        return vector

    def compute(self, instruction: Instruction, args: list[ir.Value], given: str) -> ir.Value:
        """One instruction that reads no memory. `given` is the dtype of its last argument."""
        op, dtype = instruction.op, instruction.dtype
        if op == "constant":
            return self.constant(constant_value(dtype, instruction.value), dtype)
        # LLVM makes something cheaper of a shift, a division or a whole product by a constant.
        is_whole_product = op == "multiply" and not is_float(dtype)
        if not (op in ("left_shift", "right_shift", "divide") or is_whole_product):
            args = list(map(self._hidden, args))
        if op in _ARITHMETIC:
            return getattr(self.builder, _ARITHMETIC[op][not is_float(dtype)])(*args)
        if op in _COMPARISONS:
            return self._compare(_COMPARISONS[op], given, *args)
        if op in _INTRINSICS:
            return self._intrinsic(_INTRINSICS[op], args[0].type, args[0].type, args)
        if op == "flush":
            size = self._intrinsic("fabs", args[0].type, args[0].type, args)
            small = self._compare(
                "<", dtype, size, self.constant(float(np.finfo(dtype).tiny), dtype)
            )
            return self.builder.select(small, self.constant(0, dtype), args[0])
        if op == "block_max":
            inside = self.masked(args[0], self.splat(self.first(args[0])))
            return self.reduce("max", inside, dtype, BLOCK)
        if op == "bitcast":
            return self.builder.bitcast(args[0], self.type(dtype))
        return self.cast(args[0], given, dtype)

    def cast(self, value: ir.Value, source: str, target: str) -> ir.Value:
        if source == target:
            return value
        if target == "bool":
            return self._compare("!=", source, value, self.constant(0, source))
        halves = ir.VectorType(ir.HalfType(), self.lanes)
        if source == "float16":
            return self.builder.fpext(self.builder.bitcast(value, halves), self.type(target))
        if target == "float16":
            return self.builder.bitcast(self.builder.fptrunc(value, halves), self.type(target))
        old, new = np.dtype(source), np.dtype(target)
        if is_float(source) and is_float(target):
            method = "fpext" if new.itemsize > old.itemsize else "fptrunc"
        elif is_float(source):
            method = "fptosi" if new.kind == "i" else "fptoui"
        elif is_float(target):
            method = "sitofp" if old.kind == "i" else "uitofp"
        elif new.itemsize > old.itemsize or source == "bool":
            method = "sext" if old.kind == "i" else "zext"
        else:
            method = "trunc"
        return getattr(self.builder, method)(value, self.type(target))

    def _hidden(self, vector: ir.Value) -> ir.Value:
        """A constant as a value that LLVM cannot see into, and any other vector as it is.

        With AVX2's few registers, LLVM builds a constant anew at each use, in two instructions. A
        value that it must keep becomes an operand on the stack, which takes none.
        """
        if not (_HIDES_CONSTANTS and isinstance(vector, ir.Constant) and self.lanes > 1):
            return vector
        b, one = self.builder, vector.constant[0]
        if not one.constant or one.type == I1:
            return vector
        hidden = _hidden_constants.setdefault(b, {})
        if str(one) not in hidden:
            with b.goto_entry_block():
                b.store(one, cell := b.alloca(one.type))
                b.asm(ir.FunctionType(ir.VoidType(), [cell.type]), "", "r,~{memory}", [cell], True)
                hidden[str(one)] = b.load(cell)
        return self.splat(hidden[str(one)])

    def _compare(self, symbol: str, dtype: str, a: ir.Value, b: ir.Value) -> ir.Value:
        if is_float(dtype):
            compare = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        else:
            signed = dtype.startswith("int")
            compare = self.builder.icmp_signed if signed else self.builder.icmp_unsigned
        return compare(symbol, a, b)

    def _intrinsic(
        self, name: str, vector: ir.VectorType, result: ir.Type, args: list[ir.Value], end: str = ""
    ) -> ir.Value:
        name = f"llvm.{name}.v{self.lanes}{vector.element.intrinsic_name}{end}"
        signature = ir.FunctionType(result, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, args)
