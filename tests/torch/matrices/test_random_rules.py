"""Random matrix rules, against the same Python run on NumPy arrays with no tracing."""

import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch_support import gradient, run, weights, wide

import olu
from olu import ops

OPERATIONS = [
    lambda x, y: x + 0.5 * y,
    lambda x, y: ops.tanh(x) * y,
    lambda x, y: x @ y.mT @ x / 9,
    lambda x, y: x @ (y.mT @ x).mT / 9,
    lambda x, y: (x @ y.mT + ops.eye(x.shape[-2])) @ y / 3,
    lambda x, y: ops.divide(x, ops.norm(y, axis=-1)),
    lambda x, y: x - ops.mean(y, axis=-2),
    lambda x, y: ops.where(ops.sum(x, axis=-2) > 0, x, y),
    lambda x, y: ops.where((x @ y.mT > 0).mT, x @ x.mT, 1.0) @ y / 9,
    lambda x, y: ops.max(x, axis=-1) * ops.mean(y, axis=-2) + x,
    lambda x, y: ops.sum(x, axis=-1) @ ops.sum(y, axis=-2) / 9 + y,
    lambda x, y: ops.sum(x @ y.mT, axis=-2).mT * y / 9,
    lambda x, y: x @ ops.mean(y, axis=-2).mT * y,
    lambda x, y: x * ops.max(y) / ops.norm(x.mT @ y),
    lambda x, y: (x.mT * (y.mT > 0)).mT + x,
    lambda x, y: x @ (ops.eye(x.shape[-1]) * (y.mT @ y)) / 9,
]


@dataclass(frozen=True)
class Random(olu.MatrixLearner):
    number: int

    class State(NamedTuple):
        total: float = 0.0
        rows: float = 0.0
        gram: float = 0.0

    def observe(self, state, loss):
        total = 0.5 * state.total + loss
        rows = 0.5 * state.rows + ops.mean(self.mixed(1, loss, total), axis=-1)
        return self.State(total, rows, 0.5 * state.gram + loss.mT @ total)

    def play(self, state):
        return self.mixed(4, state.total + state.rows, state.total @ state.gram / 9)

    def mixed(self, count, x, y):
        for operation in random.Random(self.number + count).sample(OPERATIONS, count):
            x, y = operation(x, y), x
        return x


@pytest.mark.parametrize("device", ["eager"], indirect=True)
@pytest.mark.parametrize("seed", range(12))
def test_any_rule_is_the_same_arithmetic(seed, device):
    learner, shapes = Random(seed), [(3, 5), (4, 4), (3, 5), (1, 4)]
    params = weights(shapes, torch.float64, device)
    layout = "transposed" if seed % 2 else True
    run(olu.torch.OLU([{"params": params, "matrix": layout}], learner, 1.0), 2)
    for at, (param, start) in enumerate(zip(params, weights(shapes, torch.float64), strict=True)):
        turn = np.transpose if seed % 2 else np.asarray
        state, expected = learner.initial(), turn(start.detach().numpy())
        for step in range(2):
            state = learner.observe(state, turn(gradient(start, step, at).numpy()))
            expected = expected + learner.play(state)
        np.testing.assert_allclose(turn(wide(param).numpy()), expected, rtol=1e-9, atol=1e-12)
