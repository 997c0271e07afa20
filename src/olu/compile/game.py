"""The programs of one round of the paper's game: a loss comes in, and an update goes out."""

import functools

from olu import ops
from olu.compile.names import GRADIENT, LR, WEIGHT, Name
from olu.compile.rules.rule import Rule
from olu.compile.schedule.hoisting import hoist
from olu.kernels.graph import Node
from olu.kernels.program import Array, Program, Reduction, assemble, scalar
from olu.step.update import Given

UPDATE, FAULTS = Name("output", "update"), Name("partial", "faults")


@functools.lru_cache(256)
def rounds(
    rule: Rule, dtype: str, side_by_side: bool, checks_update: bool = False
) -> tuple[Program, ...]:
    """With the columns in a vector's lanes, a body and its head.

    `side_by_side`, the lanes are learners of one kind, and the one program does it all. `FAULTS`
    is not 0 if a loss is not finite, or with `checks_update` an update.
    """
    varying = {name: Array(Name("state", name), dtype) for name in rule.per_coordinate}
    shared = {k: Array(Name("state", k), "float64") for k in (*rule.per_tensor, *rule.counters)}
    old = {k: array.read(weak=k in shared) for k, array in (varying | shared).items()}

    def number(name: Name) -> Node:
        return Array(name, "float64").read(weak=True)

    weight = Array(WEIGHT, dtype).read()  # the sum of the updates so far
    given = Given(
        {name: number(Name("setting", name)) for name in rule.settings}, weight, number(LR)
    )
    if side_by_side:
        loss = scalar(GRADIENT, dtype, weak=False)
    else:
        loss = Array(GRADIENT, dtype, streamed=True).read()
    new = rule.observe(old, loss, given)
    update = given.lr * rule.play(new, given)
    results = {array: ops.flush(new[name]) for name, array in varying.items()}
    # Rules that negate would otherwise show the reader -0.0.
    results[Array(UPDATE, dtype, streamed=True)] = ops.where(update == 0, 0.0, update)
    if WEIGHT in rule.reads:
        results[weight.value] = weight + update
    scalars = {array: new[name] for name, array in shared.items()}
    if side_by_side:
        return (assemble(results | scalars, repeats=True),)
    lowered, hoisted = hoist(results.values())
    checked = lowered[len(varying)] if checks_update else loss
    faults = {FAULTS: Reduction("sum", checked - checked)}  # NaN for NaN and for inf
    return (
        assemble(dict(zip(results, lowered, strict=True)), faults, repeats=True),
        assemble(scalars | hoisted, repeats=True, narrow=True),
    )
