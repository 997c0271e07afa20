"""The optimizers and their example inside the real Accelerate."""

import copy

import pytest
import torch
from accelerate import Accelerator
from trainer_support import assert_same_path, example, weights

import olu


def linear(dtype=torch.float32):
    torch.manual_seed(0)
    return torch.nn.Linear(40, 3, dtype=dtype)


def take_steps(model, optimizer, steps, backward=torch.Tensor.backward):
    for step in steps:
        x = torch.randn(5, 40, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        backward(model(x.to(next(model.parameters()).dtype)).square().mean())
        optimizer.step()


def test_the_accelerate_example_learns():
    assert example("accelerate_loop").main() < 0.005


@pytest.mark.parametrize("state", ["full", "compact", "8bit"])
def test_preparing_in_mid_run_keeps_every_bit_of_the_state(state):
    """`prepare` passes the state through `state_dict()`, where torch would round it to bfloat16."""
    models = [linear(torch.bfloat16) for _ in range(2)]
    plain, prepared = (olu.torch.AdamW(m.parameters(), 0.01, state=state) for m in models)
    take_steps(models[0], plain, range(6))
    take_steps(models[1], prepared, range(3))
    accelerator = Accelerator()
    take_steps(*accelerator.prepare(models[1], prepared), range(3, 6), accelerator.backward)
    assert torch.equal(*map(weights, models))


def test_accelerate_may_replace_the_parameters():
    old, reference = linear(), linear()
    start, new = weights(old), copy.deepcopy(old)
    optimizer = Accelerator().prepare(olu.torch.AdamW(old.parameters(), 0.01))
    optimizer.step()  # without gradients: it only makes a plan, which then goes stale
    optimizer._switch_parameters(dict(zip(old.parameters(), new.parameters(), strict=True)))
    take_steps(new, optimizer, range(4))
    take_steps(reference, torch.optim.AdamW(reference.parameters(), 0.01), range(4))
    assert torch.equal(weights(old), start)
    assert_same_path(weights(new), weights(reference), start)


@pytest.mark.parametrize("scaled", [False, True])
def test_accelerates_scheduler_waits_on_a_skipped_step(scaled):
    model, accelerator = linear(), Accelerator()
    accelerator.scaler = torch.amp.GradScaler("cpu") if scaled else None
    optimizer = olu.torch.AdamW(model, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
    for factor in (1.0, torch.nan, 1.0):
        optimizer.zero_grad()
        accelerator.backward(factor * model.weight.sum())
        optimizer.step()
        scheduler.step()
        assert optimizer.step_was_skipped == (factor != 1)
    assert scheduler.get_last_lr() == [1e-3 / 4]


def test_accelerate_saves_and_loads_its_state():
    def prepared():
        model, accelerator = linear(), Accelerator()
        optimizer = olu.torch.AdamW(model.parameters(), 0.01, state="compact")
        return accelerator, *accelerator.prepare(model, optimizer)

    (first, *whole), (second, *resumed) = prepared(), prepared()
    take_steps(*whole, range(3))
    first.save_state("saved")
    second.load_state("saved")
    for run in (whole, resumed):
        take_steps(*run, range(3, 6))
    assert torch.equal(weights(whole[0]), weights(resumed[0]))
