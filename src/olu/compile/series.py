"""A closed form for the steps that a row of the FTRL family misses, when eps is not zero.

On zero gradients the scale decays and eps does not. If eps has gained a factor `1 + G` on the scale
since some round, the ratio is `1 / (1 + u G)` of what it would be with eps = 0, where
`u = eps / (scale + eps)` in that round. The movement is therefore the sum of `(-u)^j T_j`, where
`T_j` is the movement with eps = 0 and each step weighted by its `G^j`. All rows share those.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from olu import ops
from olu.compile.names import WEIGHT, Name
from olu.compile.step import Step, is_taken
from olu.kernels.graph import Node, is_constant, lift
from olu.kernels.program import Array

TERMS = 4
RATIO = "ratio"  # its row and column in the step's matrix, whether or not it is stored
LAST_EPS = Array(Name("tensor", "last eps"), "float64")
"""The eps of the step before, which the history keeps: Adam's own state has none."""

_ERROR = {"float32": 1e-5, "float64": 1e-12}  # as a share of the movement
_RATIO, _SCALE, _EPSILON, _MEAN, _SQUARES = (
    Name("state", field) for field in ("ratio", "scale", "epsilon", "exp_avg", "exp_avg_sq")
)
# With eps = 0, a ratio and a scale of 1, in either form of the state.
_UNIT = {Name("setting", "eps"): 0.0, _EPSILON: 0.0, WEIGHT: 0.0, Name("state", "average"): 0.0}
_UNIT |= dict.fromkeys([_RATIO, _SCALE, _MEAN, _SQUARES], 1.0)


def may_apply(step: Step, silent: Sequence[Name]) -> bool:
    """A uniform query also moves by the ratio of the round before, which has another `G`."""
    if not step.rule.is_ftrl or step.options.query == "uniform" or len(step.fields) != 2:
        return False
    _, given, state, _, _ = step.inputs({})
    is_unclipped = is_constant(step.rule.terms(state, given)["clipped"], False)
    return is_unclipped and silent in ([_RATIO], [_MEAN])


def with_ratio(
    matrix: Mapping[tuple, Node], step: Step, fixed: Mapping[Name, Any], moved: Sequence[Name]
) -> dict[tuple, Node]:
    """The step's matrix with a last row and column: what a ratio does when eps is 0."""
    traced = step.trace({**fixed, **_UNIT})
    column: dict[Any, Node] = {a.name: new for a, new in traced.stores.items() if a.name in moved}
    column[RATIO] = step.rule.terms(traced.outcome.state, traced.given)["ratio"]
    rows = [*dict.fromkeys(row for row, _ in matrix), RATIO]
    entries = {**matrix, **{(row, RATIO): value for row, value in column.items()}}
    return {(row, c): entries.get((row, c), lift(0.0)) for row in rows for c in rows}


def binomials(step: Step, fixed: Mapping[Name, Any]) -> tuple[list[Node], dict[Array, Node]]:
    """The matrix that takes the powers of `G` through a step, and the store to `LAST_EPS`.

    The matrix is NaN if `G` falls, as the error then has no bound.
    """
    real, unit = (step.trace({**fixed, **more}) for more in ({}, _UNIT))
    eps = step.rule.terms(real.outcome.state, real.given)["eps"]
    fade = step.rule.terms(unit.outcome.state, unit.given)["scale"]
    gain = eps / (LAST_EPS.read(weak=True) * fade)
    gain = ops.where(eps + LAST_EPS.read(weak=True) == 0, 1.0, ops.where(gain >= 1, gain, math.nan))
    entries = [
        lift(math.comb(j, i) * gain**i * (gain - 1) ** max(j - i, 0))
        for j in range(TERMS + 1)
        for i in range(TERMS + 1)
    ]
    return entries, {LAST_EPS: ops.where(is_taken(), eps, LAST_EPS.read(weak=True))}


def add_to(
    settled: dict[Name, Node], step: Step, moved: Sequence[Name], product: Mapping[tuple, Node]
) -> Node:
    """Add what the ratio has yet to do, where the series converges. True if it is accurate."""
    eps, is_stored = LAST_EPS.read(weak=True), _RATIO in settled
    if is_stored:
        momentum, scale = step.array("ratio"), step.array("scale").read()
    else:
        momentum, scale = step.array("exp_avg"), ops.sqrt(step.array("exp_avg_sq").read())
    inverse = 1 / (scale + eps)
    u, ratio = eps * inverse, momentum.read() * (1.0 if is_stored else inverse)

    columns = [RATIO, *range(1, TERMS + 1)]
    totals = {name: _sum([product[column, name] for column in columns], u) for name in moved}
    if is_stored:  # it is of one round, with one `G`, so this is exact
        plain, gained = product[RATIO, RATIO], product[1, RATIO]
        totals[_RATIO] = plain / (1 + u * ops.divide(gained, plain)), 0.0

    share = _ERROR[step.working] * abs(momentum.first())
    converges = accurate = abs(ratio) < math.inf
    for total, error in totals.values():
        converges &= (2 * error <= abs(total)) & (abs(total) < math.inf)
        accurate &= error * abs(momentum.read()) <= share * abs(total)
    for name, (total, _) in totals.items():
        settled[name] += ops.where(converges, total * ratio, 0.0)
    return converges & accurate


def _sum(terms: Sequence[Node], u: Node) -> tuple[Any, Any]:
    """The series, and a bound on its error. After a long gap, half of it is the better sum."""
    (whole, error), (half, rough) = (_partial(terms, u, n) for n in (TERMS, TERMS // 2))
    return ops.where(error < rough, whole, half), ops.where(error < rough, error, rough)


def _partial(terms: Sequence[Node], u: Node, count: int) -> tuple[Node, Node]:
    """The sum of `count` terms, and the size of the next, which bounds its error."""
    total = terms[count - 1]
    for term in reversed(terms[: count - 1]):
        total = ops.fma(-u, total, term)
    return total, ops.abs(terms[count]) * u**count
