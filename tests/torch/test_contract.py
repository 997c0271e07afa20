"""What holds for every learner, on every back end."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from learner_support import EVERY, ON_COORDINATES, ON_MATRICES, ON_TENSORS, name_of
from torch_support import (
    assert_follows,
    assert_identical,
    give_gradients,
    gradient,
    params_of,
    run,
    through_a_file,
    weights,
    wide,
    widened,
)

import olu
from olu import ops


@dataclass(frozen=True)
class UsersOwn(olu.Learner):
    """It has a counter, a per-tensor product, a field that starts at 1 and one named like ours."""

    beta: float = 0.8
    squash: bool = True

    class State(NamedTuple):
        average: float = 0.0
        size: float = 1.0
        forgotten: float = 1.0
        rounds: float = 0.0

    def observe(self, state, loss):
        return self.State(
            self.beta * state.average + (1 - self.beta) * loss,
            ops.maximum(self.beta * state.size, ops.abs(loss)),
            self.beta * state.forgotten,
            state.rounds + 1,
        )

    def play(self, state):
        ratio = ops.divide(state.average, state.size * (1 - state.forgotten))
        return -(ops.tanh(ratio) if self.squash else ratio) / ops.sqrt(1 + state.rounds)


every_learner = pytest.mark.parametrize("learner", [*ON_COORDINATES, UsersOwn()], ids=name_of)


def is_matrix(learner):
    return isinstance(learner, olu.MatrixLearner)


class Plain:
    """The rule on float64 NumPy arrays: nothing is traced, dropped, hoisted or fused."""

    def __init__(self, params, learner):
        self.params, self.learner = widened(params), learner
        self.states = [learner.initial() for _ in params]

    def step(self, gradients, lr, weight_decay, max_norm):
        norm = np.sqrt(sum(np.sum(g * g) for g in gradients if g is not None))
        for at, (param, g) in enumerate(zip(self.params, gradients, strict=True)):
            if g is not None:
                loss = g * min(1.0, max_norm / (norm + 1e-6))
                self.states[at] = self.learner.observe(self.states[at], loss)
                w = param.detach().numpy()
                w[...] = (1 - lr * weight_decay) * w + lr * self.learner.play(self.states[at])


@every_learner
def test_a_step_is_decay_plus_lr_times_play(learner, device):
    params = weights([(7, 11), ()], device=device)
    for param in params:
        param.data *= 0.01  # so that rounding the weights hides no error of a cautious learner
    oracle, start = Plain(params, learner), widened(params)
    optimizer = olu.torch.OLU(params, learner, 1.0, weight_decay=0.01, max_grad_norm=8.5)
    for step in range(5):
        give_gradients(params, step)
        if step == 2:
            params[1].grad = None
        gradients = [None if p.grad is None else wide(p.grad).numpy() for p in params]
        optimizer.param_groups[0]["lr"] = lr = 1 / (step + 2)
        optimizer.step()
        oracle.step(gradients, lr, 0.01, 8.5)
    assert_follows(params, oracle.params, start, 1e-5)
    assert [optimizer.state[param]["step"] for param in params] == [5, 4]


@pytest.mark.parametrize(
    "learner", [*ON_TENSORS, *ON_MATRICES, olu.MatrixFTRL(block=4)], ids=name_of
)
def test_rules_that_see_more_step_as_they_play(learner, device):
    """`olu.play` runs them in NumPy, with no kernels, stacks or temporaries."""
    shapes = [(6, 6)] if name_of(learner) == "SOAP" else [(5, 9), (5, 9), (9, 5)]
    params = weights(shapes[: 1 if name_of(learner) == "Prodigy" else 3], torch.float64, device)
    optimizer = olu.torch.OLU([{"params": params, "matrix": is_matrix(learner)}], learner, 0.1)
    for param in params:
        param.data.zero_()
    run(optimizer, 4)
    for at, param in enumerate(params):
        losses = [wide(gradient(param, step, at)).numpy() for step in range(4)]
        expected = olu.play(learner, losses, 0.1).sum(0)
        np.testing.assert_allclose(wide(param), expected, rtol=1e-6, atol=1e-14)


@pytest.mark.parametrize("learner", [*EVERY, UsersOwn()], ids=name_of)
def test_every_stage_at_once_resumes_bit_for_bit(learner):
    learner = olu.Prodigy(d0=1.0) if learner == olu.Prodigy() else learner  # or no weight moves

    def make(params):
        params = [{"params": params, "matrix": is_matrix(learner)}]
        options = {"query": "uniform", "ema": 0.9, "state": "8bit", "seed": 3}

        return olu.torch.OLU(params, learner, 0.1, weight_decay=0.1, **options)

    unbroken = run(make(weights(dtype=torch.bfloat16)), 8)
    first = run(make(weights(dtype=torch.bfloat16)), 4)
    second = make(params_of(first))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_identical(params_of(run(second, range(4, 8)).eval()), params_of(unbroken.eval()))
    assert_identical(second.state_dict(), unbroken.state_dict())
    for param, start in zip(params_of(second), weights(dtype=torch.bfloat16), strict=True):
        assert param.isfinite().all() and not torch.equal(param, start)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"query": "uniform", "ema": 0.9, "state": "8bit"}),
        (torch.float16, {"query": "exponential", "state": "compact"}),
    ],
    ids=["bfloat16", "float16"],
)
def test_back_ends_draw_the_same_random_bits(dtype, options, device, monkeypatch):
    def train(device):
        params = weights([(9, 32), (41,)], dtype, device)
        optimizer = run(olu.torch.AdamW(params, lr=0.01, **options), 3)
        return torch.cat([wide(param).flatten() for param in params_of(optimizer.eval())])

    here = train(device)
    monkeypatch.undo()
    # With other bits, nearly half would differ. A few may, where a back end has no fused multiply.
    assert (here != train("cpu")).float().mean() < 0.02


@pytest.mark.parametrize(
    ("learner", "stored"),
    [(olu.SGD(), 0), (olu.Lion(), 1), (olu.RMSProp(), 1), (olu.Adam(), 2), (UsersOwn(), 2)],
)
def test_only_what_the_next_step_reads_is_stored(learner, stored):
    (param,) = weights([(100,)])
    state = run(olu.torch.OLU([param], learner, 0.1), 1).state[param]
    assert sum(value.ndim for value in state.values()) == stored


def test_a_learners_fields_are_keys_of_the_groups():
    params = weights()
    groups = [
        {"params": params[:1], "beta": 0.5},
        {"params": params[1:], "learner": UsersOwn(beta=0.25, squash=False)},
    ]
    optimizer = olu.torch.OLU(groups, UsersOwn(), 0.1)
    oracles = [Plain(params[:1], UsersOwn(0.5)), Plain(params[1:], UsersOwn(0.25, False))]
    start = widened(params)
    for step in range(6):
        if step == 3:
            optimizer.param_groups[0].update(beta=0.9, squash=False)
            oracles[0].learner = UsersOwn(0.9, False)
        run(optimizer, [step])
        for oracle, param in zip(oracles, params, strict=True):
            oracle.step([wide(param.grad).numpy()], 0.1, 0.0, np.inf)
    assert_follows(params, [oracle.params[0] for oracle in oracles], start)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_the_papers_optimizer_is_its_literal_sums_at_any_scale(scale):
    (param,), history = weights([(40,)]), []
    (expected,), start = widened([param]), widened([param])
    optimizer = olu.torch.BetaFTRL([param], lr=0.1, beta=0.8, eps=0.0, beta2=0.9, clip=1.5)
    for step in range(12):
        give_gradients([param], step)
        param.grad *= scale * (step < 8)
        history.insert(0, wide(param.grad))
        optimizer.step()
        m = sum(0.8**age * v for age, v in enumerate(history))
        s = sum((0.9**age * v) ** 2 for age, v in enumerate(history)).sqrt()
        expected.data -= 0.1 * (m / s).nan_to_num().clamp(-1.5, 1.5)
    assert_follows([param], [expected], start, 1e-5)
