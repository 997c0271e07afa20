"""Any learner as an Optax transformation. Its traced rule runs on JAX arrays."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from olu import ops
from olu.compile.names import GRADIENT, Name
from olu.compile.rule import initial_state, trace
from olu.learners import Adam, Learner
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


class LearnerState(NamedTuple):
    """The fields of a learner's state that a later round reads, by name."""

    rounds: jax.Array
    shared: dict[str, jax.Array]  # scalars that depend on no gradient
    per_coordinate: dict[str, Any]  # trees like the parameters


def transform(
    learner: Learner, learning_rate: optax.ScalarOrSchedule
) -> optax.GradientTransformation:
    """The optimizer whose update is `learning_rate * learner.play(state)`.

    >>> import jax.numpy as jnp, olu
    >>> optimizer = olu.optax.transform(olu.BetaFTRL(), learning_rate=0.5)
    >>> state = optimizer.init(jnp.zeros(2))
    >>> updates, state = optimizer.update(jnp.array([4.0, -8.0]), state)
    >>> updates.tolist()
    [-0.5, 0.5]
    """
    return optax.chain(scale_by_learner(learner), optax.scale_by_learning_rate(learning_rate))


def scale_by_learner(learner: Learner) -> optax.GradientTransformation:
    """Turn gradients into `-learner.play(state)`: the sign of `optax.scale_by_adam` and its kin.

    >>> import jax.numpy as jnp, olu
    >>> direction = olu.optax.scale_by_learner(olu.SGD())
    >>> direction.update(jnp.array([2.0]), direction.init(jnp.zeros(1)))[0].tolist()
    [2.0]
    """
    learner = _stored_form(learner)
    rule, start = trace(learner), fields.flatten(initial_state(learner))
    settings = {Name("setting", name): value for name, value in fields.describe(learner)[1].items()}

    def init(params: optax.Params) -> LearnerState:
        def filled(name: str) -> Any:
            return jax.tree.map(lambda param: _full_like(param, start[name]), params)

        shared = {name: jnp.array(start[name], float) for name in rule.per_tensor}
        per_coordinate = {name: filled(name) for name in rule.per_coordinate}
        return LearnerState(jnp.zeros((), jnp.int32), shared, per_coordinate)

    def update(
        updates: optax.Updates, state: LearnerState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, LearnerState]:
        state = migrate(learner, state)
        structure: Any = jax.tree.structure(updates)
        gradients = jax.tree.leaves(updates)
        old = {name: structure.flatten_up_to(tree) for name, tree in state.per_coordinate.items()}
        # Counters come from the integer count, because a float32 stops counting at 2^24.
        scalars = state.shared | dict.fromkeys(rule.counters, state.rounds)

        def inputs(loss: jax.Array, arrays: dict[str, jax.Array]) -> dict[Name, Any]:
            given = {Name("state", name): x for name, x in (scalars | arrays).items()} | settings
            typed = {k: x.astype(loss.dtype) for k, x in given.items() if hasattr(x, "astype")}
            return given | typed | {GRADIENT: loss}

        losses = [_widen(gradient) for gradient in gradients]
        rounds = rule.round(
            [inputs(x, {name: old[name][at] for name in old}) for at, x in enumerate(losses)]
        )
        # A rule may give a plain number, but `lax.scan` needs types that never change.
        new = {
            name: structure.unflatten(map(_like, old[name], (after[name] for after, _ in rounds)))
            for name in old
        }
        played = map(_like, losses, (-x for _, x in rounds))
        ((shared, _),) = rule.round([inputs(jnp.zeros((), float), {})])
        return structure.unflatten(map(_narrow, played, gradients)), LearnerState(
            optax.safe_increment(state.rounds),
            {name: _like(x, shared[name]) for name, x in state.shared.items()},
            new,
        )

    return optax.GradientTransformation(init, update)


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


def _full_like(param: Any, value: ops.Value) -> jax.Array:
    """It reads only the shape, the dtype and the sharding, as `jax.eval_shape` gives no more."""
    return _widen(jnp.zeros_like(param)) + value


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
