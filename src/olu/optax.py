"""Any learner as an Optax transformation. Its traced rule runs on JAX arrays."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from olu import ops
from olu.compile.names import GRADIENT, LR, WEIGHT, WEIGHT_DECAY, Name
from olu.compile.rules.stacks import Stacks, play_round
from olu.compile.rules.tracing import initial_state, trace, variants
from olu.learners import Adam, Learner, MatrixLearner
from olu.learners.base import is_traced
from olu.learners.ftrl import DiscountedFTRL, in_ratio_form
from olu.step import fields

try:
    import jax
    import jax.numpy as jnp
    import optax
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"olu.optax needs {error.name}, which comes with the jax extra. "
        "In your clone of olu, run: pip install '.[jax]'",
        name=error.name,
    ) from error

__all__ = ["LearnerState", "as_format_1", "migrate", "scale_by_learner", "transform"]

_LABELS = {True: "matrices", "transposed": "kernels", False: "rest"}


class LearnerState(NamedTuple):
    """The fields of a learner's state that a later round reads, by name."""

    rounds: jax.Array
    shared: dict[str, jax.Array]  # scalars that depend on no gradient
    per_coordinate: dict[str, Any]  # trees like the parameters


def transform(
    learner: Learner,
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: float = 0.0,
    rest: Learner | None = None,
    rest_factor: float = 1.0,
    matrices: Any = None,
) -> optax.GradientTransformation:
    """The optimizer whose update is `learning_rate * (learner.play(state) - weight_decay * w)`.

    With a matrix learner, `rest` (by default Adam) steps what is no matrix, at `rest_factor` times
    the rate. A "kernel" is inputs by outputs, as in Flax; an embedding is no matrix; and any other
    array with two axes or more is outputs by inputs. `matrices` overrides that: a tree like the
    parameters, or a function that gives one, of True, False and "transposed".

    >>> import jax.numpy as jnp, olu
    >>> optimizer = olu.optax.transform(olu.BetaFTRL(), learning_rate=0.5)
    >>> state = optimizer.init(jnp.zeros(2))
    >>> updates, state = optimizer.update(jnp.array([4.0, -8.0]), state)
    >>> updates.tolist()
    [-0.5, 0.5]
    """

    def scaled(own: Learner, factor: float, layout: Any) -> optax.GradientTransformation:
        def rate(count: Any) -> Any:
            return factor * (learning_rate(count) if callable(learning_rate) else learning_rate)

        direction = _scale(own, rate, weight_decay, transposed=layout == "transposed")
        return optax.chain(
            direction, optax.scale_by_learning_rate(rate if callable(learning_rate) else rate(0))
        )

    if not isinstance(learner, MatrixLearner):
        return scaled(learner, 1, False)

    def labels(params: optax.Params) -> Any:
        given = matrices(params) if callable(matrices) else matrices
        found = jax.tree.map_with_path(_layout, params) if given is None else given
        return jax.tree.map(lambda layout: _LABELS[layout], found)

    parts = {_LABELS[layout]: scaled(learner, 1, layout) for layout in (True, "transposed")}
    return optax.multi_transform(
        parts | {"rest": scaled(rest or Adam(), rest_factor, False)}, labels
    )


def scale_by_learner(learner: Learner) -> optax.GradientTransformation:
    """Turn gradients into `-learner.play(state)`: the sign of `optax.scale_by_adam` and its kin.

    A matrix learner takes the last two axes of every array as outputs by inputs.

    >>> import jax.numpy as jnp, olu
    >>> direction = olu.optax.scale_by_learner(olu.SGD())
    >>> direction.update(jnp.array([2.0]), direction.init(jnp.zeros(1)))[0].tolist()
    [2.0]
    """
    if LR in trace(learner).reads:
        raise ValueError(f"{type(learner).__name__} reads the rate: use olu.optax.transform")
    return _scale(learner, lambda count: 1.0, 0.0, transposed=False)


