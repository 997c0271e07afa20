"""The monitor on learners that see a whole tensor or a matrix."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_support import assert_identical, gradient, weights, wide

import olu

OPTIMIZERS = {
    "MatrixFTRL": lambda model: olu.torch.MatrixFTRL(model, block=8),
    "Muon": lambda model: olu.torch.Muon(model, 0.02),
    "SOAP": lambda model: olu.torch.OLU(model, olu.SOAP(), 0.01, weight_decay=0.1),
    "Adafactor": lambda model: olu.torch.OLU(model, olu.Adafactor(), 0.05, weight_decay=0.1),
    "LAMB": lambda model: olu.torch.OLU(model, olu.LAMB(), 0.02, weight_decay=0.1),
    "Prodigy": lambda model: olu.torch.OLU(model, olu.Prodigy(d0=1e-2), 1.0, weight_decay=0.1),
    "ScheduleFree": lambda model: olu.torch.OLU(model, olu.ScheduleFree(), 0.01, weight_decay=0.1),
}


class Mixed(nn.Module):
    """A table, a convolution, three matrices in one tensor, and a layer that is often left out."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.filter = nn.Embedding(20, 4), nn.Conv1d(4, 8, 2)
        self.attention, self.rare = nn.MultiheadAttention(8, 2, bias=False), nn.Linear(8, 8)
        self.head = nn.Linear(8, 16)

    def forward(self, seed):
        tokens = torch.randint(16, (6, 5), generator=torch.Generator().manual_seed(seed))
        x = self.filter(self.table(tokens).mT).permute(2, 0, 1).tanh()
        x = x + self.attention(x, x, x)[0]
        x = x + self.rare(x) if seed % 3 else x
        return nn.functional.cross_entropy(self.head(x).permute(1, 2, 0), tokens[:, 1:])


def run(make, watch, steps=12):
    """Also gives each step's measures, from the weights before and after it."""
    model = Mixed()
    optimizer = make(model)
    monitor, rows = olu.torch.Monitor(model, optimizer) if watch else None, []
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(step).backward()
        before = [wide(param) for param in model.parameters()]
        optimizer.step()
        rows.append(list(map(measured, before, model.parameters())))
        if monitor and step % 4 == 0:
            monitor.probe(lambda: model(1), tolerance=1e-3)
    return model, optimizer, monitor, np.array(rows)


def measured(before, param):
    if param.grad is None:
        return [np.nan] * 5
    move, slope = wide(param) - before, wide(param.grad)
    zero, uphill = ((x.double().mean()) for x in (slope == 0, slope * move > 0))
    return [slope.norm(), move.norm(), move.norm() / before.norm(), zero, uphill]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_measures_are_right_and_the_run_keeps_its_bits(name):
    model, optimizer, monitor, expected = run(OPTIMIZERS[name], watch=True)
    twin, its_optimizer, _, _ = run(OPTIMIZERS[name], watch=False)
    assert_identical(model.state_dict(), twin.state_dict())
    assert_identical(optimizer.state_dict()["state"], its_optimizer.state_dict()["state"])

    log = monitor.log()
    names = "gradient_norm", "update_norm", "update_ratio", "zero_share", "uphill_share"
    for at, measure in enumerate(names):
        np.testing.assert_allclose(getattr(log, measure), expected[..., at], 1e-4, err_msg=measure)
    assert log.ledger.sum() == pytest.approx((model(1) - Mixed()(1)).item(), rel=2e-3)
    groups = {param: group for group in optimizer.param_groups for param in group["params"]}
    for at, group in enumerate(map(groups.get, model.parameters())):
        assert log.lr[0, at] == pytest.approx(group["lr"] * group.get("lr_factor", 1))
        assert not (group.get("matrix") and np.isfinite(log.m_beta[:, at]).any())
    assert olu.analyze(log).findings == []


@pytest.mark.parametrize(
    ("shape", "keys", "window"),
    [
        ((8, 16), {"matrix": True}, lambda x: x),
        ((8, 16), {"matrix": True, "split": 2}, lambda x: x[:4]),
        ((8, 16), {"matrix": "transposed", "split": 2}, lambda x: x[:, :8]),
        ((2, 8, 16), {"matrix": True}, lambda x: x[0]),
        ((4, 8, 4), {"matrix": "transposed convolution"}, lambda x: x.transpose(0, 1).flatten(1)),
        ((300, 260), {"matrix": True}, lambda x: x[:, :256]),
    ],
)
def test_the_spectra_are_those_of_the_learners_first_block(shape, keys, window):
    model = nn.ParameterList(weights([(3,), shape]))
    optimizer = olu.torch.Muon([{"params": [model[1]]} | keys], 0.1, weight_decay=0.0)
    monitor, before = olu.torch.Monitor(model, optimizer), wide(model[1])
    model[1].grad = 1e-25 * gradient(model[1], 0) * torch.logspace(0, 1, shape[-1])
    optimizer.param_groups[0]["eps"] = 0.0
    optimizer.step()
    log = monitor.log()
    assert log.spectrum_owner.tolist() == [1] and log.inspection_steps.tolist() == [1]
    pairs = (log.gradient_spectrum, model[1].grad), (log.update_spectrum, model[1] - before)
    for found, matrix in pairs:
        values = np.linalg.svd(window(wide(matrix)), compute_uv=False)
        expected = np.quantile(values / values[0], np.linspace(1, 0, 33))
        np.testing.assert_allclose(found[0, 0], expected, atol=1e-4)
    (medians,) = olu.analyze(log).to_dict()["median_singular_values"].values()
    assert medians == {"gradient": log.gradient_spectrum[0, 0, 16], "update": found[0, 0, 16]}


def test_a_skipped_step_has_no_spectrum():
    model = nn.Linear(16, 8, bias=False)
    optimizer = olu.torch.Muon(model, max_grad_norm=1.0)
    monitor = olu.torch.Monitor(model, optimizer)
    model.weight.grad = torch.full((8, 16), torch.inf)
    optimizer.step()
    assert np.isnan(monitor.log().update_spectrum).all()
    assert "Singular values" not in olu.analyze(monitor.log()).page().html()
