"""Trace a learner once. All programs come from that trace, whatever its globals do later."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from olu.compile.arrays import evaluate
from olu.compile.names import GRADIENT, LR, Name
from olu.compile.purity import require_pure
from olu.kernels import graph
from olu.kernels.graph import Node, TraceError, is_constant, lift
from olu.kernels.program import Array, assemble, inputs, live, scalar
from olu.learners import Learner, kinds
from olu.learners.base import is_traced
from olu.learners.ftrl import DiscountedFTRL
from olu.ops import Value
from olu.step import fields
from olu.step.update import Given, State

_Graphs = dict[str, dict[str, Node]]  # each method's results by name
_built_in: dict[Hashable, "Rule"] = {}


class Rule:
    """A learner's methods as graphs, and what they show of its state. Get one from `trace`.

    >>> import olu
    >>> rule = trace(olu.Adam())
    >>> rule.per_coordinate, rule.per_tensor, rule.counters
    (('exp_avg', 'exp_avg_sq'), (), ('step',))
    """

    def __init__(self, learner: Learner, graphs: _Graphs, varying: set[str]) -> None:
        self.name, self._graphs, self._varying = type(learner).__name__, graphs, varying
        self.settings = tuple(fields.describe(learner)[1])
        self.kinds = fields.flatten(kinds.of_each(initial_state(learner)))
        start = fields.flatten(initial_state(learner))
        self._counting = [k for k, new in graphs["observe"].items() if _counts(k, new, start[k])]
        self._key = self.name, self.settings, *self.kinds.items(), *self._counting, _frozen(graphs)

        played = inputs(graphs["play"].values())
        self.play_settings = tuple(k for k in self.settings if Name("setting", k) in played)
        self.jumps = any(
            map(_jumps, graph.walk([*graphs["observe"].values(), *graphs["play"].values()]))
        )
        self.is_ftrl = "terms" in graphs
        self.per_coordinate, self.per_tensor, self.counters = self.stored(replayable=False)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Rule) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key[-1])

    def stored(self, replayable: bool) -> tuple[tuple[str, ...], ...]:
        """The fields that a later round reads. If `replayable`, also those that `play` alone reads.

        First come those that depend on a coordinate's losses, then those that do not, and last
        the round counters.
        """
        new, play = self._graphs["observe"], self._graphs["play"].values()
        carried = {Name("state", field): value for field, value in new.items()}
        roots = [carried[name] for name in inputs(play) if name in carried]
        needed = live(carried, [*roots, *play] if replayable else roots)
        names = [field for field in new if Name("state", field) in needed]
        return (
            tuple(f for f in names if f in self._varying),
            tuple(f for f in names if f not in self._varying and f not in self._counting),
            tuple(f for f in names if f in self._counting),
        )

    def observe(self, state: State, loss: Value, given: Given) -> State:
        return self._replay("observe", state, given, loss)

    def play(self, state: State, given: Given) -> Value:
        return self._replay("play", state, given)[""]

    def terms(self, state: State, given: Given) -> State:
        """`DiscountedFTRL.terms`, by name."""
        return self._replay("terms", state, given)

    def round(self, tensors: Sequence[Mapping[Name, Any]]) -> list[tuple[dict[str, Any], Any]]:
        """On NumPy or JAX arrays: each tensor's next state, and what it then plays."""
        names = list(self._graphs["observe"])
        *new, played = evaluate(self._round, tensors)
        return [
            ({k: v[at] for k, v in zip(names, new, strict=True)}, x) for at, x in enumerate(played)
        ]

    @functools.cached_property
    def _round(self) -> list[Node]:
        new, settings = (
            self._graphs["observe"],
            {k: scalar(Name("setting", k)) for k in self.settings},
        )
        return [*new.values(), self.play(new, Given(settings, lr=scalar(LR)))]

    def _replay(self, method: str, state: State, given: Given, loss: Value = 0.0) -> dict[str, Any]:
        """The method on other traced values, of any dtype. What is not given is 0."""
        values = {Name("state", name): value for name, value in state.items()}
        values |= {Name("setting", name): value for name, value in given.settings.items()}
        values[GRADIENT] = loss

        def visit(node: Node, args: list[Node]) -> Node:
            if node.op in ("array", "scalar"):
                return lift(values.get(node.name, 0.0))
            if node.op == "cast":  # of a condition, to the dtype that its context now has
                return graph.apply("where", args[0], 1.0, 0.0)
            return graph.apply(node.op, *args) if args else node

        results = self._graphs[method]
        return dict(zip(results, graph.rewrite(results.values(), visit), strict=True))


