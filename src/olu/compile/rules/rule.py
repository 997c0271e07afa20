"""A traced learner: its methods as graphs, and what they show of its state."""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from olu.compile.names import GRADIENT, LR, WEIGHT, WEIGHT_DECAY, Name
from olu.compile.rules import products
from olu.compile.rules.arrays import Inputs, evaluate
from olu.kernels import graph
from olu.kernels.axes import COLUMNS, ONE, ROWS, SCALAR, Axes
from olu.kernels.graph import REDUCTIONS, Node, is_constant, lift
from olu.kernels.program import Array, assemble, inputs, live, scalar
from olu.ops import Value, library_of
from olu.step.update import Given, State

Graphs = dict[str, dict[str, Node]]
"""Each method's results by name. They read the state, the settings and what the rule is given."""


class Rule:
    """Get one from `olu.compile.rules.tracing.trace`. Rules with the same graphs are equal."""

    def __init__(
        self,
        name: str,
        settings: tuple[str, ...],
        kinds: Mapping[str, str | None],
        axes: Mapping[str, Axes],
        from_zero: Iterable[str],
        graphs: Graphs,
        is_matrix: bool,
    ) -> None:
        self.name, self.settings, self.kinds, self.axes = name, settings, kinds, axes
        self._graphs, self.is_matrix = graphs, is_matrix
        self._counting = [field for field in from_zero if _counts(field, graphs["observe"][field])]
        layout = *kinds.items(), *axes.values(), *self._counting
        self._key = name, settings, is_matrix, layout, frozen(graphs)

        nodes = graph.walk([*graphs["observe"].values(), *graphs["play"].values()])
        played = inputs(graphs["play"].values())
        self.reads = inputs(nodes)
        self.is_local = not (is_matrix or any(node.op in REDUCTIONS for node in nodes))
        """Whether each coordinate plays a game of its own."""
        self.is_replayable = self.is_local and played.isdisjoint([WEIGHT, LR, WEIGHT_DECAY])
        self.needs_only_losses = self.is_local and self.reads.isdisjoint([WEIGHT, LR, WEIGHT_DECAY])
        self.play_settings = tuple(k for k in settings if Name("setting", k) in played)
        self.does_decay, self.has_output = WEIGHT_DECAY in self.reads, "output" in graphs
        self.jumps, self.is_ftrl = any(map(_jumps, nodes)), "terms" in graphs
        self.per_coordinate, self.per_tensor, self.counters = self.stored(replayable=False)
        self.shared = _shared(self.per_tensor, graphs["observe"])

        every = graph.walk(node for results in graphs.values() for node in results.values())
        overall = (node for node in every if node.op in REDUCTIONS and node.value == "all")
        self._overall = {node: at for at, node in enumerate(overall)}
        self.sums_over_all = bool(self._overall)
        self._exact = products.feeding_decompositions(self._carried, every)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Rule) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key[-1])

    def __repr__(self) -> str:
        return f"the rule of {self.name}"

    def stored(self, replayable: bool) -> tuple[tuple[str, ...], ...]:
        """The fields that a later round reads. If `replayable`, also those that `play` alone reads.

        First come the arrays, then the single numbers, and last the round counters.
        """
        carried, play = self._carried, self._graphs["play"].values()
        roots = [carried[name] for name in inputs(play) if name in carried]
        roots += [*self._graphs.get("output", {}).values(), *(play if replayable else ())]
        needed = live(carried, roots)
        names = [field for field in self.axes if Name("state", field) in needed]
        return (
            tuple(f for f in names if self.axes[f] != SCALAR),
            tuple(f for f in names if self.axes[f] == SCALAR and f not in self._counting),
            tuple(f for f in names if f in self._counting),
        )

    def fields_of_output(self) -> set[str]:
        read = inputs(self._graphs.get("output", {}).values())
        return {field for field in self.axes if Name("state", field) in read}

    def filled(self, field: str, value: Any, shape: tuple[int, ...]) -> Any:
        """A field's value with the shape that it has, for a tensor or a stack of this shape."""
        if self.is_matrix:
            sizes = {ONE: 1, ROWS: shape[-2], COLUMNS: shape[-1]}
            shape = *shape[:-2], *(sizes[name] for name in self.axes[field])
        is_number = field in self._counting or (self.axes[field] == SCALAR and not self.is_matrix)
        return value if is_number else library_of(value).broadcast_to(value, shape)

    def observe(self, state: State, loss: Value, given: Given) -> State:
        return self._replay("observe", state, given, loss)

    def play(self, state: State, given: Given) -> Value:
        return self._replay("play", state, given)[""]

    def output(self, state: State, given: Given) -> Value:
        return self._replay("output", state, given)[""]

    def terms(self, state: State, given: Given) -> State:
        """`DiscountedFTRL.terms`, by name."""
        return self._replay("terms", state, given)

    def round(self, tensors: Sequence[Inputs]) -> list[tuple[dict[str, Any], Any]]:
        """On NumPy or JAX arrays: each tensor's next state, and what it then plays."""
        *new, played = evaluate(self._round, tensors)
        states = (dict(zip(self.axes, values, strict=True)) for values in zip(*new, strict=True))
        return list(zip(states if new else [{}] * len(played), played, strict=True))

    def first_play(self, tensors: Sequence[Inputs]) -> list[Any]:
        """The same, before any loss."""
        return evaluate(self._graphs["play"].values(), tensors)[0]

    @functools.cached_property
    def _carried(self) -> dict[Name, Node]:
        return {Name("state", field): new for field, new in self._graphs["observe"].items()}

    @functools.cached_property
    def _round(self) -> list[Node]:
        def next_state(node: Node, args: list[Node]) -> Node:
            if node.op == "array" and node.name in self._carried:
                return graph.broadcast(self._carried[node.name], node.axes)
            return node.with_args(args) if args else node

        return [*self._carried.values(), *graph.rewrite(self._graphs["play"].values(), next_state)]

    def _replay(self, method: str, state: State, given: Given, loss: Value = 0.0) -> dict[str, Any]:
        """The method on other traced values, of any dtype. What is not given is 0."""
        values = {Name("state", name): value for name, value in state.items()}
        values |= {Name("setting", name): value for name, value in given.settings.items()}
        values |= {GRADIENT: loss, WEIGHT: given.weight, LR: given.lr}
        values[WEIGHT_DECAY], dtype = given.weight_decay, lift(given.weight).real

        def visit(node: Node, args: list[Node]) -> Node:
            if node.op in ("array", "scalar"):
                value = lift(values.get(node.name, 0.0))
                is_short = not self.is_local and value.axes != node.axes
                return graph.broadcast(value.astype(dtype), node.axes) if is_short else value
            if node.op == "cast":  # of a condition, to the dtype that its context now has
                return graph.apply("where", args[0], 1.0, 0.0)
            if node.op == "matmul":
                return graph.matmul(
                    args[0], args[1], products.EXACT if node in self._exact else None
                )
            if node.op in REDUCTIONS:
                # A matrix rule has variants for other shapes, and they share the reduction.
                tag = self.name if self.is_matrix else self
                over = (tag, self._overall[node]) if node in self._overall else node.value
                return graph.reduce(node.op, args[0], over)
            if node.op in products.ON_MATRICES:
                own = args[0].dtype if args and not args[0].weak else dtype
                args = [arg.astype(own) for arg in args]
                return Node(node.op, own, *args, value=node.value, weak=False, axes=node.axes)
            return graph.apply(node.op, *args) if args else node

        results = self._graphs[method]
        return dict(zip(results, graph.rewrite(results.values(), visit), strict=True))


