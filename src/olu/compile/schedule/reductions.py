"""Turn a step's reductions into sums and maxima, and cut it where one is over all tensors."""

import math
from collections.abc import Mapping
from typing import Any

from olu import ops
from olu.compile import names
from olu.compile.names import Name
from olu.compile.rules.arrays import size_of
from olu.compile.schedule.hoisting import distinct
from olu.compile.schedule.stages import Sweep, sweep
from olu.kernels.axes import ONE
from olu.kernels.graph import REDUCTIONS, Node, lift, reduce, rewrite, walk
from olu.kernels.program import NEUTRAL, Array


def sweeps(
    stores: Mapping[Array, Any], scalars: Mapping[Array, Any], when: Any, products: str | None
) -> tuple[Sweep, ...]:
    """All but the last only write outputs, which the caller reduces to the "overall" inputs.

    `products` is their dtype, or None for a rule that sees no matrix.
    """
    roots = rewrite(distinct([when, *stores.values(), *scalars.values()]), _Expansion(products))
    found = []
    while ready := _next_overall(roots):
        outputs = {
            Array(_name(node, "output"), "float64"): ops.where(
                roots[0], node.args[0], NEUTRAL[node.op]
            )
            for node in ready
        }
        found.append(sweep({}, outputs, roots[0], products))
        roots = _replaced(roots, {node: number(_name(node, "overall")) for node in ready})
    when, *results = roots
    stores = dict(zip(stores, results, strict=False))
    scalars = dict(zip(scalars, results[len(stores) :], strict=True))
    return (*found, sweep(stores, scalars, when, products))


def squares(value: Node, over: str) -> Any:
    """The sum of squares. In float32 it is taken at three scales, so that one is in range."""
    plain = reduce("sum", value * value, over)
    if value.dtype == "float64":
        return plain
    large, small = (reduce("sum", (value * scale) ** 2, over) for scale in (2.0**-80, 2.0**80))
    plain = ops.where(plain < 2.0**-60, small * 2.0**-160, plain)
    return ops.where(plain < math.inf, plain, large * 2.0**160)


def number(name: Name, dtype: str = "float64") -> Node:
    """An input with one value for each tensor."""
    return Array(name, dtype).read(weak=True)


class _Expansion:
    def __init__(self, products: str | None) -> None:
        self._is_matrix = products is not None

    def __call__(self, node: Node, args: list[Node]) -> Node:
        if node.op == "size":
            return number(size_of(node.value))
        if node.op not in REDUCTIONS:
            return node.with_args(args)
        (term,), over = args, node.value
        if over in ("tensor", "shard"):
            if node.op == "mean":
                return reduce("sum", term, over) / self._count(term)
            return ops.sqrt(squares(term, over)) if node.op == "norm" else node.with_args(args)
        # A number that each shard of a tensor has must count once.
        once = number(names.IS_FIRST) if term.weak else 1.0
        if node.op == "max":
            return reduce("max", reduce("max", term, "shard"), over)
        part = squares(term, "shard") if node.op == "norm" else reduce("sum", term, "shard")
        total = reduce("sum", once * part, over)
        if node.op == "mean":
            return total / reduce(
                "sum", number(names.IS_FIRST) * self._count(term), (over, "count")
            )
        return ops.sqrt(total) if node.op == "norm" else total

    def _count(self, term: Node) -> Any:
        if not (self._is_matrix or term.weak):
            return number(names.SIZE)
        return math.prod((number(size_of(a)) for a in term.axes if a != ONE), start=lift(1.0))


def _next_overall(roots: list[Node]) -> list[Node]:
    """The reductions over all tensors that wait for no other."""
    ready, waiting = [], set[Node]()
    for node in walk(roots):
        is_overall = node.op in NEUTRAL and node.value not in ("tensor", "shard")
        ready += [node] * (is_overall and waiting.isdisjoint(node.args))
        if is_overall or not waiting.isdisjoint(node.args):
            waiting.add(node)
    return ready


def _replaced(roots: list[Node], known: Mapping[Node, Node]) -> list[Node]:
    return rewrite(roots, lambda node, args: known.get(node, node.with_args(args)))


def _name(node: Node, source: Any) -> Name:
    return Name(source, (node.op, node.value))
