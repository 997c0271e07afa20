import os
import pickle
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import olu
from olu.optax import as_format_1, migrate, scale_by_learner, transform

EXPORTED = [getattr(olu.learners, name) for name in olu.learners.__all__]
LEARNERS = [
    *(c() for c in EXPORTED if hasattr(c, "observe") and c is not olu.Learner),
    olu.Adam(amsgrad=True),
    olu.BetaFTRL(0.8, 0.95, clip=0.5, eps=0.01),
]
LOSSES = np.random.default_rng(0).uniform(-0.7, 1, (30, 3, 4)) * [1, 1, 0.01, 0]


def updates_of(optimizer, losses):
    """Under `scan`, which also insists that the state keeps its types."""
    params = jax.tree.map(lambda x: jnp.zeros_like(x[0]), losses)

    def step(state, loss):
        return optimizer.update(loss, state, params)[::-1]

    return jax.lax.scan(step, optimizer.init(params), losses)[1]


def rounds_in_python(learner, losses):
    state, updates = learner.initial(), []
    for loss in losses:
        state = learner.observe(state, loss)
        updates.append(np.broadcast_to(learner.play(state), loss.shape))
    return np.array(updates)


@pytest.mark.parametrize("learner", LEARNERS, ids=repr)
def test_every_learner_plays_as_in_numpy(learner):
    expected = 0.5 * rounds_in_python(learner, LOSSES)
    got = updates_of(transform(learner, 0.5), {"w": jnp.array(LOSSES, jnp.float32)})["w"]
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def test_adam_is_optaxs_in_a_chain_with_a_schedule():
    schedule = optax.warmup_cosine_decay_schedule(0.0, 0.1, 5, 30)
    with jax.enable_x64():
        losses = {"a": jnp.array(LOSSES), "b": (jnp.array(LOSSES[:, 0, 0]), None)}
        ours, theirs = (
            updates_of(optax.chain(optax.clip_by_global_norm(1.0), optimizer), losses)
            for optimizer in (transform(olu.Adam(), schedule), optax.adam(schedule))
        )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9), ours, theirs)


def test_adamw_is_three_links():
    ours = optax.chain(
        scale_by_learner(olu.Adam()),
        optax.add_decayed_weights(0.1),
        optax.scale_by_learning_rate(0.01),
    )
    params, grads = jnp.array([3.0, -2.0]), jnp.array([0.5, 0.0])
    a, b = (
        o.update(grads, o.init(params), params)[0]
        for o in (ours, optax.adamw(0.01, weight_decay=0.1))
    )
    np.testing.assert_allclose(a, b, rtol=1e-4)


@pytest.mark.parametrize(
    ("learner", "floats"),
    [(olu.SGD(), 0), (olu.AdaGrad(), 1), (olu.Adam(), 2), (olu.Adam(amsgrad=True), 3)],
)
def test_only_what_is_read_again_is_stored(learner, floats):
    state = transform(learner, 0.1).init(jnp.zeros(1000))
    assert sum(x.nbytes for x in jax.tree.leaves(state)) // 1000 == 4 * floats


def test_a_donated_step_needs_no_temporary_array():
    optimizer, params = transform(olu.Adam(), 0.1), jnp.zeros(100_000)

    def step(params, state, grads):
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, optimizer.init(params), params)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 1000


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_updates_keep_their_dtype_and_state_is_float32(dtype, x64):
    with jax.enable_x64(x64):
        losses = jnp.array(LOSSES, dtype)
        got = updates_of(transform(olu.Adam(), 1.0), losses)
        state = scale_by_learner(olu.Adam()).init(losses[0])
    assert got.dtype == dtype and state.per_coordinate["exp_avg"].dtype == "float32"
    expected = rounds_in_python(olu.Adam(), np.array(losses, float))
    np.testing.assert_allclose(np.array(got, float), expected, atol=0.005)


def test_a_complex_weight_is_two_real_ones():
    real, imaginary = LOSSES[:, 0], LOSSES[:, 1]
    got = updates_of(transform(olu.Adam(), 1.0), jnp.array(real + 1j * imaginary))
    expected = rounds_in_python(olu.Adam(), real) + 1j * rounds_in_python(olu.Adam(), imaginary)
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_beta_ftrl_holds_still_through_zeros_at_any_scale(scale):
    losses = jnp.zeros(3000).at[:2].set(4 * scale)
    np.testing.assert_allclose(updates_of(transform(olu.BetaFTRL(0.75), 1), losses)[1:], -1.4, 1e-6)


