"""Reduce a program to the few primitives that the compiled back ends have.

The transcendental functions are series, because calls into a C library do not vectorise.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from olu.kernels.graph import Node, constant, is_float, lift
from olu.kernels.program import Program, Reduction, assemble, constant_value
from olu.ops import clip, fma, sqrt, where

_LN2_HIGH = 0.693359375  # few bits, so that its whole multiples are exact
_LN2_LOW = -2.1219444005469058277e-4


@functools.lru_cache(1024)
def lower(program: Program, has_float16: bool = True, names: tuple = ()) -> Program:
    """The program in primitives, with each table named by its position in `program.tables`.

    Programs that differ only in their names thus share a kernel.
    """
    names, nodes = names or program.tables, list[Node]()

    def renamed(array: Any) -> Any:
        return array._replace(name=names.index(array.name))

    for op, dtype, positions, value in program.instructions:
        args = [nodes[at] for at in positions]
        if op in ("array", "first", "scalar"):
            value = names.index(value) if op == "scalar" else renamed(value)
        if op == "constant":
            nodes.append(constant(constant_value(dtype, value), dtype))
        elif op == "cast" and not has_float16 and "float16" in (dtype, args[0].dtype):
            nodes.append((_to_float16 if dtype == "float16" else _from_float16)(*args))
        elif op in _COMPOSITE or (op == "abs" and not is_float(dtype)):
            nodes.append(lift(_COMPOSITE.get(op, _integer_abs)(*args)).astype(dtype))
        else:
            nodes.append(Node(op, dtype, *args, value=value, weak=False))
    return assemble(
        {renamed(array): nodes[at] for array, at in program.stores},
        {names.index(name): Reduction(kind, nodes[at]) for name, kind, at in program.reductions},
        when=None if program.when is None else nodes[program.when],
        until=None if program.until is None else nodes[program.until],
        then=program.then and lower(program.then, has_float16, names),
        repeats=program.repeats,
        narrow=program.narrow,
        lined=program.lined,
    )


def _from_float16(x: Node) -> Node:
    bits = x.view("int16").astype("int32")
    size = bits & 0x7FFF
    wide = where(size < 0x7C00, (size << 13) + (112 << 23), size << 13 | 0x7F800000)
    wide = where(size < 0x400, (size.astype("float32") * 2.0**-24).view("int32"), wide)
    return (wide | bits & -(2**31)).view("float32")


def _to_float16(x: Node) -> Node:
    """To the nearest, with ties to even."""
    bits = x.view("int32")
    size = bits & 0x7FFFFFFF
    short = size - (112 << 23) + 0xFFF + (size >> 13 & 1) >> 13
    short = where(size < 113 << 23, (abs(x) + 0.5).view("int32") - 0x3F000000, short)
    short = where(size > 0x7F800000, 0x7E00, where(size >= 143 << 23, 0x7C00, short))
    return (short | bits >> 16 & 0x8000).astype("int16").view("float16")


def _integer_abs(x: Node) -> Node:
    return where(x < 0, -x, x)


def sign(x: Node) -> Node:
    return where(x > 0, 1, where(x < 0, -1, x))


def maximum(a: Any, b: Any) -> Node:
    return _keeping_nan(operator.gt, lift(a), lift(b))


def minimum(a: Any, b: Any) -> Node:
    return _keeping_nan(operator.lt, lift(a), lift(b))


def _keeping_nan(wins: Callable[[Node, Node], Node], a: Node, b: Node) -> Node:
    """A comparison with NaN is false, so `chosen` is `b` where either is NaN."""
    if b.op == "constant":  # as `a`, it needs no test
        a, b = b, a
    chosen = where(wins(a, b), a, b)
    return where(a != a, a, chosen) if is_float(chosen.dtype) else chosen


def hypot(a: Node, b: Node) -> Node:
    # Scale by the nearest of four powers of two: exact, and cheaper than a division.
    dtype, (info, integer) = a.dtype, _limits(a)
    tops = (x.view(integer) & 3 << info.bits - 3 for x in (a, b))
    exponent = maximum(*tops) | 1 << info.bits - 4
    down = ((2 * info.maxexp - 2 << info.nmant) - exponent).view(dtype)
    a, b = a * down, b * down
    return sqrt(fma(a, a, b * b)) * exponent.view(dtype)


def exp(x: Node) -> Node:
    series, half = _exponential(x)
    return 2 * fma(series, half, half)


def expm1(x: Node) -> Node:
    series, half = _exponential(x)
    return 2 * fma(series, half, half - 0.5)


def _exponential(x: Node) -> tuple[Node, Node]:
    """e^x = (1 + series) * 2^n: the series, and half of 2^n, since the whole may overflow.

    That half is 0 where it would be subnormal.
    """
    info, integer = _limits(x)
    x = clip(x, info.minexp * math.log(2), (info.maxexp + 0.25) * math.log(2))
    # Adding it rounds to a whole number, and leaves the half's exponent in the lowest bits.
    magic = lift(1.5 * 2.0**info.nmant - info.minexp).astype(x.dtype)
    shifted = fma(x, 1 / math.log(2), magic)
    n = shifted - magic
    rest = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    terms = 7 if x.dtype == "float32" else 13
    series = rest * _polynomial(rest, [1 / math.factorial(k + 1) for k in range(terms)])
    return series, (shifted.view(integer) << info.nmant).view(x.dtype)


def log(x: Node) -> Node:
    info, integer = _limits(x)
    subnormal = x < float(info.tiny)
    bits = where(subnormal, x * 2.0**info.nmant, x).view(integer)
    # x = m * 2^n with m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
    whole = bits - lift(math.sqrt(0.5)).astype(x.dtype).view(integer) >> info.nmant
    m = (bits - (whole << info.nmant)).view(x.dtype)
    n = whole.astype("int32").astype(x.dtype) - where(subnormal, info.nmant, 0)
    f = (m - 1) / (m + 1)
    terms = 5 if x.dtype == "float32" else 11
    series = f * _polynomial(f * f, [2 / (2 * k + 1) for k in range(terms)])
    ordinary = fma(n, _LN2_HIGH, fma(n, _LN2_LOW, series))
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), ordinary, special)


def log1p(x: Node) -> Node:
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + where(lost == lost, lost, 0)


def tanh(x: Node) -> Node:
    fall = expm1(-2 * abs(x))
    return where(x < 0, fall, -fall) / (fall + 2)


def power(base: Node, exponent: Node) -> Node:
    size = where((exponent == 0) | (base == 1), 1, exp(exponent * log(abs(base))))
    parity = exponent % 2
    return where(base < 0, where(parity == 0, size, where(parity == 1, -size, math.nan)), size)


def _limits(x: Node) -> tuple[np.finfo, str]:
    """The limits of x's dtype, and the integer dtype of its width."""
    return np.finfo(x.dtype), x.dtype.replace("float", "int")


def _polynomial(x: Node, coefficients: list[float]) -> Node:
    total = lift(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


_COMPOSITE: dict[str, Any] = {
    function.__name__: function
    for function in (sign, maximum, minimum, hypot, exp, expm1, log, log1p, tanh, power)
}