def frozen(graphs: Graphs) -> Hashable:
    named = {(method, k): v for method, results in graphs.items() for k, v in results.items()}
    shapes = tuple(node.axes for node in graph.walk(named.values()))
    return assemble({Array(name, "float64"): value for name, value in named.items()}), hash(shapes)


def _shared(fields: Iterable[str], new: Mapping[str, Node]) -> set[str]:
    """The numbers that all tensors have alike, because they come from sums over them all."""

    def total(node: Node, args: list[Node]) -> Node:
        is_overall = node.op in REDUCTIONS and node.value == "all"
        return scalar(Name("overall", "")) if is_overall else node.with_args(args)

    sources = {field: inputs(graph.rewrite([new[field]], total)) for field in fields}
    shared = {field for field, names in sources.items() if Name("overall", "") in names}
    while own := {
        field
        for field in shared
        for source, key in sources[field]
        if source == "tensor" or (source == "state" and key not in shared)
    }:
        shared -= own
    return shared


def _jumps(node: Node) -> bool:
    """Whether a small change in a coordinate's argument can make a large one in this value."""
    picks = node.op == "where" and all(arg.op == "constant" for arg in node.args[1:])
    return not node.weak and (picks or node.op in ("sign", "floor", "cast"))


def _counts(field: str, new: Node) -> bool:
    """Whether a field that starts at 0 is just the number of rounds so far."""
    if new.op != "add" or new.args[0].op != "array":
        return False
    return new.args[0].name == Name("state", field) and is_constant(new.args[1], 1)
