"""Trace a learner once. All programs come from that trace, whatever its globals do later."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from olu.compile.names import GRADIENT, LR, WEIGHT, WEIGHT_DECAY, Name
from olu.compile.rules import products
from olu.compile.rules.arrays import evaluate, size_of
from olu.compile.rules.purity import require_pure
from olu.compile.rules.rule import Graphs, Rule, frozen
from olu.kernels import axes as shapes
from olu.kernels import graph
from olu.kernels.axes import COLUMNS, MATRIX, ROWS, SCALAR, Axes, TraceError
from olu.kernels.graph import Node, lift
from olu.kernels.program import Array, scalar
from olu.learners import Learner, MatrixLearner, kinds
from olu.learners.base import is_traced
from olu.learners.ftrl import DiscountedFTRL
from olu.signatures import signature
from olu.step import fields

Shape = tuple[int, int]
ANY_SHAPE = 3, 3


class Variants:
    """A learner's rules. A matrix learner has one for each way that it branches on the shape."""

    def __init__(self) -> None:
        self._traced: list[tuple[dict[Node, bool], Rule]] = []
        self._by_shape: dict[Shape, Rule] = {}

    def find(self, shape: Shape) -> Rule | None:
        for branches, rule in () if shape in self._by_shape else self._traced:
            if all(_holds(condition, shape) == taken for condition, taken in branches.items()):
                self._by_shape[shape] = rule
        return self._by_shape.get(shape)

    def get(self, learner: Learner, shape: Shape = ANY_SHAPE) -> Rule:
        if (rule := self.find(shape)) is None:
            branches: dict[Node, bool] = {}
            self._traced.append((branches, rule := _trace(learner, shape, branches)))
        return rule


_built_in: dict[Hashable, Variants] = {}


def is_built_in(learner: Learner) -> bool:
    """Such a learner reads nothing but its fields, so what is derived from them may be kept."""
    return type(learner).__module__.startswith("olu.learners.")


def variants(learner: Learner) -> Variants:
    kind = fields.describe(learner)[0]
    return _built_in.setdefault(kind, Variants()) if is_built_in(learner) else Variants()


def trace(learner: Learner, shape: Shape = ANY_SHAPE) -> Rule:
    """The learner's rule as it stands now. A faulty one is refused, with what to write instead.

    >>> import olu
    >>> rule = trace(olu.Adam())
    >>> rule.per_coordinate, rule.per_tensor, rule.counters
    (('exp_avg', 'exp_avg_sq'), (), ('step',))
    >>> trace(olu.Adafactor()).axes["row_var"]
    ('rows', '1')
    """
    return variants(learner).get(learner, shape)


def initial_state(learner: Learner) -> Any:
    """`learner.initial()`, checked. A field is a float, or a traced value of a matrix's sizes."""
    name = type(learner).__name__
    fields.settings(learner)
    takes_sizes = isinstance(learner, MatrixLearner) and _parameters(type(learner).initial)[1:]
    try:
        state = learner.initial(*map(graph.size, MATRIX if takes_sizes else ()))
        if isinstance(state, tuple):
            values = fields.flatten(state).items()
            return fields.unflatten(state, {k: _number(value) for k, value in values})
        problem = f"it is a {type(state).__name__}"
    except (AttributeError, TypeError) as error:
        problem = str(error)
    raise TypeError(f"{name}.State must be a NamedTuple of floats with defaults, but {problem}")


def initial_values(start: Mapping[str, Any], shape: Shape) -> dict[str, Any]:
    """The fields of `initial_state` for a matrix of this shape: numbers and NumPy arrays."""
    traced = {name: value for name, value in start.items() if isinstance(value, Node)}
    values = evaluate(traced.values(), [sizes_of(shape)]) if traced else []
    return dict(start) | {name: value for name, (value,) in zip(traced, values, strict=True)}


def sizes_of(shape: Shape) -> dict[Name, int]:
    return {size_of(ROWS): shape[0], size_of(COLUMNS): shape[1]}


def _number(value: Any) -> Any:
    return value if is_traced(value) or isinstance(value, Node) else float(value)


def _holds(condition: Node, shape: Shape) -> bool:
    return bool(evaluate([condition], [sizes_of(shape)])[0][0])


@contextlib.contextmanager
def _sized(shape: Shape, branches: dict[Node, bool], strict: bool) -> Iterator[None]:
    def decide(condition: Node) -> bool:
        return branches.setdefault(condition, _holds(condition, shape))

    token = graph.sizes.set(graph.Sizes(decide, strict))
    try:
        yield
    finally:
        graph.sizes.reset(token)


