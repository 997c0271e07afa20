"""The whole step for one rule, choice of options and dtype: what it stores, and its programs."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from olu import ops
from olu.compile import names
from olu.compile.names import GRADIENT, WEIGHT, Name
from olu.compile.rule import Rule
from olu.compile.schedule import Sweep, squares, sweep
from olu.kernels.graph import Node, lift
from olu.kernels.program import Array, index, scalar
from olu.step import precision, update
from olu.step.formats import Format
from olu.step.noise import Noise
from olu.step.options import Options
from olu.step.words import PER_TENSOR, Word

TRAINING_WEIGHT = "training_weight"
"""The key in a parameter's state of the weights that `eval()` has put aside."""

_RESERVED = (
    "step", "average", "average_mass", "last_lr", "last_decay", "last_fraction", TRAINING_WEIGHT,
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


class Step:
    """Get one from `step_for`."""

    def __init__(
        self, rule: Rule, options: Options, codes: tuple, dtype: str, gradient: str, count: str
    ) -> None:
        self.rule, self.options, self.dtype, self.gradient_dtype = rule, options, dtype, gradient
        self.working = precision.working_dtype(dtype)
        self.fields, self.scalar_fields, self.counters = rule.stored(options.query == "uniform")
        self.format = Format(self.fields, self.working, codes)
        self.memory = list(update.initial_memory(options, rule, dict.fromkeys(rule.settings)))

        words = [Word("step", count, PER_TENSOR)]
        words += [word._replace(name=key(word.name)) for word in self.format.words]
        words += [Word(key(name), "float64", PER_TENSOR) for name in self.scalar_fields]
        words += [
            Word(name, self.working)
            if name in update.PER_COORDINATE
            else Word(name, "float64", PER_TENSOR)
            for name in self.memory
        ]
        self.words = {word.name: word for word in words}
        self.weight = Array(WEIGHT, precision.storage_dtype(dtype))
        self.gradient = Array(GRADIENT, precision.storage_dtype(gradient), streamed=True)
        self.sweeps = functools.cache(self._sweeps)

    def array(self, name: str) -> Array:
        word = self.words[name]
        return Array(Name("state", name), word.dtype, word.per or 1)

    def trace(self, fixed: Mapping[Name, Any] | None = None) -> Traced:
        """One step. `fixed` stands in for inputs of those names; `GRADIENT` is after scaling."""
        fixed = fixed or {}
        options, given, state, memory, noise = self.inputs(fixed)
        unscale = 1 / _number(names.LOSS_SCALE)
        norm = ops.sqrt(_number(names.SQUARES)) * unscale
        factor = update.gradient_factor(options, norm, _number(names.LOSS_SCALE))
        gradient = self._gradient().astype(self.working)

        def encode(state: update.State) -> dict[str, Any]:
            return self.format.encode(
                {field: lift(state[field]).astype(self.working) for field in self.fields}, noise
            )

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

    def _sweeps(self, measures: Measures | None) -> tuple[Sweep, ...]:
        """The step's kernels."""
        traced, active = self.trace(), _is_present() & is_taken()
        scalars = {
            array: ops.where(active, new, array.read(weak=True))
            for array, new in traced.scalars.items()
        }
        for name, value in (measures(traced) if measures else {}).items():
            scalars[Array(Name("output", name), "float64")] = ops.where(active, value, 0.0)
        return (sweep(traced.stores, scalars, active),)

    @functools.cached_property
    def output(self) -> tuple[Sweep, ...]:
        """Replaces the weights with the ones to evaluate."""
        options, given, state, memory, _ = self.inputs({})
        value = update.output(options, self.rule, given, state, memory)
        return (sweep({self.weight: self._narrow(value, None)}, {}),)

    @functools.cached_property
    def norm(self) -> Sweep:
        """Each tensor's part of `SQUARES`."""
        output = Array(names.SQUARES._replace(source="output"), "float64")
        return sweep({}, {output: squares(self._gradient(), "shard")}, _is_present())

    def inputs(self, fixed: Mapping[Name, Any]) -> tuple[Options, update.Given, Any, Any, Noise]:
        """The options, what the rule is given, its state, the stages' memory and the noise."""

        def read(word: str) -> Any:
            array = self.array(word)
            return lift(fixed.get(array.name, array.read(weak=not self.words[word].per)))

        def number(name: Name) -> Any:
            return lift(fixed.get(name, scalar(name)))

        options = self.options.replace_floats(lambda name: number(Name("option", name)))
        settings = {name: number(Name("setting", name)) for name in self.rule.settings}
        weight = precision.widen(lift(fixed.get(WEIGHT, self.weight.read())), self.dtype)
        given = update.Given(settings, weight, options.lr, options.weight_decay)

        count = read("step").astype("float64")
        state = self.format.decode({w.name: read(key(w.name)) for w in self.format.words})
        state |= {name: read(key(name)) for name in self.scalar_fields}
        state |= dict.fromkeys(self.counters, count)
        position = index() + _number(names.OFFSET, "int64").astype("int32")
        seed, step = (lift(x).astype("int32") for x in (options.seed, count % 2.0**31))
        memory = {name: read(name) for name in self.memory}
        return options, given, state, memory, Noise(seed, step, position)

    def _gradient(self) -> Node:
        return precision.widen(self.gradient.read(), self.gradient_dtype)

    def _narrow(self, weight: Any, noise: Noise | None) -> Node:
        return precision.narrow(lift(weight).astype(self.working), self.dtype, noise)


step_for = functools.lru_cache(512)(Step)
"""Takes a rule, options with every float 0, codes, and dtypes: weight, gradient and count."""


def key(field: str) -> str:
    """The key in a parameter's state for a learner's field, clear of the optimizer's own."""
    return f"{field}_" if field in _RESERVED or field.endswith("_setting") else field


def is_taken() -> Node:
    """False on a step that is skipped, for an inf or NaN among the gradients."""
    return (_number(names.SQUARES) < math.inf) & (_number(names.FOUND_INF) == 0)


def _is_present() -> Node:
    return _number(names.PRESENT, "int64") != 0


def _number(name: Name, dtype: str = "float64") -> Node:
    return Array(name, dtype).read(weak=True)
