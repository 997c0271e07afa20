"""The arithmetic that a learner may use, besides Python's operators.

Every function works on floats, NumPy, JAX and torch arrays, and on the traced values from which
kernels are built. Most work coordinate by coordinate. The reductions see a whole tensor, and `eye`,
`eigh` and `qr` are for a `MatrixLearner`.

>>> from olu import ops
>>> ops.clip(ops.hypot(3.0, 4.0), -1.0, 4.5)
4.5
"""

import sys
from typing import Any

import numpy as np

__all__ = [
    "Value", "abs", "clip", "divide", "eigh", "exp", "expm1", "eye", "floor", "flush", "fma",
    "hypot", "log", "log1p", "max", "maximum", "mean", "minimum", "norm", "qr", "sign", "sqrt",
    "sum", "tanh", "where",
]  # fmt: skip

type Value = Any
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
    x = where(x < low, low, x)
    return where(x > high, high, x)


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


def sum(x: Value, axis: Any = None, *, over: str = "tensor") -> Value:
    """The sum over the tensor, or with `over="all"` over all that the rule steps.

    In a `MatrixLearner` it is over the matrix, or along `axis` -1 or -2, which is kept.

    >>> sum(np.array([[1.0, 2.0], [3.0, 4.0]]), axis=-1).tolist()
    [[3.0], [7.0]]
    """
    return _reduce("sum", x, axis, over)


def mean(x: Value, axis: Any = None, *, over: str = "tensor") -> Value:
    """The mean, over what `sum` is."""
    return _reduce("mean", x, axis, over)


def max(x: Value, axis: Any = None, *, over: str = "tensor") -> Value:
    """The largest value, over what `sum` is."""
    return _reduce("max", x, axis, over)


def norm(x: Value, axis: Any = None, *, over: str = "tensor") -> Value:
    """sqrt(sum(x^2)), without overflow or underflow in the squares.

    >>> float(norm(np.array([3e300, 4e300])))
    5e+300
    """
    if axis is None and hasattr(library_of(x), "reduce"):
        return _reduce("norm", x, axis, over)
    largest = max(abs(x), axis, over=over)
    return largest * sqrt(sum(divide(x, largest) ** 2, axis, over=over))


def eye(size: Value) -> Value:
    """The identity matrix. `size` is `rows` or `columns`, as in `x.shape[-1]`."""
    return library_of(size).eye(size)


def eigh(x: Value) -> tuple[Value, Value]:
    """A symmetric matrix's eigenvalues, ascending in one row, and its eigenvectors, as columns.

    Where the method does not converge, they are the matrix's diagonal and the identity.

    >>> values, vectors = eigh(np.array([[2.0, 1.0], [1.0, 2.0]]))
    >>> ((vectors * values) @ vectors.mT).round(6).tolist()
    [[2.0, 1.0], [1.0, 2.0]]
    """
    if hasattr(library := library_of(x), "reduce"):
        return library.eigh(x)
    diagonal, identity = x.diagonal(0, -2, -1), _identity_like(x)
    try:
        values, vectors = library.linalg.eigh(x)
    except (RuntimeError, np.linalg.LinAlgError):
        if x.ndim == 2:
            return diagonal[None], identity
        values, vectors = zip(*map(eigh, x), strict=True)  # the others need not fail with it
        return library.stack(values), library.stack(vectors)
    converged = library.isfinite(sum(vectors, (-2, -1)) + sum(values[..., None], (-2, -1)))
    values = where(converged, values[..., None, :], diagonal[..., None, :])
    return values, where(converged, vectors, identity)


def qr(x: Value) -> tuple[Value, Value]:
    """`q` with orthonormal columns and triangular `r`, with `x = q @ r` and no `r[i, i] < 0`."""
    if hasattr(library := library_of(x), "reduce"):
        return library.qr(x)
    q, r = library.linalg.qr(x)
    is_negative = r.diagonal(0, -2, -1)[..., None] < 0
    return where(is_negative.mT, -q, q), where(is_negative, -r, r)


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


def _identity_like(x: Value) -> Value:
    place = {"device": x.device} if library_of(x).__name__ == "torch" else {}
    return library_of(x).eye(x.shape[-1], dtype=x.dtype, **place)


def _reduce(name: str, x: Value, axis: Any, over: str) -> Value:
    if over not in ("tensor", "all") or (over == "all" and axis is not None):
        raise ValueError(f'over must be "tensor", or "all" without an axis, not {over!r}')
    if hasattr(library := library_of(x), "reduce"):
        return library.reduce(name, x, over if axis is None else axis)
    function = getattr(library, "amax" if name == "max" else name)
    return function(x) if axis is None else function(x, axis, keepdims=True)


def _call(name: str, *values: Value) -> Value:
    library = library_of(*values)
    if library.__name__ == "torch" and name != "where":
        like = next(value for value in values if isinstance(value, library.Tensor))
        values = tuple(v if isinstance(v, library.Tensor) else like.new_full((), v) for v in values)
    result = getattr(library, name)(*values)
    return float(result) if all(type(value) in (float, int) for value in values) else result
