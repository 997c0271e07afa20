"""Read and round 16-bit weights and gradients. Arithmetic on them is in float32."""

from olu import ops
from olu.ops import Value
from olu.step.noise import Noise

_USE = 0


def working_dtype(dtype: str) -> str:
    """The dtype of the arithmetic, and of full state, for weights of this dtype."""
    return "float64" if dtype == "float64" else "float32"


def storage_dtype(dtype: str) -> str:
    """A bfloat16 is the upper half of a float32, so kernels need only its bits."""
    return "int16" if dtype == "bfloat16" else dtype


def widen(stored: Value, dtype: str) -> Value:
    """The number that a stored weight or gradient stands for."""
    if dtype == "bfloat16":
        return ops.bitcast(ops.cast(stored, "int32") << 16, "float32")
    return ops.cast(stored, working_dtype(dtype))


def narrow(value: Value, dtype: str, noise: Noise | None) -> Value:
    """Round for storage: to the nearest, or with `noise` at random and right on average.

    Random rounding never makes a finite number infinite.
    """
    if dtype == "bfloat16" and noise is not None:
        return ops.cast(nudged(value, noise.below(_USE, 16)) >> 16, "int16")
    if dtype == "bfloat16":
        bits = ops.bitcast(value, "int32")
        # A carry out of a NaN's payload would turn it into a number.
        bits = ops.where(value == value, bits + (0x7FFF + (bits >> 16 & 1)), 0x7FC00000)
        return ops.cast(bits >> 16, "int16")
    if dtype == "float16" and noise is not None:
        exponent = ops.maximum(ops.bitcast(value, "int32") & 0x7F800000, 127 - 14 << 23)
        spacing = ops.bitcast(exponent - (10 << 23), "float32")
        inverse = ops.bitcast((254 << 23) - ops.bitcast(spacing, "int32"), "float32")
        nudge = ops.cast(noise.below(_USE, 13), "float32") * 2.0**-13
        rounded = ops.clip(ops.floor(ops.fma(value, inverse, nudge)) * spacing, -65504.0, 65504.0)
        value = ops.where(exponent == 0x7F800000, value, rounded)
    return ops.cast(value, dtype)


def nudged(value: Value, nudge: Value) -> Value:
    """A float32's bits with a nudge added, but none from the largest bfloat16 on, or to NaN."""
    bits = ops.bitcast(value, "int32")
    return ops.where(bits & 0x7FFFFFFF < 0x7F7F0000, bits + nudge, bits)
