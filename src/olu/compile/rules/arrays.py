"""Run traced values on NumPy or JAX arrays, with that library's own functions."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from olu import ops
from olu.compile.names import GRADIENT, Name
from olu.kernels.axes import ONE
from olu.kernels.graph import FACTORS, REDUCTIONS, Node, rewrite

Inputs = Mapping[Name, Any]
"""A tensor's values. Those of a matrix may have leading axes, and include its sizes."""


def size_of(name: str) -> Name:
    return Name("tensor", name)


def evaluate(roots: Iterable[Any], tensors: Sequence[Inputs]) -> list[list[Any]]:
    """Each root's value for each tensor. An input that is not given is 0."""
    factors: dict[tuple[int, bool], Any] = {}

    def visit(node: Node, args: list[list[Any]]) -> list[Any]:
        if node.op in FACTORS:
            is_qr = node.op in ("q", "r")
            if (key := (id(node.args[0]), is_qr)) not in factors:
                factors[key] = list(map(ops.qr if is_qr else ops.eigh, args[0]))
            return [pair[FACTORS.index(node.op) % 2] for pair in factors[key]]
        if node.op in REDUCTIONS and node.value != "tensor":
            return [_over_all(node.op, args[0])] * len(tensors)
        return [
            _apply(node, inputs, *values) for inputs, *values in zip(tensors, *args, strict=True)
        ]

    with np.errstate(all="ignore"):
        return rewrite(roots, visit)


def _apply(node: Node, inputs: Inputs, *values: Any) -> Any:
    op = node.op
    if op == "constant":
        return node.value
    if op in ("size", "array", "scalar"):
        return inputs.get(size_of(node.value) if op == "size" else node.name, 0.0)
    if op in ("eye", "broadcast"):
        like = inputs.get(GRADIENT, np.zeros(()))
        if size_of("rows") not in inputs:
            return values[0] + ops.library_of(like).zeros_like(like)
        shape = [1 if name == ONE else inputs[size_of(name)] for name in node.axes]
        if op == "eye":
            return ops.library_of(like).eye(shape[0], dtype=like.dtype)
        return values[0] + ops.library_of(like).zeros(shape, like.dtype)
    if op in REDUCTIONS or op.endswith(" along"):
        each_matrix = (-2, -1) if size_of("rows") in inputs else None
        return getattr(ops, op.split()[0])(*values, each_matrix if node.weak else node.value)
    if op == "cast":  # of a condition
        return ops.where(values[0], 1.0, 0.0)
    if op == "transpose":
        return values[0].mT
    if op in ("where", "fma", "flush"):
        return getattr(ops, op)(*values)
    result = getattr(ops.library_of(*values), op)(*values)
    # Plain numbers stay so, and take the dtype of the first array that they meet.
    return result.item() if isinstance(result, np.generic) else result


def _over_all(op: str, values: list[Any]) -> Any:
    if op == "mean":
        return _over_all("sum", values) / sum(map(np.size, values))
    combine: Any = {"sum": lambda a, b: a + b, "max": ops.maximum, "norm": ops.hypot}[op]
    return functools.reduce(combine, map(getattr(ops, op), values))
