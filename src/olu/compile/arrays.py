"""Run traced values on NumPy or JAX arrays, with that library's own functions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from olu import ops
from olu.compile.names import Name
from olu.kernels.graph import Node, rewrite


def evaluate(roots: Iterable[Any], tensors: Sequence[Mapping[Name, Any]]) -> list[list[Any]]:
    """Each root's value for each tensor, given each tensor's inputs. What is not given is 0."""

    def visit(node: Node, args: list[list[Any]]) -> list[Any]:
        if node.op in ("array", "scalar"):
            return [inputs.get(node.name, 0.0) for inputs in tensors]
        if node.op == "constant":
            return [node.value] * len(tensors)
        return [_apply(node, *values) for values in zip(*args, strict=True)]

    with np.errstate(all="ignore"):
        return rewrite(roots, visit)


def _apply(node: Node, *values: Any) -> Any:
    if node.op == "cast":  # of a condition
        return ops.where(values[0], 1.0, 0.0)
    if node.op in ("where", "fma", "flush"):
        return getattr(ops, node.op)(*values)
    result = getattr(ops.library_of(*values), node.op)(*values)
    # Plain numbers stay so, and take the dtype of the first array that they meet.
    return result.item() if isinstance(result, np.generic) else result
