"""Exact functions of a symmetric matrix."""

from olu import ops
from olu.ops import Value


def inverse_root(x: Value) -> Value:
    """x^(-1/2), and 0 along the directions where x is 0 to within its rounding."""
    values, vectors = ops.eigh(x)
    # Rounding sets the least eigenvalue that is real. In float32, 1 + 1e-10 is 1.
    one = ops.maximum(ops.sign(ops.abs(values)), 1.0)
    noise = ops.max(values) * ops.where(one + 1e-10 == one, 1e-6, 1e-14)
    roots = ops.where(values > noise, ops.divide(1.0, ops.sqrt(ops.abs(values))), 0.0)
    return (vectors * roots) @ vectors.mT