def trace(learner: Learner) -> Rule:
    """The learner's rule as it stands now. A faulty one is refused, with what to write instead."""
    kind = fields.describe(learner)[0]
    if kind in _built_in:
        return _built_in[kind]
    varying = set[str]()
    while True:
        graphs = _run(learner, varying)
        if not (more := {k for k, new in graphs["observe"].items() if not new.weak} - varying):
            break
        varying |= more
    rule = _first(Rule(learner, graphs, varying))
    if type(learner).__module__.startswith("olu.learners."):  # they read nothing but their fields
        _built_in[kind] = rule
    else:
        require_pure(learner, _frozen(graphs), lambda: _frozen(_run(learner, varying)))
    return rule


@functools.lru_cache(256)
def _first(rule: Rule) -> Rule:
    """Equal rules as one object, which compares at once."""
    return rule


def initial_state(learner: Learner) -> Any:
    """`learner.initial()`, checked, with every field a float."""
    name = type(learner).__name__
    fields.settings(learner)
    try:
        state = learner.initial()
        if isinstance(state, tuple):
            return fields.unflatten(state, {k: _float(v) for k, v in fields.flatten(state).items()})
        problem = f"it is a {type(state).__name__}"
    except (AttributeError, TypeError) as error:
        problem = str(error)
    raise TypeError(f"{name}.State must be a NamedTuple of floats with defaults, but {problem}")


def _run(learner: Learner, varying: set[str]) -> _Graphs:
    """Call each method once. The fields that are not `varying` are per tensor."""
    initial = initial_state(learner)
    old = {
        name: Array(Name("state", name), "float64").read(weak=name not in varying)
        for name in fields.flatten(initial)
    }
    traced = fields.substitute(learner, lambda name, _: scalar(Name("setting", name)))
    state, attributes = fields.unflatten(initial, old), list(vars(traced).values())
    new = fields.flatten(traced.observe(state, Array(GRADIENT, "float64").read()))
    if new.keys() != old.keys():
        name = type(learner).__name__
        raise TraceError(f"{name}.observe must return a State with the fields {list(old)}")
    results: dict[str, Mapping[str, Any]] = {"observe": new, "play": {"": traced.play(state)}}
    if isinstance(traced, DiscountedFTRL) and type(traced).observe.__module__.startswith("olu."):
        results["terms"] = traced.terms(state)._asdict()
    if list(map(id, vars(traced).values())) != list(map(id, attributes)):
        raise TraceError("a rule must not change self: keep what changes in the State")
    return {method: {k: lift(v) for k, v in result.items()} for method, result in results.items()}


def _frozen(graphs: _Graphs) -> Hashable:
    named = (((method, k), v) for method, results in graphs.items() for k, v in results.items())
    return assemble({Array(name, "float64"): value for name, value in named})


def _float(value: Any) -> Any:
    return value if is_traced(value) else float(value)


def _jumps(node: Node) -> bool:
    """Whether a small change in a coordinate's argument can make a large one in this value."""
    picks = node.op == "where" and all(arg.op == "constant" for arg in node.args[1:])
    return not node.weak and (picks or node.op in ("sign", "floor", "cast"))


def _counts(field: str, new: Node, start: float) -> bool:
    """Whether a field is just the number of rounds so far."""
    if is_traced(start) or start != 0 or new.op != "add":
        return False
    return new.args[0].value == Array(Name("state", field), "float64") and is_constant(
        new.args[1], 1
    )