def _scale(
    learner: Learner, rate: Callable, weight_decay: Any, transposed: bool
) -> optax.GradientTransformation:
    learner = _stored_form(learner)
    rules = variants(learner)
    rule, numbers = rules.get(learner), fields.describe(learner)[1]
    settings = {Name("setting", k): v for k, v in numbers.items()} | {WEIGHT_DECAY: weight_decay}
    start = fields.flatten(initial_state(learner))
    decays = not rule.does_decay and (is_traced(weight_decay) or weight_decay != 0)
    # A matrix has its own numbers, and so has any tensor that a rule sums over.
    shared_names = rule.per_tensor if rule.is_local else ()
    names = [name for name in (*rule.per_coordinate, *rule.per_tensor) if name not in shared_names]

    def seen(x: Any) -> jax.Array:
        x = _widen(x)
        if transposed:
            return x.reshape(-1, x.shape[-1]).T
        return x.reshape(-1, 1) if rule.is_matrix and x.ndim < 2 else x

    def stacks_of(x: jax.Array) -> Stacks:
        return Stacks(learner, rules, start, x.shape)

    def packed(state: Sequence[Mapping[str, Any]], name: str, like: jax.Array) -> Any:
        """A field of one array: for a matrix, that of each stack of its blocks."""
        if not rule.is_matrix:
            value = state[0][name]
            return (
                _like(like, value)
                if name in rule.per_coordinate
                else jnp.asarray(value, like.dtype)
            )
        return tuple(jnp.asarray(own[name], like.dtype) for own in state)

    def init(params: optax.Params) -> LearnerState:
        def filled(name: str, param: Any) -> Any:
            like = seen(jnp.zeros_like(param))  # `jax.eval_shape` gives no more than a shape
            return packed(stacks_of(like).initial() if rule.is_matrix else [start], name, like)

        shared = {name: jnp.array(start[name], float) for name in shared_names}
        trees = {name: jax.tree.map(functools.partial(filled, name), params) for name in names}
        return LearnerState(jnp.zeros((), jnp.int32), shared, trees)

    def update(
        updates: optax.Updates, state: LearnerState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, LearnerState]:
        if params is None and (decays or WEIGHT in rule.reads):
            raise ValueError(f"{rule.name} reads the weights here: give update its params")
        state, structure = migrate(learner, state), jax.tree.structure(updates)
        gradients, leaves = jax.tree.leaves(updates), structure.flatten_up_to  # type: ignore[attr-defined]
        losses = list(map(seen, gradients))
        weights = losses if params is None else list(map(seen, leaves(params)))
        old = {name: leaves(tree) for name, tree in state.per_coordinate.items()}
        # Counters come from the integer count, because a float32 stops counting at 2^24.
        scalars = state.shared | dict.fromkeys(rule.counters, state.rounds)
        common = (
            settings | {Name("state", k): v for k, v in scalars.items()} | {LR: rate(state.rounds)}
        )

        stacks, inputs = list(map(stacks_of, losses)), []
        for at, (own, loss, weight) in enumerate(zip(stacks, losses, weights, strict=True)):
            fields_by_stack = [
                {name: old[name][at][n] if rule.is_matrix else old[name][at] for name in names}
                for n in range(len(own.rules))
            ]
            inputs += [
                _typed(x, loss.dtype) for x in own.inputs(fields_by_stack, loss, weight, common)
            ]
        rounds = iter(play_round([r for own in stacks for r in own.rules], inputs))

        directions, new = [], {name: list[Any]() for name in names}
        for at, (own, gradient) in enumerate(zip(stacks, gradients, strict=True)):
            after, played = zip(*itertools.islice(rounds, len(own.rules)), strict=True)
            direction = -_like(losses[at], own.joined(played, jnp) if rule.is_matrix else played[0])
            direction = direction + weight_decay * weights[at] if decays else direction
            direction = (direction.T if transposed else direction).reshape(_widen(gradient).shape)
            directions.append(_narrow(direction, gradient))
            for name in names:
                value = packed(own.filled(after) if rule.is_matrix else after, name, losses[at])
                new[name].append(
                    jax.tree.map(lambda x, like: x.astype(like.dtype), value, old[name][at])
                )
        shared: dict[str, Any] = {}
        if shared_names:
            ((shared, _),) = rule.round([_typed(common | {GRADIENT: jnp.zeros(())}, float)])
        return structure.unflatten(directions), LearnerState(  # type: ignore[attr-defined]
            optax.safe_increment(state.rounds),
            {name: _like(x, shared[name]) for name, x in state.shared.items()},
            {name: structure.unflatten(new[name]) for name in names},  # type: ignore[attr-defined]
        )

    return optax.GradientTransformation(init, update)


def _typed(inputs: Mapping[Name, Any], dtype: Any) -> dict[Name, Any]:
    return {name: x.astype(dtype) if hasattr(x, "astype") else x for name, x in inputs.items()}


