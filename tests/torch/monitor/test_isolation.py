"""Watching changes nothing: runs with and without a monitor have the same bits."""

import contextlib
import random

import numpy as np
import pytest
import torch
from monitor_support import FIXED, OPTIMIZERS, batch, fit, fixed_loss, loss_on, network
from torch import nn
from torch_support import assert_identical

import olu
from olu.torch import Monitor


class Restless(nn.Module):
    """Draws from every global random stream, rebinds a buffer and clamps its own weight."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.full((16,), 1.0))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        self.gain.data = self.gain.data.clamp(max=1.0)
        return x * self.gain + 0.01 * (random.random() + np.random.rand())  # noqa: NPY002


def everything(model, optimizer):
    return [
        model.state_dict(),
        [param.grad for param in model.parameters()],
        [module.training for module in model.modules()],
        optimizer.state_dict()["state"],
        [torch.rand(3), random.random(), np.random.rand()],  # noqa: NPY002
    ]


def run(make, dtype, watch, fail_at=None):
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    model = network(dtype=dtype, norm=nn.BatchNorm1d(16), drop=nn.Dropout(0.2), odd=Restless())
    optimizer = make(model.parameters())
    monitor, calls = Monitor(model, optimizer) if watch else None, []

    def closure():
        calls.append(None)
        loss = loss_on(model, FIXED)
        model.eval()
        if len(calls) == fail_at:
            raise KeyboardInterrupt
        return loss

    def probe():
        calls.clear()
        if monitor:
            with pytest.raises(KeyboardInterrupt) if fail_at else contextlib.nullcontext():
                monitor.probe(closure, max_evaluations=5)

    for step in range(5):
        optimizer.zero_grad()
        loss_on(model, batch(2 * step)).backward()
        probe()  # amid accumulation
        loss_on(model, batch(2 * step + 1)).backward()
        if step == 2 and optimizer.defaults.get("max_grad_norm"):
            model.head.bias.grad.fill_(float("inf"))
        optimizer.step()
        probe()
    return everything(model, optimizer)


def loaded(params):
    return olu.torch.AdamW(params, 0.01, max_grad_norm=0.5, ema=0.9, state="8bit")


@pytest.mark.parametrize(
    ("make", "dtype"),
    [(make, torch.float32) for make in OPTIMIZERS.values()]
    + [(loaded, torch.bfloat16), (OPTIMIZERS["torch"], torch.bfloat16)],
)
def test_the_run_has_the_same_bits(make, dtype):
    assert_identical(run(make, dtype, True), run(make, dtype, False))


@pytest.mark.parametrize("fail_at", [1, 2, 3])
def test_also_when_the_closure_raises(fail_at):
    make = OPTIMIZERS["olu"]
    assert_identical(run(make, torch.float32, True, fail_at), run(make, torch.float32, False))


def test_a_failed_probe_leaves_its_move_to_the_next():
    ledgers = []
    for fails in (True, False):
        model = network()
        optimizer = OPTIMIZERS["olu"](model.parameters())
        monitor = Monitor(model, optimizer)
        fit(model, optimizer, 5)
        if fails:
            losses = iter([fixed_loss(model)] * 2)
            with pytest.raises(StopIteration):
                monitor.probe(lambda losses=losses: next(losses)())
        monitor.probe(fixed_loss(model))
        ledgers.append(monitor.loss_change())
    assert ledgers[0] == ledgers[1]


def test_every_pass_of_a_probe_has_the_same_dropout():
    model = network(drop=nn.Dropout(0.5))
    optimizer = OPTIMIZERS["olu"](model.parameters())
    monitor = Monitor(model, optimizer)
    fit(model, optimizer, 5)
    probe = monitor.probe(lambda: loss_on(model, batch(0, rows=4)))
    assert abs(probe.remainder) < 0.03 * abs(probe.change) and probe.evaluations <= 5


def test_other_tensors_and_the_users_hooks_are_left_alone():
    model, fired = network(), []
    monitor = Monitor(model, OPTIMIZERS["olu"](model.parameters()))
    outsider = torch.ones((), requires_grad=True)
    for tensor in (outsider, model.head.bias):
        tensor.register_hook(lambda _: fired.append("before"))
        tensor.register_post_accumulate_grad_hook(lambda _: fired.append("after"))
    pending = outsider * loss_on(model, batch(0))
    monitor.probe(lambda: outsider * loss_on(model, FIXED))
    assert not fired and outsider.grad is None and model.head.bias.grad is None
    pending.backward()  # the probe came between a forward pass and its backward pass
    assert sorted(fired) == ["after", "after", "before", "before"]
    assert model.first.weight.grad is not None


def test_lazy_embeddings_stay_lazy_and_keep_their_bits():
    def lazy_run(watch):
        torch.manual_seed(0)
        table = nn.Embedding(500, 4, sparse=True)
        optimizer = olu.torch.AdamW(table.parameters(), lr=0.01)
        olu.torch.lazy_embeddings(table, optimizer)
        monitor, probes = None, []
        for step, ids in enumerate(torch.randint(500, (60, 8))):
            if watch and step == 7:
                monitor = Monitor(table, optimizer)
            optimizer.zero_grad()
            table(ids).square().sum().backward()
            optimizer.step()
            if monitor and step % 20 == 0:
                probes.append(monitor.probe(lambda: table(torch.arange(500)).square().mean()))
            assert table.weight.lazy_history is not None
        assert all(abs(probe.remainder) < -0.01 * probe.change for probe in probes)
        return table.weight.detach().clone(), optimizer.state_dict()["state"]

    assert_identical(lazy_run(True), lazy_run(False))