def test_a_users_round_counter_passes_the_limit_of_float32():
    @dataclass(frozen=True)
    class Clock(olu.Learner):
        class State(NamedTuple):
            rounds: float = 0.0

        def observe(self, state, loss):
            return self.State(state.rounds + 1)

        def play(self, state):
            return -state.rounds

    clock = scale_by_learner(Clock())
    state = clock.init(jnp.zeros(2))._replace(rounds=jnp.int32(2**24))
    for _ in range(5):
        direction, state = clock.update(jnp.zeros(2), state)
    assert direction.tolist() == [2**24 + 4] * 2


def test_optaxs_wrappers_vmap_and_grad():
    inner = optax.inject_hyperparams(transform)(olu.Adam(), learning_rate=0.1)
    ours, theirs = (
        updates_of(
            optax.MultiSteps(optax.masked(optimizer, [True, False]), 2), [jnp.array(LOSSES)] * 2
        )
        for optimizer in (inner, optax.adam(0.1))
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)

    def total(make):
        each = jax.vmap(lambda losses: updates_of(make, losses), in_axes=1)
        return jax.grad(lambda losses: each(losses).sum())(jnp.array(LOSSES[:5, :, :2]))

    np.testing.assert_allclose(total(inner), total(optax.adam(0.1)), atol=1e-3)


@pytest.mark.parametrize("learner", [olu.Adam(), olu.BetaFTRL(), olu.Adam(eps=0.0)], ids=repr)
def test_the_state_may_be_cast_and_made_from_abstract_parameters(learner):
    optimizer, losses = transform(learner, 1.0), jnp.array(LOSSES, jnp.float32)
    abstract = jax.eval_shape(lambda: {"w": losses[0]})
    state = jax.tree.map(jnp.zeros_like, jax.eval_shape(optimizer.init, abstract))
    assert jax.tree.structure(state) == jax.tree.structure(optimizer.init(abstract))
    for loss in losses[:6]:
        update, state = optimizer.update({"w": loss}, state)
        state = jax.tree.map(lambda x: x.astype("bfloat16") if x.ndim else x, state)
    np.testing.assert_allclose(update["w"], rounds_in_python(learner, LOSSES[:6])[-1], atol=0.02)


def test_inject_hyperparams_schedules_a_learners_floats():
    def adam(learning_rate, b1, b2, eps):
        return transform(olu.Adam((b1, b2), eps), learning_rate)

    numbers = {"b1": lambda count: 0.5 + jnp.float64(count) / 75, "b2": 0.99, "eps": 0.01}
    with jax.enable_x64():
        ours, theirs = (
            updates_of(optax.inject_hyperparams(make)(0.1, **numbers), jnp.array(LOSSES))
            for make in (adam, optax.adam)
        )
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-12)


def test_a_state_of_format_1_goes_on(format_1):
    for learner, old, losses, expected in pickle.loads((format_1 / "optax.pickle").read_bytes()):
        optimizer = transform(learner, 0.1)
        fresh = optimizer.init({"w": losses[0]})
        assert jax.tree.structure(migrate(learner, old)) == jax.tree.structure(fresh)
        assert jax.eval_shape(lambda x: x, as_format_1(learner, fresh)) == jax.eval_shape(
            lambda x: x, old
        )
        for state in (old, migrate(learner, old)):
            for loss, update in zip(losses, expected, strict=True):
                got, state = jax.jit(optimizer.update)({"w": loss}, state)
                np.testing.assert_allclose(got["w"], update, rtol=1e-4, atol=1e-6)


def run_python(source, **env):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_sharded_arrays_stay_sharded_and_exchange_nothing():
    source = """
        import jax, jax.numpy as jnp, numpy as np, olu, optax
        from jax.sharding import AxisType, NamedSharding, PartitionSpec

        grads = np.random.default_rng(0).normal(size=(8, 6)).astype("float32")
        ours, theirs = olu.optax.transform(olu.Adam(), 0.1), optax.adam(0.1)
        for kind in (AxisType.Auto, AxisType.Explicit):
            mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(kind, kind))
            sharding = NamedSharding(mesh, PartitionSpec("x", "y"))
            with jax.set_mesh(mesh):
                sharded = jax.device_put(grads, sharding)
                state = ours.init(sharded)
                step = jax.jit(ours.update).lower(sharded, state).compile()
                updates, after = step(sharded, state)
            assert "all-" not in step.as_text() and "collective" not in step.as_text()
            large = [x for x in jax.tree.leaves((updates, state, after)) if x.ndim]
            assert [x.addressable_shards[0].data.shape for x in large] == [(4, 3)] * 5
            np.testing.assert_allclose(updates, theirs.update(grads, theirs.init(grads))[0], 1e-4)
    """
    done = run_python(source, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    assert done.returncode == 0, done.stderr


def test_without_jax_the_error_names_the_extra():
    done = run_python("import sys, olu; sys.modules['jax'] = None; olu.optax")
    assert "pip install '.[jax]'" in done.stderr.splitlines()[-1]
