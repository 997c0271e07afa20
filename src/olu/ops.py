"""The arithmetic that a learner may use, besides Python's operators.

Every function works coordinate by coordinate, on floats, NumPy, JAX and torch arrays, and on the
traced values from which kernels are built.

>>> from olu import ops
>>> ops.clip(ops.hypot(3.0, 4.0), -1.0, 4.5)
4.5
"""

import sys
from typing import Any, TypeAlias

import numpy as np

__all__ = [
    "Value", "abs", "clip", "divide", "exp", "expm1", "floor", "flush", "fma", "hypot", "log",
    "log1p", "maximum", "minimum", "sign", "sqrt", "tanh", "where",
]  # fmt: skip

Value: TypeAlias = Any
"""A float, an array of any supported library, or a traced value."""


def sqrt(x: Value) -> Value:
    """Square root."""
    return _call("sqrt", x)


def exp(x: Value) -> Value:
    """e^x."""
    return _call("exp", x)


def expm1(x: Value) -> Value:
    """e^x - 1, accurate near 0."""
    return _call("expm1", x)


def log(x: Value) -> Value:
    """Natural logarithm."""
    return _call("log", x)


def log1p(x: Value) -> Value:
    """log(1 + x), accurate near 0."""
    return _call("log1p", x)


def tanh(x: Value) -> Value:
    """Hyperbolic tangent."""
    return _call("tanh", x)


def abs(x: Value) -> Value:
    """Absolute value."""
    return _call("abs", x)


def floor(x: Value) -> Value:
    """The largest whole number that is at most x."""
    return _call("floor", x)


def sign(x: Value) -> Value:
    """-1, 0 or 1."""
    return _call("sign", x)


def minimum(a: Value, b: Value) -> Value:
    """The smaller of two values, or NaN if either is NaN."""
    return _call("minimum", a, b)


def maximum(a: Value, b: Value) -> Value:
    """The larger of two values, or NaN if either is NaN."""
    return _call("maximum", a, b)


def where(condition: Value, a: Value, b: Value) -> Value:
    """`a` where the condition holds, else `b`. Join conditions with `&`, `|` and `~`."""
    if isinstance(condition, bool | np.bool_):
        return a if condition else b
    return _call("where", condition, a, b)


def clip(x: Value, low: Value, high: Value) -> Value:
    """min(max(x, low), high)."""
    return where(x < low, low, where(x > high, high, x))


def divide(a: Value, b: Value) -> Value:
    """a / b, and 0 where b is 0: the paper's convention.

    >>> divide(1.0, 0.0)
    0.0
    """
    if library_of(a, b) is np:
        with np.errstate(divide="ignore", invalid="ignore"):
            return where(b == 0, 0.0, _call("divide", a, b))
    return where(b == 0, 0.0, a / b)


def hypot(a: Value, b: Value) -> Value:
    """sqrt(a^2 + b^2), without overflow or underflow in the squares."""
    return _call("hypot", a, b)


def fma(a: Value, b: Value, c: Value) -> Value:
    """a * b + c. Kernels round it once, and fuse nothing else, so that their bits agree."""
    library = library_of(a, b, c)
    return library.fma(a, b, c) if hasattr(library, "fma") else a * b + c


def flush(x: Value) -> Value:
    """x, or 0 where it is subnormal: such numbers are imprecise, and slow on many CPUs."""
    library = library_of(x)
    if hasattr(library, "flush"):
        return library.flush(x)
    smallest = float(library.finfo(getattr(x, "dtype", float)).tiny)
    return where(abs(x) < smallest, 0.0, x)


def cast(x: Value, dtype: str) -> Value:
    """Convert to a dtype such as "int32". Floats are cut towards zero. For storage formats."""
    library = library_of(x)
    if library.__name__ == "torch":
        return x.to(getattr(library, dtype))
    return (np.asarray(x) if library is np else x).astype(dtype)


def bitcast(x: Value, dtype: str) -> Value:
    """Read the same bits as another dtype of the same width. For storage formats."""
    return x.view(getattr(library_of(x), dtype, dtype))


BLOCK = 32
"""Coordinates that share one result of `block_max`."""


def block_max(x: Value) -> Value:
    """The maximum over each run of `BLOCK` coordinates, at each of them. For storage formats."""
    library = library_of(x)
    if hasattr(library, "block_max"):
        return library.block_max(x)
    flat = x.reshape(-1)
    padded = library.concatenate([flat, library.tile(flat[-1:], (-len(flat) % BLOCK,))])
    peaks = library.amax(padded.reshape(-1, BLOCK), 1)
    return library.tile(peaks[:, None], (1, BLOCK)).reshape(-1)[: len(flat)].reshape(x.shape)


def library_of(*values: Value) -> Any:
    """The module that computes on these values. It is loaded already, or they would not exist."""
    torch = sys.modules.get("torch")
    for value in values:
        if torch and isinstance(value, torch.Tensor):
            return torch
        if hasattr(value, "__array_namespace__") and value.__array_namespace__() is not np:
            return value.__array_namespace__()
    return np


def _call(name: str, *values: Value) -> Value:
    library = library_of(*values)
    if library.__name__ == "torch" and name != "where":
        like = next(value for value in values if isinstance(value, library.Tensor))
        values = tuple(v if isinstance(v, library.Tensor) else like.new_full((), v) for v in values)
    result = getattr(library, name)(*values)
    return float(result) if all(type(value) in (float, int) for value in values) else result
