"""Cut traced results into kernels, at their reductions.

A *head* does each tensor's scalar arithmetic, in float64. A *pass* visits the coordinates. A
reduction ends a pass, and the next one computes afresh what it needs, so nothing the size of a
parameter lies between them. Only the last pass stores.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from olu import ops
from olu.compile.names import Name
from olu.kernels.graph import Node, lift, reduce, rewrite, walk
from olu.kernels.program import NEUTRAL, Array, Program, Reduction, assemble, scalar


class Stage(NamedTuple):
    head: Program | None
    body: Program | None


class Sweep(NamedTuple):
    """Stages that need nothing from other tensors meanwhile."""

    stages: tuple[Stage, ...]
    outputs: tuple[Name, ...]  # the last head writes them, for each tensor


def sweep(stores: Mapping[Array, Any], scalars: Mapping[Array, Any], when: Any = True) -> Sweep:
    """Kernels that store per-coordinate values where `when` holds, and per-tensor `scalars`."""
    when, *results = _distinct([when, *stores.values(), *scalars.values()])
    level, totals = dict[Node, int](), dict[Node, Name]()
    for node in walk(results):
        level[node] = max((level[arg] for arg in node.args), default=0) + (node.op in NEUTRAL)
        if node.op in NEUTRAL:
            totals[node] = Name("total", len(totals))
    stored = dict(zip(stores, results, strict=False))
    last = max([0, *(level[node] for node in stored.values()), *(level[n] - 1 for n in totals)])

    def read_total(node: Node, args: list[Node]) -> Node:
        if node in totals:
            return Array(totals[node], "float64", streamed=True).read(weak=True)
        return node.with_args(args)

    stages, count = [], max([last, *level.values()]) + 1
    for at in range(count):
        sums = [node for node in totals if level[node] == at + 1]
        arrays = stored if at == last else {}
        terms = [when, *arrays.values(), *(node.args[0] for node in sums)]
        (condition, *lowered), head = hoist(rewrite(terms, read_total))
        reductions = {
            totals[node]._replace(source="partial"): Reduction(node.op, term)
            for node, term in zip(sums, lowered[len(arrays) :], strict=True)
        }
        body = assemble(dict(zip(arrays, lowered, strict=False)), reductions, when=condition)
        head = head if lowered else {}
        if at == count - 1:
            head |= zip(scalars, rewrite(results[len(stored) :], read_total), strict=True)
        stages.append(
            Stage(assemble(head, narrow=True) if head else None, body if lowered else None)
        )
    outputs = (array.name for array in scalars if array.name.source == "output")
    return Sweep(tuple(stages), tuple(outputs))


@functools.cache
def fold(reductions: tuple[tuple[Name, str], ...]) -> Program:
    """Reduces runs of partial results, each named and of a kind, to their totals."""
    return assemble(
        {},
        {
            name._replace(source="total"): Reduction(kind, Array(name, "float64").read())
            for name, kind in reductions
        },
    )


def squares(value: Node, over: str) -> Any:
    """The sum of squares. In float32 it is taken at three scales, so that one is in range."""
    plain = reduce("sum", value * value, over)
    if value.dtype == "float64":
        return plain
    large, small = (reduce("sum", (value * scale) ** 2, over) for scale in (2.0**-80, 2.0**80))
    plain = ops.where(plain < 2.0**-60, small * 2.0**-160, plain)
    return ops.where(plain < math.inf, plain, large * 2.0**160)


def hoist(roots: Iterable[Any]) -> tuple[list[Node], dict[Array, Node]]:
    """Take the weak arithmetic out of per-coordinate results, for a head to do once.

    Returns the results, which now read new scalars, and the head's stores that fill those.
    """
    hoisted: dict[Node, Array] = {}

    def lower(node: Node) -> Node:
        if not node.weak or node.op == "constant":
            return node
        dtype = "int32" if node.dtype == "bool" else node.dtype
        array = hoisted.setdefault(node, Array(Name("hoisted", len(hoisted)), dtype, streamed=True))
        return scalar(array.name, dtype).astype(node.dtype)

    def visit(node: Node, args: list[Node]) -> Node:
        return node if node.weak else node.with_args(map(lower, args))

    results = [lower(root) for root in rewrite(_distinct(roots), visit)]
    return results, {array: node for node, array in hoisted.items()}


def _distinct(roots: Iterable[Any]) -> list[Node]:
    """The same values, with each distinct operation as one object."""
    seen: dict[tuple, Node] = {}

    def visit(node: Node, args: list[Node]) -> Node:
        value = repr(node.value) if node.op == "constant" else node.value  # -0.0 is not 0.0
        key = node.op, node.dtype, node.weak, value, *map(id, args)
        return seen.setdefault(key, node.with_args(args))

    return rewrite(map(lift, roots), visit)
