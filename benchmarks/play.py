"""`olu.play` and `olu.sweep` beside a jitted `jax.lax.scan` of the textbook recursion."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import compare, main

import olu

jax.config.update("jax_enable_x64", True)


@jax.jit
def scan(losses, beta):
    def one_round(state, loss):
        m, v = beta * state[0] + loss, beta * beta * state[1] + loss * loss
        return (m, v), jnp.where(v > 0, -m / jnp.sqrt(v), 0)

    return jax.lax.scan(one_round, (jnp.zeros_like(losses[0]),) * 2, losses)[1]


def case(rounds, width, dtype, betas=(0.9,)):
    losses = np.random.default_rng(0).normal(size=(rounds, width)).astype(dtype)
    on_device, learners = jnp.asarray(losses), [olu.BetaFTRL(beta) for beta in betas]
    name = f"play, beta {betas[0]}" if len(betas) == 1 else f"sweep of {len(betas)} betas"
    return compare(
        f"{name}, {rounds:,} x {width:,}, {dtype}",
        lambda: olu.sweep(learners, losses),
        {"jax.lax.scan": lambda: [scan(on_device, beta).block_until_ready() for beta in betas]},
        budget=0.5,
    )


def rows(scale):
    for dtype in ("float32", "float64"):
        for rounds, width in [
            (2_000, 128),
            (50_000, 128),
            (5_000, 1_000),
            (200, 50_000),
            (10**4, 1),
            (10**6, 1),
        ]:
            yield case(rounds * scale, width, dtype)
        yield case(10**6 * scale, 1, dtype, [1.0])  # it never forgets, so it is played in order
        yield case(10**6 * scale, 1, dtype, [1 - 2.0**-k for k in range(1, 15)])


if __name__ == "__main__":
    main(rows)
