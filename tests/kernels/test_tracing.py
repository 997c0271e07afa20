"""What a rule may not do is refused with advice, and its floats are never compiled in."""

import copy
import itertools
import math
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch

import olu
from olu.compile.rules.tracing import trace
from olu.kernels.cpu import launch as cpu


def learner_that_plays(rule):
    @dataclass(frozen=True)
    class Mine(olu.Learner):
        beta: float = 0.5

        class State(NamedTuple):
            total: float = 0.0

        def observe(self, state, loss):
            return self.State(self.beta * state.total + loss)

        def play(self, state):
            return rule(self, state.total)

    return Mine()


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        (lambda self, x: 1.0 if x > 0 else -1.0, "ops.where"),
        (lambda self, x: x if self.beta else -x, "ops.where"),
        (lambda self, x: max(x, 0.0), "ops.maximum"),
        (lambda self, x: x > 0 and x < 1, "&"),
        (lambda self, x: math.sqrt(x), "ops.sqrt"),
        (lambda self, x: x * math.exp(self.beta), "ops.exp"),
        (lambda self, x: np.sqrt(x), "ops.sqrt"),
        (lambda self, x: np.where(x > 0, x, 0), "olu.ops"),
        (lambda self, x: torch.sqrt(x), "ops.sqrt"),
        (lambda self, x: x.sqrt(), "ops.sqrt"),
        (lambda self, x: x > 0 & x, "brackets"),
        (lambda self, x: (x < 0) - (x > 0), "ops.where"),
        (lambda self, x: -(x > 0) * x, r"no negative: write ops.where"),
        (lambda self, x: x / np.linalg.norm(x), "ops.norm"),
        (lambda self, x: None, "one number"),
    ],
)
def test_mistakes_get_advice(rule, advice):
    learner = learner_that_plays(rule)
    with pytest.raises((TypeError, AttributeError), match=advice):
        olu.play(learner, [1.0])
    with pytest.raises((TypeError, AttributeError), match=advice):
        olu.torch.OLU([torch.zeros(1, requires_grad=True)], learner, 0.1)


def first_step(learner, **options):
    weight = torch.zeros(1)
    weight.grad = torch.full((1,), 4.0)
    optimizer = olu.torch.OLU([weight], learner, 1.0, **options)
    optimizer.step()
    optimizer.eval()
    return weight.item()


def test_a_rule_may_divide_by_its_initial_zero():
    learner = learner_that_plays(lambda self, x: -x / abs(x))
    assert olu.play(learner, [4.0]).tolist() == [0, -1]
    assert first_step(learner, query="uniform") == pytest.approx(-1)


def test_a_changed_global_reaches_the_next_game_and_optimizer():
    constants = {}
    learner = learner_that_plays(lambda self, x: constants["gain"] * x)
    for constants["gain"] in (2.0, 3.0):
        assert olu.play(learner, [4.0])[1] == first_step(learner) == 4 * constants["gain"]


GAIN, COUNT = 1.0, itertools.count(2)


def helper(x):
    return x


@dataclass(frozen=True)
class ReadsGlobals(olu.Signum):
    factor = 1.0
    negate: bool = True

    def initial(self):
        return self.State(GAIN)

    def play(self, state):
        return (-1 if self.negate else 1) * GAIN * self.factor * helper(state.total)


CHANGES = {
    "a global": lambda patch, k: patch.setitem(globals(), "GAIN", k),
    "a class attribute": lambda patch, k: patch.setattr(ReadsGlobals, "factor", k),
    "a helper and its closure": lambda patch, k: patch.setitem(
        globals(), "helper", lambda x: k * x
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_optimizer_runs_the_rule_as_it_stood_when_it_was_made(change, monkeypatch):
    made, expected = [], []
    for k in (1.0, 2.0, 3.0):
        CHANGES[change](monkeypatch, k)
        learner = ReadsGlobals()
        expected.append(learner.play(learner.observe(learner.initial(), 4.0)))
        assert olu.play(learner, [4.0])[1] == pytest.approx(expected[-1])
        params = [torch.zeros(1, dtype=dtype) for dtype in (torch.float32, torch.float64)]
        made.append((olu.torch.OLU(params, learner, 1.0), olu.optax.transform(learner, 1.0)))
    for (optimizer, transform), value in zip(made, expected, strict=True):
        optimizer = copy.deepcopy(optimizer)
        optimizer.param_groups[0]["ema"] = 0.5  # another kernel, from the same trace
        for param in (params := optimizer.param_groups[0]["params"]):
            param.grad = torch.full_like(param, 4.0)
        optimizer.step()
        update, _ = transform.update(np.full(1, 4.0), transform.init(np.zeros(1)))
        assert [*map(float, params), float(update[0])] == pytest.approx([value] * 3)
    assert len(set(expected)) == 3

    made[0][0].param_groups[0]["negate"] = False
    with pytest.raises(RuntimeError, match="have changed since the optimizer was made"):
        made[0][0].step()


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda self, x: x * random.random(), "draws from random"),
        (lambda self, x: x * np.random.rand(), "draws from numpy.random"),  # noqa: NPY002
        (lambda self, x: x * torch.rand(()).item(), "draws from torch's generator"),
        (lambda self, x: x * np.random.default_rng().random(), "a random number"),
        (lambda self, x: x * time.perf_counter(), "a clock"),
        (lambda self, x: x * next(COUNT), "a counter"),
    ],
)
def test_an_impure_rule_is_refused(rule, cause):
    learner = learner_that_plays(rule)
    for use in (olu.play, lambda learner, _: olu.torch.OLU([torch.zeros(1)], learner, 0.1)):
        with pytest.raises(TypeError, match=f"Mine is not pure: .*{cause}"):
            use(learner, [1.0])


