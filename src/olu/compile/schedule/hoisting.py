"""Take the arithmetic that depends on no coordinate out of a kernel, for a head to do once."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from olu.compile.names import Name
from olu.kernels.graph import Node, lift, rewrite, walk
from olu.kernels.program import Array, scalar


def hoist(roots: Iterable[Any]) -> tuple[list[Node], dict[Array, Node]]:
    """Take the weak arithmetic out of per-coordinate results, for a head to do once.

    Returns the results, which now read new scalars, and the head's stores that fill those.
    """
    hoisted: dict[Node, Array] = {}
    results = lowered(distinct(roots), functools.partial(as_scalar, hoisted))
    return results, {array: node for node, array in hoisted.items()}


def as_scalar(hoisted: dict[Node, Array], node: Node) -> Node:
    """A weak value as a kernel's input. `hoisted` gains the array that a head must fill."""
    dtype = "int32" if node.dtype == "bool" else node.dtype
    array = hoisted.setdefault(node, Array(Name("hoisted", len(hoisted)), dtype, streamed=True))
    return scalar(array.name, dtype)


def lowered(roots: Iterable[Any], read: Callable[[Node], Node]) -> list[Node]:
    """The roots, with each weak value that an array meets replaced by `read(value)`."""

    def lower(node: Node) -> Node:
        return read(node).astype(node.dtype) if node.weak and node.op != "constant" else node

    done: dict[Node, Node] = {}
    for node in walk(roots := list(map(lift, roots)), stop=lambda node: node.weak):
        done[node] = node if node.weak else node.with_args(lower(done[arg]) for arg in node.args)
    return [lower(done[root]) for root in roots]


def distinct(roots: Iterable[Any]) -> list[Node]:
    """The same values, with each distinct operation as one object."""
    seen: dict[tuple, Node] = {}

    def visit(node: Node, args: list[Node]) -> Node:
        value = repr(node.value) if node.op == "constant" else node.value  # -0.0 is not 0.0
        key = node.op, node.dtype, node.axes, value, *map(id, args)
        return seen.setdefault(key, node.with_args(args))

    return rewrite(map(lift, roots), visit)
