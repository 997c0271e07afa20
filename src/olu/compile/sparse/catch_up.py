"""Derive, from the traced step on a zero gradient, how a row makes up for the steps it missed.

The row replays them in registers. Once the fields that keep it moving have faded, what is left of
a step is linear with the same coefficients for all rows, so one product of matrices does the rest.
A step that is linear from the start, as for beta-FTRL with eps = 0, has nothing to wait for.
Nor has one that `series` can sum accurately.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from olu import ops
from olu.compile.names import GRADIENT, WEIGHT, Name
from olu.compile.schedule.hoisting import hoist
from olu.compile.sparse import series
from olu.compile.sparse.linearity import is_linear
from olu.compile.step import Step, Traced, is_taken, key
from olu.kernels.graph import Node, is_constant, lift
from olu.kernels.program import Array, Program, assemble, scalar

# Shares of the movement since a row's last gradient. A schedule may yet magnify what has faded.
_FADED = {"float32": 1e-7, "float64": 1e-13}
_MOST_ARRAYS = 6  # the history holds the square of this many numbers a step

_ONE = "one"  # the column for a constant term


class CatchUp(NamedTuple):
    """`head` notes a step's scalars, and `body` replays rows from such notes."""

    head: Program  # it writes whether the step was taken, both matrices, and the body's scalars
    body: Program
    products: tuple[Name, ...]  # the product of the remaining matrices, column by column
    order: int  # of the step's matrix
    powers: int  # the order of the series' matrix, which mixes the product's last columns, or 0


class _IdleStep:
    """The step on a zero gradient, as a function of the arrays."""

    def __init__(self, step: Step, precise: Step, zeros: Iterable[Name]) -> None:
        self.step, self.precise = step, precise
        self.fixed = _staying_zero(step, dict.fromkeys([GRADIENT, *zeros], 0.0))
        self.traced = step.trace(self.fixed)
        self.arrays = {array.name: array for array in self.traced.stores}
        self.moved = [name for name in self.arrays if name in (WEIGHT, Name("state", "average"))]
        self.state = [name for name in self.arrays if name not in self.moved]
        self.fading = [name for name in self.state if not is_linear(self()[name], name)]

    def __call__(self, *zeros: Name, precise: bool = False, fixed: Any = ()) -> dict[Name, Node]:
        """The next values, if some arrays are 0 and some inputs are `fixed`."""
        values = self.fixed | dict.fromkeys(zeros, 0.0) | dict(fixed)
        traced = (self.precise if precise else self.step).trace(values)
        return {array.name: node for array, node in traced.stores.items()}

    def silent(self) -> list[Name] | None:
        """The arrays that must have faded before a step is linear. None if it never is."""
        faded = self(*self.fading)
        if not all(
            is_constant(faded[name], 0) if name in self.fading else is_linear(faded[name], name)
            for name in self.state
        ):
            return None
        # A field may decay in a plain way and yet move the weight in another, as Signum's does.
        for more in ([], *([name] for name in self.state), self.state):
            after = self(*self.fading, *more)
            if all(is_linear(after[name], name) for name in self.moved):
                return [*self.fading, *more]
        return None

    def has_faded(self, silent: list[Name], played: bool) -> Node:
        """Whether those arrays, and if `played` the update too, have become negligible."""
        pairs = [(self.arrays[name].read(), self.arrays[name].first()) for name in silent]
        if played:  # a sign, say, does not fade with its argument
            first = {name: array.first() for name, array in self.arrays.items()}
            pairs.append((_play(self.traced), _play(self.step.trace(self.fixed | first))))
        small = (abs(new) <= _FADED[self.step.working] * abs(old) for new, old in pairs)
        return functools.reduce(operator.and_, small, lift(True))