def _layout(path: tuple, param: Any) -> bool | str:
    name = jax.tree_util.keystr(path[-1:], simple=True) if path else ""
    is_table = any(word in jax.tree_util.keystr(path).lower() for word in ("embed", "wte", "wpe"))
    if param.ndim < 2 or jnp.iscomplexobj(param) or (is_table and name != "kernel"):
        return False
    is_depthwise = param.ndim > 3 and param.shape[-2] == 1 < param.shape[-1]
    return name != "kernel" or (not is_depthwise and "transposed")


def migrate(learner: Learner, state: Any) -> Any:
    """An optimizer's state, with each `LearnerState` of format 1 in today's form.

    Format 1 kept two fields in one complex array, and Adam as a ratio and a scale. `update` does
    this itself, so it is needed only where the state must keep its structure, as in `lax.scan`.

    >>> import jax.numpy as jnp, olu
    >>> old = LearnerState(jnp.int32(1), {"epsilon": 0.0}, {"ratio,scale": jnp.array([2 + 3j])})
    >>> migrate(olu.Adam(), old).per_coordinate["exp_avg"].tolist()
    [6.0]
    """
    learner = _stored_form(learner)

    def opened(old: LearnerState) -> LearnerState:
        if not any("," in key for key in old.per_coordinate):
            return old
        trees = {
            name: jax.tree.map(part, tree)
            for key, tree in old.per_coordinate.items()
            for name, part in zip(key.split(","), (jnp.real, jnp.imag), strict=False)
        }
        if type(learner) is not Adam:
            return old._replace(per_coordinate=trees)

        def moment(name: str, *arrays: Any) -> jax.Array:
            eps: Any = jnp.asarray(old.shared["epsilon"], arrays[0].dtype)
            ratios = DiscountedFTRL.State(**dict(zip(trees, arrays, strict=True)), epsilon=eps)
            return getattr(learner.from_ratio_form(ratios), name)

        names = trace(learner).per_coordinate
        moments = {k: jax.tree.map(functools.partial(moment, k), *trees.values()) for k in names}
        return LearnerState(old.rounds, {}, moments)

    return _each_state(opened, state)


def as_format_1(learner: Learner, state: Any) -> Any:
    """Zeros in the structure that format 1 had: the template that Orbax and Flax restore into.

    >>> import jax.numpy as jnp, olu
    >>> list(as_format_1(olu.Adam(), scale_by_learner(olu.Adam()).init(jnp.ones(1))).per_coordinate)
    ['ratio,scale']
    """
    rule = trace(in_ratio_form(learner))
    pairs = [rule.per_coordinate[at : at + 2] for at in range(0, len(rule.per_coordinate), 2)]

    def zeros(new: LearnerState) -> LearnerState:
        real = jax.tree.map(jnp.zeros_like, next(iter(new.per_coordinate.values()), None))
        both = jax.tree.map(jax.lax.complex, real, real)
        shared = {name: jnp.zeros((), float) for name in rule.per_tensor}
        return LearnerState(
            new.rounds, shared, {",".join(p): both if p[1:] else real for p in pairs}
        )

    return _each_state(zeros, state)


def _each_state(change: Callable[[LearnerState], LearnerState], tree: Any) -> Any:
    def is_ours(node: Any) -> bool:
        return isinstance(node, LearnerState)

    return jax.tree.map(lambda node: change(node) if is_ours(node) else node, tree, is_leaf=is_ours)


def _stored_form(learner: Learner) -> Learner:
    """Without an eps, Adam needs the form that stays exact on zeros, and at any scale."""
    is_exact = type(learner) is Adam and not is_traced(learner.eps) and learner.eps == 0
    return in_ratio_form(learner) if is_exact else learner


def _widen(x: ops.Value) -> jax.Array:
    """At least float32, with a complex number as a pair of reals on a last axis."""
    x = jnp.stack([jnp.real(x), jnp.imag(x)], -1) if jnp.iscomplexobj(x) else jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _narrow(x: jax.Array, gradient: ops.Value) -> jax.Array:
    x = jax.lax.complex(x[..., 0], x[..., 1]) if jnp.iscomplexobj(gradient) else x
    return x.astype(jnp.result_type(gradient, 0.0))


def _like(model: jax.Array, x: ops.Value) -> jax.Array:
    x = jnp.asarray(x, model.dtype)
    return x if x.shape == model.shape else jnp.full_like(model, x)
