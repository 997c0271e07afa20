"""Any learner as an Optax transformation. Its own code runs on JAX arrays, through `olu.ops`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from olu import ops
from olu.compile.rule import initial_state, trace
from olu.learners import Learner
from olu.learners.ftrl import in_ratio_form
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

__all__ = ["LearnerState", "scale_by_learner", "transform"]


class LearnerState(NamedTuple):
    """The fields of a learner's state that a later round reads, by name."""

    rounds: jax.Array
    shared: dict[str, jax.Array]  # scalars that depend on no gradient
    per_coordinate: dict[str, Any]  # trees like the parameters; "a,b" holds a + bj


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
    learner = in_ratio_form(learner)
    initial = initial_state(learner)
    start = fields.flatten(initial)
    stored = trace(learner)
    # Counters come from the integer count, because a float32 stops counting at 2^24.
    shared_names = stored.per_tensor
    pairs = [stored.per_coordinate[i : i + 2] for i in range(0, len(stored.per_coordinate), 2)]
    keys = [",".join(pair) for pair in pairs]

    def init(params: optax.Params) -> LearnerState:
        def filled(pair: tuple[str, ...]) -> Any:
            return jax.tree.map(lambda p: _pack(start, pair, _widen(p)), params)

        return LearnerState(
            jnp.zeros((), jnp.int32),
            {name: jnp.array(start[name], float) for name in shared_names},
            {key: filled(pair) for key, pair in zip(keys, pairs, strict=True)},
        )

    def update(
        updates: optax.Updates, state: LearnerState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, LearnerState]:
        scalars = start | state.shared | dict.fromkeys(stored.counters, state.rounds)

        def observe(loss: jax.Array, arrays: dict[str, jax.Array]) -> Any:
            values = {name: jnp.asarray(x, loss.dtype) for name, x in (scalars | arrays).items()}
            return learner.observe(fields.unflatten(initial, values), loss)

        def advance(gradient: jax.Array, *old: jax.Array) -> tuple[jax.Array, ...]:
            loss = _widen(gradient).astype(old[0].real.dtype) if old else _widen(gradient)
            after = observe(loss, _unpack(pairs, old))
            new = _computed_once([_pack(fields.flatten(after), pair, loss) for pair in pairs])
            played = learner.play(fields.unflatten(after, _unpack(pairs, new)))
            return _narrow(_like(loss, -played), gradient), *new

        structure: Any = jax.tree.structure(updates)
        old = [structure.flatten_up_to(state.per_coordinate[key]) for key in keys]
        rows = list(map(advance, jax.tree.leaves(updates), *old))
        directions, *trees = (
            structure.unflatten(row[i] for row in rows) for i in range(1 + len(keys))
        )
        shared = fields.flatten(observe(jnp.zeros((), float), {}))
        return directions, LearnerState(
            optax.safe_increment(state.rounds),
            {name: jnp.array(shared[name], float) for name in shared_names},
            dict(zip(keys, trees, strict=True)),
        )

    return optax.GradientTransformation(init, update)


def _pack(values: Mapping[str, ops.Value], names: Sequence[str], model: jax.Array) -> jax.Array:
    """Two fields as one complex array.

    On the CPU, XLA gives each result a loop of its own, and copies a field that another one
    reads before it is overwritten. As one result, both are updated in place in a single pass.
    """
    parts = [_like(model, values[name]) for name in names]
    return jax.lax.complex(*parts) if len(parts) == 2 else parts[0]


def _unpack(pairs: Sequence[Sequence[str]], arrays: Sequence[jax.Array]) -> dict[str, jax.Array]:
    return {
        name: part(array)
        for pair, array in zip(pairs, arrays, strict=True)
        for name, part in zip(pair, (jnp.real, jnp.imag), strict=False)
    }


def _computed_once(arrays: list[jax.Array]) -> list[jax.Array]:
    """Make later loops read these arrays. Other devices fuse the whole step, and must be let to."""
    return jax.lax.platform_dependent(arrays, cpu=jax.lax.optimization_barrier, default=lambda x: x)


def _widen(x: ops.Value) -> jax.Array:
    """At least float32, with a complex number as a pair of reals on a last axis."""
    x = jnp.stack([jnp.real(x), jnp.imag(x)], -1) if jnp.iscomplexobj(x) else jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _narrow(x: jax.Array, gradient: ops.Value) -> jax.Array:
    x = jax.lax.complex(x[..., 0], x[..., 1]) if jnp.iscomplexobj(gradient) else x
    return x.astype(jnp.result_type(gradient, 0.0))


def _like(model: jax.Array, x: ops.Value) -> jax.Array:
    """A rule may return a plain number, but `lax.scan` needs types that never change."""
    x = jnp.asarray(x, model.dtype)
    return x if x.shape == model.shape else jnp.full_like(model, x)
