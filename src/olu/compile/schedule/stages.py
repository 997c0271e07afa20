"""Cut traced results into kernels, at their reductions and their operations on whole matrices.

A *head* does each tensor's scalar arithmetic, in float64. A *pass* visits the coordinates. After a
reduction, the next pass computes afresh what it needs, so nothing the size of a parameter lies
between them. A *call* is an operation on a stack of matrices, and takes and gives *temporaries*.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from olu.compile.names import WEIGHT, Name
from olu.compile.rules import products
from olu.compile.schedule.hoisting import as_scalar, distinct, lowered
from olu.kernels.axes import MATRIX, Axes, domain
from olu.kernels.graph import FACTORS, Node, rewrite, walk
from olu.kernels.program import NEUTRAL, Array, Program, Reduction, assemble
from olu.step import precision


class Pass(NamedTuple):
    axes: Axes  # of the coordinates that it visits
    program: Program
    across_shards: tuple[Name, ...]  # the totals that are over whole tensors


class Operand(NamedTuple):
    """A temporary, seen with these axes."""

    name: Name
    axes: Axes
    transposed: bool = False  # the axes alone do not tell it of a square


class Call(NamedTuple):
    op: str
    results: tuple[Operand, ...]
    operands: tuple[Operand, ...]
    value: Any  # an axis, or whether a product is symmetric
    needed: Name | None  # a head's flag for each matrix, if the results are not always used


class Stage(NamedTuple):
    head: Program | None
    passes: tuple[Pass, ...]
    calls: tuple[Call, ...]


class Sweep(NamedTuple):
    """Stages that need nothing from other tensors meanwhile."""

    stages: tuple[Stage, ...]
    outputs: tuple[Name, ...]  # the last head writes them, for each tensor
    temporaries: Mapping[Name, tuple[Axes, str]]  # with their domains and dtypes


def sweep(
    stores: Mapping[Array, Any], scalars: Mapping[Array, Any], when: Any, dtype: str | None
) -> Sweep:
    """Kernels that store arrays where `when` holds, and then per-tensor `scalars`.

    `dtype` is that of the products.
    """
    when, *results = distinct([when, *stores.values(), *scalars.values()])
    plan = _Plan(results, when, dtype)
    plan.store(dict(zip(stores, results, strict=False)))
    return plan.finish(dict(zip(scalars, results[len(stores) :], strict=True)))


class _Plan:
    """A value's level is the first stage whose head or passes can compute it."""

    def __init__(self, results: list[Node], when: Node, dtype: str | None) -> None:
        nodes = walk([when, *results])
        self.when, self.dtype, self.level = when, dtype, dict[Node, int]()
        self.needed = products.conditions(nodes, [when, *results])
        self.symmetric = products.symmetric(nodes)
        self.after_products = set[Node]()
        for node in nodes:
            ready = max((self.level[arg] for arg in _operands(node) or node.args), default=0)
            self.level[node] = ready + (node.op in NEUTRAL or _is_call(node))
            if node.op == "matmul" or not self.after_products.isdisjoint(_arrays(node)):
                self.after_products.add(node)
        self.temporaries: dict[Name, tuple[Axes, str]] = {}
        self.kept: dict[tuple[Node, str], tuple[Name, int]] = {}  # with the stage that it is ready
        self.totals: dict[Node, Name] = {}
        # By stage and domain: what each array or reduction gets, and the node that it stands for.
        self.work: dict[tuple[int, Axes], dict[Any, tuple[Any, Node]]] = defaultdict(dict)
        self.calls: dict[int, list[Call]] = defaultdict(list)
        self.hoisted: dict[Node, Array] = {}

        # A transpose or a broadcast needs no call of its own if only other calls use it.
        wanted = {arg for node in nodes for arg in _operands(node)}
        wanted |= {*results, *(arg for node in nodes if not _is_call(node) for arg in node.args)}
        for node in sorted(nodes, key=self.level.__getitem__):
            if node.op in NEUTRAL:
                self._reduce(node)
            elif _is_call(node) and node in wanted:
                self._call(node)

    def store(self, stores: Mapping[Array, Node]) -> None:
        """In each domain, once nothing needs the old values any more."""
        by_domain = defaultdict[Axes, dict](dict)
        for array, node in stores.items():
            by_domain[domain(node.axes)][array] = node
        for axes, own in by_domain.items():
            stages = [self.level[node] for node in own.values()]
            stages += [
                stage
                for (stage, _), work in self.work.items()
                if any(
                    n.op == "array" and n.value in own for n in walk(v for v, _ in work.values())
                )
            ]
            for array, node in own.items():
                value = self._fused(node, max(stages), exact=array.name != WEIGHT)
                self.work[max(stages), axes][array] = value, node

    def finish(self, scalars: Mapping[Array, Node]) -> Sweep:
        passes, heads = defaultdict(list), defaultdict[int, dict](dict)
        for (stage, axes), work in self.work.items():
            passes[stage].append(self._pass(stage, axes, work))
        for node, array in self.hoisted.items():
            heads[self.level[node]][array] = self._scalar(node)
        last = max([0, *self.level.values()])
        heads[last] |= {array: self._scalar(node) for array, node in scalars.items()}
        stages = (
            Stage(
                assemble(heads[at], narrow=True) if heads[at] else None,
                tuple(passes[at]),
                tuple(self.calls[at]),
            )
            for at in range(last + 1)
        )
        outputs = (array.name for array in scalars if array.name.source == "output")
        return Sweep(tuple(stages), tuple(outputs), self.temporaries)

    def _reduce(self, node: Node) -> None:
        self.totals[node] = name = Name("total", len(self.totals))
        stage, (term,) = self.level[node] - 1, node.args
        value = self._fused(term, stage, exact=False)
        self.work[stage, domain(term.axes)][name] = value, node

    def _call(self, node: Node) -> None:
        is_short = node.op == "matmul" and node.value != products.EXACT
        dtype, stage = self.dtype if is_short and self.dtype else node.dtype, self.level[node] - 1
        if (node, dtype) in self.kept:  # the other factor of a decomposition
            return
        results = [node]
        if node.op in FACTORS:
            pair = FACTORS[FACTORS.index(node.op) // 2 * 2 :][:2]
            results = [n for n in self.level if n.op in pair and n.args[0] is node.args[0]]
        for result in results:
            self.kept[result, dtype] = self._temporary(result, dtype), stage + 1
        needed = self._needed(results, stage)
        call = Call(
            " and ".join(result.op for result in results) if not _is_outer(node) else "outer",
            tuple(Operand(self.kept[result, dtype][0], result.axes) for result in results),
            tuple(self._operand(arg, dtype, stage) for arg in _operands(node, peel=False)),
            node in self.symmetric if node.op == "matmul" else node.value,
            None if needed is None else self._hoist(self.when & needed).value,
        )
        self.calls[stage].append(call)

    def _operand(self, node: Node, dtype: str, stage: int) -> Operand:
        inner = node.args[0] if node.op == "transpose" else node
        if (inner, dtype) not in self.kept:
            value = self._fused(inner, stage, exact=dtype == inner.dtype)
            name = self._temporary(inner, dtype)
            array = Array(name, precision.storage_dtype(dtype), streamed=True)
            self.work[stage, domain(inner.axes)][array] = (
                precision.narrow(value, dtype, None),
                inner,
            )
            self.kept[inner, dtype] = name, stage + 1
        is_square = node.axes[0] == node.axes[1]
        return Operand(self.kept[inner, dtype][0], node.axes, is_square and inner is not node)

    def _temporary(self, node: Node, dtype: str) -> Name:
        name = Name("temporary", len(self.temporaries))
        self.temporaries[name] = domain(node.axes), dtype
        return name

    def _fused(self, root: Node, stage: int, exact: bool) -> Node:
        """As a pass of this stage computes it. Unless `exact`, it may use rounded copies."""
        done: dict[Node, Node] = {}

        def is_leaf(node: Node) -> bool:
            return node.weak or done.setdefault(node, self._read(node, stage, exact)) is not node

        for node in walk([root], is_leaf):
            if not is_leaf(node):
                args = [done.get(arg, arg) for arg in node.args]
                is_view = node.op in ("transpose", "broadcast")
                done[node] = args[0] if is_view else node.with_args(args)
        return done.get(root, root)

    def _read(self, node: Node, stage: int, exact: bool) -> Node:
        """The value from a temporary or an identity matrix, or else the node itself."""
        if node.op == "eye":
            return Array(Name("identity", node.axes[0]), "uint8").read().astype(node.dtype)
        may_round = _is_call(node) or (node in self.after_products and not exact)
        for dtype in (node.dtype, *[self.dtype] * may_round):
            name, ready = self.kept.get((node, dtype), (None, stage + 1))  # type: ignore[arg-type]
            if dtype and ready <= stage and (_is_call(node) or node in self.after_products):
                array = Array(name, precision.storage_dtype(dtype), streamed=True)
                return precision.widen(array.read(), dtype)
        return node

    def _pass(self, stage: int, axes: Axes, work: Mapping[Any, tuple[Any, Node]]) -> Pass:
        needed = self._needed([node for _, node in work.values()], stage)
        when = self.when if needed is None else self.when & needed
        condition, *values = lowered([when, *(value for value, _ in work.values())], self._hoist)
        stores, reductions = {}, {}
        for (target, (_, node)), value in zip(work.items(), values, strict=True):
            if isinstance(target, Array):
                stores[target] = value
            else:
                reductions[target._replace(source="partial")] = Reduction(node.op, value)
        is_lined = self.dtype is not None and axes == MATRIX  # a block is lines of a matrix
        whole = (
            k for k, (_, n) in work.items() if not isinstance(k, Array) and n.value == "tensor"
        )
        return Pass(
            axes, assemble(stores, reductions, when=condition, lined=is_lined), tuple(whole)
        )

    def _needed(self, nodes: list[Node], stage: int) -> Node | None:
        condition, *others = {self.needed.get(node): None for node in nodes}
        return None if others or condition is None or self.level[condition] > stage else condition

    def _hoist(self, node: Node) -> Node:
        if node not in self.level:  # it was made here
            self.level[node] = max(self.level.get(arg, 0) for arg in walk([node]))
        return as_scalar(self.hoisted, node)

    def _scalar(self, root: Node) -> Node:
        """A weak value as a head computes it, from the totals."""

        def visit(node: Node, args: list[Node]) -> Node:
            if node in self.totals:
                return Array(self.totals[node], "float64", streamed=True).read(weak=True)
            return node.with_args(args) if node.weak else node

        return rewrite([root], visit)[0]


def _is_outer(node: Node) -> bool:
    """A column times a row, which one call makes in place of two."""
    return node.op == "multiply" and all(
        _is_call(arg) and arg.op == "broadcast" for arg in node.args
    )


def _is_call(node: Node) -> bool:
    if node.op in ("transpose", "broadcast"):  # the others change nothing in memory
        return node.axes[0] == node.axes[1] if node.op == "transpose" else not node.args[0].weak
    return node.op != "eye" and (node.op in (*products.ON_MATRICES, "matmul") or _is_outer(node))


def _operands(node: Node, peel: bool = True) -> list[Node]:
    """Of a call. With `peel`, without the transposes that a call does for nothing."""
    args = [arg.args[0] for arg in node.args] if _is_outer(node) else node.args
    if node.op == "transpose":
        args = args if peel else [node]
    if not _is_call(node):
        return []
    return [arg.args[0] if peel and arg.op == "transpose" else arg for arg in args]


def _arrays(node: Node) -> Iterable[Node]:
    return () if node.weak else node.args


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