@functools.lru_cache(64)
def derive(step: Step, precise: Step, zeros: frozenset[Name]) -> CatchUp | None:
    """None if a row's catch-up has no bound. `precise` is the same step in float64.

    `zeros` names the inputs that are 0 now. As literals, they may simplify the rule.
    """
    if step.dtypes.weight != step.working or step.format.codes:
        return None  # each step rounds at random, so none can be left out
    if not step.rule.is_local:
        return None  # every step needs every row
    idle = _IdleStep(step, precise, zeros)
    if len(idle.arrays) > _MOST_ARRAYS or (silent := idle.silent()) is None:
        return None
    summed = series.may_apply(step, silent)
    matrix = _matrix(idle, silent)
    if summed:
        matrix = series.with_ratio(matrix, precise, idle.fixed, idle.moved)
    lasting = list(dict.fromkeys(row for row, _ in matrix))
    powers = list(range(1, series.TERMS + 1)) * summed
    names = {(c, row): Name("total", (c, row)) for c in lasting + powers for row in lasting}
    product = {at: scalar(name, weak=False).astype(step.working) for at, name in names.items()}

    settled = dict.fromkeys(idle.arrays, lift(0.0))
    for row, column in matrix:
        if row in idle.arrays and column != series.RATIO:
            old = lift(1.0) if column == _ONE else idle.arrays[column].read()
            settled[row] += ops.where(old == 0, 0.0, product[column, row] * old)  # never 0 * inf
    until = idle.has_faded(silent, played=bool(silent) and not (summed and idle.fading))
    notes, kept = [is_taken(), *matrix.values()], dict[Array, Node]()
    if summed:
        binomials, kept = series.binomials(precise, idle.fixed)
        notes += binomials
        until |= series.add_to(settled, step, idle.moved, product)

    last = {idle.arrays[name]: v if name == WEIGHT else ops.flush(v) for name, v in settled.items()}
    (until, *lowered), hoisted = hoist([until, *idle.traced.stores.values(), *last.values()])
    then = assemble(dict(zip(last, lowered[len(last) :], strict=True)))
    body = assemble(dict(zip(last, lowered, strict=False)), until=until, then=then, repeats=True)
    written = {Array(Name("output", at), "float64", streamed=True): n for at, n in enumerate(notes)}
    head = assemble(written | hoisted | kept, narrow=True)
    return CatchUp(head, body, tuple(names.values()), len(lasting), len(powers) + summed)


def _matrix(idle: _IdleStep, silent: list[Name]) -> dict[tuple[Any, Any], Node]:
    """The step once the `silent` arrays have faded: each entry by its row and column, in order."""
    rest = idle(*idle.arrays, precise=True)
    lasting: list[Any] = [name for name in idle.arrays if name not in idle.fading]
    response = {name: idle(*idle.arrays, precise=True, fixed={name: 1.0}) for name in lasting}
    # The map may have a constant term: clip(0) is no literal 0.
    lasting += [_ONE] * any(not is_constant(rest[name], 0) for name in lasting)

    def entry(row: Any, column: Any) -> Node:
        if _ONE in (row, column):
            return lift(float(row == column)) if row == _ONE else rest[row]
        if row in idle.moved and column in silent:
            return lift(0.0)
        return response[column][row] - rest[row]

    return {
        (row, column): entry(row, column) for row, column in itertools.product(lasting, lasting)
    }


@functools.lru_cache(64)
def may_stay_zero(step: Step, zeros: frozenset[Name]) -> list[Name]:
    """The per-tensor state whose being 0 would matter to `derive`, if these settings are 0."""
    names = [Name("state", key(field)) for field in step.scalar_fields]
    staying = _staying_zero(step, dict.fromkeys([GRADIENT, *zeros, *names], 0.0))
    return [name for name in names if name in staying]


def _staying_zero(step: Step, fixed: Mapping[Name, float]) -> dict[Name, Any]:
    """Leave out the per-tensor state that is 0 now, but not after the next step."""
    while True:
        scalars = step.trace(fixed).scalars
        passing = {a.name for a, new in scalars.items() if not is_constant(new, 0)} & fixed.keys()
        if not passing:
            return dict(fixed)
        fixed = {name: value for name, value in fixed.items() if name not in passing}


def _play(traced: Traced) -> Any:
    return traced.rule.play(traced.outcome.state, traced.given)
