"""What the graph shows of a rule's operations on whole matrices: precision, symmetry and need."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from olu.kernels.graph import FACTORS, Node, walk
from olu.kernels.program import live

ON_MATRICES = ("transpose", "broadcast", "eye", "sum along", "max along", *FACTORS)
"""Besides `matmul`, these need more than a coordinate."""

EXACT = "exact"
"""Marks a product that runs in the working precision."""


def feeding_decompositions(carried: Mapping[Any, Node], nodes: Sequence[Node]) -> set[Node]:
    """The products that a decomposition depends on, also through the state, or that use its result.

    Rounded to 16 bits, a Gram matrix would lose its small eigenvalues.
    """
    factors = [node for node in nodes if node.op in FACTORS]
    upstream = walk(
        [*factors, *(carried[name] for name in live(carried, factors) & carried.keys())]
    )
    roots = set[Node]()  # functions of eigenvalues, such as an inverse root, have a huge range
    for node in nodes:
        if node.op == "eigenvalues" or not roots.isdisjoint(node.args):
            roots.add(node)
    return {node for node in (*upstream, *roots) if node.op == "matmul"}


def symmetric(nodes: Iterable[Node]) -> set[Node]:
    """Those that are polynomials in one Gram matrix `x @ x.mT`. `nodes` are in order."""
    gram_of: dict[Node, Node] = {}
    identities = set[Node]()  # and their multiples
    for node in nodes:
        arrays = [arg for arg in node.args if not arg.weak and arg not in identities]
        if node.op == "eye" or (node.op == "multiply" and not arrays):
            identities.add(node)
        gram, *others = {gram_of.get(arg) for arg in arrays} or [None]
        is_linear = node.op in ("add", "subtract", "negative") or (
            node.op == "multiply" and any(arg.weak for arg in node.args)
        )
        has_constant = node.op in ("add", "subtract") and any(arg.weak for arg in node.args)
        if node.op == "matmul" and _is_gram(*node.args):
            gram_of[node] = node
        elif (node.op == "matmul" or (is_linear and not has_constant)) and not others:
            gram_of |= {} if gram is None else {node: gram}
    return set(gram_of)


def _is_gram(a: Node, b: Node) -> bool:
    return any(x.op == "transpose" and x.args[0] is y for x, y in ((a, b), (b, a)))


def conditions(nodes: Sequence[Node], roots: Iterable[Node]) -> dict[Node, Node]:
    """For values that only `where(condition, value, ...)` uses, that condition on scalars.

    It is for rules that decompose now and then. The host then waits for the device anyway.
    """
    if not any(node.op in FACTORS for node in nodes):
        return {}
    needed: dict[Node, Node | None] = dict.fromkeys(roots)
    for node in reversed(nodes):
        for at, arg in enumerate(node.args):
            own = needed[node]
            if own is None and node.op == "where" and at == 1 and node.args[0].weak:
                own = node.args[0]
            needed[arg] = own if needed.get(arg, own) is own else None
    return {node: condition for node, condition in needed.items() if condition is not None}
