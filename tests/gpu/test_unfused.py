"""The path of plain torch calls, and what it must do without on MPS."""

import random
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from learner_support import EVERY, name_of
from torch_support import (
    assert_follows,
    assert_identical,
    give_gradients,
    params_of,
    run,
    through_a_file,
    weights,
    wide,
)

import olu
from olu.kernels.eager import launch as eager
from olu.torch.engine.tables import devices


def optimizer_of(learner, params, lr=0.1, **options):
    is_matrix = isinstance(learner, olu.MatrixLearner)
    options |= {"products": "float32"} if is_matrix else {}
    return olu.torch.OLU([{"params": params, "matrix": is_matrix}], learner, lr, **options)


@pytest.mark.parametrize("learner", EVERY, ids=name_of)
def test_every_learner_steps_on_mps_as_on_the_cpu(learner, mps, monkeypatch):
    def train(device):
        params = weights([(6, 6), (6, 6)], device=device)
        for param in params:
            param.data *= 1e-6  # so that rounding the weights hides no cautious learner's step
        start = list(map(wide, params))
        return params_of(run(optimizer_of(learner, params, max_grad_norm=4.0), 3)), start

    ours, start = train(mps)
    monkeypatch.setattr(devices, "backend_for", lambda device: "eager")  # which compiles less
    assert_follows(ours, train("cpu")[0], start)


@pytest.mark.parametrize("state", ["full", "compact", "8bit"])
def test_mps_scales_averages_and_resumes(state, mps):
    def make(params):
        options = {"max_grad_norm": 1.0, "query": "uniform", "ema": 0.9, "state": state}
        optimizer = olu.torch.AdamW(params, **options)
        optimizer.grad_scale = torch.full((), 2.0, device=mps)
        optimizer.found_inf = torch.zeros((), device=mps)
        return optimizer

    unbroken, first = (run(make(weights(dtype=torch.bfloat16, device=mps)), n) for n in (4, 2))
    second = make(params_of(first))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_identical(params_of(run(second, [2, 3]).eval()), params_of(unbroken.eval()))
    assert second.train().skipped_steps == 0


def test_mps_takes_a_checkpoint_of_torchs_into_compact_state(mps):
    theirs = run(torch.optim.AdamW(weights()), 2)
    ours, twin = (
        olu.torch.AdamW(weights(device=device), state="compact") for device in (mps, "cpu")
    )
    for optimizer in (ours, twin):
        optimizer.load_state_dict(theirs.state_dict())
    assert_follows(params_of(run(ours, 2)), params_of(run(twin, 2)), weights(), 1e-2)
    assert ours.torch_state_dict()["state"][0]["exp_avg"].isfinite().all()


def test_more_tensors_take_no_more_calls_and_no_wait(stand_in):
    place, counts = stand_in("mps"), []
    for count in (2, 100):
        run(olu.torch.AdamW(weights([(n + 1, 3) for n in range(count)], device=place.device)), 2)
        assert not place.waits
        counts.append(len(place.calls))
    assert counts[0] == counts[1] < 40


@pytest.mark.parametrize("seed", range(6))
def test_bundles_of_any_sizes_give_the_fused_result(seed, monkeypatch):
    """Tensors miss steps, so their scalars differ within a bundle."""
    draw = random.Random(seed)
    shapes = [(draw.choice([1, 4, 8, 40]), draw.choice([1, 3, 8, 32])) for _ in range(12)]
    learner, dtype, options = [
        (olu.Adam(), torch.bfloat16, {"query": "uniform", "ema": 0.9, "state": "8bit"}),
        (olu.LAMB(), torch.float64, {}),
        (olu.MatrixFTRL(block=4), torch.float64, {}),
    ][seed % 3]
    shapes = [(8, 12), (5, 9), (5, 9), (9, 5)] if seed % 3 == 2 else shapes
    missing = [draw.sample(range(len(shapes)), 2) for _ in range(3)]

    def train():
        optimizer = optimizer_of(learner, params := weights(shapes, dtype), **options)
        for step, places in enumerate(missing):
            give_gradients(params, step)
            for at in places:
                params[at].grad = None
            optimizer.step()
        return torch.cat([wide(param).flatten() for param in params])

    fused = train()
    monkeypatch.setattr(devices, "backend_for", lambda device: "eager")
    monkeypatch.setattr(eager, "JOB_SIZE", 512 if seed < 3 else 128)
    if dtype == torch.bfloat16:  # with other random bits, nearly half would differ
        assert (train() != fused).float().mean() < 0.02
    else:
        torch.testing.assert_close(train(), fused, rtol=0, atol=1e-12)


@pytest.mark.parametrize("eps", [0.0, 1e-8])
def test_the_shortcuts_keep_masks_and_zero_gradients(eps, mps):
    param = torch.nn.Parameter(torch.tensor([-torch.inf, 1.0, 1.0], device=mps))
    param.grad = torch.tensor([0.0, 0.0, 2.0], device=mps)
    olu.torch.AdamW([param], lr=0.5, weight_decay=0.5, eps=eps).step()
    assert param.tolist() == pytest.approx([-torch.inf, 0.75, 0.25])


def test_a_field_may_take_anothers_old_value(mps):
    @dataclass(frozen=True)
    class Late(olu.Learner):
        class State(NamedTuple):
            new: float = 0.0
            old: float = 0.0
            older: float = 0.0

        def observe(self, state, loss):
            return self.State(2 * loss, state.new, state.old)

        def play(self, state):
            return -state.older

    ours, theirs = (run(optimizer_of(Late(), weights([(9,)], device=d)), 5) for d in (mps, "cpu"))
    assert_follows(params_of(ours), params_of(theirs), weights([(9,)]))
