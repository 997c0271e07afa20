"""One optimizer step for one coordinate: the stages around a learner, composed."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from olu import ops
from olu.ops import Value
from olu.step.noise import Noise
from olu.step.options import Options

_QUERY_USE = 1

State = Mapping[str, Value]
"""A learner's fields by name."""


class Given(NamedTuple):
    """What a rule may read besides its state and the loss."""

    settings: Mapping[str, Value]  # the learner's floats
    weight: Value = 0.0
    lr: Value = 1.0
    weight_decay: Value = 0.0


class Rule(Protocol):
    """A learner, as the stages call it."""

    play_settings: tuple[str, ...]  # those that `play` reads
    is_replayable: bool  # whether `play` needs only a coordinate's state and those settings
    does_decay: bool
    has_output: bool

    def observe(self, state: State, loss: Value, given: Given) -> State: ...

    def play(self, state: State, given: Given) -> Value: ...

    def output(self, state: State, given: Given) -> Value: ...


class Outcome(NamedTuple):
    """What a step did to a coordinate."""

    weight: Value  # what the model holds next
    state: State
    memory: dict[str, Value]  # what the stages keep for the next step
    move: Value  # lr * play(state), with weight decay
    last_move: Value  # with uniform queries, the move along which the gradient was taken


PER_COORDINATE = ("average", "last_move")
"""The rest of the stages' memory is per tensor."""


def initial_memory(options: Options, rule: Rule, settings: State) -> dict[str, float]:
    """What the stages remember before the first step."""
    memory: dict[str, float] = {}
    if is_replayed(options, rule):
        memory |= {"last_lr": 0.0, "last_decay": 0.0, "last_fraction": 1.0}
        memory |= {last_setting(name): settings[name] for name in rule.play_settings}
    elif options.query == "uniform":
        memory |= {"last_move": 0.0, "last_fraction": 1.0}
    if options.ema is not None:
        memory |= {"average": 0.0, "average_mass": 0.0}
    return memory


def is_replayed(options: Options, rule: Rule) -> bool:
    """Whether a step recomputes the last move from the state, to save storing it."""
    return options.query == "uniform" and rule.is_replayable


def last_setting(name: str) -> str:
    return f"last_{name}_setting"


def has_own_output(options: Options, rule: Rule) -> bool:
    """Whether the weights to evaluate are others than those in training."""
    return options.ema is not None or options.query == "uniform" or rule.has_output


def gradient_factor(options: Options, norm: Value, loss_scale: Value) -> Value:
    """What every gradient is multiplied by. The clipping is `clip_grad_norm_`'s, 1e-6 included."""
    return sign(options) * ops.minimum(options.max_grad_norm / (norm + 1e-6), 1.0) / loss_scale


def sign(options: Options) -> Value:
    return 1 - 2 * options.maximize


def step(
    options: Options,
    rule: Rule,
    given: Given,
    state: State,
    memory: Mapping[str, Value],
    gradient: Value,
    noise: Noise,
    rounded: Callable[[State], State],
) -> Outcome:
    """Observe, play, decay, move and average. `rounded` gives a state as it will read back."""
    weight, replayed = given.weight, is_replayed(options, rule)
    last_move, rest = _last_move(options, rule, weight, state, memory)
    start = weight + rest

    if not options.decoupled_weight_decay:
        gradient = ops.fma(given.weight_decay, _finite(weight), gradient)
    decay = 0.0 if rule.does_decay or not options.decoupled_weight_decay else given.weight_decay
    decay, given = given.lr * decay, given._replace(weight=_finite(weight))
    given = given if options.decoupled_weight_decay else given._replace(weight_decay=0.0)

    state = rule.observe(state, gradient, given)
    # The next step recomputes a uniform query's move from the stored state. It must get this one.
    update = given.lr * rule.play(rounded(state) if replayed else state, given)
    move = ops.fma(-decay, given.weight + rest, update)

    remember: dict[str, Value] = {}
    fraction = noise.fraction(_QUERY_USE)
    if options.query == "uniform":
        new_weight, iterate = weight + ops.fma(fraction, move, rest), start + move
        remember |= {"last_lr": given.lr, "last_decay": decay, "last_fraction": fraction}
        remember["last_move"] = ops.flush(move)
        remember |= {last_setting(name): given.settings[name] for name in rule.play_settings}
    else:
        length = -ops.log(fraction) if options.query == "exponential" else 1.0
        new_weight = iterate = ops.fma(length, move, weight)

    if options.ema is not None:
        remember |= averaged(options.ema, _output(rule, state, given, iterate), memory)
    return Outcome(new_weight, state, remember, move, last_move)


def averaged(decay: Value, value: Value, memory: Mapping[str, Any]) -> dict[str, Value]:
    """The bias-corrected average, after one more value."""
    mass = decay * memory["average_mass"] + (1 - decay)
    average = ops.fma((1 - decay) / mass, value - memory["average"], memory["average"])
    return {"average": ops.flush(average), "average_mass": mass}


def output(
    options: Options, rule: Rule, given: Given, state: State, memory: Mapping[str, Value]
) -> Value:
    """The weight to evaluate: the average if there is one, else the iterate."""
    iterate = given.weight + _last_move(options, rule, given.weight, state, memory)[1]
    iterate = _output(rule, state, given, iterate)
    if options.ema is None:
        return iterate
    usable = (memory["average_mass"] > 0) & (ops.abs(given.weight) < math.inf)
    return ops.where(usable, memory["average"], iterate)


def _output(rule: Rule, state: State, given: Given, iterate: Value) -> Value:
    return rule.output(state, given._replace(weight=iterate)) if rule.has_output else iterate


def _last_move(
    options: Options, rule: Rule, weight: Value, state: State, memory: Mapping[str, Value]
) -> tuple[Value, Value]:
    """The last move, and the part of it that a uniform query has left to go."""
    if options.query != "uniform":
        return 0.0, 0.0
    if not rule.is_replayable:
        return memory["last_move"], (1 - memory["last_fraction"]) * memory["last_move"]
    fraction, decay = memory["last_fraction"], memory["last_decay"]
    then = Given({name: memory[last_setting(name)] for name in rule.play_settings})
    # Before the first step there was no update, and a rule may divide 0 by 0.
    update = ops.where(memory["last_lr"] == 0, 0.0, memory["last_lr"] * rule.play(state, then))
    # weight = start + fraction * move, and move = update - decay * start.
    move = ops.fma(-decay, _finite(weight), update) * (1 / (1 - fraction * decay))
    return move, (1 - fraction) * move


def _finite(weight: Value) -> Value:
    """What decay acts on. An infinite weight, such as a mask's, must stay so and not turn NaN."""
    return ops.where(ops.abs(weight) < math.inf, weight, 0.0)
