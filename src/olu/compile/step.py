"""The whole step for one rule, choice of options and dtype: what it stores, and its programs."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from olu import ops
from olu.compile import names
from olu.compile.names import GRADIENT, WEIGHT, Name
from olu.compile.rules.rule import Rule
from olu.compile.schedule.reductions import number, squares, sweeps
from olu.compile.schedule.stages import Sweep, sweep
from olu.kernels.axes import MATRIX, SCALAR, domain
from olu.kernels.graph import Node, broadcast, lift
from olu.kernels.program import Array, index, scalar
from olu.step import precision, update
from olu.step.formats import Format
from olu.step.noise import Noise
from olu.step.options import Options
from olu.step.words import PER_TENSOR, Word

TRAINING_WEIGHT = "training_weight"
"""The key in a parameter's state of the weights that `eval()` has put aside."""

_RESERVED = (
    "step", "average", "average_mass", "last_lr", "last_decay", "last_fraction", "last_move",
    TRAINING_WEIGHT,
)  # fmt: skip


class Traced(NamedTuple):
    """One traced step."""

    rule: Rule
    options: Options
    given: update.Given
    outcome: update.Outcome
    stores: dict[Array, Node]  # per coordinate or block
    scalars: dict[Array, Node]  # per tensor
    gradient: Node  # of the loss: unscaled, but not clipped, signed or decayed
    unscale: Node  # 1 / the loss scale


Measures = Callable[[Traced], Mapping[str, Any]]
"""Gives results for each tensor, by name, such as reductions over its shard."""


class Dtypes(NamedTuple):
    weight: str
    gradient: str
    step: str = "float64"
    products: str | None = None  # of a matrix learner


OUTPUT, NORM, COUNT = "output", "norm", "count"
Task = Measures | str | None
"""A step, with or without measures. `OUTPUT` replaces the weights with the ones to evaluate. `NORM`
gives each tensor's part of `SQUARES`. `COUNT` stores the numbers that a matrix's blocks share."""


