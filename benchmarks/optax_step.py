"""A jitted step of `olu.optax` beside Optax's own: update and apply, with donated buffers."""

import jax
import jax.numpy as jnp
import optax
from harness import compare, main

import olu


def transformer(width, layers, vocabulary):
    block = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block += [(3 * width,), (4 * width,)] + [(width,)] * 6
    return [(vocabulary, width), (1024, width), (width,), (width,), *block * layers]


def stepper(optimizer, grads):
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    step = jax.jit(step, donate_argnums=(0, 1))
    params = jax.tree.map(jnp.ones_like, grads)
    held = [params, optimizer.init(params)]

    def run():
        held[:] = jax.block_until_ready(step(*held, grads))

    return run


def rows(scale):
    models = {
        "MLP": [(64, 128), (128,), (128, 128), (128,), (128, 10), (10,)] * scale,
        "LoRA": [(8, 1024), (1024, 8)] * 24 * scale,
        "GPT-2": transformer(768, 12, 50257),
    }
    if scale > 1:
        del models["GPT-2"]  # ten times that does not fit in memory
    for name, shapes in models.items():
        noise = jax.random.normal(jax.random.key(0), (100_003,))
        grads = [jnp.resize(noise, shape) for shape in shapes]
        yield compare(
            f"JAX, {name}, {len(shapes)} tensors",
            stepper(olu.optax.transform(olu.Adam(), 1e-3), grads),
            {"optax.adam": stepper(optax.adam(1e-3), grads)},
        )
    for width, layers in [(128, 4 * scale), (768, 2)][: 2 if scale == 1 else 1]:
        shapes = [shape for shape in transformer(width, layers, 1)[4:] if len(shape) == 2]
        grads = [jnp.resize(noise, shape) for shape in shapes]
        yield compare(
            f"JAX, Muon, width {width}",
            stepper(olu.optax.transform(olu.Muon(), 1e-3), grads),
            {"optax.contrib.muon": stepper(optax.contrib.muon(1e-3), grads)},
        )


if __name__ == "__main__":
    main(rows)
