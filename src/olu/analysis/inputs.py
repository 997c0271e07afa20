"""Turn users' array-likes into NumPy arrays, or say where they are wrong."""

import math
import numbers
import sys
from typing import Any

import numpy as np


def as_rounds(
    values: Any, name: str = "losses", *, keep_float32: bool = False, finite: bool = True
) -> np.ndarray:
    """A C-contiguous float array of shape (T, ...), one row a round. It may share `values`' memory.

    The result is float64. With `keep_float32`, floats of up to 32 bits give float32 instead.
    `finite=False` skips the pass that refuses NaN and inf.

    >>> as_rounds([[1, 2], [3, float("nan")]])
    Traceback (most recent call last):
    ValueError: losses[1, 1] is nan: every value must be finite
    """
    array = as_numbers(values, name, keep_float32=keep_float32, finite=finite)
    if array.ndim == 0:
        raise ValueError(f"{name} must have one row for each round, but is the one number {array}")
    return array


def as_numbers(
    values: Any, name: str, *, keep_float32: bool = False, finite: bool = True
) -> np.ndarray:
    """`as_rounds` for any shape, a single number included."""
    array = _real_array(values, name)
    narrow = keep_float32 and array.dtype.kind in "fV" and array.dtype.itemsize <= 4
    array = np.asarray(array, np.float32 if narrow else np.float64, order="C")
    if finite:
        require_finite(array, name)
    return array


def has_finite_sum(array: np.ndarray) -> bool:
    """False for NaN and inf, and for some huge values.

    It takes one pass, no mask, and no BLAS threads to fight the kernels'.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        return math.isfinite(np.einsum("i->", array.ravel("K")))


def require_finite(array: np.ndarray, name: str) -> None:
    """Refuse NaN and inf, naming the first."""
    if has_finite_sum(array):
        return
    good = np.isfinite(array)
    if not good.all():
        index = np.unravel_index(good.argmin(), array.shape)
        raise ValueError(f"{_place(name, index)} is {array[index]}: every value must be finite")


def _real_array(values: Any, name: str) -> np.ndarray:
    torch = sys.modules.get("torch")
    if torch and isinstance(values, torch.Tensor):
        tensor = values.detach().to_dense()
        if tensor.is_floating_point() and tensor.element_size() < 4:
            tensor = tensor.float()  # NumPy has no bfloat16.
        values = tensor.numpy(force=True)
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(np.float64), np.nan)
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError):  # Ragged, or tensors that NumPy cannot read.
        if not isinstance(values, list | tuple):
            raise
        return _stack(values, name)
    if array.dtype.kind == "V" and array.dtype.names is None:  # JAX's bfloat16 and float8.
        return array
    if array.dtype.kind in "OUS":
        return _from_objects(np.asarray(values, object), name)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def _stack(rows: Any, name: str) -> np.ndarray:
    arrays = [_real_array(row, f"{name}[{t}]") for t, row in enumerate(rows)]
    for t, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise ValueError(
                f"{name} is ragged: {name}[{t}] has shape {array.shape}, "
                f"but {name}[0] has shape {arrays[0].shape}"
            )
    return np.stack(arrays)


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    if array.ndim == 1 and len(array) and isinstance(array[0], list | tuple | np.ndarray):
        return _stack(array, name)
    for index, value in np.ndenumerate(array):
        if not isinstance(value, numbers.Real):
            raise ValueError(f"{_place(name, index)} is {value!r:.60}, which is not a real number")
    return array.astype(np.float64)


def _place(name: str, index: tuple) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name