def _trace(learner: Learner, shape: Shape, branches: dict[Node, bool]) -> Rule:
    """Each field starts as one number, and grows to the shape of what `observe` puts there."""
    initial, is_matrix = initial_state(learner), isinstance(learner, MatrixLearner)
    start = fields.flatten(initial)
    axes = {k: value.axes if isinstance(value, Node) else SCALAR for k, value in start.items()}
    with _sized(shape, {}, strict=False):
        while (grown := _grown(axes, _run(learner, initial, axes, ["observe"]))) != axes:
            axes = grown
    methods = ["observe", "play", *["output"] * hasattr(learner, "output")]
    own = (getattr(type(learner), name) for name in ("observe", "play"))
    if isinstance(learner, DiscountedFTRL) and {m.__module__ for m in own} == {"olu.learners.ftrl"}:
        methods.append("terms")
    with _sized(shape, branches, strict=True):
        graphs = _run(learner, initial, axes, methods)
    _check_shapes(type(learner).__name__, graphs, is_matrix)
    if not type(learner).__module__.startswith("olu.learners."):
        with _sized(shape, {}, strict=True):
            require_pure(
                learner, frozen(graphs), lambda: frozen(_run(learner, initial, axes, methods))
            )
    from_zero = [name for name, value in start.items() if type(value) is float and value == 0]
    about = type(learner).__name__, tuple(fields.describe(learner)[1])
    return _first(
        Rule(*about, fields.flatten(kinds.of_each(initial)), axes, from_zero, graphs, is_matrix)
    )


@functools.lru_cache(256)
def _first(rule: Rule) -> Rule:
    """Equal rules as one object, which compares at once."""
    return rule


def _grown(axes: Mapping[str, Axes], graphs: Graphs) -> dict[str, Axes]:
    grown = {}
    for name, new in graphs["observe"].items():
        try:
            grown[name] = shapes.joined([axes[name], new.axes])
        except TraceError:
            raise TraceError(
                f"the field {name!r} is {shapes.spelled(axes[name])}, but observe makes it "
                f"{shapes.spelled(new.axes)}. Start it at ops.eye of the other size, or use .mT."
            ) from None
    return grown


def _run(learner: Learner, initial: Any, axes: Mapping[str, Axes], methods: list[str]) -> Graphs:
    """Call each of these methods once."""
    old = {name: Array(Name("state", name), "float64").read(axes=axes[name]) for name in axes}
    traced = fields.substitute(learner, lambda name, _: scalar(Name("setting", name)))
    state, attributes = fields.unflatten(initial, old), list(vars(traced).values())
    given = {"weight": Array(WEIGHT, "float64").read(), "lr": scalar(LR)}
    given["weight_decay"] = scalar(WEIGHT_DECAY)
    graphs = {}
    for method in methods:
        args = [state, *[Array(GRADIENT, "float64").read()] * (method == "observe")]
        wanted = _parameters(getattr(type(learner), method))[len(args) + 1 :]
        result = getattr(traced, method)(*args, **{k: given[k] for k in wanted if k in given})
        values = fields.flatten(result) if method in ("observe", "terms") else {"": result}
        graphs[method] = {name: lift(value) for name, value in values.items()}
    if graphs["observe"].keys() != old.keys():
        name = type(learner).__name__
        raise TraceError(f"{name}.observe must return a State with the fields {list(old)}")
    if list(map(id, vars(traced).values())) != list(map(id, attributes)):
        raise TraceError("a rule must not change self: keep what changes in the State")
    return graphs


@functools.lru_cache(256)
def _parameters(method: Callable) -> list[str]:
    return list(signature(method).parameters)


def _check_shapes(name: str, graphs: Graphs, is_matrix: bool) -> None:
    nodes = graph.walk(node for results in graphs.values() for node in results.values())
    if not is_matrix and any(
        node.op in (*products.ON_MATRICES, "matmul", "size") for node in nodes
    ):
        raise TraceError(
            f"{name} uses @, .mT, .shape, an axis or another operation on matrices. For that, "
            "derive it from olu.MatrixLearner."
        )
    for method in graphs.keys() & {"play", "output"}:
        axes = graphs[method][""].axes
        if any(own not in (shapes.ONE, size) for own, size in zip(axes, MATRIX, strict=True)):
            raise TraceError(
                f"{name}.{method} must give rows by columns, not {shapes.spelled(axes)}. Transpose "
                "it with .mT, or multiply it with the loss."
            )
