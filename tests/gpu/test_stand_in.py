"""The stand-in catches what it is there for."""

import pytest
import torch
from torch_support import params_of, run, weights

import olu
from olu.torch.engine import clipping
from olu.torch.engine.tables.devices import Table


def test_a_missing_push_shows(stand_in, monkeypatch):
    optimizer = run(olu.torch.AdamW(weights(device=stand_in("cuda").device)), 1)
    monkeypatch.setattr(Table, "push", lambda table: None)
    optimizer.param_groups[0]["lr"], before = 0.0, params_of(optimizer)[0].clone()
    optimizer.step()
    assert not torch.equal(params_of(optimizer)[0], before)


@pytest.mark.parametrize(
    "wait",
    [
        bool,
        torch.Tensor.cpu,
        lambda cell: cell.__setitem__((), 1),
        lambda cell: cell.copy_(torch.ones(())),
    ],
)
def test_a_step_that_waits_fails(wait, stand_in, monkeypatch):
    optimizer = run(olu.torch.AdamW(weights(device=stand_in("cuda").device), max_grad_norm=1.0), 1)
    monkeypatch.setattr(clipping, "_put", lambda cell, value: wait(cell))
    optimizer.found_inf = 0
    with pytest.raises(AssertionError, match="the step waited for the device"):
        optimizer.step()


def test_mixed_devices_and_what_mps_lacks_fail(stand_in):
    x = torch.ones(3, device=stand_in("mps").device)
    with pytest.raises(AssertionError, match="two devices"):
        x + torch.ones(3)
    with pytest.raises(TypeError, match="float64"):
        x.double()
    with pytest.raises(NotImplementedError):
        x.take(torch.zeros(1, dtype=torch.long, device=x.device))