class Step:
    """Get one from `step_for`."""

    def __init__(self, rule: Rule, options: Options, codes: tuple, dtypes: Dtypes) -> None:
        self.rule, self.options, self.dtypes = rule, options, dtypes
        self.working = precision.working_dtype(dtypes.weight)
        replayed = update.is_replayed(options, rule)
        self.fields, self.scalar_fields, self.counters = rule.stored(replayed)
        self.format = Format(self.fields, self.working, codes)
        self.formats = {
            axes: self.format.without([f for f in self.fields if domain(rule.axes[f]) != axes])
            for axes in dict.fromkeys([MATRIX, *(domain(rule.axes[f]) for f in self.fields)])
        }
        """The parts of `format`, by the domain of their fields."""
        self.memory = list(update.initial_memory(options, rule, dict.fromkeys(rule.settings)))

        words = [Word("step", dtypes.step, PER_TENSOR)]
        for axes, format in self.formats.items():
            own = None if axes == MATRIX else axes
            words += [word._replace(name=key(word.name), axes=own) for word in format.words]
        each = SCALAR if rule.is_matrix else None
        words += [Word(key(name), "float64", PER_TENSOR, each) for name in self.scalar_fields]
        words += [
            Word(name, self.working)
            if name in update.PER_COORDINATE
            else Word(name, "float64", PER_TENSOR)
            for name in self.memory
        ]
        self.words = {word.name: word for word in words}
        self.weight = Array(WEIGHT, precision.storage_dtype(dtypes.weight))
        # Sparse rows lie one after another. A matrix's temporaries do, and its gradient does not.
        stored = precision.storage_dtype(dtypes.gradient)
        self.gradient = Array(GRADIENT, stored, streamed=not rule.is_matrix)
        self.sweeps = functools.cache(self._sweeps)

    def array(self, name: str) -> Array:
        word = self.words[name]
        return Array(Name("state", name), word.dtype, word.per or 1)

    def trace(self, fixed: Mapping[Name, Any] | None = None) -> Traced:
        """One step. `fixed` stands in for inputs of those names; `GRADIENT` is after scaling."""
        fixed = fixed or {}
        options, given, state, memory, noise = self.inputs(fixed)
        unscale = 1 / number(names.LOSS_SCALE)
        norm = ops.sqrt(number(names.SQUARES)) * unscale
        factor = update.gradient_factor(options, norm, number(names.LOSS_SCALE))
        gradient = self._gradient().astype(self.working)

        def encode(state: update.State) -> dict[str, Any]:
            words: dict[str, Any] = {}
            for axes, format in self.formats.items():
                values = {field: self._as_stored(state, field) for field in format.fields}
                own = noise if axes == MATRIX else noise._replace(position=index(axes))
                words |= format.encode(values, own)
            return words

        outcome = update.step(
            options, self.rule, given, state, memory, fixed.get(GRADIENT, gradient * factor), noise,
            rounded=lambda state: {**state, **self.format.decode(encode(state))},
        )  # fmt: skip
        kept = encode(outcome.state) | {name: outcome.state[name] for name in self.scalar_fields}
        kept = {key(name): value for name, value in kept.items()}
        kept |= outcome.memory | {"step": self.array("step").read(weak=True) + 1}

        rounding = noise if options.rounding == "stochastic" else None
        stores, scalars = {self.weight: self._narrow(outcome.weight, rounding)}, dict[Array, Node]()
        for name, word in self.words.items():
            (stores if word.per else scalars)[self.array(name)] = lift(kept[name])
        return Traced(
            self.rule, options, given, outcome, stores, scalars, gradient * unscale, unscale
        )

    def _sweeps(self, task: Task) -> tuple[Sweep, ...]:
        if task == NORM:
            output = Array(names.SQUARES._replace(source="output"), "float64")
            return (sweep({}, {output: squares(self._gradient(), "shard")}, _is_present(), None),)
        if task == COUNT:
            return (sweep({}, self._scalars(self.trace(), by_block=False), True, None),)
        if isinstance(task, str):
            options, given, state, memory, _ = self.inputs({})
            value = update.output(options, self.rule, given, state, memory)
            return sweeps({self.weight: self._narrow(value, None)}, {}, True, self.dtypes.products)
        traced, active = self.trace(), _is_present() & is_taken()
        scalars = self._scalars(traced, by_block=self.rule.is_matrix)
        for name, value in (task(traced) if task else {}).items():
            scalars[Array(Name("output", name), "float64")] = ops.where(active, value, 0.0)
        stores = {
            array: broadcast(new, self.words[array.name.key].axes or MATRIX) if new.weak else new
            for array, new in traced.stores.items()
        }
        return sweeps(stores, scalars, active, self.dtypes.products)

    def inputs(self, fixed: Mapping[Name, Any]) -> tuple[Options, update.Given, Any, Any, Noise]:
        """The options, what the rule is given, its state, the stages' memory and the noise."""

        def read(name: str) -> Any:
            array, word = self.array(name), self.words[name]
            return lift(fixed.get(array.name, array.read(not word.per, word.axes or MATRIX)))

        def setting(name: Name) -> Any:
            return lift(fixed.get(name, scalar(name)))

        options = self.options.replace_floats(lambda name: setting(Name("option", name)))
        settings = {name: setting(Name("setting", name)) for name in self.rule.settings}
        weight = precision.widen(lift(fixed.get(WEIGHT, self.weight.read())), self.dtypes.weight)
        given = update.Given(settings, weight, options.lr * options.lr_factor, options.weight_decay)

        count = read("step").astype("float64")
        state = self.format.decode({w.name: read(key(w.name)) for w in self.format.words})
        state = {field: self._as_traced(lift(value), field) for field, value in state.items()}
        state |= {name: read(key(name)) for name in self.scalar_fields}
        state |= dict.fromkeys(self.counters, count)
        position = index() + number(names.OFFSET, "int64").astype("int32")
        seed, step = (lift(x).astype("int32") for x in (options.seed, count % 2.0**31))
        memory = {name: read(name) for name in self.memory}
        return options, given, state, memory, Noise(seed, step, position)

    def _scalars(self, traced: Traced, by_block: bool) -> dict[Array, Node]:
        """A tensor without a gradient keeps its own numbers, but not those that all share."""
        shared = {key(field) for field in self.rule.shared}
        return {
            array: ops.where(
                is_taken() & (array.name.key in shared or _is_present()), new, array.read(weak=True)
            )
            for array, new in traced.scalars.items()
            if by_block == (self.words[array.name.key].axes is not None)
        }

    def _as_traced(self, value: Node, field: str) -> Node:
        """A field is stored with the axes of its domain, which may be those of its transpose."""
        return value if domain(axes := self.rule.axes[field]) == axes else value.mT

    def _as_stored(self, state: update.State, field: str) -> Node:
        value = lift(state[field]).astype(self.working)
        return self._as_traced(
            value if value.weak else broadcast(value, self.rule.axes[field]), field
        )

    def _gradient(self) -> Node:
        return precision.widen(self.gradient.read(), self.dtypes.gradient)

    def _narrow(self, weight: Any, noise: Noise | None) -> Node:
        return precision.narrow(lift(weight).astype(self.working), self.dtypes.weight, noise)


step_for = functools.lru_cache(512)(Step)
"""Takes a rule, options with every float 0, codes and `Dtypes`."""


def key(field: str) -> str:
    """The key in a parameter's state for a learner's field, clear of the optimizer's own."""
    return f"{field}_" if field in _RESERVED or field.endswith("_setting") else field


def is_taken() -> Node:
    """False on a step that is skipped, for an inf or NaN among the gradients."""
    return (number(names.SQUARES) < math.inf) & (number(names.FOUND_INF) == 0)


def _is_present() -> Node:
    return number(names.PRESENT, "int64") != 0
