"""Tell from a traced value whether it is linear in a program's arrays."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

from olu.kernels.graph import Node, is_constant


def is_linear(node: Node, name: Hashable) -> bool:
    """Whether the next value of an array is affine in the arrays, with per-tensor factors."""
    node = node.args[0] if node.op == "flush" else node
    if node.op == "abs" and _is_multiple(node.args[0], name):  # never negative after one round
        return True
    return _is_sum(node, {})


def _is_sum(node: Node, known: dict[Node, bool]) -> bool:
    if node not in known:
        args, weak = [_is_sum(arg, known) for arg in node.args], [arg.weak for arg in node.args]
        scaled = len(args) > 1 and ((args[0] and weak[1]) or (weak[0] and args[1]))
        rules: Mapping[str, Any] = {
            "array": True,
            **dict.fromkeys(["add", "subtract", "negative", "flush"], all(args)),
            "multiply": scaled,
            "divide": scaled and weak[1],
            "fma": scaled and args[-1],
            "where": all(args[1:]) and (all(weak[:1]) or _asks_if_finite(node)),
        }
        known[node] = node.weak or bool(rules.get(node.op))
    return known[node]


def _asks_if_finite(node: Node) -> bool:
    """Weight decay leaves an infinite weight alone, and so does any positive factor."""
    condition = node.args[0]
    return condition.op == "less" and is_constant(condition.args[1], math.inf)


def _is_multiple(node: Node, name: Hashable) -> bool:
    """Whether a value is the array of that name, times a per-tensor number."""
    if node.op == "array":
        return not node.weak and node.value.name == name
    own = [arg for arg in node.args if not arg.weak]
    factors = {"multiply": 1, "fma": 2}.get(node.op)
    is_term = node.op != "fma" or not node.args[2].weak
    return len(own) == factors and is_term and all(_is_multiple(arg, name) for arg in own)