def test_a_draw_that_seldom_changes_the_trace_is_refused():
    class Seldom(olu.SGD):
        def play(self, state):
            return 0.0 if random.random() < 1e-9 else -state.last

    with pytest.raises(TypeError, match="draws from random"):
        olu.play(Seldom(), [1.0])


def test_a_learner_that_counts_on_itself_is_refused():
    @dataclass
    class Counting(olu.Learner):
        rounds: int = 0
        State = olu.SGD.State

        def observe(self, state, loss):
            self.rounds += 1
            return self.State(loss / self.rounds)

        def play(self, state):
            return -state.last

    with pytest.raises(TypeError, match="must not change self"):
        olu.play(Counting(), [1.0])


def test_numpy_scalars_and_constants_are_numbers():
    learner = learner_that_plays(lambda self, x: np.float64(2) * x + math.sqrt(4) - np.float32(1))
    assert olu.play(learner, [1.0, 1.0]).tolist() == [1, 3, 4]


def test_a_class_or_a_state_without_defaults_is_named():
    class Bare(olu.Learner):
        class State(NamedTuple):
            total: float

    with pytest.raises(TypeError, match="instance of olu"):
        olu.play(olu.Adam, [1.0])
    with pytest.raises(
        TypeError, match=r"Bare\.State must be a NamedTuple of floats with defaults"
    ):
        olu.play(Bare(), [1.0])


def test_floats_derived_in_post_init_are_not_compiled_in():
    @dataclass(frozen=True)
    class Scaled(olu.SGD):
        half: float = 1.0

        def __post_init__(self):
            object.__setattr__(self, "whole", 2 * self.half)

        def play(self, state):
            return self.whole * state.last

    assert [olu.play(Scaled(half), [1.0])[1] for half in (1.0, 3.0, 4)] == [2, 6, 8]


def test_new_shapes_and_floats_compile_nothing():
    for columns in (2, 9):  # a few are played as scalars
        olu.play(olu.BetaFTRL(0.9, clip=2.0), np.ones((3, columns)))
    compiled = cpu.compile_kernel.cache_info().misses
    for shape in ((70, 5, 41), (9,)):
        olu.play(olu.BetaFTRL(1, clip=1, eps=1e-3), np.ones(shape), lr=3)
    assert cpu.compile_kernel.cache_info().misses == compiled


def test_only_what_is_read_is_stored():
    assert trace(olu.SGD()).per_coordinate == ()
    assert trace(olu.AdaGrad()).per_coordinate == ("scale",)
    assert trace(olu.Adam(amsgrad=True)).per_coordinate == (
        "exp_avg",
        "exp_avg_sq",
        "max_exp_avg_sq",
    )


def test_a_second_process_loads_from_disk_and_import_is_light(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    script = """
import sys, olu
assert not {"torch", "jax", "matplotlib", "numba"} & sys.modules.keys()
from olu.kernels.cpu import loops
built, emit = [], loops.JobLoop.emit
loops.JobLoop.emit = lambda *args: built.append(emit(*args))
print(olu.play(olu.SGD(), [2.0])[1], len(built))
"""
    outputs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert outputs == ["-2.0 2\n", "-2.0 0\n"]


def test_a_rules_annotations_may_name_what_only_type_checkers_import():
    class Annotated(olu.Signum):
        def play(self, state: Unknown, lr: Unknown) -> Unknown:  # noqa: F821
            return -state.total * lr

    assert olu.play(Annotated(), [2.0], lr=0.5).tolist() == [0, -0.5]
